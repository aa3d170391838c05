"""From words to codes. The list of words becomes a field's `classes`."""

import os
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import TypeAlias

import numpy as np

from mds.base.arguments import check
from mds.base.errors import FormatError, LimitError, SchemaError, warn
from mds.core.display import counted
from mds.importers.labels import Name
from mds.importers.lines import ASCII_SPACES, open_lines, split_at_ascii_spaces
from mds.importers.metering import CallMeter
from mds.importers.paths import local_path
from mds.storage.io.targets import PathLike

Words: TypeAlias = PathLike | Mapping[str, int] | Sequence[Name] | None

_MOST_UNUSED_IDS = 1_000_000
_DROPPED_SHOWN = 5


def vocabulary_file(words: Words) -> Path | None:
    return local_path(words) if isinstance(words, str | os.PathLike) else None


class Vocabulary:
    def __init__(self, words: Words, unknown: Name, meter: CallMeter) -> None:
        self._grows, self._unknown = words is None, unknown
        self._dropped, self._first_dropped = 0, dict[str, None]()
        self._codes: dict[Name, int] = {}
        if path := vocabulary_file(words):
            self._read(path, meter)
        elif isinstance(words, Set):
            raise SchemaError("a vocabulary needs an order, but found a set", "pass sorted(words)")
        elif words is not None:
            if isinstance(words, Mapping):
                words = _in_id_order(words)
            for word in check("vocabulary", words, PathLike | Mapping[str, int] | Sequence[Name]):
                self._add(word)
        if unknown not in ("drop", "error") and unknown not in self._codes and not self._grows:
            raise SchemaError(
                f"unknown={unknown!r:.40} is not in the vocabulary",
                'add it there, or pass "drop", "error" or a word that is listed',
            )

    @property
    def words(self) -> list[Name]:
        return list(self._codes)

    def _add(self, word: Name) -> None:
        if word in self._codes:
            raise SchemaError(
                f"the word {word!r:.40} would have the ids {self._codes[word]} and "
                f"{len(self._codes)}",
                "list each word once",
            )
        self._codes[word] = len(self._codes)

    def _read(self, path: Path, meter: CallMeter) -> None:
        first_blank = 0
        with open_lines(path, meter) as lines:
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
                        f"it follows the blank line {first_blank}, to which only some tools give "
                        f"an id, so that of {word!r:.40} is not clear",
                        "remove the line, or to count it, put a word there that the data lacks",
                    )
                else:
                    self._add(word)
        self._trim_words()

    def _trim_words(self) -> None:
        """Drop Unicode's other spaces around each word, unless only they tell two words apart."""
        words, self._codes = self._codes, {}
        for word in map(str, words):
            bare = word.strip()
            self._add(bare if bare and bare not in words and bare not in self._codes else word)

    def encode(self, words: list[str]) -> list[int]:
        codes = self._codes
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
                (
                    "to keep them, add them to the vocabulary, or pass as unknown= the word that "
                    "stands for them"
                ),
            )


def _in_id_order(ids: Mapping[str, int]) -> list[Name]:
    """An id that no word has is named by its own number, which no word can equal."""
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
