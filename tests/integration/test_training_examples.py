import os
import subprocess
import sys

import pytest

from tests.support import ROOT


# The sequence model is scored at every step, even at a digit's first column.
@pytest.mark.parametrize(("name", "least"), [("train_mnist", 0.9), ("train_sequences", 0.7)])
def test_an_example_learns(samples, name, least):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", samples / "idx" / "mnist"]
    environment = {"KERAS_BACKEND": "torch", "OMP_NUM_THREADS": "1", **os.environ}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.rpartition("held-out accuracy:")[2]) > least
