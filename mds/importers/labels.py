"""Class labels for examples that have keys."""

import io
from array import array
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from mds.base.errors import FormatError, SchemaError
from mds.core.display import natural_order, printable
from mds.core.field import Field
from mds.core.ragged import Values
from mds.dataset.sets import MultiDataSet
from mds.importers.layouts import header_error, is_column_name
from mds.importers.lines import open_lines, split_at_ascii_spaces
from mds.importers.metering import CallMeter
from mds.importers.paths import local_path
from mds.storage.io.targets import PathLike

Name: TypeAlias = str | int
Labels: TypeAlias = PathLike | Mapping[str, Name] | None


def class_codes(names: Iterable[Name]) -> dict[Name, int]:
    """Classes are sorted, so that their codes do not depend on the order of the examples."""
    return {name: code for code, name in enumerate(sorted(set(names), key=natural_order))}


def labels_file(labels: Labels) -> Path | None:
    if labels is None or isinstance(labels, Mapping) or labels == "filename":
        return None
    return local_path(labels)


class KeyedExamples:
    """The key and the class of each example that a reader meets in `paths`."""

    def __init__(self, labels: Labels, paths: list[Path], strict: bool, meter: CallMeter) -> None:
        self._by_file: dict[Path, Name] = {}
        self._by_key: Mapping[str, Name] = {}
        self._source = "the labels"
        if isinstance(labels, Mapping):
            self._by_key = labels
        elif labels == "filename":
            self._by_file = {path: _bare_name(path) for path in paths}
        elif file := labels_file(labels):
            self._by_key, self._source = _read_classes(file, meter), str(labels)
            if strict:
                self._refuse_header()
        self._labelled = labels is not None
        self._codes = class_codes((self._by_file or self._by_key).values())
        self._keys = io.BytesIO()  # A list of keys would take more memory than short vectors do.
        self._labels = array("q")

    def _refuse_header(self) -> None:
        for key, name in islice(self._by_key.items(), 1):
            if is_column_name(key) and is_column_name(str(name)):
                raise header_error(printable(self._source), f"{key} {name}", "a class")

    def add(self, key: str, path: Path) -> None:
        self._keys.write(f"{key}\n".encode())
        if not self._labelled:
            return
        name = self._by_file[path] if self._by_file else self._by_key.get(key)
        if name is None:
            raise SchemaError(f"the key {key!r:.80} has no class in {self._source}", "add it there")
        self._labels.append(self._codes[name])

    def with_feature(self, name: str, values: Values) -> MultiDataSet[Any]:
        self._keys.seek(0)
        codes = np.frombuffer(self._labels, np.int64)
        return MultiDataSet(
            {name: values},
            {"label": Field(codes, classes=list(self._codes))} if self._labelled else None,
            metadata=({"key": line[:-1].decode()} for line in self._keys),
        )


def _bare_name(path: Path) -> str:
    return Path(path.name.removesuffix(".gz").removesuffix(".xz")).stem


def _read_classes(path: Path, meter: CallMeter) -> dict[str, str]:
    classes: dict[str, str] = {}
    with open_lines(path, meter) as lines:
        for line in filter(str.strip, lines):
            if len(words := split_at_ascii_spaces(line)) != 2:
                words = line.split()
            if len(words) != 2:
                raise FormatError(
                    f"expected `key class`, found {' '.join(words)!r:.80}",
                    (
                        "give two words a line with a space between them, as in utt2spk, or pass a "
                        "mapping"
                    ),
                )
            key, name = words[0], words[1].strip() or words[1]
            if classes.setdefault(key, name) != name:
                raise SchemaError(
                    f"the key {key!r:.80} has the classes {classes[key]!r:.40} and {name!r:.40}",
                    "remove one",
                )
    return classes
