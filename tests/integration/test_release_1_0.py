"""Release 1.0, taken from git: its files open here, and it says "upgrade" to what is new."""

import shutil
import subprocess
import sys

import pytest

import mds
from tests.support import ROOT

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
