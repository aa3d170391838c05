"""Bytes and locations. This layer knows no format, and nothing of sets."""
