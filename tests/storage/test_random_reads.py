"""What scattered rows cost when they are compressed, or not in any cache."""

import warnings

import numpy as np
import pytest

import mds
from mds.storage.io import syscalls
from mds.storage.io.maps import Pages
from mds.storage.layout import codecs
from mds.storage.layout.codecs import Codec
from mds.storage.read import context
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


@pytest.mark.parametrize(
    ("block_bytes", "cache_bytes", "shuffle", "count"),
    [
        (None, 1 << 17, True, 1),
        (None, 1 << 17, False, 0),
        (None, 1 << 20, True, 0),
        (200, 1 << 17, True, 0),
    ],
)
def test_a_warning_when_random_rows_keep_missing_the_cache(
    tmp_path, monkeypatch, block_bytes, cache_bytes, shuffle, count
):
    monkeypatch.setattr(context, "_WATCHED_BYTES", 1 << 19)
    DATA.save(path := tmp_path / "set.mds", compression="zstd", block_bytes=block_bytes)
    lazy = mds.open(path, limits=mds.Limits(cache_bytes=cache_bytes))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in np.split(ROWS if shuffle else np.arange(4000), 200):
            lazy[rows]
    assert ["block_bytes" in str(each.message) for each in caught] == [True] * count


@pytest.mark.parametrize(("step", "expected"), [(0, [2]), (1, [2, 1])], ids=["warm", "cold"])
def test_blocks_are_announced_only_while_reads_reach_the_disk(
    tmp_path, monkeypatch, step, expected
):
    DATA.save(path := tmp_path / "set.mds")
    announced, announce, reads = [], Pages.announce, iter(np.arange(99) * step)

    def counting(self, starts, stops):
        announced.append(len(starts))
        announce(self, starts, stops)

    monkeypatch.setattr(Pages, "announce", counting)
    monkeypatch.setattr(syscalls, "disk_reads", lambda: next(reads))
    lazy = mds.open(path)
    for rows in ([3999, 0, 1], [2000, 2]):
        assert lazy[rows] == DATA[rows]
    assert announced == expected


@pytest.mark.filterwarnings("error")
def test_reading_in_order_is_not_held_against_later_random_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(context, "_WATCHED_BYTES", 1 << 19)
    DATA.save(path := tmp_path / "set.mds", compression="zstd")
    lazy = mds.open(path, limits=mds.Limits(cache_bytes=1 << 17))
    for start in range(0, 4000, 20):
        lazy[start : start + 20]
    assert lazy[[5, 3]] == DATA[[5, 3]]
