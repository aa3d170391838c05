"""Telling what a file is by its first bytes, so that every reader gives the same advice."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from mds.base.errors import FormatError

HEAD_BYTES = 512
"""How much of a file `identify` looks at."""

OPEN_IT = "read it with mds.load or mds.open"


class FileKind(NamedTuple):
    magic: bytes
    """A regular expression for the start of such a file."""
    described: str
    advice: str | None


_READ_TABLE = "read it with mds.read_table"
_READ_TOKENS = "read it with mds.read_tokens"
_READ_FOLDER = "read the folder that holds it with mds.read_folder"
_UNPACK = "unpack it, or see `mds import --help`"

HDF5 = FileKind(rb"\x89HDF\r\n\x1a\n", "an HDF5 file", "read it with mds.read_arrays")
ZIP = FileKind(
    rb"PK(\x03\x04|\x05\x06)",
    "a zip file",
    "read npz with mds.read_arrays, or images or audio with mds.read_folder; name the files of a "
    "table, as in zip://*.jsonl::file:///path/all.zip; or unpack it",
)
PARQUET = FileKind(rb"PAR1", "a Parquet file", _READ_TABLE)
ARROW = FileKind(rb"ARROW1", "an Arrow file", _READ_TABLE)
ARROW_STREAM = FileKind(rb"\xff{4}", "an Arrow stream", _READ_TABLE)
GZIP = FileKind(rb"\x1f\x8b", "a gzip file", _UNPACK)
XZ = FileKind(rb"\xfd7zXZ\0", "an xz file", _UNPACK)
BZIP2 = FileKind(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", "a bzip2 file", _UNPACK)
# The second form is the frame that pzstd starts with.
ZSTD = FileKind(rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18", "a zstd file", _UNPACK)
PACKED = (GZIP, XZ, BZIP2, ZSTD)
TOKEN_INDEX = FileKind(rb"MMIDIDX\0\0", "an index of Megatron's tokens", _READ_TOKENS)
IDX = FileKind(rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x20]", "an IDX file", "read it with mds.read_idx")
# ND4J has no magic, but names the layout or the type of its first array near the start.
ND4J = FileKind(
    rb".{0,56}\0(\x10MIXED_DATA_TYPES|\x0aLONG_SHAPE|\x07JAVACPP|\x04HEAP|\x06DIRECT|\x05float"
    rb"|\x06double)",
    "an ND4J file",
    "read it with mds.read_nd4j",
)

_KINDS = (
    FileKind(  # First, as it starts with the name of a member, which may be anything.
        rb".{257}ustar[\0 ]",
        "a tar file",
        "read a WebDataset with mds.read_webdataset, or its images or audio with "
        "mds.read_folder; or name the files of a table, as in tar://*.jsonl::file:///path/all.tar",
    ),
    *(HDF5, ZIP, PARQUET, ARROW, ARROW_STREAM, *PACKED, IDX, TOKEN_INDEX),
    FileKind(rb"\x89PNG\r\n|\xff\xd8\xff|RIFF....WEBP", "an image", _READ_FOLDER),
    FileKind(rb"RIFF....WAVE|fLaC|OggS|ID3[\x02-\x04]", "audio", _READ_FOLDER),
    FileKind(rb"\x89MDS", "an .mds file", OPEN_IT),
    FileKind(rb"\x93NUMPY", "an .npy file", "pass np.load(path) to mds.MultiDataSet"),
    FileKind(rb"MATLAB 5", "a MATLAB file from before v7.3", "read it with scipy.io.loadmat"),
    FileKind(rb"CDF[\x01\x02\x05]", "a classic netCDF file", "read it with xarray"),
    FileKind(
        rb"FEA1", "a Feather file of version 1", "pass pandas.read_feather(path) to mds.from_table"
    ),
    FileKind(
        rb"version https://git-lfs\.github\.com/spec/",
        "a pointer of Git LFS, which stands in for the file",
        "fetch the file with `git lfs pull`",
    ),
    FileKind(rb"\0\x0aNORMALIZER", "a normaliser of ND4J, which holds no examples", None),
    FileKind(rb"\xac\xed\0\x05", "a serialised Java object", "in Java, use the set's save method"),
    FileKind(
        rb"(?i)(\xef\xbb\xbf)?\s*<(!|\?xml|html|head|body)",
        "an HTML or XML page, as a failed download leaves",
        "download it again from a working address",
    ),
    ND4J,  # Last, as its pattern may match anywhere in the head.
)


def identify(head: bytes, among: Iterable[FileKind] = _KINDS) -> FileKind | None:
    head = head[:HEAD_BYTES]
    return next((kind for kind in among if re.match(kind.magic, head, re.DOTALL)), None)


def advice_by_name(name: str) -> str | None:
    """For the kinds that have no magic."""
    if name.lower().endswith(".bin"):
        return f"if it holds token ids, {_READ_TOKENS}"
    if name.lower().endswith((".csv", ".tsv", ".json", ".jsonl")):
        return f"if it is a table, {_READ_TABLE}"
    return None


def wrong_kind(problem: str, head: bytes, otherwise: str | None = None) -> FormatError:
    """The error for a file that a reader does not take. `otherwise` is for an unknown kind."""
    if kind := identify(head):
        return FormatError(f"{problem}: it looks like {kind.described}", kind.advice)
    return FormatError(problem, otherwise)


def unreadable(wanted: str, head: bytes) -> str:
    """What is wrong with a file that a decoder does not know."""
    if not head:
        return "it is empty"
    kind = identify(head)
    return f"it is not {wanted}" + (f", but starts like {kind.described}" if kind else "")
