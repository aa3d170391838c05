"""What scattered rows cost when they are compressed, or not in any cache."""

import numpy as np
import pytest

import mds
from mds.storage.io import syscalls
from mds.storage.io.maps import MappedPages
from mds.storage.layout import codecs
from mds.storage.layout.codecs import Codec
from tests.support import flip

DATA = mds.MultiDataSet(np.arange(4000, dtype=np.uint16).repeat(100).reshape(-1, 100))
ROWS = np.random.RandomState(0).permutation(4000)
NO_CACHE = mds.Limits(cache_bytes=0)


def test_small_blocks_are_decoded_in_one_call_and_still_checked(tmp_path, monkeypatch):
    DATA.save(path := tmp_path / "set.mds", compression="zstd", block_bytes=200)
    monkeypatch.setattr(codecs, "decode", None)
    assert mds.open(path, limits=NO_CACHE)[ROWS] == DATA[ROWS]
    flip(path, 76)
    with pytest.raises(mds.CorruptFileError, match="row 0:"):
        mds.open(path, limits=NO_CACHE)[ROWS]


def test_frames_of_other_sizes_with_the_right_total_are_refused():
    frames = [bytes(codecs.encode(Codec.ZSTD, np.zeros(n, np.uint8))) for n in (300, 299, 301)]
    stored = np.frombuffer(b"".join(frames), np.uint8)
    starts, out = np.cumsum([0, *map(len, frames[:-1])]), np.empty(900, np.uint8)
    assert codecs.decode_frames(stored, starts, np.array([300, 299, 301]), out)
    for sizes in ([300, 300, 300], [299, 300, 301]):
        assert not codecs.decode_frames(stored, starts, np.array(sizes), out)


@pytest.mark.parametrize(("step", "expected"), [(0, [2]), (1, [2, 1])], ids=["warm", "cold"])
def test_blocks_are_announced_only_while_reads_reach_the_disk(
    tmp_path, monkeypatch, step, expected
):
    DATA.save(path := tmp_path / "set.mds")
    prefetched, prefetch, reads = [], MappedPages.prefetch, iter(np.arange(99) * step)

    def counting(self, starts, stops):
        prefetched.append(len(starts))
        prefetch(self, starts, stops)

    monkeypatch.setattr(MappedPages, "prefetch", counting)
    monkeypatch.setattr(syscalls, "disk_reads", lambda: next(reads))
    lazy = mds.open(path)
    for rows in ([3999, 0, 1], [2000, 2]):
        assert lazy[rows] == DATA[rows]
    assert prefetched == expected


def test_small_arrays_of_a_compressed_file_need_no_decoding(tmp_path, monkeypatch):
    rows = np.random.RandomState(0).randint(9, size=(500, 4000), dtype=np.uint8)
    data = mds.MultiDataSet(rows, np.arange(500) % 3)
    data.save(tmp_path / "set.mds", compression="zstd", sync=False)
    assert (tmp_path / "set.mds").stat().st_size < rows.nbytes / 2
    monkeypatch.setattr("mds.storage.layout.codecs._implementation", None)
    assert mds.open(tmp_path / "set.mds").labels[0][[7, 2]].tolist() == [1, 2]
