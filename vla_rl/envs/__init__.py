"""Environments that answer a policy over several steps."""
