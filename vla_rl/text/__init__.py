"""Hugging Face tokenizers, chat templates and token distributions, for any model that reads or writes text."""
