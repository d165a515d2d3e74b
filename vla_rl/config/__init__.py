"""Settings: their schema, and how they are read, merged, checked and saved."""
