"""Signs of a header or of swapped columns in a text file. `strict=False` overrules them."""

import re
from collections import Counter

from mds.base.errors import FormatError
from mds.importers.lines import is_number

_COLUMN_NAME = re.compile(
    r"#?\s*(\w+[ _-])?(labels?|class(es)?|category|target|y|sentiment|polarity|tags?|topic|intent|"
    r"lang(uage)?|speaker|spk|texts?|sentences?|sequences?|words?|tokens?|phrase|review|message|"
    r"content|tweet|document|key|id|utt(erance)?|(file)?name)([ _-]?(id|name))?",
    re.IGNORECASE,
)
# More different texts than this are not a set of classes.
_MOST_CLASSES = 10_000
# By default pandas takes the first line for a header, joins lines at a quote, and drops "null".
SWAP_COLUMNS = (
    "put the label first, or in Python use mds.from_table(pandas.read_csv(path, sep='\\t', "
    "names=['text', 'label'], quoting=3, na_filter=False)), with header=0 if it has a header"
)


def doubtful(problem: str, remedy: str) -> FormatError:
    """The error for such a sign, which the caller may overrule."""
    return FormatError(problem, f"{remedy}; or if the file is right as it is, pass strict=False")


def is_column_name(text: str) -> bool:
    return len(text) < 40 and bool(_COLUMN_NAME.fullmatch(text))


def header_error(file: str, line: str, becomes: str) -> FormatError:
    return doubtful(
        f"{file}: its first line, {line!r:.60}, looks like a header or a title, but "
        f"would become {becomes}",
        "if it is one, remove it",
    )


class LabelledLines:
    """Counts over the lines of `label<TAB>words`, by which to judge the file at its end."""

    def __init__(self) -> None:
        self._first: tuple[str, str] | None = None
        self._labels, self._texts = Counter[str](), set[int]()
        self._words, self._numbers = 0, 0

    def add(self, label: str, words: list[str]) -> None:
        self._first = self._first or (label, " ".join(words))
        self._labels[label] += 1
        self._words += len(words)
        self._numbers += len(words) == 1 and is_number(words[0])
        if len(self._texts) <= _MOST_CLASSES:
            self._texts.add(hash(tuple(words)))

    def seem_reversed(self) -> bool:
        """Whether the labels look more like sentences than the words do."""
        if len(self._texts) > _MOST_CLASSES or not self._words or all(map(is_number, self._labels)):
            return False
        label_words = sum(len(label.split()) * count for label, count in self._labels.items())
        are_numbers = self._numbers >= max(2, self._labels.total() - 1)  # One may be a header.
        are_fewer = len(self._labels) > max(2, len(self._texts))
        return label_words >= self._words and (
            are_numbers or are_fewer or label_words > 2 * self._words
        )

    def _has_header(self, label: str, text: str) -> bool:
        if is_number(label):
            return False
        if self._labels[label] > 1:  # Files joined by `cat` each bring their header.
            return is_column_name(label) and is_column_name(text)
        lines = self._labels.total()
        is_short = len(text.split()) == 1 and self._words > 2 * lines > 3 * len(self._labels)
        stands_out = is_short or (not text and self._words > 0)
        return lines > 1 and (is_column_name(label) or is_column_name(text) or stands_out)

    def check(self, file: str) -> None:
        if self.seem_reversed():
            raise doubtful(
                f"{file}: it is read as `label<TAB>words`, but the words seem to come first",
                SWAP_COLUMNS,
            )
        if self._first and self._has_header(*self._first):
            raise header_error(file, "\t".join(self._first), "an example and a class")
