"""Image files, by Pillow."""

import copy
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from mds.base import magic
from mds.base.errors import CorruptFileError, LimitError, MdsError, SchemaError, import_extra
from mds.core.dtypes import Array, dtype_name

Mode: TypeAlias = Literal["RGB", "L", "RGBA"]
Box: TypeAlias = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""

# Some have no decoder without a plugin. They are listed so that no picture is skipped in silence.
SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "gif", "bmp", "tif", "tiff", "webp", "avif", "jp2"}
    | {"ppm", "pgm", "pbm", "pnm", "tga", "heic", "heif", "jxl"}
)
MOST_PIXELS = 178_956_970  # Pillow's own limit.

# For these, Pillow would run another program.
_UNSAFE_FORMATS = ("EPS", "IPTC", "WMF")
_SUBFILE_TYPE_TAG = 0x00FE
_THUMBNAIL_OR_MASK = 0b101  # Bits of that tag, in a page of a TIFF.
_ORIENTATION_TAG = 0x0112
# For each EXIF orientation: whether to swap the axes, then the step along each.
_TURNS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class Size(NamedTuple):
    height: int
    width: int


class TooManyPixelsError(LimitError, CorruptFileError):
    """It counts as damage, since the size is most often that of a broken header."""


class SeveralPagesError(SchemaError, CorruptFileError):
    """It counts as damage, so that a feed can train past a stray stack among photos."""


def pillow() -> Any:
    return import_extra("PIL.Image", "images")


def size_of(content: bytes, upright: bool = True) -> Size:
    with opened(content, upright) as picture:
        return picture.size


def require_room(size: Size, verb: str = "has") -> None:
    if size.height * size.width > MOST_PIXELS:
        raise TooManyPixelsError(
            f"it {verb} {size.width:,} x {size.height:,} pixels, past the limit of {MOST_PIXELS:,}",
            "cut it into tiles, or leave it out",
        )


@contextmanager
def opened(content: bytes, upright: bool) -> Iterator["Picture"]:
    """Whatever Pillow raises in the block becomes a `CorruptFileError`."""
    library = pillow()
    try:
        with library.open(io.BytesIO(content), formats=_formats()) as image:
            yield Picture(image, content, upright)
    except (MdsError, MemoryError):
        raise
    except library.DecompressionBombError as error:
        raise TooManyPixelsError(str(error), "cut it into tiles, or leave it out") from None
    except library.UnidentifiedImageError:
        raise CorruptFileError(magic.unreadable("an image that Pillow reads", content)) from None
    except Exception as error:  # Pillow's plugins raise almost any type for a damaged file.
        raise CorruptFileError(f"it does not decode ({error})") from None


def _formats() -> list[str]:
    (library := pillow()).preinit()  # So that the common formats are tried first.
    library.init()
    return [name for name in library.ID if name not in _UNSAFE_FORMATS]


class Picture:
    """An image of which only the header has been read. Its pixels can be taken once."""

    def __init__(self, image: Any, content: bytes, upright: bool) -> None:
        self._image, self._content = image, content
        self._turn = _TURNS[_orientation(image) if upright else 1]
        self.size = self._turned(Size(image.height, image.width))
        require_room(self.size)

    def _turned(self, size: Size) -> Size:
        return Size(size.width, size.height) if self._turn[0] else size

    def pixels(self, size: Size, mode: Mode | None) -> Array:
        """`[H, W, C]`: scaled to cover `size`, and cut to it around the centre."""
        if self._image.format == "TIFF" and _has_several_pages(self._image, self._content):
            raise SeveralPagesError(
                "it has several pages",
                "save each as a file of its own, decode it with another library in a transform, or "
                "leave the row out",
            )
        return self.first_page(size, mode)

    def first_page(self, size: Size, mode: Mode | None) -> Array:
        """As `pixels`, but any further pages are ignored."""
        stored = self._turned(size)
        array = self._numbers(stored) if mode is None else self._colors(stored, mode)
        swaps, down, across = self._turn
        return np.atleast_3d(array.swapaxes(0, 1) if swaps else array)[::down, ::across]

    def _numbers(self, size: Size) -> Array:
        image, white = self._image, _stored_white(self._image)
        if white and white > 0xFF and len(image.getbands()) > 1:
            raise SchemaError(
                "it has 16 bits in each of several channels, of which Pillow keeps 8",
                'pass mode="RGB" for those 8, or decode it with another library in a transform',
            )
        array = np.asarray(image)
        left, top, right, bottom = _center(image.size, size)
        rows, columns = _nearest(top, bottom, size.height), _nearest(left, right, size.width)
        dtype = np.uint8 if array.dtype == np.bool_ else array.dtype.newbyteorder("=")
        array = array[rows[:, None], columns]
        if white and white != (stretched := 0xFFFF if white > 0xFF else 0xFF):
            array = np.rint(array * (white / stretched))
        return array.astype(dtype, copy=False)

    def _colors(self, size: Size, mode: Mode) -> Array:
        image = self._image
        if image.size == (size.width, size.height):
            return np.asarray(_converted(image, mode))
        # JPEG decodes faster at 1/2, 1/4 or 1/8. From twice the size, little detail is lost.
        drafted = image.draft(None, (2 * size.width, 2 * size.height))
        box = _center(drafted[1][2:] if drafted else image.size, size)
        if (image.format, image.mode, mode) == ("JPEG", "RGB", "RGB") and has_fast_jpeg():
            from mds.media import fast_jpeg

            with suppress(ValueError):  # It refuses small flaws that Pillow passes over.
                return fast_jpeg.scaled(self._content, image.size, box, size)
        bilinear = pillow().Resampling.BILINEAR
        return np.asarray(_converted(image, mode).resize((size.width, size.height), bilinear, box))


@cache
def has_fast_jpeg() -> bool:
    """The extra `images` has these wherever they have wheels."""
    return all(map(find_spec, ["simplejpeg", "cykooz_resizer"]))


def _has_several_pages(tiff: Any, content: bytes) -> bool:
    """Only the tags are read, since Pillow cannot seek to a page that it cannot decode."""
    tags, file = copy.copy(tiff.tag_v2), io.BytesIO(content)
    seen = {tags.offset}
    while tags.next and tags.next not in seen:
        seen.add(file.seek(tags.next))
        tags.load(file)
        if not tags.get(_SUBFILE_TYPE_TAG, 0) & _THUMBNAIL_OR_MASK:
            return True
    return False


def _orientation(image: Any) -> int:
    if image.format != "TIFF":  # Pillow itself turns these.
        with suppress(Exception):  # Bad EXIF does no harm to the pixels.
            # By the base class, since that of PNG decodes the picture in search of a late tag.
            if (found := pillow().Image.getexif(image).get(_ORIENTATION_TAG)) in _TURNS:
                return int(found)
    return 1


def _stored_white(image: Any) -> int | None:
    """The number for white, where Pillow may stretch or cut it to fill 8 or 16 bits."""
    for tile in image.tile:
        if tile.codec_name in ("ppm", "ppm_plain") and image.mode != "1":
            return int(tile.args[-1])
        if found := re.search(r"\bL;([24])|;(16)[BLN]", str(tile.args)):
            return (1 << int(found[1] or found[2])) - 1
    return None


def _center(whole: tuple[float, float], size: Size) -> Box:
    """The largest box with the proportions of `size`, in an image of this width and height."""
    width, height = whole
    scale = min(width / size.width, height / size.height)
    left, top = max(0, width - scale * size.width) / 2, max(0, height - scale * size.height) / 2
    return left, top, width - left, height - top


def _nearest(start: float, stop: float, count: int) -> Array:
    return (start + (np.arange(count) + 0.5) * (stop - start) / count).astype(np.int64)


def _converted(image: Any, mode: Mode) -> Any:
    if image.mode[0] in "IF":  # Pillow would clip these at 255.
        array = np.asarray(image)
        is_16_bit_pgm = (image.format, image.mode) == ("PPM", "I")  # Pillow widens it.
        if array.dtype.kind != "u" and not is_16_bit_pgm:
            raise SchemaError(
                f"its pixels are {dtype_name(array.dtype)}, which has no scale of brightness",
                "pass mode=None for the numbers as they are",
            )
        image = pillow().fromarray((array >> 8).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:  # Or Pillow warns of losing it.
        image = image.convert("RGBA")
    elif image.mode == "LAB":  # Pillow has no direct way to grey.
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)
