"""Changing a set. `methods.py` has what users call, and each other file does one job on sources."""
