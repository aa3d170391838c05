"""Every single-bit flip and every cut of a file."""

import os

import numpy as np
import pytest

import mds
from tests.support import ROOT


def outcomes(path, good):
    """For `load` and for lazy rows: whether the right set came back. Wrong data fails here."""
    for read in (mds.load, lambda path: mds.open(path)[np.arange(len(good))]):
        try:
            found = read(path)
        except mds.MdsError:
            yield False
        else:
            assert found == good
            yield True


def every_flip(file, stride=1):
    """Flip every `stride`-th bit of a file in turn, and put it back."""
    with open(file, "r+b", buffering=0) as stream:
        for offset, byte in enumerate(file.read_bytes()):
            for bit in range(-8 * offset % stride, 8, stride):
                os.pwrite(stream.fileno(), bytes([byte ^ 1 << bit]), offset)
                yield offset
            os.pwrite(stream.fileno(), bytes([byte]), offset)


def check_every_flip_and_cut(name, folder, stride=1):
    path = folder / f"{name}.mds"
    path.write_bytes((ROOT / "fixtures" / "v1" / path.name).read_bytes())
    good = mds.load(path)
    for _ in every_flip(path, stride):
        if any(list(outcomes(path, good))):
            with pytest.raises(mds.CorruptFileError, match=r"data is whole|schema fails"):
                mds.verify(path)
    for size in reversed(range(0, path.stat().st_size, stride)):
        os.truncate(path, size)
        assert list(outcomes(path, good)) == [False, False]
