"""Release 1.0, taken from git, on what this release writes."""

import shutil
import subprocess
import sys

import pytest
from hypothesis import given

import mds
from tests.support import ROOT, pages, strategies

COMMIT = "2a53dfc"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Runs code under release 1.0, and returns what it prints."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", COMMIT, "mds"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)

    def run(code, path):
        prelude = f"import mds, sys; assert mds.__file__.startswith({str(folder)!r})\n"
        command = [sys.executable, "-c", f"{prelude}path = sys.argv[1]\n{code}", path]
        return subprocess.check_output(command, cwd=folder, text=True).strip()

    return run


@pytest.mark.parametrize("write", pages.FILES)
def test_it_reads_and_appends_to_a_file_with_spares(release, tmp_path, write):
    write(path := tmp_path / "set.mds")
    data = mds.load(path)
    code = """
mds.verify(path)
print(mds.load(path).fingerprint())
with mds.Writer(path, "a") as writer:
    writer.append(mds.load(path)[:3])
"""
    assert release(code, path) == data.fingerprint()
    mds.verify(path)
    assert mds.load(path) == mds.merge([data, data[:3]])


@pytest.mark.parametrize("replace", ["data.save(path)", "mds.reshard(data, path, shards=2)"])
def test_it_reads_and_replaces_a_store_and_a_shard_set(release, tmp_path, replace):
    data, path = pages.rows(0, 1050), tmp_path / "set"
    if "reshard" in replace:
        mds.reshard(data, path, shards=2)
    else:
        data.save(path := path.with_suffix(".zarr"))
    code = f"mds.verify(path); data = mds.load(path); print(data.fingerprint()); {replace}"
    assert release(code, path) == data.fingerprint()
    mds.verify(path)


REFUSED = """
def append(path):
    mds.Writer(path, "a")
for use in (mds.open, mds.verify, *[append] * path.endswith(".mds")):
    try:
        use(path)
    except mds.UnsupportedVersionError as error:
        assert "upgrade" in str(error)
    else:
        print(use.__name__, "took it")
"""


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("fixtures/v1_1/*.[mz]*[sr]")), ids=lambda path: path.name
)
def test_it_says_upgrade_for_what_is_new(release, tmp_path, path):
    assert (
        release(
            REFUSED,
            (shutil.copy if path.is_file() else shutil.copytree)(path, tmp_path / path.name),
        )
        == ""
    )
    if path.stem != "itemless-parts":  # Saved anew, that one needs nothing new.
        mds.reshard(path, tmp_path / "shards", shards=2)
        assert release(REFUSED, tmp_path / "shards") == ""


def test_it_reads_every_other_set(release, tmp_path):
    expected = {}

    @given(strategies.shards(least=2, promote=True))
    def write(sets):
        data = mds.merge(sets, promote=True)
        if not any(f.dtype.hasobject or (f.depth and f.mask) for f in data.schema.fields):
            for suffix, size in (("mds", 16), ("zarr", None)):
                name = f"{len(expected)}.{suffix}"
                mds.merge(sets, promote=True, out=tmp_path / name, block_bytes=size, sync=False)
                expected[name] = data.fingerprint()

    write()
    assert len(expected) > 10
    data = mds.merge(ROOT / "fixtures/v1_1/itemless-parts.mds", out=tmp_path / "boxes.mds")
    expected["boxes.mds"] = data.fingerprint()
    code = f"for name in {list(expected)}: print(mds.load(path + '/' + name).fingerprint())"
    assert release(code, tmp_path).split() == list(expected.values())


def test_it_reads_attrs_that_were_set_later(release, tmp_path):
    mds.MultiDataSet([1, 2]).save(path := tmp_path / "set.mds")
    with mds.Writer(path, "a") as writer:
        writer.set_attrs({"rate": 8})
    assert release("mds.verify(path); print(mds.load(path).attrs)", path) == "{'rate': 8}"
