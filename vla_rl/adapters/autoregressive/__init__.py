"""Hugging Face models that write token by token: what `causal_lm`, `vlm` and `qwen2_5_vl` share.

`packed` is the fast path and `rows` the plain one. `probe` chooses between them.
"""
