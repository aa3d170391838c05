"""From tables to a set."""

from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mds.base.arguments import checked
from mds.base.errors import SchemaError
from mds.base.progress import Progress
from mds.core.dtypes import Array, cast_exactly
from mds.core.ragged import Ragged
from mds.dataset.sets import MultiDataSet
from mds.importers.kaldi.archive import open_archive
from mds.importers.kaldi.locations import fetch, is_scp
from mds.importers.labels import KeyedExamples, Labels, labels_file
from mds.importers.lines import FLOAT32
from mds.importers.metering import CallMeter, file_meter
from mds.importers.paths import expand
from mds.storage.io.targets import PathLike


@checked
def read_kaldi(
    path: PathLike | Iterable[PathLike],
    *,
    labels: Labels = None,
    strict: bool = True,
    progress: Progress | None = None,
) -> MultiDataSet:
    """Read the vectors, matrices or alignments of an ark or scp file as the ragged `feats`.

    Each example's metadata is `{"key": key}`. A command in an scp file is refused, never run.

    Args:
        path: A file, a glob, a folder of `*.ark` files, or a list of them.
        labels: As in `read_vectors`; usually the path of `utt2spk`.
        strict: Refuse a file of labels that seems to have a header.
        progress: Called with the bytes of the files that are read, and their bytes in all.
            An scp file counts, and the files that it points to do not.
    """
    files = expand(path, in_folder="*.ark")
    with file_meter(progress, [labels_file(labels), *files]) as meter:
        examples, rows = KeyedExamples(labels, files, strict, meter), _Rows()
        for table in files:
            _read_table(table, examples, rows, meter)
    return examples.with_feature("feats", rows.ragged())


def _read_table(table: Path, examples: KeyedExamples, rows: "_Rows", meter: CallMeter) -> None:
    with open_archive(table, meter) as archive:
        is_list = None
        while (key := archive.next_key()) is not None:
            value = archive.next_value()
            if is_list is None:
                is_list = isinstance(value, str) and is_scp(table, value)
            if isinstance(value, str):
                value = fetch(value, table, archive.where()) if is_list else archive.parse(value)
            rows.add(value)
            examples.add(key, table)


class _Rows:
    """A `Ragged` that grows in place, so that no row is held twice."""

    def __init__(self) -> None:
        self._data, self._offsets = bytearray(), array("q", [0])
        self._dtype: np.dtype[np.generic] = FLOAT32
        self._shape: tuple[int, ...] = ()

    def add(self, row: Array) -> None:
        # Kaldi writes any empty matrix as 0 by 0, so empty rows have no say in shape or dtype.
        if row.size:
            if not self._data:
                self._dtype, self._shape = row.dtype, row.shape[1:]
            if row.shape[1:] != self._shape:
                raise SchemaError(
                    f"it is {_described(row.shape[1:])}, but each one before it is "
                    f"{_described(self._shape)}",
                    "read them as separate sets",
                )
            if row.dtype != self._dtype:
                row = self._in_common_dtype(row)
            self._data += row.tobytes()
        self._offsets.append(self._offsets[-1] + (len(row) if row.size else 0))

    def _in_common_dtype(self, row: Array) -> Array:
        """In text, `0 1` reads as integers until a `0 0.5` shows that the table holds floats."""
        dtype = np.result_type(*(each for each in (self._dtype, row.dtype) if each.kind == "f"))
        if dtype != self._dtype:
            self._data = bytearray(cast_exactly(self._items(), dtype).data)
            self._dtype = dtype
        return cast_exactly(row, dtype)

    def _items(self) -> Array:
        return np.frombuffer(self._data, self._dtype).reshape(-1, *self._shape)

    def ragged(self) -> Ragged:
        return Ragged(self._items(), np.frombuffer(self._offsets, np.int64))


def _described(item_shape: tuple[int, ...]) -> str:
    return f"a matrix of {item_shape[0]} columns" if item_shape else "a vector"
