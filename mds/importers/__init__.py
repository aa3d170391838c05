"""Readers of other formats. `pipeline` says how to write one, and `idx` is the model."""
