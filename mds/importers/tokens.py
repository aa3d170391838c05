"""Files of token ids: Megatron's `.bin` with its `.idx`, or a bare `.bin` as nanoGPT writes."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple, Unpack

import numpy as np

from mds.base import magic
from mds.base.errors import ArgumentError, CorruptFileError, FormatError, SchemaError, concerning
from mds.base.progress import Progress
from mds.core.dtypes import Array, DType, Ints, dtype_name
from mds.core.ragged import wrap
from mds.core.rows import in_budgets, in_steps, offsets_of
from mds.dataset.sets import LazyDataSet, MultiDataSet
from mds.importers.pipeline import PART_BYTES, Import, Parts, reader
from mds.importers.streams import FETCH_AGAIN, metered, open_stream, read_array
from mds.storage.io.locations import Location
from mds.storage.io.readers import ByteFile
from mds.storage.io.targets import PathLike
from mds.storage.save import SaveOptions

FIELD = "input_ids"

# After the magic: a version, a dtype's code, the count of sequences, and of documents' edges.
_HEADER = struct.Struct("<9xQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}
_DOCUMENTS_AT_ONCE = 1 << 16
# llm.c starts a file with 256 int32: one of these, a version, and the count of tokens.
_LLM_C_DTYPES = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}
_LLM_C_HEADER = struct.Struct("<8xI1012x")


@reader
def read_tokens(
    path: PathLike,
    *,
    dtype: Any = None,
    eos: int | None = None,
    out: PathLike | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet | LazyDataSet:
    """Read token ids as the ragged feature `input_ids`, with an example for each document.

    Args:
        path: A `.bin` file, its `.idx`, or the prefix of both.
        dtype: That of the ids, if there is no `.idx`.
        eos: Without an `.idx`, the id that ends each document. By default all ids are one example.
        out: Stream to this path or URL, with the options of `save`, and return it opened.
        progress: Called with the bytes of the `.bin` file that are read, and its bytes in all.
    """
    job = Import(out, saving, progress)
    data, index = _files(job.locate(path))
    wanted = None if dtype is None else _integer_dtype(dtype)
    if index is None:
        return job.run(_bare(job, job.file(data), wanted, eos))
    if eos is not None:
        raise SchemaError(f"{index.name} says where the documents end", "leave out eos=")
    return job.run(_indexed(job, job.file(data), job.input(index), wanted))


def _files(given: Location) -> tuple[Location, Location | None]:
    if given.is_stream():
        return given, None
    stem, suffix = os.path.splitext(given.base_name)
    if suffix not in (".bin", ".idx"):
        stem = given.base_name
    data, index = (given.parent().child(stem + each) for each in (".bin", ".idx"))
    if suffix == ".idx" or index.exists():
        return data, index
    return given if suffix == ".bin" or given.exists() or not data.exists() else data, None


def _integer_dtype(given: Any) -> DType:
    with suppress(TypeError):
        dtype: DType = np.dtype(given)
        if dtype.kind in "iu":
            return dtype
    raise ArgumentError(f'dtype must be an integer type such as "uint16", found {given!r:.40}')


@contextmanager
def _opened(data: Location, job: Import) -> Iterator[io.BufferedReader]:
    """It is never unpacked, since a first id may look like the magic of gzip."""
    with open_stream(data) as file, concerning(data.name):
        yield metered(file, job.meter)


def _documents(ids: Array, lengths: Ints) -> MultiDataSet:
    return MultiDataSet({FIELD: wrap(ids, offsets_of(lengths))})


def _require_dtype(stated: DType, wanted: DType | None) -> None:
    if wanted is not None and wanted != stated:
        raise SchemaError(f"it says that the ids are {dtype_name(stated)}", "leave out dtype=")


# With an index


class _Index(NamedTuple):
    """It has each sequence's length, then its offset, then each document's first sequence."""

    file: ByteFile
    dtype: DType
    sequences: int
    edges: int

    @classmethod
    def of(cls, file: ByteFile) -> "_Index":
        head = file.read(0, magic.HEAD_BYTES)
        if magic.identify(head) is not magic.TOKEN_INDEX:
            raise magic.wrong_kind(
                "it is not an index of Megatron's", head, "move it away, and pass dtype= and eos="
            )
        version, code, sequences, edges = _HEADER.unpack_from(head.ljust(_HEADER.size, b"\0"))
        if version != 1 or code not in _DTYPES:
            raise FormatError(
                f"it has the version {version} and the dtype {code}, where 1 and integers are read",
                "move it away, and pass dtype= and eos=",
            )
        if (size := _HEADER.size + 12 * sequences + 8 * edges) > file.size() or not edges:
            raise CorruptFileError(
                f"it claims {sequences:,} sequences and {edges:,} edges of documents, which take "
                f"{size:,} bytes, but has {file.size():,}",
                f"{FETCH_AGAIN}; if fairseq wrote it, move it away and pass dtype= and eos=",
            )
        return cls(file, np.dtype(_DTYPES[code]), sequences, edges)

    def _numbers(self, dtype: str, start: int, entries: range) -> Ints:
        size = np.dtype(dtype).itemsize
        data = self.file.read(_HEADER.size + start + size * entries.start, size * len(entries))
        return np.frombuffer(data, dtype).astype(np.int64)

    def document_lengths(self) -> Iterator[Ints]:
        """Sequences after the last edge are one more document."""
        done = position = 0
        for entries in in_steps(range(self.edges + 1), _DOCUMENTS_AT_ONCE):
            stored = range(entries[0], min(entries[-1] + 1, self.edges))
            edges = self._numbers("<i8", 12 * self.sequences, stored)
            if not entries[0] and not edges[0]:
                edges = edges[1:]
            if len(stored) < len(entries) and [done, *edges][-1] < self.sequences:
                edges = np.append(edges, self.sequences)
            edges = np.append(done, edges)
            if (np.diff(edges) < 0).any() or edges[-1] > self.sequences:
                raise CorruptFileError("its documents are out of order", FETCH_AGAIN)
            own = range(done, done := int(edges[-1]))
            ends = offsets_of(lengths := self._numbers("<i4", 0, own))
            starts = self._numbers("<i8", 4 * self.sequences, own)
            if (lengths < 0).any() or (starts != position + ends[:-1] * self.dtype.itemsize).any():
                raise CorruptFileError("its sequences do not lie end to end", FETCH_AGAIN)
            position += int(ends[-1]) * self.dtype.itemsize
            yield np.diff(ends[edges - own.start])


def _indexed(job: Import, data: Location, location: Location, wanted: DType | None) -> Parts:
    with closing(location.file()) as index_file:
        with concerning(location.name):
            index = _Index.of(index_file)
            _require_dtype(index.dtype, wanted)
        parts = _part_lengths(index, job)
        with _opened(data, job) as file:
            for lengths in parts:
                yield _documents(read_array(file, index.dtype, [int(lengths.sum())]), lengths)
            if file.read(1):
                raise CorruptFileError(
                    f"it has more ids than {location.name} lists", "pass two files of one run"
                )


def _part_lengths(index: _Index, job: Import) -> Iterator[Ints]:
    with concerning(index.file.name):
        if job.output is None:
            yield np.concatenate(list(index.document_lengths()))
            return
        yield np.empty(0, np.int64)
        for lengths in index.document_lengths():
            for rows in in_budgets(lengths * index.dtype.itemsize, int(job.part_bytes)):
                yield lengths[rows.start : rows.stop]


# Without an index


def _bare(job: Import, data: Location, dtype: DType | None, eos: int | None) -> Parts:
    with _opened(data, job) as file:
        dtype, count = _start_of_bare(file, data.name, dtype)
        if eos is not None and not np.iinfo(dtype).min <= eos <= np.iinfo(dtype).max:
            raise SchemaError(f"{dtype_name(dtype)} cannot hold eos={eos}", "check dtype= and eos=")
        rest, has_ended = list[Array](), False
        for ids in _portions(file, dtype, count, job):
            if eos is None or not len(ends := np.flatnonzero(ids == eos) + 1):
                rest.append(ids)
                continue
            held, has_ended = sum(map(len, rest)), True
            whole = np.concatenate([*rest, ids[: ends[-1]]])
            yield _documents(whole, np.diff(ends + held, prepend=0))
            rest = [ids[ends[-1] :]]
        last = np.concatenate([np.empty(0, dtype.newbyteorder("=")), *rest])
        if len(last) and eos is not None and not has_ended:
            raise SchemaError(f"eos={eos} is not among its ids", "check dtype= and eos=")
        yield _documents(last, np.array([len(last)] if len(last) else [], np.int64))


def _start_of_bare(
    file: io.BufferedReader, name: str, wanted: DType | None
) -> tuple[DType, int | None]:
    """Read past any header. Gives the dtype of the ids, and their count if the file states it."""
    head = file.peek(magic.HEAD_BYTES)[: magic.HEAD_BYTES]
    if stated := _LLM_C_DTYPES.get(head[:4]):
        _require_dtype(np.dtype(stated), wanted)
        if len(header := file.read(_LLM_C_HEADER.size)) < _LLM_C_HEADER.size:
            raise CorruptFileError("it is cut short within its header", FETCH_AGAIN)
        return np.dtype(stated), _LLM_C_HEADER.unpack(header)[0]
    if magic.identify(head) in magic.PACKED and not name.lower().endswith(".bin"):
        raise FormatError("it is compressed", "unpack it")
    # A few ids may look like one of these short magics by chance.
    if magic.identify(head) not in (None, magic.GZIP, magic.IDX, magic.ARROW_STREAM):
        raise magic.wrong_kind("it is not a file of token ids", head)
    if wanted is None:
        raise FormatError(
            "it has no .idx beside it, which would say what type its ids have",
            'pass dtype=, such as "uint16", and eos= to cut it into documents',
        )
    return wanted, None


def _portions(
    file: io.BufferedReader, dtype: DType, count: int | None, job: Import
) -> Iterator[Array]:
    size, found = int(min(job.part_bytes, PART_BYTES)), 0
    while data := file.read(max(1, size // dtype.itemsize) * dtype.itemsize):
        if len(data) % dtype.itemsize:
            raise CorruptFileError(
                f"its size is no multiple of that of {dtype_name(dtype)}",
                f"check dtype=, or {FETCH_AGAIN}",
            )
        found += len(data) // dtype.itemsize
        yield np.frombuffer(data, dtype).astype(dtype.newbyteorder("="), copy=False)
    if count not in (None, found):
        raise CorruptFileError(
            f"its header claims {count:,} ids, but it has {found:,}", FETCH_AGAIN
        )
