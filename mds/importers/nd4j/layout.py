"""What ND4J's files are made of, for reading and for writing them.

Numbers and text are as Java's `DataOutput` writes them: big-endian, and counted. An array is as
`Nd4j.write` lays it out: a buffer that describes it, then a buffer of elements.
"""

import math
import re
import struct
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mds.base.errors import CorruptFileError, FormatError, SchemaError
from mds.core.dtypes import Array, DType, as_bytes, dtype_name, kind, parse_dtype
from mds.core.schema import Column, Shape
from mds.importers.pipeline import Import
from mds.importers.portions import Portions, in_row_order, is_one_portion, row_ranges
from mds.storage.io.readers import ByteFile

STREAM_MAGIC = b"\xac\xed\x00\x05"
"""Starts a stream of serialised Java objects."""
METADATA_MARKER = struct.pack(">i", 1)
"""Follows the arrays of a `MultiDataSet` that has metadata."""

_WINDOW_BYTES = 1 << 16
_BEYOND_16_BITS = re.compile("[\U00010000-\U0010ffff]")


# Numbers and text


class Scanner:
    """A position in a file. Every size is checked against what is left before it is read."""

    def __init__(self, file: ByteFile) -> None:
        self.file, self.size, self.offset = file, file.size(), 0
        self._window, self._window_start = b"", 0

    @property
    def left(self) -> int:
        return self.size - self.offset

    def peek(self, size: int) -> bytes:
        """At most `size` bytes."""
        size, start = min(size, self.left), self.offset - self._window_start
        if not 0 <= start <= len(self._window) - size:
            self._window = self.file.read(self.offset, min(max(size, _WINDOW_BYTES), self.left))
            self._window_start, start = self.offset, 0
        return self._window[start : start + size]

    def require(self, size: int) -> None:
        if size > self.left:
            raise CorruptFileError(
                f"it needs {size:,} more at byte {self.offset:,}, but the file ends at byte "
                f"{self.size:,}",
                "it is cut short or damaged, so copy it or save it again",
            )

    def read(self, size: int) -> bytes:
        self.require(size)
        data = self.peek(size)
        self.offset += size
        return data

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f">{layout}", self.read(struct.calcsize(f">{layout}")))

    def integer(self, letter: str) -> int:
        return int(self.unpack(letter)[0])

    def name(self) -> str:
        """One of the format's own words, which are ASCII."""
        return self.read(self.integer("H")).decode("latin-1")


def damaged(offset: int, problem: str) -> CorruptFileError:
    return CorruptFileError(f"at byte {offset:,}, {problem}", "copy the file or save it again")


def encode_name(name: str) -> bytes:
    return struct.pack(">H", len(name)) + name.encode("ascii")


def encode_text(text: str) -> bytes:
    """Java's "modified UTF-8": each UTF-16 unit on its own, and two bytes for NUL."""

    def surrogates(match: re.Match[str]) -> str:
        return "".join(map(chr, struct.unpack(">2H", match[0].encode("utf-16-be"))))

    units = _BEYOND_16_BITS.sub(surrogates, text)
    return units.encode(errors="surrogatepass").replace(b"\0", b"\xc0\x80")


def decode_text(data: bytes) -> str:
    units = data.replace(b"\xc0\x80", b"\0").decode(errors="surrogatepass")
    return units.encode("utf-16-be", "surrogatepass").decode("utf-16-be", "surrogatepass")


# Arrays

MAX_RANK = 32

# A buffer starts with its mode, which tells only how wide its count is.
_MODE = "MIXED_DATA_TYPES"
_COUNT_FORMATS = {"HEAP": "i", "DIRECT": "i", "JAVACPP": "i", "LONG_SHAPE": "q", _MODE: "q"}
MODES = tuple(map(encode_name, _COUNT_FORMATS))
LATER_MODES = MODES[-2:]
_EARLIEST_TYPES = (encode_name("float"), encode_name("double"))

_EMPTY, _UNSIGNED = 1 << 3, 1 << 23
# By ND4J's name for an element type: our name, and the type's bits in an array's flags.
_TYPES = {
    "BFLOAT16": ("bfloat16", 1 << 11),
    "HALF": ("float16", 1 << 12),
    "FLOAT": ("float32", 1 << 13),
    "DOUBLE": ("float64", 1 << 14),
    "BYTE": ("int8", 1 << 15),
    "SHORT": ("int16", 1 << 16),
    "INT": ("int32", 1 << 17),
    "LONG": ("int64", 1 << 18),
    "BOOL": ("bool", 1 << 19),
    "UBYTE": ("uint8", 1 << 15 | _UNSIGNED),
    "UINT16": ("uint16", 1 << 16 | _UNSIGNED),
    "UINT32": ("uint32", 1 << 17 | _UNSIGNED),
    "UINT64": ("uint64", 1 << 18 | _UNSIGNED),
}
_TYPE_BITS = (1 << 20) - (1 << 11) | _UNSIGNED
_BY_BITS = {bits: name for name, (_, bits) in _TYPES.items()}
_BY_DTYPE = {ours: name for name, (ours, _) in _TYPES.items()}
_UNREADABLE_TYPES = {
    "COMPRESSED": "is compressed; in Java, call Nd4j.getCompressor().decompress before saving",
    "UTF8": "is text, which ND4J saves without its content; in Java, put text in the metadata",
}


@dataclass(frozen=True)
class SavedArray:
    """An array that is known to lie within its file, with its elements from `start` on."""

    start: int
    dtype: DType
    shape: Shape
    strides: Shape

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def load(self, file: ByteFile) -> Array:
        width = self.dtype.itemsize
        words = np.empty(math.prod(self.shape), f">u{width}")
        if not words.size:
            return np.empty(self.shape, self.dtype)
        file.read_into(self.start, as_bytes(words).data)
        if self.dtype.kind == "b":
            np.minimum(words, 1, out=words)
        elif not words.dtype.isnative:
            words.byteswap(inplace=True)
        steps = [stride * width for stride in self._real_strides]
        return np.ascontiguousarray(np.ndarray(self.shape, self.dtype, words, strides=steps))

    def portions(self, file: ByteFile, job: Import) -> Portions:
        row_elements = math.prod(self.shape[1:])
        if is_one_portion(self.dtype, self.shape, job) or self.shape[0] == 1:
            yield self.load(file)
        elif self.strides[0] == row_elements:
            for rows in row_ranges(self.dtype, self.shape, job):
                start = self.start + rows.start * row_elements * self.dtype.itemsize
                yield replace(self, start=start, shape=(len(rows), *self.shape[1:])).load(file)
        else:
            flat = replace(self, shape=(math.prod(self.shape),), strides=(1,))
            elements = flat.portions(file, job)
            yield from in_row_order(elements, self.dtype, self.shape, self._real_strides, job)

    @property
    def _real_strides(self) -> Shape:
        """An axis of one element may claim any stride."""
        return tuple(s * (n > 1) for n, s in zip(self.shape, self.strides, strict=True))

    def is_placeholder(self, file: ByteFile) -> bool:
        """Whether this is what `MultiDataSet.save` writes in the slot of a missing mask."""
        return could_be_placeholder(self.dtype, self.shape) and self.load(file).item() == -1


def could_be_placeholder(dtype: DType, shape: Shape) -> bool:
    return kind(dtype) == "f" and shape in ((1,), (1, 1))


def starts_earliest_layout(head: bytes) -> bool:
    """Up to 0.4-rc3.8 an array began with its rank, sizes and strides, in no buffer."""
    rank = int.from_bytes(head[:4])
    return rank <= MAX_RANK and head.startswith(_EARLIEST_TYPES, 4 + 8 * rank)


def scan_array(scanner: Scanner) -> SavedArray:
    """Check the array at the scanner and move past it, without reading its elements."""
    start = scanner.offset
    shape, strides, flags = _read_description(scanner)
    # A scalar is one example, and `Nd4j.empty()` none.
    if not shape:
        shape, strides = (0 if flags & _EMPTY else 1,), (1,)
    if min(shape) < 0 or (0 in shape and math.prod(filter(None, shape)) >= 1 << 31):
        raise damaged(start, f"an array claims the shape {list(shape)}")
    declared = _BY_BITS.get(flags & _TYPE_BITS)
    if 0 in shape and declared and not _starts_empty_buffer(scanner):
        count, name = 0, declared  # An empty array may have no buffer of elements.
    else:
        count, name = _read_header(scanner)
    if flags & _TYPE_BITS and name != declared:
        raise damaged(start, f"an array's flags ({flags:#x}) do not match its type, {name}")
    if count != math.prod(shape):
        raise damaged(start, f"an array of shape {list(shape)} claims {count:,} elements")
    if count and not _fills_its_buffer(shape, strides):
        raise damaged(
            start, f"the strides {list(strides)} do not reach each element of {list(shape)} once"
        )
    array = SavedArray(scanner.offset, parse_dtype(_TYPES[name][0]), shape, strides)
    scanner.require(array.nbytes)
    scanner.offset += array.nbytes
    return array


def _read_description(scanner: Scanner) -> tuple[Shape, Shape, int]:
    """Shape, strides and flags. The order letter is left out: real files contradict it."""
    start = scanner.offset
    if starts_earliest_layout(scanner.peek(8 * MAX_RANK + 16)):
        rank = scanner.integer("i")
        words = scanner.unpack(f"{2 * rank}i")
        scanner.name(), scanner.name()  # Such as "float" and "real". The buffer says it again.
        return words[:rank], words[rank:], 0
    has_flags = scanner.peek(len(_MODE) + 2) == encode_name(_MODE)
    count, name = _read_header(scanner)
    if name not in ("INT", "LONG") or not 4 <= count <= 2 * MAX_RANK + 4:
        raise damaged(start, f"a shape claims to be {count:,} numbers of type {name}")
    words = scanner.unpack(f"{count}{'i' if name == 'INT' else 'q'}")
    rank = words[0]
    # Releases after 1.0.0-M2.1 give a scalar six words.
    if count != 2 * rank + 4 and (rank, count) != (0, 6):
        raise damaged(start, f"a shape of {count} numbers claims the rank {rank:,}")
    return words[1 : 1 + rank], words[1 + rank : 1 + 2 * rank], words[-3] if has_flags else 0


def _read_header(scanner: Scanner) -> tuple[int, str]:
    """A buffer's element count and type."""
    start = scanner.offset
    if (mode := scanner.name()) not in _COUNT_FORMATS:
        raise damaged(start, f"a buffer should start, but there is {mode!r:.40}")
    count, name = scanner.integer(_COUNT_FORMATS[mode]), scanner.name()
    if name in _UNREADABLE_TYPES:
        raise FormatError(f"the array at byte {start:,} {_UNREADABLE_TYPES[name]}")
    if name not in _TYPES:
        raise damaged(start, f"a buffer has the unknown type {name!r:.40}")
    return count, name


def _starts_empty_buffer(scanner: Scanner) -> bool:
    start = encode_name(_MODE) + bytes(8)
    return scanner.peek(len(start)) == start


def _fills_its_buffer(shape: Shape, strides: Shape) -> bool:
    """ND4J copies a view before it saves, so the strides are those of some order of the axes."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def check_holds(column: Column) -> None:
    rank = 1 + column.depth + len(column.shape)
    if dtype_name(column.dtype) not in _BY_DTYPE or rank > MAX_RANK:
        raise SchemaError(
            f"ND4J holds bools, integers and floats on up to {MAX_RANK} axes, not {column}",
            "convert the field, or name only the others in mds.open(ds, fields=...)",
        )


def encode_header(dtype: DType, shape: Shape) -> bytes:
    """All that comes before an array's elements, as ND4J writes it from 1.0.0-beta4 on."""
    name = _BY_DTYPE[dtype_name(dtype)]
    count, flags = math.prod(shape), _TYPES[name][1]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if not count:
        strides, flags = [0] * len(shape), flags | _EMPTY
    elif len(shape) == 2 and 1 in shape:
        strides = [1, 1]
    words = [len(shape), *shape, *strides, flags, 1 if count else 0, ord("c")]
    description = _encode_buffer_header(len(words), "LONG") + struct.pack(f">{len(words)}q", *words)
    return description + _encode_buffer_header(count, name)


def _encode_buffer_header(count: int, name: str) -> bytes:
    return encode_name(_MODE) + struct.pack(">q", count) + encode_name(name)


def encode_elements(array: Array) -> memoryview:
    word = f"u{array.dtype.itemsize}"
    return as_bytes(np.ascontiguousarray(array.view(word), f">{word}")).data
