"""Bytes and locations. This layer knows nothing of formats or sets."""
