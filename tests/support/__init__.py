"""What several test modules share."""

import subprocess
import sys
import textwrap
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import mds

ROOT = Path(__file__).parents[2]
WINDOWS = sys.platform == "win32"


def posix_only(needs):
    return pytest.mark.skipif(WINDOWS, reason=f"needs {needs}")


def speech(rows=12, steps=5, first=0):
    """A small set with one of everything. Its `id` label numbers the rows from `first`."""
    ids = np.arange(first, first + rows)
    random = np.random.RandomState(first)
    return mds.MultiDataSet(
        features={
            "audio": mds.Field(
                random.rand(rows, steps, 3).astype(np.float32),
                mask=np.arange(steps) <= (ids % steps)[:, None],
                time_axis=1,
            ),
            "tokens": mds.Ragged.from_rows([np.arange(i % 4) + i for i in ids], np.int32),
        },
        labels={"id": ids, "speaker": mds.Field(ids % 3, classes=["ann", "bo", "cy"])},
        metadata=[{"utt": f"u{i}"} for i in ids],
        attrs={"rate": 16000},
    )


def numbered(rows):
    return mds.MultiDataSet(labels={"id": np.arange(rows)})


def ids(sets):
    """The `id` label of each set, in memory or lazy."""
    return [each.labels["id"][:].tolist() for each in sets]


def text(*values):
    return np.array(values, np.dtypes.StringDType())


def python_command(code, *arguments):
    prelude = f"import sys; sys.path.insert(0, {str(ROOT)!r})\nimport mds, numpy as np\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]


def run_python(code, *arguments, **options):
    """Run code in a new process, with `mds`, `np` and `sys` imported, and return what it prints."""
    done = subprocess.run(python_command(code, *arguments), capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


@contextmanager
def peak_bytes():
    """Afterwards, the yielded function gives the most memory that the block held."""
    peak = 0
    tracemalloc.start()
    try:
        yield lambda: peak
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()


def slow(*values):
    """These values of a parameter run only with --thorough."""
    return [pytest.param(value, marks=pytest.mark.sweep) for value in values]


def quick_and_full(quick, full=1):
    """Run a sweep at every `quick`-th case, and with --thorough also at every `full`-th."""
    return pytest.mark.parametrize("stride", [quick, *slow(full)])


def sampled(cases, every):
    """Parameters of which plain `pytest` runs one in `every`, and `--thorough` all."""
    return [
        pytest.param(case, marks=[pytest.mark.sweep] * bool(number % every))
        for number, case in enumerate(cases)
    ]
