"""Fuzz the `.mds` parser. It needs atheris, and is not part of CI.

    mkdir corpus && python -m tests.fuzz.fuzz_reader corpus -max_total_time=600 -max_len=8192

Checksums are repaired, so that mutations get past them. A finding is any exception that is not an
`MdsError`, a hang, a large allocation, or two ways of reading that disagree.
"""

import io
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris
import numpy as np

with atheris.instrument_imports(include=["mds"]):
    import mds
    import mds.dataset.api  # The package would import it only at first use.

from tests.support import ROOT
from tests.support.damage.forge import EditableFile, reseal

LIMITS = mds.Limits(load_bytes=1 << 22, block_bytes=1 << 22, examples=10**5)
NUMBERS = [0, 1, 2, 3, 4, 8, 63, 64, 255, 2**16, 2**31, 2**32 - 1, 2**47, 2**62, 2**63, 2**64 - 1]
VALUES = [
    *(
        None,
        True,
        False,
        -1,
        [],
        [0],
        [1],
        [2],
        [3],
        [1, 1],
        [2, 3],
        [3, 2],
        [0, 2**40],
        ["a"],
        "AA==",
    ),
    *("bool", "int8", "uint8", "int64", "float16", "bfloat16", "float64", "U1", "S8", "datetime64"),
    *({"dtype": "bool", "shape": shape} for shape in ([], [1], [3], [1, 1], [2, 3])),
    *NUMBERS,
]
STRINGS = ["text", "bytes", "U5", "S2"]
# Values that suit their key, and so get past the check of its JSON type.
BY_KEY = {
    "dtype": [*STRINGS, "uint8", "int16", "int64", "float32"],
    "shape": [[], [0], [1], [2], [4], [1, 2], [2, 0], [0, 2**16]],
    "depth": [0, 1, 2, 3, 16],
    "mask": [
        None,
        *(
            {"dtype": dtype, "shape": shape, "depth": depth}
            for dtype in ("bool", "uint8", "float64", "text")
            for shape in ([], [2])
            for depth in (0, 1, 2)
        ),
    ],
    "time_axis": [None, 1, 2],
    "pad_value": [None, "", "AA==", "YQA=", "w6k=", "/w==", "7aCA"],  # The last two are not UTF-8.
}
FEATURES = ["text", "bytes", "ragged-masks", "itemless-parts"]
SCRATCH = tempfile.TemporaryDirectory()
PATH = Path(SCRATCH.name, "case.mds")


def mutate(data, max_size, seed):
    """Half of the time, change a value in the manifest: random bytes rarely leave valid JSON."""
    random = Random(seed)
    if random.random() < 0.5:
        with suppress(Exception):
            draft = EditableFile(data)
            for _ in range(random.randint(1, 3)):
                _change(draft, random)
            return draft.build()[:max_size]
    start = random.randrange(len(data) + 1)
    piece = data[start : start + 16]
    if not piece or random.random() < 0.1:
        return atheris.Mutate(data, max_size)
    return (
        data[:start]
        + atheris.Mutate(piece, len(piece)).ljust(len(piece), b"\0")
        + data[start + 16 :]
    )


def _change(draft, random):
    if random.random() < 0.1:
        some = random.choices([*FEATURES, "unknown"], k=random.randrange(5))
        draft.schema["requires"] = random.choice([FEATURES, some, random.choice(VALUES)])
        return
    if random.random() < 0.15:  # Offsets that are only a little off pass the first checks.
        offsets = draft.run_data(random.randrange(len(draft.runs)), "<i8")
        offsets[random.randrange(len(offsets))] += random.choice([-2, -1, 1, 2])
        return
    if random.random() < 0.3:
        table = random.choice([draft.parts, draft.runs, draft.blocks])
        table[random.choice(table.dtype.names)][random.randrange(len(table))] = random.choice(
            NUMBERS
        )
        return
    number = random.randrange(len(draft.schema["fields"]))
    documents = [
        draft.schema["fields"][number],
        *(each["fields"][number] for each in draft.layouts),
    ]
    key, value = random.choice(list(random.choice(documents))), random.choice(VALUES)
    if key in BY_KEY and random.random() < 0.7:
        value = random.choice(BY_KEY[key])
        draft.schema["requires"] = FEATURES  # Or most new values would be refused at once.
    for document in random.choice([documents, [random.choice(documents)]]):
        document[key] = value


def strings(dataset):
    """As users see them, since a fingerprint covers only their bytes."""
    found = []
    for field in dataset.schema.fields:
        if field.dtype.kind in "TO":
            values = dataset.fields[field.name].values
            for _ in range(field.depth):
                values = values.values
            found.append(values.tolist())
    return found


def check(data):
    data = reseal(data)
    PATH.write_bytes(data)
    if len(data) % 4 == 0:  # It is slow, so only some cases get it.
        with suppress(mds.MdsError):
            mds.recover(PATH, io.BytesIO(), limits=LIMITS)
    try:
        loaded = mds.load(PATH, limits=LIMITS)
        fingerprint = loaded.fingerprint()
    except mds.MdsError:
        with suppress(mds.MdsError):
            lazy = mds.open(PATH, limits=LIMITS)
            strings(lazy[np.arange(min(len(lazy), 3))[::-1]])
            mds.verify(PATH, limits=LIMITS)
        return
    # It loaded, so every other way to read it must give the same set.
    rows = np.arange(len(loaded))[::-1]
    for source in (PATH, io.BytesIO(data)):
        gathered = mds.open(source, limits=LIMITS)[rows][::-1]
        assert gathered.fingerprint() == fingerprint
        assert strings(gathered) == strings(loaded)
    mds.merge([PATH], out=(copy := io.BytesIO()), limits=LIMITS)
    assert mds.load(io.BytesIO(copy.getvalue())) == loaded
    repr(loaded)


def main():
    warnings.simplefilter("ignore", RuntimeWarning)
    corpus = Path(sys.argv[1])
    for fixture in (ROOT / "fixtures").glob("v*/*.mds") if corpus.is_dir() else ():
        (corpus / f"{fixture.parent.name}-{fixture.name}").write_bytes(fixture.read_bytes())
    atheris.Setup(sys.argv, check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
