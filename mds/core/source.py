"""Release 1.0's pickles of sets name this module."""

from mds.core.sources.memory import Memory

__all__ = ["Memory"]
