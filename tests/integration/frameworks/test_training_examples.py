"""The examples that train, on real data. `.ci/run` installs Debian's recordings and fortunes."""

import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mds
from tests.support import ROOT

RECORDINGS = Path("/usr/share/asterisk/sounds")
FORTUNES = Path("/usr/share/games/fortunes")


def start(name, *arguments):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    environment = {"KERAS_BACKEND": "torch", "OMP_NUM_THREADS": "1", **os.environ}
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment, start_new_session=True
    )


def run(name, *arguments):
    with start(name, *arguments) as process:
        lines = process.stdout.read().splitlines()
    assert process.returncode == 0
    return lines


def last_number(line):
    return float(line.split()[-1])


# The sequence model is scored at every step, even at a digit's first column.
@pytest.mark.parametrize(("name", "least"), [("train_mnist", 0.9), ("train_sequences", 0.7)])
def test_an_example_learns(samples, name, least):
    assert last_number(run(name, samples / "idx" / "mnist")[-1]) > least


def error_of_repeating_a_frame(path):
    train, test = mds.open(path).split([0.8, 0.2], group="speaker", seed=0)
    rows = mds.Normalizer.fit(train, "frames")(test).features["frames"]
    return mds.Ragged.from_rows((row[5:] - row[:-5]) ** 2 for row in rows).values.mean()


def test_speech_learns_and_goes_on_after_a_kill(tmp_path):
    kept, *steps, score = run("speech", RECORDINGS, tmp_path)
    clean, found = (int(count.replace(",", "")) for count in re.findall(r"[\d,]+", kept))
    assert 0.9 * found < clean < found == len(list(RECORDINGS.rglob("*.wav")))
    assert not [key for key in mds.open(tmp_path / "ready.mds").column("id") if "/silence/" in key]
    assert last_number(score) < error_of_repeating_a_frame(tmp_path / "ready.mds")

    (tmp_path / "checkpoint.pt").unlink()
    with start("speech", RECORDINGS, tmp_path) as process:
        before = [line.strip() for line in islice(process.stdout, 20)]
        os.killpg(process.pid, signal.SIGKILL)
    *after, resumed_score = run("speech", RECORDINGS, tmp_path)
    assert before == steps[:20]
    assert 0 < len(after) <= len(steps) - 20
    assert (after, resumed_score) == (steps[-len(after) :], score)


def test_language_learns_from_json_lines_and_parquet(tmp_path):
    files = sorted(path.with_suffix("") for path in FORTUNES.glob("*.dat"))
    prose = [text for path in files for text in path.read_text("utf-8").split("\n%\n")]
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    code = [path.read_text("utf-8") for path in modules]
    (tmp_path / "prose.jsonl").write_text("".join(f"{json.dumps({'text': t})}\n" for t in prose))
    pq.write_table(pa.table({"text": [*code, None]}), tmp_path / "code.parquet")

    first, second, *steps = run(
        "language", tmp_path / "prose.jsonl", tmp_path / "code.parquet", tmp_path / "work"
    )
    assert len(set(prose) - {""}) < len(prose) - prose.count("")
    assert first.startswith(f"prose: kept {len(set(prose) - {''}):,} of {len(prose):,} ")
    assert second.startswith(f"code: kept {len(code)} of {len(code) + 1} ")
    assert max(map(last_number, steps[-5:])) < last_number(steps[0]) - 2
