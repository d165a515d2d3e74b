"""Ranks, and the model wrapped for DDP or FSDP2."""
