"""`mds._restore`, which every pickle calls, with all the classes that it may be asked for."""

from mds.base.pickling import _restore
from mds.dataset import api, feed, normalizer  # noqa: F401  # They import every picklable class.

__all__ = ["_restore"]
