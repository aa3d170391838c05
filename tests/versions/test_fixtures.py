"""The fixtures of format 1.2."""

import json

import pytest

import mds
from tests.support import ROOT
from tests.support.contents import contents

FOLDER = ROOT / "fixtures" / "v1_2"
VERSIONS = [
    (FOLDER / name, int(number))
    for name, number in (path.stem.split(".") for path in sorted(FOLDER.glob("*.*.json")))
]
VIEWS = sorted(FOLDER.glob("*.view"))
BROKEN = sorted(path for path in (FOLDER / "broken").iterdir() if path.suffix != ".json")


def expected(path, number=None):
    return json.loads((path.parent / f"{path.stem}{f'.{number}' * bool(number)}.json").read_bytes())


def text(value):
    return json.dumps(value, sort_keys=True)


def name_of(value):
    return getattr(value, "name", None)


def test_the_fixtures_are_found():
    assert (len(VERSIONS), len(VIEWS), len(BROKEN)) == (11, 3, 31)


@pytest.mark.parametrize(("path", "number"), [*VERSIONS, *((v, None) for v in VIEWS)], ids=name_of)
def test_a_fixture_reads_as_its_json(path, number):
    lazy = mds.open(path, version=number)
    for data in (lazy.load(), lazy[list(range(len(lazy)))]):
        assert text(contents(data)) == text(expected(path, number))
    mds.verify(path)


@pytest.mark.parametrize("name", ["edited", "pruned"])
def test_a_history_has_the_versions_that_it_kept(name):
    numbers = [number for path, number in VERSIONS if path.name == name]
    assert [each.number for each in mds.versions(FOLDER / name)] == numbers
    assert mds.open(FOLDER / name) == mds.open(FOLDER / name, version=numbers[-1])


@pytest.mark.parametrize("path", BROKEN, ids=name_of)
@pytest.mark.parametrize("read", [mds.verify, mds.load])
def test_a_broken_fixture_is_refused(path, read):
    wanted = expected(path)
    with pytest.raises(getattr(mds, wanted["error"])) as caught:
        read(path)
    assert wanted["message"] in str(caught.value).replace(str(path), "")
    assert str(FOLDER) in str(caught.value)
