"""The speed benchmark: `make bench`."""
