"""A feed under real trainers, in two processes, with no setting of ranks or samplers."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import mds
from tests.support import ROOT


@pytest.fixture
def run(tmp_path):
    random = np.random.RandomState(0)
    frames = [random.rand(n, 3).astype(np.float32) for n in random.randint(1, 12, 46)]
    mds.MultiDataSet({"x": mds.Ragged.from_rows(frames)}, {"id": np.arange(46)}).save(
        tmp_path / "set.mds"
    )

    def start(script, name, rank, size, log):
        settings = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        settings |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
        command = [
            sys.executable,
            "-m",
            f"tests.integration.frameworks.trainers.{script}",
            tmp_path,
            name,
            rank,
        ]
        environment = os.environ | settings | {"OMP_NUM_THREADS": "1"}
        return subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )

    def run(script, name="whole", code=0, size=2):
        with open(tmp_path / "log", "w") as log:
            ranks = [start(script, name, str(rank), str(size), log) for rank in range(size)]
        try:
            codes = [each.wait(600) for each in ranks]
        finally:
            for each in ranks:  # With the workers that a killed rank has left.
                with suppress(ProcessLookupError):
                    os.killpg(each.pid, signal.SIGKILL)
        assert codes == [code] * size, (tmp_path / "log").read_text()[-6000:]

    return run


def test_a_killed_run_resumes_to_the_same_losses(run, tmp_path):
    run("plain")
    run("plain", "killed", -signal.SIGKILL)
    run("plain", "resumed")
    for rank in "01":
        whole, resumed = (
            json.loads((tmp_path / f"{name}-{rank}.json").read_text())
            for name in ("whole", "resumed")
        )
        assert len(whole) > 12
        assert resumed == whole


def test_lightning(run):
    run("lightning_")


def test_accelerate_and_the_trainer(run):
    run("hugging_face")


def test_the_trainer_on_other_numbers_of_processes(run, tmp_path):
    for stage, size in [("first", 1), ("second", 2), ("last", 1)]:
        run("hugging_face_devices", stage, size=size)
    for plan in ("plain", "blocks", "budget"):
        seen = [each for p in tmp_path.glob(f"seen-{plan}-*") for each in json.loads(p.read_text())]
        for epoch in range(2):
            rows = [row for own, batch in seen if own == epoch for row in batch]
            assert sorted(rows) == list(range(46)), (plan, epoch)


def test_lightning_on_other_devices(run):
    for phase, size in [("first", 1), ("second", 2), ("last", 1)]:
        run("lightning_devices", phase, size=size)


def test_keras(run):
    run("keras_")
