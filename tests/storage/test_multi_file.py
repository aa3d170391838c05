"""Scattered rows of many files, read through one index and one map."""

import gc
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds.dataset.sets import in_memory, source_of
from mds.sources.base import Access
from mds.sources.memory import read_batch
from mds.storage.io import maps
from mds.storage.io.readers import close_files_in
from mds.storage.read.context import BlockCache
from tests.support import flip, run_python, speech
from tests.support.damage.forge import EditableFile
from tests.support.strategies import compressions, shards

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fixed maps")

ROWS = np.arange(12)[::-1]


@pytest.fixture
def folder(tmp_path):
    for number in range(3):
        speech(12)[4 * number : 4 * number + 4].save(tmp_path / f"{number}.mds", sync=False)
    return tmp_path


def mapped_files(folder):
    gc.collect()
    return Path("/proc/self/maps").read_text().count(str(folder))


@pytest.mark.sweep
@given(shards(least=3, most=5, promote=True), st.sampled_from([0, 1 << 28]), st.data())
def test_it_reads_as_the_merge(tiny_blocks, sets, cache_bytes, data):
    with tempfile.TemporaryDirectory() as name:
        paths = [Path(name, f"{number}.mds") for number in range(len(sets))]
        for dataset, path in zip(sets, paths, strict=True):
            dataset.save(path, compression=data.draw(compressions), sync=False)
        mds.merge(paths[:2], out=paths[1], promote=True, sync=False)
        fields = data.draw(
            st.none() | st.sets(st.sampled_from([*sets[0].schema] or [""]), min_size=1)
        )
        options = {"promote": True, "fields": fields and sorted(fields - {""})}
        lazy = mds.open(paths[1:], limits=mds.Limits(cache_bytes=cache_bytes), **options)
        expected = mds.load([mds.merge(sets[:2], promote=True), *sets[2:]], **options)
        with mock.patch("mds.sources.merging._MANY_FILES", 2):
            for rows in (slice(None), slice(1, -1), slice(len(lazy) // 2, None)):
                assert lazy[rows] == expected[rows]
            assert (lazy.load(), lazy.padded()) == (expected, expected.padded())
        if len(files := source_of(lazy).inputs()) > 1:
            multi_file = files[0].combined(files, lazy.schema, mapped=True)
            for _ in range(3):
                rows = np.array(data.draw(st.lists(st.integers(0, len(lazy) - 1), min_size=1)))
                assert (
                    in_memory(read_batch(multi_file, rows, pad=False))
                    == lazy[rows]
                    == expected[rows]
                )
                assert in_memory(read_batch(multi_file, rows, pad=True)) == expected[rows].padded()


@pytest.mark.sweep
def test_no_file_is_opened_again_under_a_low_limit(tmp_path):
    mds.reshard(speech(600), tmp_path, shards=300, sync=False)
    code = """
        import resource
        from mds.storage.io import syscalls
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        lazy, rows = mds.open(sys.argv[1]), np.random.RandomState(0).permutation(600)
        first, _ = lazy[rows], lazy[rows]
        syscalls.open_to_read = None
        print(lazy[rows] == first, first.labels["id"].tolist() == rows.tolist())
    """
    assert run_python(code, tmp_path) == "True True"


def test_damage_names_its_own_file_and_rows(folder):
    flip(folder / "1.mds", 70)
    lazy = mds.open(folder)
    for _ in range(3):
        assert lazy[[0, 9, 1, 8]] == speech(12)[[0, 9, 1, 8]]
        with pytest.raises(mds.CorruptFileError, match=r"1\.mds: damage in field 'audio', rows 0"):
            lazy[ROWS]
    with pytest.raises(mds.CorruptFileError, match=r"1\.mds: damage in field 'audio', rows 0"):
        mds.merge(folder, out=folder / "out/all.mds")


@pytest.mark.parametrize("pattern", ["0.mds", "*.mds"])
@pytest.mark.parametrize("is_closed", [False, True])
def test_a_file_that_is_rewritten_in_place_is_noticed(folder, monkeypatch, pattern, is_closed):
    monkeypatch.setattr("mds.storage.read.stored._CHECK_SECONDS", 0)
    lazy, path = mds.open(folder / pattern), folder / "0.mds"
    rows = np.arange(len(lazy))[::-1]
    before, content = [lazy[rows] for _ in range(3)][-1], path.read_bytes()
    if is_closed:  # As when too many files are open. A map of several outlives their descriptors.
        close_files_in(str(folder))
    os.utime(path, (1, 1))
    assert lazy[rows] == before
    flip(path, 70)
    with pytest.raises(mds.CorruptFileError):
        lazy[rows]
    path.write_bytes(content[:-9] + bytes(9))
    for _ in range(2):
        with pytest.raises(mds.SourceChangedError, match=r"0\.mds"):
            lazy[rows]


@pytest.mark.parametrize("pattern", ["0.mds", "*.mds"])
def test_an_append_or_a_save_over_the_name_does_not_disturb_a_reader(folder, monkeypatch, pattern):
    monkeypatch.setattr("mds.storage.read.stored._CHECK_SECONDS", 0)
    lazy = mds.open(folder / pattern)
    rows = np.arange(len(lazy))[::-1]
    before = [lazy[rows] for _ in range(3)][-1]
    with mds.Writer(folder / "0.mds", "a") as writer:
        writer.append(speech(2))
    assert lazy[rows] == before
    speech(1).save(folder / "0.mds")
    assert lazy[rows] == before


def test_a_missing_shard_fails_only_its_own_rows(shard_set):
    lazy = mds.open(shard_set)
    max(shard_set.glob("*/*.mds")).unlink()
    for _ in range(4):
        assert lazy[[5, 0]] == speech(12)[[5, 0]]
    with pytest.raises(FileNotFoundError, match="this shard is missing"):
        lazy[ROWS]


def test_a_file_that_was_replaced_is_never_mixed_in(folder):
    lazy = mds.open(folder)
    lazy[[0, 4]], lazy[[0, 4]], lazy.close()
    speech(4, first=50).save(folder / "2.mds")
    for _ in range(4):
        assert lazy[[0, 4]] == speech(12)[[0, 4]]
    with pytest.raises(mds.SourceChangedError):
        lazy[ROWS]


def test_closing_or_dropping_the_set_frees_the_map(folder):
    lazy = mds.open(folder)
    for end in (lazy.close, lambda: None):
        assert lazy[ROWS] == lazy[ROWS] == speech(12)[ROWS]
        assert mapped_files(folder) >= 6  # Each file alone, and all combined.
        end()
        assert (mapped_files(folder) == 0) == (end == lazy.close)
    del lazy
    assert mapped_files(folder) == 0


def test_past_the_bound_on_maps_files_are_read_apart(folder, monkeypatch):
    monkeypatch.setattr(maps, "_MAX_MAPS", 2)
    lazy = mds.open(folder)
    assert lazy[ROWS] == lazy[ROWS] == speech(12)[ROWS]
    assert mapped_files(folder) == 3


def test_any_refusal_of_an_index_names_its_file(folder):
    speech(400).save(folder / "1.mds")
    with pytest.raises(mds.LimitError, match=r"1\.mds: the size of a block"):
        mds.open(folder, limits=mds.Limits(block_bytes=2000))
    draft = EditableFile((folder / "2.mds").read_bytes())
    draft.blocks["codec"] = 9
    (folder / "2.mds").write_bytes(draft.build())
    with pytest.raises(mds.UnsupportedVersionError, match=r"2\.mds: it uses codec 9"):
        mds.open(folder)


def test_each_file_is_held_to_its_own_limits(folder, shard_set):
    speech(400).save(large := folder / "large.mds")
    strict, out = mds.Limits(block_bytes=2000), folder / "out.mds"
    sets = [mds.open(folder / "0.mds", limits=strict), mds.open(large)]
    assert mds.merge(sets, out=out) == mds.merge([speech(12)[:4], speech(400)])
    mds.reshard(speech(800), shard_set, shards=2, sync=False)
    with pytest.raises(mds.LimitError, match="the size of a block"):
        mds.merge([large, mds.open(shard_set, limits=strict)], out=out)


def test_a_large_raw_file_stays_mapped_beside_a_compressed_one(tmp_path, monkeypatch):
    data = mds.MultiDataSet(np.arange(2000.0).repeat(100).reshape(-1, 100))
    data[:1990].save(tmp_path / "0.mds")
    data[1990:].save(tmp_path / "1.mds", compression="zstd")
    lazy = mds.open(tmp_path, limits=mds.Limits(cache_bytes=1 << 17))
    rows = np.arange(2000)[::-50]
    assert lazy[rows] == data[rows]
    monkeypatch.setattr(BlockCache, "put", None)
    assert lazy[rows] == data[rows]


def test_a_column_of_many_files_is_read_under_one_index_and_names_a_damaged_one(tmp_path):
    lazy = mds.reshard(speech(40), tmp_path, shards=20, sync=False)
    assert lazy.column("id").tolist() == list(range(40))
    assert not any("arrays" in vars(leaf.opened()) for leaf in source_of(lazy).leaves())
    lazy.close()
    (shard,) = tmp_path.glob("*/00007.mds")
    flip(shard, shard.read_bytes().index(np.array([14, 15]).tobytes()))
    with pytest.raises(mds.CorruptFileError, match=r"00007\.mds: damage in field 'id'"):
        mds.open(tmp_path).column("id")


CODES = st.sampled_from([-100, -1, 0, 1, 2, 9])


@given(st.lists(st.lists(CODES, min_size=4, max_size=4), min_size=2, max_size=4), st.data())
def test_files_with_their_own_classes_read_as_their_merge(codes, data):
    def shard(own):
        options = {"classes": data.draw(st.permutations("abcde"))[:3], "pad_value": 9}
        own = np.array(own, np.int8)
        fields = {"dense": own.reshape(2, 2), "ragged": mds.Ragged(own, [0, 1, 4])}
        return mds.MultiDataSet({name: mds.Field(v, **options) for name, v in fields.items()})

    sets = list(map(shard, codes))
    expected, rows = mds.merge(sets), np.array(data.draw(st.permutations(range(2 * len(sets)))))
    with tempfile.TemporaryDirectory() as folder, mock.patch("mds.sources.merging._MANY_FILES", 2):
        for number, each in enumerate(sets):
            each.save(f"{folder}/{number}.mds", sync=False)
        lazy = mds.open(folder)
        assert lazy[rows] == expected[rows]
        with mock.patch("mds.core.merge.rows.Conversion.recoded", None):
            assert (lazy[rows], lazy[1:]) == (expected[rows], expected[1:])
            assert lazy.select(rows).padded() == expected[rows].padded()
            assert list(mds.Feed(lazy, 9, crop={"ragged": 2})) == list(
                mds.Feed(expected, 9, crop={"ragged": 2})
            )
        lazy.close()


@given(st.lists(st.sampled_from(["raw", "zstd", "memory", "zarr"]), max_size=4), st.data())
def test_files_keep_their_one_reader_beside_any_other_input(kinds, data):
    kinds = data.draw(st.permutations(["raw", "raw", *kinds]))
    whole, inputs = speech(3 * len(kinds)), []
    with tempfile.TemporaryDirectory() as folder:
        for number, kind in enumerate(kinds):
            inputs.append(part := whole[3 * number : 3 * number + 3])
            if kind != "memory":
                inputs[-1] = f"{folder}/{number}.{'zarr' if kind == 'zarr' else 'mds'}"
                part.save(inputs[-1], compression="zstd" if kind == "zstd" else None, sync=False)
        lazy, rows = mds.open(inputs), np.array(data.draw(st.permutations(range(len(whole)))))
        assert lazy[rows] == whole[rows]
        raw = [each for each in source_of(lazy).inputs() if each.access == Access.MAP]
        for each in raw:
            each.take = None
        assert (lazy[rows], lazy.select(rows).padded()) == (whole[rows], whole[rows].padded())
        lazy.close()


def test_files_keep_their_one_reader_beside_longer_rows_in_memory(tmp_path):
    sets = [mds.MultiDataSet(mds.Field(np.full((2, n), n), time_axis=1)) for n in (2, 3, 4)]
    for number in range(2):
        sets[number].save(tmp_path / f"{number}.mds", sync=False)
    lazy, rows = mds.open([tmp_path, sets[2]]), np.arange(6)[::-1]
    assert lazy[rows] == mds.merge(sets)[rows]
    with mock.patch("mds.storage.binary.files.BinaryFile.take", None):
        assert lazy[rows] == mds.merge(sets)[rows]
