"""Holds each fast or frugal path to the plain one, on this machine's device: `python -m tools.gpu_check`."""
