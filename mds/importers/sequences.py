"""Labelled sequences of words, as lines of `label<TAB>words`."""

import re
from array import array
from pathlib import Path
from typing import Annotated

import numpy as np

from mds.base.arguments import OWN_CHECK, checked
from mds.base.errors import FormatError
from mds.base.progress import Progress
from mds.core.display import printable
from mds.core.dtypes import Ints
from mds.core.field import Field
from mds.core.ragged import nest
from mds.dataset.sets import MultiDataSet
from mds.importers.labels import Name, class_codes
from mds.importers.layouts import SWAP_COLUMNS, LabelledLines
from mds.importers.lines import is_number, open_lines
from mds.importers.metering import CallMeter, file_meter
from mds.importers.paths import local_path
from mds.importers.vocabulary import Vocabulary, Words, vocabulary_file
from mds.storage.io.targets import PathLike

_MOST_DIGITS = 15  # A float holds these exactly.
# As programs print numbers. Any other spelling, such as 01 or 1E2, may be a code.
_PLAIN_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]*)(\.[0-9]*)?([eE][-+][0-9]+)?")


@checked
def read_sequences(
    path: PathLike,
    vocabulary: Annotated[Words, OWN_CHECK] = None,
    *,
    nested: bool = False,
    unknown: str | int = "error",
    strict: bool = True,
    progress: Progress | None = None,
) -> MultiDataSet:
    """Read lines of `label<TAB>words` as the ragged feature `tokens` and the label `label`.

    The vocabulary is kept as the `classes` of `tokens`. Integer labels keep their values, and
    names become `classes`.

    Args:
        vocabulary: A file with a word a line (the first has id 0), a mapping from word to id, or
            a list of words. By default, the words of the data in order of first appearance.
        nested: Blank lines end an example, which is then a sequence of labelled lines.
        unknown: For a word that is not in the vocabulary: raise an `"error"`; `"drop"` it, with
            one warning for the file; or use this word of the vocabulary in its place.
        strict: Refuse a file that seems to have a header, or the words before the label.
        progress: Called with the bytes of the files that are read, and their bytes in all.
    """
    path = local_path(path)
    with file_meter(progress, [vocabulary_file(vocabulary), path]) as meter:
        return _read(path, Vocabulary(vocabulary, unknown, meter), nested, strict, meter)


def _read(
    path: Path, known: Vocabulary, nested: bool, strict: bool, meter: CallMeter
) -> MultiDataSet:
    labels, layout = _Labels(), LabelledLines()
    tokens, line_offsets, example_starts = array("i"), array("q", [0]), array("q")
    after_blank = True
    with open_lines(path, meter) as lines:
        for line in lines:
            if not line.strip():
                after_blank = True
                continue
            if after_blank:
                example_starts.append(len(line_offsets) - 1)
                after_blank = False
            label, words = _parse(line)
            layout.add(label, words)
            try:
                labels.add(label)
            except FormatError:
                if not layout.seem_reversed():
                    raise
                raise FormatError("the words seem to come before the label", SWAP_COLUMNS) from None
            tokens.extend(known.encode(words))
            line_offsets.append(len(tokens))
    if strict:
        layout.check(printable(str(path)))
    known.warn_of_dropped(printable(str(path)))
    example_starts.append(len(line_offsets) - 1)
    outer = [np.frombuffer(example_starts, np.int64)] if nested else []
    levels = [*outer, np.frombuffer(line_offsets, np.int64)]
    return MultiDataSet(
        {"tokens": Field(nest(levels, np.frombuffer(tokens, np.int32)), classes=known.words)},
        {"label": labels.field(outer)},
    )


def _parse(line: str) -> tuple[str, list[str]]:
    label, tab, words = line.partition("\t")
    if not tab or not label.strip() or "\t" in words.strip():
        raise FormatError(
            f"expected `label<TAB>words`, found {line.rstrip()!r:.60}",
            "put one TAB after the label, and spaces between the words",
        )
    return label.strip(), words.split()


def _parse_label(label: str) -> Name:
    if label[0] == label[-1] == '"':
        raise FormatError(
            f"the label {label:.40} is quoted, so the words may be too", "save it without quotes"
        )
    if not is_number(label) or label.isalpha():
        return label
    if not (float(label).is_integer() and abs(float(label)) < 10**_MOST_DIGITS):
        raise FormatError(
            f"the label {label:.40} is not an integer of at most {_MOST_DIGITS} digits",
            "write it as one, or as a name",
        )
    return int(float(label))


class _Labels:
    """Integers or names, but never both: a header would turn every integer into a name."""

    def __init__(self) -> None:
        self._distinct: list[Name] = []
        self._position_of: dict[str, int] = {}
        self._spelling_of: dict[Name, str] = {}
        self._positions = array("i")

    def add(self, text: str) -> None:
        if text not in self._position_of:
            self._position_of[text] = len(self._distinct)
            self._distinct.append(label := _parse_label(text))
            if type(label) is not type(first := self._distinct[0]):
                raise FormatError(
                    f"the label is {label!r:.40}, but the first is {first!r:.40}",
                    "make the labels all integers or all names, and remove any header",
                )
            earlier = self._spelling_of.setdefault(label, text)
            if earlier != text and not all(map(_PLAIN_NUMBER.fullmatch, (earlier, text))):
                raise FormatError(
                    f"the labels {earlier:.40} and {text:.40} would both be the integer {label}",
                    "write them alike, or if they differ, put a letter before every label",
                )
        self._positions.append(self._position_of[text])

    def field(self, levels: list[Ints]) -> Field:
        codes = class_codes(label for label in self._distinct if isinstance(label, str))
        values = np.array([codes.get(label, label) for label in self._distinct], np.int64)
        labels = values[np.frombuffer(self._positions, np.int32)]
        return Field(nest(levels, labels), classes=list(codes) or None)
