"""Hugging Face models that fill in masks: loading them, and running them on many partly masked rows."""
