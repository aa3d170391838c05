"""Keeping fetched bytes on a local disk that processes share.

An object is cut into segments, each of which is one file, and a segment into pages. Only the pages
that a read needs are fetched. Each is checked whenever it is read, so a kill, a full disk or a
power cut can only make it missing. Segments are what is locked, and what is evicted.
"""
