"""`ds.decode_images`."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np

from mds.base.arguments import Positive, check
from mds.base.errors import ArgumentError, CorruptFileError, MdsError, SchemaError
from mds.base.progress import Progress
from mds.core import ragged
from mds.core.dtypes import BYTE, Array, DType, Ints, dtype_name
from mds.core.rows import Rows, as_array, offsets_of
from mds.core.schema import Column, Key
from mds.media import images
from mds.media.images import Mode, Size
from mds.ops.views.decoding.files import (
    CONTENT,
    Decoding,
    blame,
    files_in,
    in_place_of_files,
    is_present,
    on_threads,
    sizes_of,
    with_measured_sizes,
    with_size_fields,
)
from mds.sources.base import Source
from mds.sources.streaming import portions

Scale: TypeAlias = tuple[int, int] | int | None
"""The height and width, or the shorter side, or the stored size."""


def decoded_images(
    source: Source,
    name: str,
    size: Any,
    mode: Mode | None,
    upright: bool,
    progress: Progress | None,
) -> Source:
    images.pillow()  # Report a missing library now, not at the first read.
    scale, files = _to_scale(size), files_in(source, name)
    dtype, channels = (BYTE, len(mode)) if mode else _type_of_first(files, name)
    if isinstance(scale, tuple):
        column = Column(dtype, (*scale, channels))
    else:
        column = Column(dtype, (channels,), depth=2)
        # The size fields are those of the upright picture.
        known = with_size_fields(files, source, name, Size._fields) if upright else None
        measure = partial(images.size_of, upright=upright)
        files = known or with_measured_sizes(files, Size._fields, measure, progress)
    view = DecodedImages(files, name, column, range(source.length), scale, mode, upright)
    return in_place_of_files(source, name, view)


def _to_scale(size: Any) -> Scale:
    checked = check("size", size, Positive | Sequence[Positive] | None)
    if checked is None:
        return None
    sides = checked if isinstance(checked, list) else [checked, checked]
    if len(sides) != 2 or sides[0] * sides[1] > images.MOST_PIXELS:
        raise ArgumentError(
            f"size must be (height, width) or the shorter side, of at most "
            f"{images.MOST_PIXELS:,} pixels, found {size!r:.40}"
        )
    return (sides[0], sides[1]) if isinstance(checked, list) else sides[0]


def _type_of_first(files: Source, name: str) -> tuple[DType, int]:
    """The dtype and the channels of the first picture that decodes."""
    for rows in portions(files, [CONTENT], budget=1):
        (content,) = files.take_decoded(rows, CONTENT)
        try:
            with suppress(CorruptFileError), images.opened(content, upright=False) as picture:
                pixel = picture.pixels(Size(1, 1), None)
                return pixel.dtype, pixel.shape[2]
        except MdsError as error:
            blame(error, files, name, rows[0], rows[0])
            raise
    return BYTE, 1


class DecodedImages(Decoding):
    """If `column` is ragged, the files have size fields."""

    def __init__(
        self,
        files: Source,
        name: str,
        column: Column,
        numbers: Rows,
        scale: Scale,
        mode: Mode | None,
        upright: bool,
    ) -> None:
        super().__init__(files, name, column, Size._fields, numbers)
        self._scale, self._mode, self._upright = scale, mode, upright

    def _over(self, files: Source, numbers: Rows) -> Self:
        options = self._scale, self._mode, self._upright
        return type(self)(files, self._name, self._column, numbers, *options)

    def _decoded_sizes(self, rows: Rows) -> Ints:
        if isinstance(self._scale, tuple):
            return np.outer(self._scale, is_present(self._files, rows))
        sizes = sizes_of(self._files, rows, Size._fields)
        if self._scale is None:
            return sizes
        scaled: Ints = sizes * self._scale // sizes.min(axis=0).clip(1)  # As torchvision rounds.
        return scaled

    def lengths(self, rows: Rows, key: Key) -> Ints:
        heights, widths = self._decoded_sizes(rows)
        return np.array([heights, heights * widths])

    def _decoded(self, rows: Rows) -> Any:
        dtype, shape, is_ragged = self._column
        contents, sizes = self._files.take_decoded(rows, CONTENT), self._decoded_sizes(rows)
        stated = sizes_of(self._files, rows, Size._fields).T if is_ragged else None
        numbers, present = as_array(rows), np.flatnonzero(is_present(self._files, rows)).tolist()

        def pixels(at: int) -> Array:
            size = Size(*sizes[:, at].tolist())
            with self._blaming(numbers[at]), images.opened(contents[at], self._upright) as picture:
                if stated is not None:
                    self._require_size(picture.size, stated[at])
                images.require_room(size, "would get")
                return self._fitting(picture.pixels(size, self._mode))

        if not is_ragged:
            dense = np.zeros((len(rows), *shape), dtype)
            on_threads(lambda at: np.copyto(dense[at], pixels(at)), present)
            return dense
        pictures = [each.reshape(-1, *shape) for each in on_threads(pixels, present)]
        heights, widths = sizes
        levels = [offsets_of(heights), offsets_of(np.repeat(widths, heights))]
        return ragged.nest(levels, np.concatenate([np.empty((0, *shape), dtype), *pictures]))

    def _fitting(self, pixels: Array) -> Array:
        dtype, (*_, channels), _ = self._column
        if pixels.shape[2] != channels or not np.can_cast(pixels.dtype, dtype):
            raise SchemaError(
                f"its pixels are {dtype_name(pixels.dtype)} [{pixels.shape[2]}], but those of the "
                f"first picture are {dtype_name(dtype)} [{channels}]",
                'pass mode="RGB" or mode="L", or select pictures of one kind first',
            )
        return pixels
