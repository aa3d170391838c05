"""IDX, the format of MNIST: two zero bytes, a type, a rank, the shape, then big-endian values."""

import errno
import re
from collections.abc import Mapping
from typing import Unpack

import numpy as np

from mds.base import magic
from mds.base.errors import CorruptFileError, FormatError, LimitError, SchemaError
from mds.base.progress import Progress
from mds.core.dtypes import BYTE, Array, dtype_name
from mds.dataset.sets import LazyDataSet, MultiDataSet
from mds.importers.pipeline import Import, Parts, reader
from mds.importers.portions import Portions, read_portions, side_by_side
from mds.importers.streams import FETCH_AGAIN, open_bytes, read_array
from mds.storage.io.locations import Location
from mds.storage.io.targets import PathLike
from mds.storage.save import SaveOptions

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_PREFIXES = {"train": "train", "test": "t10k", "t10k": "t10k"}


@reader
def read_idx(
    images: PathLike,
    labels: PathLike | None = None,
    *,
    normalize: bool = False,
    out: PathLike | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet[Array] | LazyDataSet:
    """Read IDX files (plain, gzip or xz) as the feature `image` and the label `label`.

    Args:
        normalize: Turn uint8 images into float32 in 0..1.
        out: Stream to this path or URL, with the options of `save`, and return it opened.
        progress: Called with the bytes of the files that are read, and their bytes in all.
    """
    job = Import(out, saving, progress)
    files = {"image": job.file(images)} | ({} if labels is None else {"label": job.file(labels)})
    return job.run(_parts(job, files, normalize))


@reader
def read_mnist(
    folder: PathLike,
    split: str = "train",
    *,
    normalize: bool = False,
    out: PathLike | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet[Array] | LazyDataSet:
    """As `read_idx`, for `"train"` or `"test"` in a folder of files that are named as MNIST's."""
    if split not in _PREFIXES:
        raise SchemaError(f'split must be "train" or "test", found {split!r:.40}')
    job = Import(out, saving, progress)
    files = {
        field: job.file(_find(job.locate(folder), f"{_PREFIXES[split]}-{name}-ubyte"))
        for field, name in {"image": "images-idx3", "label": "labels-idx1"}.items()
    }
    return job.run(_parts(job, files, normalize))


def _find(folder: Location, name: str) -> Location:
    # Unpackers that use the name in the gzip header put a dot before "idx".
    pattern = re.compile(name.replace("-", "[-._]") + r"(\.gz|\.xz)?", re.IGNORECASE)
    if not (entries := sorted(folder.entries())) and not folder.exists():
        raise FileNotFoundError(errno.ENOENT, "No such folder", folder.name)
    for file in map(folder.child, filter(pattern.fullmatch, entries)):
        if not file.is_folder():
            return file
    has_test = name.startswith("train") and any(each.startswith("t10k") for each in entries)
    hint = '; for its t10k files, choose the split "test"' if has_test else ""
    raise FileNotFoundError(
        errno.ENOENT, f"No {name} (plain, .gz or .xz) in the folder{hint}", folder.name
    )


def _parts(job: Import, files: dict[str, Location], normalize: bool) -> Parts:
    images, labels = files["image"].name, files.get("label", files["image"]).name

    def check_lengths(lengths: Mapping[str, int]) -> None:
        if len(set(lengths.values())) > 1:
            raise SchemaError(
                f"{images} has {lengths['image']:,} images, but {labels} has "
                f"{lengths['label']:,} labels",
                "pass two files of the same split",
            )

    arrays = {field: _read(file, job) for field, file in files.items()}
    for rows in side_by_side(arrays, check_lengths):
        image = rows.pop("image")
        if rows and image.ndim == 1 and rows["label"].ndim >= 3:
            raise SchemaError(
                f"{images} holds labels and {labels} holds images", "swap the arguments"
            )
        yield MultiDataSet({"image": _normalized(image, images) if normalize else image}, rows)


def _normalized(image: Array, file: str) -> Array:
    if image.dtype != BYTE:
        raise SchemaError(
            f"{file}: normalize divides uint8 pixels by 255, but found {dtype_name(image.dtype)}",
            "read it without normalize and scale it yourself",
        )
    return np.divide(image, 255, dtype=np.float32)


def _read(location: Location, job: Import) -> Portions:
    with open_bytes(location, job.meter) as file:
        start = file.read(4)
        if len(start) < 4 and not any(start[:2]):
            raise CorruptFileError(f"it is cut short at byte {len(start)}", FETCH_AGAIN)
        if magic.identify(start) is not magic.IDX:
            raise FormatError(
                f"it is not an IDX file, as it starts with {start + file.read(20)!r} and not with "
                "two zeros, a type and a rank",
                "if it is an archive, unpack it",
            )
        shape = read_array(file, np.dtype(">u4"), [start[3]])
        try:
            yield from read_portions(file, np.dtype(_TYPES[start[2]]), tuple(shape.tolist()), job)
        except (CorruptFileError, LimitError):
            if shape.byteswap()[0] < 1 << 24 <= shape[0]:
                raise CorruptFileError(
                    f"byte 4 claims {shape[0]:,} examples, more than it holds",
                    f"the count seems to be {shape.byteswap()[0]:,} written little-endian, but "
                    "IDX is big-endian; get the original file",
                ) from None
            raise
