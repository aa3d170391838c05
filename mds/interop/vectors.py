"""Vectors of one length, such as i-vectors, as lines of `key v1 v2 ...`."""

import re
from array import array
from collections.abc import Iterable

import numpy as np

from mds.core.arguments import checked
from mds.core.display import counted, printable
from mds.core.errors import FormatError, SchemaError, worded
from mds.dataset.sets import MultiDataSet
from mds.interop.labels import KeyedExamples, Labels
from mds.interop.lines import FLOAT32, open_lines, parse_floats
from mds.interop.paths import expand, warn_of_empty
from mds.storage.io.targets import PathLike

_DECIMAL = re.compile(r"[-+]?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?")

_KALDI = "mds.read_kaldi", "`mds import kaldi`"


@checked
def read_vectors(paths: PathLike | Iterable[PathLike], *, labels: Labels = None) -> MultiDataSet:
    """Read lines of `key v1 v2 ...` or `key [ v1 v2 ... ]` as the float32 feature `vector`.

    Each example's metadata is `{"key": key}`.

    Args:
        paths: A file, a glob, a folder, or a list of them.
        labels: Where `label` gets its classes: a file of `key class` lines, a mapping from key
            to class, or `"filename"` when there is one file for each class.
    """
    files = expand(paths, in_folder="*")
    examples, values = KeyedExamples(labels, files), array("f")
    width, first = 0, ""
    for path in files:
        before = len(values)
        with open_lines(path) as lines:
            for line in filter(None, map(str.strip, lines)):
                key, vector = _parse(line)
                if not width:
                    _require_key(key, line)
                    width, first = len(vector), f"{key!r:.80} in {printable(path.name)}"
                elif len(vector) != width:
                    raise SchemaError(
                        f"{key!r:.80} has {counted(len(vector), 'value')}, but {first} has {width}",
                        worded(
                            "mend the line that is cut short, remove any header, or read vectors "
                            "of unequal length with {}",
                            *_KALDI,
                        ),
                    )
                examples.add(key, path)
                values += vector
        if len(values) == before:
            warn_of_empty(path)
    vectors = np.frombuffer(values, FLOAT32).reshape(-1 if width else 0, width)
    return examples.with_feature("vector", vectors)


def _parse(line: str) -> tuple[str, "array[float]"]:
    key = line.split(maxsplit=1)[0]
    numbers = line[len(key) :].lstrip()
    if numbers.startswith("["):
        if not numbers.endswith("]"):
            raise FormatError(
                f"the vector {key!r:.80} has no closing bracket",
                worded("mend the line if it is cut short, or read matrices with {}", *_KALDI),
            )
        numbers = numbers[1:-1]
    if not (vector := parse_floats(numbers)):
        raise FormatError(
            f"expected `key v1 v2 ...`, found {line!r:.60}",
            "separate the key and its values with spaces",
        )
    return key, vector


def _require_key(key: str, line: str) -> None:
    """Refuse a file with no keys, in which each vector's first value would pass for its key."""
    if _DECIMAL.fullmatch(key) and not line.endswith("]"):
        raise FormatError(
            f"it starts with the number {key:.40}, where a key belongs",
            "start each line with a key, or if this is one, put the values in [ brackets ]",
        )
