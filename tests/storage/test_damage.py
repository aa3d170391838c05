"""Damage is never returned as data, and what is intact can be recovered."""

import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from tests.support import flip, speech
from tests.support.flips import check_every_flip_and_cut, every_flip, outcomes
from tests.support.forge import saved


@pytest.mark.parametrize("name", ["smallest", "dense"])
def test_every_flip_and_cut_of_a_file(tmp_path, name):
    check_every_flip_and_cut(name, tmp_path)


def test_every_flip_and_cut_of_a_store(tmp_path):
    path = tmp_path / "set.zarr"
    good = mds.MultiDataSet(mds.Ragged.from_rows([[1, 2], [3]], np.uint8))
    good.save(path)
    for file in (each for each in path.rglob("*") if each.is_file()):
        is_root, data = file == path / "zarr.json", file.read_bytes()
        for _ in every_flip(file):
            assert not any(list(outcomes(path, good))) or is_root
        for size in reversed(range(len(data))):
            os.truncate(file, size)
            assert list(outcomes(path, good)) == [False, False]
        file.write_bytes(data)


def damage(path, pattern):
    """Flip a bit where these bytes are stored."""
    files = [path] if path.is_file() else list(path.rglob("c.*"))
    file = next(each for each in files if pattern in each.read_bytes())
    flip(file, file.read_bytes().index(pattern))


def test_errors_name_the_field_and_rows_and_other_rows_still_read(path, tiny_blocks):
    values = np.arange(1000, 1000 + 8 * 10).reshape(10, 8)
    dataset = mds.MultiDataSet({"wide": values, "other": -values})
    dataset.save(path)
    damage(path, values[6].tobytes()[:16])
    lazy = mds.open(path)
    for read in (mds.verify, mds.load, lambda _: lazy[[1, 6]], lambda _: lazy[6]):
        with pytest.raises(mds.CorruptFileError, match=r"set\.\w+: damage in field 'wide', row 6:"):
            read(path)
    assert lazy[[5, 7]] == dataset[[5, 7]]
    assert mds.load(path, fields=["other"]).features["other"][6, 0] == -1048


def test_a_merge_does_not_copy_damage(tmp_path):
    speech().save(tmp_path / "a.mds")
    damage(tmp_path / "a.mds", b"\xa3utt")
    with pytest.raises(mds.CorruptFileError, match=r"a\.mds: damage in the metadata, rows 0-11"):
        mds.merge([tmp_path / "a.mds"], out=tmp_path / "b.mds")
    assert os.listdir(tmp_path) == ["a.mds"]


@pytest.fixture
def store(tmp_path, tiny_blocks):
    speech().save(tmp_path / "set.zarr")
    return tmp_path / "set.zarr"


def edit_shape(path):
    document = json.loads(path.read_text())
    document["shape"][0] -= 1
    path.write_text(json.dumps(document))


@pytest.mark.parametrize("read", [mds.load, mds.verify, lambda path: mds.open(path)[[3, 0]]])
@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda array: flip(array / "c.3.0.0", 5), "fails its checksum"),
        (lambda array: (array / "c.3.0.0").unlink(), "is missing"),
        (lambda array: (array / "c.3.0.0").write_bytes(b""), "is empty"),
        (lambda array: shutil.copy(array / "c.2.0.0", array / "c.3.0.0"), "fails its checksum"),
        (lambda array: edit_shape(array / "zarr.json"), "was edited"),
        (shutil.rmtree, "is missing"),
    ],
)
def test_damage_to_a_store_names_the_field(store, harm, words, read):
    harm(store / "audio")
    with pytest.raises(mds.CorruptFileError, match=f"field 'audio'.* {words}"):
        read(store)


def test_an_edited_or_missing_root(store):
    root = store / "zarr.json"
    root.write_text(root.read_text().replace('"examples": 12', '"examples": 11'))
    with pytest.raises(mds.CorruptFileError, match="manifest"):
        mds.open(store)
    root.unlink()
    with pytest.raises(mds.CorruptFileError, match=r"zarr\.json is missing"):
        mds.open(store.parent)


def readable_rows(path):
    lazy, rows = mds.open(path), []
    for row in range(len(lazy)):
        try:
            lazy[row]
            rows.append(row)
        except mds.CorruptFileError:
            pass
    return rows


@given(data=st.data(), compression=st.sampled_from([None, "zstd"]))
def test_recover_saves_exactly_the_rows_that_can_be_read(tmp_path, tiny_blocks, data, compression):
    nested = mds.Ragged.from_rows([[[row] * (row % 3)] * (row % 4) for row in range(7)])
    shards = [
        speech(7, steps, first).replace(features={"nested": nested})
        for steps, first in ((2, 0), (3, 7))
    ]
    shards[0] = shards[0].replace(metadata=None)
    for number, shard in enumerate(shards):
        shard.save(tmp_path / f"in/{number}.mds", compression=compression, sync=False)
    path = tmp_path / "set.mds"
    whole = mds.merge(tmp_path / "in", out=path, compression=compression, sync=False).load()
    for offset in data.draw(
        st.sets(st.integers(64, path.read_bytes().index(b'[{"fields"') - 1), max_size=4)
    ):
        flip(path, offset)
    before, readable = path.read_bytes(), readable_rows(path)
    report = mds.recover(path, tmp_path / "out.mds", sync=False)
    assert mds.load(tmp_path / "out.mds") == whole[readable]
    assert [row for rows in report.lost for row in rows] == sorted({*range(14)} - {*readable})
    assert (report.saved, report.tail_unknown, path.read_bytes()) == (len(readable), False, before)


def test_recover_from_a_store(store, tmp_path):
    (store / "audio" / "c.3.0.0").unlink()
    (store / "id" / "zarr.json").unlink()
    report = mds.recover(store, tmp_path / "out.zarr")
    assert str(report) == "saved 11 examples, lost 1 (row 3)"
    assert mds.load(tmp_path / "out.zarr") == speech()[np.arange(12) != 3]


@pytest.fixture
def commits(tmp_path):
    """A file of three commits of 4 rows, and where each ends."""
    path, ends = tmp_path / "set.mds", []
    with mds.Writer(path) as writer:
        for first in (0, 4, 8):
            writer.append(speech()[first : first + 4])
            writer.commit()
            ends.append(path.stat().st_size)
    return path, ends


def test_recover_from_any_cut_after_the_first_commit(commits, tmp_path):
    path, ends = commits
    for size in reversed(range(ends[0], ends[2], 37)):
        os.truncate(path, size)
        kept = 8 if size >= ends[1] else 4
        report = mds.recover(path, tmp_path / "out.mds", sync=False)
        assert (report.lost, report.tail_unknown) == ((range(kept, 12),), False)
        assert mds.load(tmp_path / "out.mds") == speech()[:kept]
    os.truncate(path, ends[0] - 1)
    with pytest.raises(mds.CorruptFileError, match="no whole manifest"):
        mds.recover(path, tmp_path / "out.mds")


@pytest.mark.parametrize("where", ["trailer", "tables"])
@pytest.mark.parametrize("commit", [1, 2])
def test_recover_past_a_damaged_manifest(commits, tmp_path, commit, where):
    path, ends = commits
    tables = path.read_bytes().rindex(b'[{"fields"', 0, ends[commit])
    flip(path, tables + 5 if where == "tables" else ends[commit] - 20)
    assert mds.recover(path, tmp_path / "out.mds").lost == (range(4 * commit, 4 * commit + 4),)
    assert mds.load(tmp_path / "out.mds") == speech()[np.arange(12) // 4 != commit]


def test_recover_without_a_header_says_what_it_cannot_know(commits, tmp_path):
    path, ends = commits
    path.write_bytes(bytes(64) + path.read_bytes()[64:])
    assert str(mds.recover(path, tmp_path / "out.mds")) == "saved 12 examples, lost none"
    os.truncate(path, ends[2] - 1)
    assert (
        str(mds.recover(path, tmp_path / "out.mds")) == "saved 8 examples, lost any from row 8 on"
    )


def test_recover_is_not_misled_by_a_file_stored_as_data(tmp_path):
    inner = np.frombuffer(saved(speech()), np.uint8)[None]
    with mds.Writer(tmp_path / "set.mds") as writer:
        for _ in range(2):
            writer.append(mds.MultiDataSet(inner))
            writer.commit()
    os.truncate(tmp_path / "set.mds", (tmp_path / "set.mds").stat().st_size - 10)
    assert mds.recover(tmp_path / "set.mds", tmp_path / "out.mds").saved == 1
    assert mds.load(tmp_path / "out.mds") == mds.MultiDataSet(inner)


def test_recover_never_writes_over_its_input(path):
    speech().save(path)
    (path.parent / "alias").symlink_to(path)
    for out in (path, path.parent / "alias", path / "inside.mds"):
        with pytest.raises(mds.SchemaError, match="never changes its input"):
            mds.recover(path, out)
    if path.is_file():
        with open(path, "rb") as file, pytest.raises(mds.SchemaError, match="never changes"):
            mds.recover(file, path)
