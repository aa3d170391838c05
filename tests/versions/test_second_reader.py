"""The spec is enough: a reader of versions and views that shares no code with `mds` agrees."""

import random
import shutil

import numpy as np
import pytest

import mds
from spec import versions_reader
from tests.storage.test_fixtures import describe, text, to_json
from tests.support import ROOT, run_python, speech
from tests.support.contents import contents
from tests.versions.test_fixtures import BROKEN, FOLDER, VERSIONS, VIEWS, expected, name_of

READABLE = [*VERSIONS, *((view, None) for view in VIEWS if view.name != "store.view")]
PLAIN = ["v1/shards/speech", "release_1_0/shards", "release_1_1/lazy/shards"]


def read(path, version=None):
    found = versions_reader.read(path, version)
    described = to_json({key: found[key] for key in ["examples", "attrs", "metadata"]})
    return text(described | {"fields": [describe(field) for field in found["fields"]]})


def load(path, version=None):
    return text(contents(mds.load(path, version=version)))


def numbers(folder):
    return [head["number"] for head in versions_reader.versions(folder)]


@pytest.mark.parametrize(("path", "number"), READABLE, ids=name_of)
def test_it_reads_a_fixture(path, number):
    assert read(path, number) == text(expected(path, number))


@pytest.mark.parametrize("path", BROKEN, ids=name_of)
def test_it_refuses_a_broken_fixture(path):
    upgrade = expected(path)["error"] == "UnsupportedVersionError"
    with pytest.raises(ValueError, match="upgrade" if upgrade else "^(?!.*upgrade)"):
        versions_reader.read(path)


def test_it_refuses_a_view_of_a_store():
    with pytest.raises(ValueError, match="unsupported"):
        versions_reader.read(FOLDER / "store.view")


@pytest.mark.parametrize("name", PLAIN)
def test_it_reads_a_plain_shard_set_as_version_1(name):
    folder = ROOT / "fixtures" / name
    assert read(folder) == read(folder, 1) == load(folder)
    assert numbers(folder) == [1]


def test_it_finds_the_kept_versions():
    assert read(FOLDER / "pruned") == read(FOLDER / "pruned", 7)
    with pytest.raises(ValueError, match="no such version"):
        versions_reader.read(FOLDER / "pruned", 4)


def test_it_lists_versions_from_first_lines(tmp_path):
    folder = shutil.copytree(FOLDER / "pruned", tmp_path / "pruned")
    for path in folder.rglob("*.json"):
        path.write_bytes(path.read_bytes().splitlines(keepends=True)[0])
    assert numbers(folder) == [5, 6, 7]


def test_it_does_without_a_damaged_copy(tmp_path):
    folder = shutil.copytree(FOLDER / "pruned", tmp_path / "pruned")
    (folder / "mds-shards.json").write_bytes(b"{")
    assert numbers(folder) == [5, 6, 7]
    assert read(folder) == text(expected(FOLDER / "pruned", 7))


def test_it_does_not_import_mds():
    code = """
        for name in [name for name in sys.modules if name.partition(".")[0] == "mds"]:
            del sys.modules[name]
        sys.modules["mds"] = None  # Importing it now fails.
        from spec import versions_reader
        print(versions_reader.read(sys.argv[1], 1)["examples"])
        """
    assert run_python(code, FOLDER / "edited").split() == ["4"]


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_mds_on_random_histories(tmp_path, seed):
    rng, folder = random.Random(seed), tmp_path / "history"
    mds.append(folder, speech(4, 3), sync=False)
    for step in range(1, 9):
        data = mds.open(folder)
        rows = rng.sample(range(len(data)), rng.randint(1, len(data)))
        action = rng.choice(["append", "update", "select"])
        if action == "append":
            mds.append(folder, speech(3, rng.randint(2, 6), first=10 * step), sync=False)
        elif action == "update":
            ids = data.load().labels["id"][rows]
            speaker = mds.Field(np.arange(len(ids)) % 2, classes=[f"new{step}", "bo"])
            other = mds.MultiDataSet(labels={"id": ids, "speaker": speaker})
            data.update(other, on="id").commit(folder, sync=False)
        else:
            data.select(rows).trim_classes().commit(folder, sync=False)
        data, view = mds.open(folder), tmp_path / f"{step}.view"
        data = data.select(rng.choices(range(len(data)), k=4)).rename({"audio": "sound"})
        data.trim_classes().save_view(view, sync=False)
        assert read(view) == load(view)
        if step % 4 == 0:
            check_every_version(folder)
            mds.prune(folder, keep=2)
            check_every_version(folder)


def check_every_version(folder):
    assert numbers(folder) == [version.number for version in mds.versions(folder)]
    for number in [None, *numbers(folder)]:
        assert read(folder, number) == load(folder, number)
