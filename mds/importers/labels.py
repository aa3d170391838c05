"""Class labels for examples that have keys."""

import io
import re
import sys
from array import array
from collections.abc import Mapping
from itertools import islice
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np

from mds.base.errors import FormatError, SchemaError
from mds.base.progress import Meter
from mds.core.display import natural_order, printable
from mds.core.ragged import Values
from mds.dataset.sets import MultiDataSet
from mds.importers.headers import header_error, is_column_name
from mds.importers.lines import open_lines, split_at_ascii_spaces
from mds.importers.pipeline import Import, Name
from mds.storage.io.locations import Location
from mds.storage.io.targets import PathLike

Labels: TypeAlias = PathLike | Mapping[str, Name] | None

# What an example takes besides its values and its key: offsets, a label, and its metadata's frame.
_EXAMPLE_BYTES = 32


class KeyedExamples:
    """The key and the class of each example that a reader has met since its last part."""

    def __init__(self, job: Import, labels: Labels, files: list[Location], strict: bool) -> None:
        self._by_file: dict[str, Name] = {}
        self._by_key: Mapping[str, Name] = {}
        self._origin = "the labels"
        if isinstance(labels, Mapping):
            self._by_key = labels
        elif labels == "filename":
            self._by_file = {file.name: _bare_name(file) for file in files}
        elif labels is not None:
            file = job.file(labels)
            self._by_key, self._origin = _read_classes(file, job.meter), file.name
            if strict:
                self._refuse_header()
        self._is_labelled, self._part_bytes = labels is not None, job.part_bytes
        # All the classes that `labels` names, so that sets read with it agree on their codes.
        classes = sorted(set((self._by_file or self._by_key).values()), key=natural_order)
        self._codes = {name: code for code, name in enumerate(classes)}
        if self._is_labelled:
            job.set_classes("label", classes)
        self._start_part()

    def _refuse_header(self) -> None:
        for key, name in islice(self._by_key.items(), 1):
            if is_column_name(key) and is_column_name(str(name)):
                raise header_error(printable(self._origin), f"{key} {name}", "a class")

    def _start_part(self) -> None:
        self._keys = io.BytesIO()  # A list of keys would take more memory than short vectors do.
        self._labels, self._size = array("q"), 0

    def add(self, key: str, file: Location, value_bytes: int) -> bool:
        """Add an example, and tell whether the part is full."""
        self._size += self._keys.write(f"{key}\n".encode()) + value_bytes + _EXAMPLE_BYTES
        if self._is_labelled:
            name = self._by_file[file.name] if self._by_file else self._by_key.get(key)
            if name is None:
                raise SchemaError(
                    f"the key {key!r:.80} has no class in {self._origin}", "add it there"
                )
            self._labels.append(self._codes[name])
        return self._size >= self._part_bytes

    def take_part(self, feature: str, values: Values) -> MultiDataSet[Any]:
        self._keys.seek(0)
        part = MultiDataSet(
            {feature: values},
            {"label": np.frombuffer(self._labels, np.int64)} if self._is_labelled else None,
            metadata=({"key": line[:-1].decode()} for line in self._keys),
        )
        self._start_part()
        return part


def _bare_name(file: Location) -> str:
    return PurePath(re.sub(r"\.(gz|xz|bz2|zst)$", "", file.base_name)).stem


def _read_classes(file: Location, meter: Meter) -> dict[str, str]:
    classes: dict[str, str] = {}
    with open_lines(file, meter) as lines:
        for line in filter(str.strip, lines):
            if len(words := split_at_ascii_spaces(line)) != 2:
                words = line.split()
            if len(words) != 2:
                raise FormatError(
                    f"expected `key class`, found {' '.join(words)!r:.80}",
                    "give two words a line with a space between them, as in utt2spk, or pass a "
                    "mapping",
                )
            key, name = words[0], sys.intern(words[1].strip() or words[1])
            if classes.setdefault(key, name) != name:
                raise SchemaError(
                    f"the key {key!r:.80} has the classes {classes[key]!r:.40} and {name!r:.40}",
                    "remove one",
                )
    return classes
