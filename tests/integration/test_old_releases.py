"""Releases 1.0 and 1.1, from git: their files open here, and they say "upgrade" to new ones."""

import shutil
import subprocess
import sys

import pytest

import mds
from tests.support import ROOT
from tests.support.shards import files

COMMITS = {"1.0": "2a53dfc", "1.1": "f8c6d28"}


@pytest.fixture(scope="module", params=COMMITS)
def release(request, tmp_path_factory):
    """Runs code under an old release, and returns what it prints."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", COMMITS[request.param], "mds"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)

    def run(code, path):
        prelude = f"import mds, sys; assert mds.__file__.startswith({str(folder)!r})\n"
        command = [sys.executable, "-c", f"{prelude}path = sys.argv[1]\n{code}", path]
        return subprocess.check_output(command, cwd=folder, text=True).strip()

    return run


def test_what_it_writes_opens_here(release, tmp_path):
    code = """
import numpy as np
tokens = mds.Ragged.from_rows([np.arange(n % 9) for n in range(1050)])
data = mds.MultiDataSet([np.random.rand(1050, 150), tokens], metadata=list(range(1050)))
data.save(f"{path}/set.mds")
data.save(f"{path}/set.zarr", compression="lz4")
mds.reshard(data, f"{path}/shards", shards=2, compression="zstd")
for rows in (data[:1000], data[1000:]):
    with mds.Writer(f"{path}/appended.mds", "a") as writer:
        writer.append(rows)
print(data.fingerprint())
"""
    fingerprint = release(code, tmp_path)
    for name in ("set.mds", "set.zarr", "shards", "appended.mds"):
        mds.verify(tmp_path / name)
        assert mds.load(tmp_path / name).fingerprint() == fingerprint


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


@pytest.mark.parametrize("release", ["1.0"], indirect=True)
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


def test_it_says_upgrade_to_a_history_and_a_view_and_changes_nothing(release, tmp_path):
    code = """
corpus = f"{path}/corpus"
uses = [
    lambda: mds.open(corpus),
    lambda: mds.open(f"{corpus}/*/*.mds"),
    lambda: mds.reshard(mds.MultiDataSet([1]), corpus, shards=1),
    lambda: mds.open(f"{path}/test.view"),
    lambda: mds.Writer(f"{path}/test.view", "a"),
]
if mds.__version__ >= "1.1":  # 1.0 recovers no shard set.
    uses.append(lambda: mds.recover(corpus, f"{path}/out.mds"))
for number, use in enumerate(uses):
    try:
        use()
        print(number, "took it")
    except mds.UnsupportedVersionError as error:
        assert "upgrade" in str(error)
"""
    make = """
import numpy as np
mds.reshard(mds.MultiDataSet(np.ones((99, 9999))), f"{path}/corpus", shards=2)
"""
    release(make, tmp_path)
    corpus = mds.append(tmp_path / "corpus", mds.open(tmp_path / "corpus")[:1])
    corpus.select([0]).save_view(tmp_path / "test.view")
    before = files(tmp_path)
    assert release(code, tmp_path) == ""
    assert files(tmp_path) == before
    assert [each.rows for each in mds.versions(tmp_path / "corpus")] == [99, 100]
