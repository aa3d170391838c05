"""Release 1.0, taken from git, on what this release writes."""

import subprocess
import sys

import pytest

import mds
from tests.support import ROOT, pages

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
