"""Lazy views: sets whose fields are computed from other sets as they are read.

Each is one file, with a function that checks the user's arguments and returns a source.
`windows.py` is the one to copy.
"""
