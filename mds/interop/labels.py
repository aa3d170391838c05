"""Class labels for examples that have keys."""

import io
from array import array
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

from mds.core.display import natural_order
from mds.core.errors import FormatError, SchemaError
from mds.core.field import Field
from mds.core.ragged import Values
from mds.dataset.sets import MultiDataSet
from mds.interop.lines import open_lines
from mds.interop.paths import local_path
from mds.storage.io.targets import PathLike

Name: TypeAlias = str | int
Labels: TypeAlias = PathLike | Mapping[str, Name] | None


def class_codes(names: Iterable[Name]) -> dict[Name, int]:
    """Classes are sorted, so that their codes do not depend on the order of the examples."""
    return {name: code for code, name in enumerate(sorted(set(names), key=natural_order))}


class KeyedExamples:
    """The key and the class of each example that a reader meets in `paths`."""

    def __init__(self, labels: Labels, paths: list[Path]) -> None:
        self._by_file: dict[Path, Name] = {}
        self._by_key: Mapping[str, Name] = {}
        self._source = "the labels"
        if isinstance(labels, Mapping):
            self._by_key = labels
        elif labels == "filename":
            self._by_file = {path: _bare_name(path) for path in paths}
        elif labels is not None:
            self._by_key, self._source = _read_classes(local_path(labels)), str(labels)
        self._labelled = labels is not None
        self._codes = class_codes((self._by_file or self._by_key).values())
        self._keys = io.BytesIO()  # A list of keys would take more memory than short vectors do.
        self._labels = array("q")

    def add(self, key: str, path: Path) -> None:
        self._keys.write(f"{key}\n".encode())
        if not self._labelled:
            return
        name = self._by_file[path] if self._by_file else self._by_key.get(key)
        if name is None:
            raise SchemaError(f"the key {key!r:.80} has no class in {self._source}", "add it there")
        self._labels.append(self._codes[name])

    def with_feature(self, name: str, values: Values) -> MultiDataSet:
        self._keys.seek(0)
        codes = np.frombuffer(self._labels, np.int64)
        return MultiDataSet(
            {name: values},
            {"label": Field(codes, classes=list(self._codes))} if self._labelled else None,
            metadata=({"key": line[:-1].decode()} for line in self._keys),
        )


def _bare_name(path: Path) -> str:
    return Path(path.name.removesuffix(".gz").removesuffix(".xz")).stem


def _read_classes(path: Path) -> dict[str, str]:
    classes: dict[str, str] = {}
    with open_lines(path) as lines:
        for words in filter(None, map(str.split, lines)):
            if len(words) != 2:
                raise FormatError(
                    f"expected `key class`, found {' '.join(words)!r:.80}",
                    "give two words a line with a space between them, as in utt2spk, or pass a "
                    "mapping",
                )
            key, name = words
            if classes.setdefault(key, name) != name:
                raise SchemaError(
                    f"the key {key!r:.80} has the classes {classes[key]!r:.40} and {name!r:.40}",
                    "remove one",
                )
    return classes
