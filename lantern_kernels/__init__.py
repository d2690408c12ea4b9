"""Fused verification of speculative drafts. The names in `__all__` and `adapters` are public."""
