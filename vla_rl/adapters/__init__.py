"""Policies: the `ModelAdapter` interface and the built-in families."""
