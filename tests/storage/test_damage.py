"""Damage is never returned as data, and what is intact can be recovered."""

import json
import os
import shutil
import warnings

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import mds
from tests.support import flip, quick_and_full, slow, speech
from tests.support.damage import pages
from tests.support.damage.flips import check_every_flip_and_cut, every_flip, outcomes
from tests.support.damage.forge import saved
from tests.support.damage.pages import each_page, recovered


@quick_and_full(37)
@pytest.mark.parametrize("name", ["smallest", "dense"])
def test_every_flip_and_cut_of_a_file(tmp_path, name, stride):
    check_every_flip_and_cut(name, tmp_path, stride)


@quick_and_full(97)
def test_every_flip_and_cut_of_a_store(tmp_path, stride):
    path = tmp_path / "set.zarr"
    good = mds.MultiDataSet(mds.Ragged.from_rows([[1, 2], [3]], np.uint8))
    good.save(path)
    for file in (each for each in path.rglob("*") if each.is_file()):
        is_root, data = file == path / "zarr.json", file.read_bytes()
        for _ in every_flip(file, stride):
            assert not any(list(outcomes(path, good))) or is_root
        for size in reversed(range(0, len(data), stride)):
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


@quick_and_full(401, full=37)
def test_recover_from_any_cut_after_the_first_commit(commits, tmp_path, stride):
    path, ends = commits
    for size in reversed(range(ends[0], ends[2], stride)):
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


# No single damaged page loses a set. tests/integration/test_all_damage.py tries every page.

LARGE = pages.rows(0, 1050)


@pytest.mark.parametrize("write", [pages.saved, *slow(pages.merged, pages.appended)])
def test_each_page_that_holds_a_manifest(tmp_path, write):
    ends = write(tmp_path / "set.mds")
    pages.check_pages_of_file(tmp_path / "set.mds", ends, pages.near_a_manifest)


def test_the_first_schema_is_not_the_only_one(tmp_path):
    with mds.Writer(path := tmp_path / "set.mds", sync=False) as writer:
        for first in range(0, 1200, 20):
            writer.append(pages.rows(first, 20))
            writer.commit()
    good, data = mds.load(path), path.read_bytes()
    assert data.count(b'{"requires"') == 2
    for offset in (data.index(b'{"requires"'), data.rindex(b'{"requires"')):
        flip(path, offset + 3)
        assert recovered(path, good) == set()
        flip(path, offset + 3)


def test_a_flipped_version_is_damage(tmp_path):
    LARGE.save(path := tmp_path / "set.mds")
    flip(path, 8, bit=1)
    assert recovered(path, LARGE) == set()


def test_a_spare_is_small_and_never_passes_for_the_end(tmp_path, monkeypatch):
    data = mds.MultiDataSet(np.zeros((5000, 1000), np.uint8))
    with_spare = saved(data)
    monkeypatch.setattr("mds.storage.binary.encoder.SPARE_FROM_BYTES", 10**9)
    assert 1 < len(with_spare) / len(saved(data)) < 1.005
    (tmp_path / "cut.mds").write_bytes(with_spare[: with_spare.index(b"MDSSPARE") + 8])
    with pytest.raises(mds.CorruptFileError, match="cut short"):
        mds.open(tmp_path / "cut.mds")
    assert str(mds.recover(tmp_path / "cut.mds", tmp_path / "out.mds")).endswith("lost none")


@pytest.mark.parametrize("name", ["set.mds", "set.zarr", "shards"])
def test_verify_reports_a_damaged_spare(tmp_path, name):
    path = tmp_path / name
    mds.reshard(LARGE, path, shards=2) if name == "shards" else LARGE.save(path)
    spare = {"set.zarr": path / "audio/c.00", "shards": path / ".mds-shards.json.spare.tmp"}
    flip(spare.get(name, path), path.read_bytes().index(b"MDSSPARE") if path.is_file() else 200)
    assert mds.load(path) == LARGE
    with pytest.raises(mds.CorruptFileError, match="though the data is whole"):
        mds.verify(path)


@pytest.mark.parametrize("name", ["set.zarr/zarr.json", "shards/mds-shards.json"])
def test_a_root_or_a_manifest_that_is_damaged_or_gone(tmp_path, name):
    file, good = tmp_path / name, LARGE.replace(attrs={"long": "x" * 5000})
    for data in (speech(), good):
        mds.reshard(data, file.parent, shards=3) if "shards" in name else data.save(file.parent)
    for _ in each_page(file):
        with pytest.raises(mds.CorruptFileError, match="mds recover"):
            mds.open(file.parent)
        assert recovered(file.parent, good) == set()
    for word in (b'"mds', b"1"):  # It then looks foreign, or newer.
        flip(file, offset := file.read_bytes().index(word) + len(word) - 1, bit=1)
        assert recovered(file.parent, good) == set()
        flip(file, offset, bit=1)
    file.unlink()
    with pytest.raises(mds.CorruptFileError, match=r"is missing.*mds recover"):
        mds.open(file.parent)
    assert recovered(file.parent, good) == set()


def test_other_zarr_readers_do_not_see_the_spare(tmp_path):
    mds.MultiDataSet({"x": np.zeros(200_000)}).save(tmp_path / "set.zarr")
    assert (tmp_path / "set.zarr/x/c.00").exists()
    with warnings.catch_warnings(action="error"):
        group = zarr.open_group(tmp_path / "set.zarr", mode="r")
        assert (list(group), group["x"][:].shape) == (["x"], (200_000,))


def test_a_spare_goes_with_its_set(tmp_path):
    mds.reshard(LARGE, tmp_path, shards=2)
    mds.reshard(speech(), tmp_path, shards=2)
    assert len(os.listdir(tmp_path)) == 2


def test_recover_from_a_shard_set_leaves_out_what_is_missing_swapped_or_damaged(tmp_path):
    mds.reshard(good := pages.rows(0, 50), tmp_path, shards=5)
    shards = sorted(tmp_path.glob("*/*.mds"))
    shards[0].unlink()
    shutil.copy(shards[3], shards[2])
    flip(shards[4], 100)
    assert recovered(tmp_path, good) == {*range(10), *range(20, 30), *range(40, 50)}
