"""The long forms of the tests that break into a job, or race two of them."""

import os
import subprocess
import sys

from mds.storage.io import syscalls
from tests.support import ROOT
from tests.support.damage.rivals import check_every_reshard_race, check_every_zarr_race


def test_an_interrupt_at_every_line():
    command = [sys.executable, "-m", "pytest", "-q", "tests/storage/test_interrupts.py"]
    command += ["--thorough", "-m", "sweep"]
    environment = os.environ | {"MDS_EVERY_LINE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_every_race_in_memory(tmp_path):
    check_every_reshard_race(f"memory://{tmp_path.name}/set", {})


def test_every_race_on_a_local_disk(tmp_path):
    check_every_reshard_race(tmp_path, {}, stride=3)


def test_every_race_on_a_disk_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(syscalls, "try_lock", lambda descriptor: syscalls.Locking.UNSUPPORTED)
    check_every_reshard_race(tmp_path, {})


def test_races_on_s3(bucket):
    check_every_reshard_race(bucket.url, {"storage_options": bucket.options}, stride=13)


def test_every_race_of_two_zarr_saves(tmp_path, bucket):
    check_every_zarr_race(f"memory://{tmp_path.name}", {})
    check_every_zarr_race(bucket.url, {"storage_options": bucket.options}, stride=23)
