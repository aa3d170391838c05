"""Kaldi's tables: archives (ark) and the lists that point into them (scp)."""

from mds.importers.kaldi.reader import read_kaldi

__all__ = ["read_kaldi"]
