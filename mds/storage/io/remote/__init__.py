"""URLs, through fsspec. A "driver" is an fsspec file system.

This uses only the calls that every driver has, and never lets one treat a name as a pattern.
"""
