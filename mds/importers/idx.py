"""IDX, the format of MNIST: two zero bytes, a type, a rank, the shape, then big-endian values."""

import errno
import re
from pathlib import Path

import numpy as np

from mds.base.arguments import checked
from mds.base.errors import CorruptFileError, FormatError, LimitError, SchemaError
from mds.base.progress import Progress
from mds.core.dtypes import BYTE, Array, dtype_name
from mds.dataset.sets import MultiDataSet
from mds.importers.metering import CallMeter, file_meter
from mds.importers.paths import local_path
from mds.importers.streams import FETCH_AGAIN, open_bytes, read_array, require_end
from mds.storage.io.targets import PathLike
from mds.storage.layout.limits import Limits

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_PREFIXES = {"train": "train", "test": "t10k", "t10k": "t10k"}


@checked
def read_idx(
    images: PathLike,
    labels: PathLike | None = None,
    *,
    normalize: bool = False,
    progress: Progress | None = None,
) -> MultiDataSet[Array]:
    """Read IDX files (plain, gzip or xz) as the feature `image` and the label `label`.

    Args:
        normalize: Turn uint8 images into float32 in 0..1.
        progress: Called with the bytes of the files that are read, and their bytes in all.
    """
    image_file, label_file = local_path(images), None if labels is None else local_path(labels)
    with file_meter(progress, [image_file, label_file]) as meter:
        image = _read(image_file, meter)
        label = None if label_file is None else _read(label_file, meter)
    if label is not None and len(label) != len(image):
        raise SchemaError(
            f"{images} has {len(image):,} images, but {labels} has {len(label):,} labels",
            "pass two files of the same split",
        )
    if label is not None and image.ndim == 1 and label.ndim >= 3:
        raise SchemaError(f"{images} holds labels and {labels} holds images", "swap the arguments")
    if normalize:
        if image.dtype != BYTE:
            raise SchemaError(
                f"{images}: normalize divides uint8 pixels by 255, but found "
                f"{dtype_name(image.dtype)}",
                "read it without normalize and scale it yourself",
            )
        image = np.divide(image, 255, dtype=np.float32)
    return MultiDataSet({"image": image}, None if label is None else {"label": label})


@checked
def read_mnist(
    folder: PathLike,
    split: str = "train",
    *,
    normalize: bool = False,
    progress: Progress | None = None,
) -> MultiDataSet[Array]:
    """Read `"train"` or `"test"` from a folder of MNIST files, or of a set named like them."""
    if split not in _PREFIXES:
        raise SchemaError(f'split must be "train" or "test", found {split!r:.40}')
    images = _find(local_path(folder), f"{_PREFIXES[split]}-images-idx3-ubyte")
    labels = _find(local_path(folder), f"{_PREFIXES[split]}-labels-idx1-ubyte")
    return read_idx(images, labels, normalize=normalize, progress=progress)


def _find(folder: Path, name: str) -> Path:
    # Unpackers that use the name in the gzip header put a dot before "idx".
    pattern = re.compile(name.replace("-", "[-._]") + r"(\.gz|\.xz)?", re.IGNORECASE)
    for path in sorted(folder.iterdir()):
        if pattern.fullmatch(path.name) and path.is_file():
            return path
    has_test = name.startswith("train") and any(folder.glob("t10k*"))
    hint = '; for its t10k files, choose the split "test"' if has_test else ""
    raise FileNotFoundError(
        errno.ENOENT, f"No {name} (plain, .gz or .xz) in the folder{hint}", str(folder)
    )


def _read(path: Path, meter: CallMeter) -> Array:
    with open_bytes(path, meter) as file:
        magic = file.read(4)
        if len(magic) < 4 and not any(magic[:2]):
            raise CorruptFileError(f"it is cut short at byte {len(magic)}", FETCH_AGAIN)
        if any(magic[:2]) or magic[2] not in _TYPES or not 1 <= magic[3] <= Limits().rank:
            raise _not_idx(magic + file.read(60))
        shape = read_array(file, np.dtype(">u4"), [magic[3]])
        try:
            array = read_array(file, np.dtype(_TYPES[magic[2]]), shape.tolist())
        except (CorruptFileError, LimitError):
            if shape.byteswap()[0] < 1 << 24 <= shape[0]:
                raise CorruptFileError(
                    f"byte 4 claims {shape[0]:,} examples, more than it holds",
                    f"the count seems to be {shape.byteswap()[0]:,} written little-endian, but "
                    "IDX is big-endian; get the original file",
                ) from None
            raise
        require_end(file, array)
        return array


def _not_idx(start: bytes) -> FormatError:
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return FormatError(
            "it is an HTML or XML page, not IDX data, as a failed download leaves",
            "download it again from a working address",
        )
    return FormatError(
        f"it is not an IDX file: byte 0 starts {start[:24]!r}, not two zeros, a type and a rank",
        "if it is an archive, unpack it",
    )
