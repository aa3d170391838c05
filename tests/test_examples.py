"""The example that needs only the core. tests/integration/ runs those that train a model."""

import subprocess
import sys

from tests.support import ROOT


def main_job(*arguments):
    command = [sys.executable, ROOT / "examples" / "main_job.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_main_job():
    printed = main_job()
    assert "all 306 examples match their 12 shards" in printed
    assert "[N, 105, 13]" in printed


def test_the_main_job_on_mnist(samples):
    printed = main_job("--mnist", samples / "idx" / "mnist")
    assert "all 10,000 examples match their 12 shards" in printed
    assert "pixel sum: 264,923,200" in printed
