"""Labelled sequences of words, as lines of `label<TAB>words`."""

import os
import re
from array import array
from collections.abc import Mapping, Sequence, Set
from typing import Annotated, TypeAlias, Unpack

import numpy as np

from mds.base.arguments import OWN_CHECK, check
from mds.base.errors import FormatError, LimitError, SchemaError, warn
from mds.base.progress import Meter, Progress
from mds.core.display import counted, printable
from mds.core.dtypes import Ints
from mds.core.ragged import nest
from mds.dataset.sets import LazyDataSet, MultiDataSet
from mds.importers.headers import SWAP_COLUMNS, LabelledLines
from mds.importers.lines import ASCII_SPACES, is_number, open_lines, split_at_ascii_spaces
from mds.importers.pipeline import Import, Name, Parts, reader
from mds.storage.io.locations import Location
from mds.storage.io.targets import PathLike
from mds.storage.save import SaveOptions

Words: TypeAlias = PathLike | Mapping[str, int] | Sequence[Name] | None

_MOST_UNUSED_IDS = 1_000_000
_DROPPED_SHOWN = 5
_MOST_DIGITS = 15  # A float holds these exactly.
# Numbers as programs print them. Any other spelling, such as 01 or 1E2, may be a code.
_PLAIN_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]*)(\.[0-9]*)?([eE][-+][0-9]+)?")


@reader
def read_sequences(
    path: PathLike,
    vocabulary: Annotated[Words, OWN_CHECK] = None,
    *,
    nested: bool = False,
    unknown: str | int = "error",
    strict: bool = True,
    out: PathLike | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet | LazyDataSet:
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
        out: Stream to this path or URL, with the options of `save`, and return it opened.
        progress: Called with the bytes of the files that are read, and their bytes in all.
    """
    job = Import(out, saving, progress)
    return job.run(_parts(job, job.file(path), vocabulary, nested, unknown, strict))


def _parts(
    job: Import, file: Location, words: Words, nested: bool, unknown: Name, strict: bool
) -> Parts:
    vocabulary, labels, layout = _Vocabulary(job, words, unknown), _Labels(job), LabelledLines()
    job.set_classes("tokens", vocabulary.codes)
    held, after_blank = _Lines(nested), True
    with open_lines(file, job.meter) as lines:
        for line in lines:
            if not line.strip():
                after_blank = True
                continue
            starts_example, after_blank = after_blank or not nested, False
            if starts_example and held.nbytes >= job.part_bytes:
                yield held.to_part(labels.take())
                held = _Lines(nested)
            label, line_words = _parse(line)
            layout.add(label, line_words)
            try:
                labels.add(label)
            except FormatError:
                if not layout.seem_reversed():
                    raise
                raise FormatError("the words seem to come before the label", SWAP_COLUMNS) from None
            held.add(vocabulary.encode(line_words), starts_example)
    if strict:
        layout.check(printable(file.name))
    vocabulary.warn_of_dropped(printable(file.name))
    yield held.to_part(labels.take())


class _Lines:
    """The tokens of the lines of one part."""

    def __init__(self, nested: bool) -> None:
        self._nested, self.nbytes = nested, 0
        self._tokens, self._offsets, self._example_starts = array("i"), array("q", [0]), array("q")

    def add(self, tokens: list[int], starts_example: bool) -> None:
        if self._nested and starts_example:
            self._example_starts.append(len(self._offsets) - 1)
        self._tokens.extend(tokens)
        self._offsets.append(len(self._tokens))
        self.nbytes += 4 * len(tokens) + 16  # A line also has an offset and a label.

    def to_part(self, labels: Ints) -> MultiDataSet:
        self._example_starts.append(len(self._offsets) - 1)
        outer = [np.frombuffer(self._example_starts, np.int64)] if self._nested else []
        levels = [*outer, np.frombuffer(self._offsets, np.int64)]
        tokens = nest(levels, np.frombuffer(self._tokens, np.int32))
        return MultiDataSet({"tokens": tokens}, {"label": nest(outer, labels)})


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

    def __init__(self, job: Import) -> None:
        self._job, self._spelling_of = job, dict[Name, str]()
        self._start_part()

    def _start_part(self) -> None:
        self._distinct: list[Name] = []
        self._position_of: dict[str, int] = {}
        self._positions = array("i")

    def add(self, text: str) -> None:
        if text not in self._position_of:
            self._position_of[text] = len(self._distinct)
            self._distinct.append(label := _parse_label(text))
            if type(label) is not type(first := next(iter(self._spelling_of), label)):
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

    def take(self) -> Ints:
        """The value or the code of each label since the last call."""
        if any(isinstance(label, str) for label in self._distinct):
            values = self._job.codes_of("label", self._distinct)
        else:
            values = np.array(self._distinct, np.int64)
        labels = values[np.frombuffer(self._positions, np.int32)]
        self._start_part()
        return labels


class _Vocabulary:
    """From words to codes. It grows with the data, unless the caller gave one."""

    def __init__(self, job: Import, words: Words, unknown: Name) -> None:
        self._grows, self._unknown = words is None, unknown
        self._dropped, self._first_dropped = 0, dict[str, None]()
        self.codes: dict[Name, int] = {}
        if isinstance(words, str | os.PathLike):
            self._read(job.file(words), job.meter)
        elif isinstance(words, Set):
            raise SchemaError("a vocabulary needs an order, but found a set", "pass sorted(words)")
        elif words is not None:
            if isinstance(words, Mapping):
                words = _in_id_order(words)
            for word in check("vocabulary", words, PathLike | Mapping[str, int] | Sequence[Name]):
                self._add(word)
        if unknown not in ("drop", "error") and unknown not in self.codes and not self._grows:
            raise SchemaError(
                f"unknown={unknown!r:.40} is not in the vocabulary",
                'add it there, or pass "drop", "error" or a word that is listed',
            )

    def _add(self, word: Name) -> None:
        if word in self.codes:
            raise SchemaError(
                f"the word {word!r:.40} would have the ids {self.codes[word]} and "
                f"{len(self.codes)}",
                "list each word once",
            )
        self.codes[word] = len(self.codes)

    def _read(self, file: Location, meter: Meter) -> None:
        first_blank = 0
        with open_lines(file, meter) as lines:
            for number, line in enumerate(lines, 1):
                # A line of only U+2028, say, is a word in some vocabularies, and holds its id.
                word = line.strip(ASCII_SPACES) or line.strip(" \t\n")
                if len(split_at_ascii_spaces(word)) > 1:
                    raise FormatError(
                        f"expected one word, found {word!r:.60}",
                        "keep a word a line, or pass a mapping from word to id",
                    )
                if not word:
                    first_blank = first_blank or number
                elif first_blank:
                    raise FormatError(
                        f"it follows the blank line {first_blank}, which only some tools count, "
                        f"so the id of {word!r:.40} is not clear",
                        "remove the line, or to count it, put a word there that the data lacks",
                    )
                else:
                    self._add(word)
        self._trim_words()

    def _trim_words(self) -> None:
        """Drop Unicode's other spaces around each word, unless only they tell two words apart."""
        words, self.codes = self.codes, {}
        for word in map(str, words):
            bare = word.strip()
            self._add(bare if bare and bare not in words and bare not in self.codes else word)

    def encode(self, words: list[str]) -> list[int]:
        codes = self.codes
        try:
            return [codes[word] for word in words]
        except KeyError as error:
            if self._grows:
                return [codes.setdefault(word, len(codes)) for word in words]
            if self._unknown == "error":
                raise SchemaError(
                    f"the word {error.args[0]!r:.40} is not in the vocabulary",
                    'add it, or pass unknown="drop" or the word that stands for unknown ones',
                ) from None
        if self._unknown != "drop":
            return [codes.get(word, codes[self._unknown]) for word in words]
        dropped = [word for word in words if word not in codes]
        self._dropped += len(dropped)
        if len(self._first_dropped) < _DROPPED_SHOWN:
            self._first_dropped.update(dict.fromkeys(dropped))
        return [codes[word] for word in words if word in codes]

    def warn_of_dropped(self, source: str) -> None:
        if self._dropped:
            shown = ", ".join(f"{word!r:.40}" for word in [*self._first_dropped][:_DROPPED_SHOWN])
            warn(
                f"{source}: dropped {counted(self._dropped, 'unknown word')}, such as {shown}",
                "to keep them, add them to the vocabulary, or pass as unknown= the word that "
                "stands for them",
            )


def _in_id_order(ids: Mapping[str, int]) -> list[Name]:
    """The words by id. An unused id gets its own number as a name, which no word can equal."""
    words: dict[int, str] = {}
    for word, number in ids.items():
        if not isinstance(word, str) or not isinstance(number, int | np.integer) or number < 0:
            raise SchemaError(
                f"the vocabulary maps {word!r:.40} to {number!r:.40}", "map text to ids from 0 up"
            )
        if words.setdefault(number, word) != word:
            raise SchemaError(
                f"the vocabulary gives the id {number} to both {words[number]!r:.40} and "
                f"{word!r:.40}",
                "give each word its own",
            )
    size = int(max(words, default=-1)) + 1
    if size - len(words) > _MOST_UNUSED_IDS:
        raise LimitError(
            f"the vocabulary leaves {size - len(words):,} ids unused, past the limit of "
            f"{_MOST_UNUSED_IDS:,}",
            "number its words from 0",
        )
    return [words.get(number, number) for number in range(size)]
