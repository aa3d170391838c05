"""What follows for any source from its children, and merges of merges."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds.core.rows import as_array
from mds.dataset.sets import source_of
from mds.sources.base import Source
from mds.storage.layout import codecs
from tests.support import flip, speech, strategies
from tests.support.damage.interrupts import open_descriptors


class Reversed(Source):
    """A whole new kind of source."""

    def __init__(self, source):
        self._source, self.schema = source, source.schema
        self.length, self.access = source.length, source.access

    def children(self):
        return [self._source]

    def take(self, rows, keys):
        return self._source.take(self._mirrored(rows), keys)

    def lengths(self, rows, key):
        return self._source.lengths(self._mirrored(rows), key)

    def _mirrored(self, rows):
        return self.length - 1 - as_array(rows)


def reversed_set(sources):
    return mds.LazyDataSet(Reversed(source_of(mds.open(sources))), mds.Limits())


def test_a_new_source_works_everywhere(tmp_path):
    speech().save(path := tmp_path / "a.mds")
    lazy, expected = reversed_set([path, speech()]), mds.merge([speech()] * 2)[::-1]
    assert lazy.load() == pickle.loads(pickle.dumps(lazy)) == expected
    assert mds.merge([lazy], out=tmp_path / "b.mds") == expected
    assert mds.reshard(lazy, tmp_path / "shards", shards=2) == expected
    assert list(lazy.batches(5)) == list(expected.batches(5))
    assert source_of(lazy).file_names() == [str(path)]


def test_a_new_source_verifies_and_closes_its_files(tmp_path):
    speech().save(path := tmp_path / "a.mds")
    flip(path, 70)
    with reversed_set(path) as lazy:
        with pytest.raises(mds.CorruptFileError, match="audio"):
            mds.verify(lazy)
        held = open_descriptors()
    assert open_descriptors() < held


def test_a_job_spares_the_files_that_a_new_source_reads(tmp_path):
    mds.reshard(speech(), tmp_path, shards=2)
    (tmp_path / "mds-shards.json").unlink()
    lazy = reversed_set(sorted(tmp_path.glob("*/*.mds")))
    lazy.close()
    assert mds.reshard(lazy, tmp_path, shards=2) == speech()[::-1]


def test_merges_of_merges_stay_flat(tmp_path):
    mds.MultiDataSet([7]).save(path := tmp_path / "a.mds")
    one = merged = mds.open(path)
    for _ in range(1100):
        merged = mds.open([merged, one])
    assert pickle.loads(pickle.dumps(merged)).load().features[0].tolist() == [7] * 1101


@given(sets=strategies.shards(promote=True), data=st.data())
def test_a_merge_of_lazy_merges_is_that_of_loaded_ones(sets, data):
    cut = data.draw(st.integers(1, len(sets)))
    inner = [mds.open(some, promote=True) for some in (sets[:cut], sets[cut:]) if some]
    expected = mds.merge([each.load() for each in inner], promote=True)
    lazy = mds.open(inner, promote=True)
    assert mds.diff(lazy, expected) == []
    assert lazy.shuffle(0).load() == expected.shuffle(0)


def test_merging_an_opened_set_copies_blocks(tmp_path, monkeypatch):
    paths = [tmp_path / f"{steps}.mds" for steps in (3, 4, 5)]
    for path in paths:
        speech(200, int(path.stem)).save(path, compression="zstd")
    mds.merge(paths, out=tmp_path / "paths.mds", compression="zstd")
    monkeypatch.setattr(codecs, "encode", lambda *_: pytest.fail("a block was compressed again"))
    opened = mds.open([mds.open(paths[:2]), paths[2]])
    mds.merge(opened, out=tmp_path / "opened.mds", compression="zstd")
    assert (tmp_path / "opened.mds").read_bytes() == (tmp_path / "paths.mds").read_bytes()
