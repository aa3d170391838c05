"""An example's values as an image, a spectrogram or a curve."""

import base64
import math
import struct
import zlib
from enum import Enum, auto

import numpy as np

from mds.cli.report.charts import stretched_svg
from mds.cli.report.examples import Entry
from mds.cli.report.markup import Markup, tag
from mds.cli.report.tallies import as_floats
from mds.core.dtypes import BYTE, Array, kind
from mds.core.schema import FieldSchema

_IMAGE_PIXELS = 160, 160
_SPECTROGRAM_PIXELS = 96, 480
_CURVE_POINTS = 400
_LONGEST_LIST = 12
# Integers are most likely tokens, until there are as many as in a waveform.
_LONGEST_INTEGER_LIST = 2048
_FLAT_MNIST = (784,)
_GRAYS = np.array([(0, 0, 0), (255, 255, 255)])
_HEAT = np.array([(12, 10, 40), (72, 24, 112), (168, 50, 120), (244, 120, 84), (254, 244, 184)])
_NOT_FINITE = 0, 229, 255
_PNG_COLOR_TYPES = {1: 0, 3: 2, 4: 6}  # By channels.


class Form(Enum):
    TEXT = auto()
    CURVE = auto()
    IMAGE = auto()
    SPECTROGRAM = auto()


def form_of(field: FieldSchema, longest: int) -> Form:
    """How to show a field's examples. `longest` is the longest row of a ragged one."""
    shape = (*[longest] * field.depth, *field.shape)
    family, is_sequence = kind(field.dtype), bool(field.depth or field.time_axis)
    if field.classes is not None or field.depth > 1 or family not in "biufc" or 0 in shape:
        return Form.TEXT
    if shape == _FLAT_MNIST and not is_sequence:
        return Form.IMAGE
    if sum(size > 1 for size in shape) > 1:
        return Form.SPECTROGRAM if len(shape) == 2 and is_sequence else Form.IMAGE
    longest_list = _LONGEST_LIST if family in "fc" else _LONGEST_INTEGER_LIST
    return Form.CURVE if math.prod(shape) > longest_list else Form.TEXT


def picture(entry: Entry, form: Form, longest: int) -> Markup:
    """Masked values are left clear, so that the page's hatching shows through."""
    values, field = entry.values, entry.field
    valid = np.broadcast_to(True, values.shape) if entry.valid is None else entry.valid
    if form is Form.IMAGE:
        return png_tag(_rgba(_as_image(values, field), _as_image(valid, field), _GRAYS), "image")
    if form is Form.CURVE:
        drawing = _curve(values.reshape(-1), valid.reshape(-1))
    else:
        pixels = _rgba(_time_across(values, field), _time_across(valid, field), _HEAT)
        drawing = png_tag(pixels, "heat")
    # Ragged rows share one scale of time.
    share = len(values) / longest if field.depth else 1
    return tag("div", drawing, class_="strip", style=f"width:{share:.1%}")


def _time_across(array: Array, field: FieldSchema) -> Array:
    """Time from left to right, and the first channel at the bottom."""
    across = array if field.time_axis == 2 else array.T
    return _thinned(across, _SPECTROGRAM_PIXELS)[::-1, :, None]


def _as_image(array: Array, field: FieldSchema) -> Array:
    """`[H, W, 1]` or `[H, W, 3]`. Of a video or a stack, the first picture."""
    if array.ndim == 1:
        array = array.reshape(math.isqrt(array.size), -1)
    if field.time_axis and array.ndim > 2:
        array = np.moveaxis(array, field.time_axis - 1, 0)[0]
    while array.ndim > 3:
        array = array[0]
    if array.ndim == 2:
        array = array[:, :, None]
    elif array.shape[2] not in (1, 3, 4):
        array = np.moveaxis(array, 0, 2)
    return _thinned(array[:, :, : 3 if array.shape[2] in (3, 4) else 1], _IMAGE_PIXELS, alike=True)


def _thinned(array: Array, most: tuple[int, int], alike: bool = False) -> Array:
    down, across = (math.ceil(size / limit) for size, limit in zip(array.shape, most, strict=False))
    if alike:
        down = across = max(down, across)
    return array[::down, ::across]


def _scaled(values: Array, valid: Array) -> Array:
    """From 0 to 1 over the valid, finite values. Any that is not finite becomes NaN."""
    halves = as_floats(values) / 2  # So that no difference overflows.
    finite = np.isfinite(halves)
    shown = halves[valid & finite]
    low, high = (shown.min(), shown.max()) if shown.size else (0, 0)
    levels = (np.clip(halves, low, high) - low) / (high - low) if low < high else 0.5
    return np.where(finite, levels, np.nan)


def _rgba(values: Array, valid: Array, palette: Array) -> Array:
    is_photo = values.dtype == BYTE and values.shape[2] == 3
    levels = values / 255 if is_photo else _scaled(values, valid)
    if levels.shape[2] == 3:
        colors = 255 * levels
    else:
        stops = np.linspace(0, 1, len(palette))
        colors = np.dstack([np.interp(levels[:, :, 0], stops, channel) for channel in palette.T])
    colors[np.isnan(levels).any(axis=2)] = _NOT_FINITE
    opaque = valid.any(axis=2, keepdims=True)
    pixels: Array = np.dstack([colors * opaque, 255 * opaque]).round().astype(np.uint8)
    return pixels


def png_tag(pixels: Array, css_class: str) -> Markup:
    address = f"data:image/png;base64,{base64.b64encode(_png(pixels)).decode()}"
    return tag("img", src=address, class_=css_class, alt="the example's values")


def _png(pixels: Array) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = pixels.shape
    lines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # PNG's filter type 0: none.
    header = struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOR_TYPES[channels], 0, 0, 0)
    bodies = b"IHDR" + header, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, bodies))


def _curve(values: Array, valid: Array) -> Markup:
    """Each point spans the least and the greatest of its values, so that no peak is lost."""
    starts = np.arange(0, len(values), math.ceil(len(values) / _CURVE_POINTS))
    heights = np.where(valid, 94 - 88 * _scaled(values, valid), np.nan)
    tops, bottoms = np.fmin.reduceat(heights, starts), np.fmax.reduceat(heights, starts)
    line, move = [], "M"
    for x, (top, bottom) in enumerate(zip(tops, bottoms, strict=True)):
        if not math.isnan(top):
            line.append(f"{move}{x}.5 {top:.1f}V{bottom:.1f}")
        move = "M" if math.isnan(top) else "L"
    ground = "".join(
        f"M{x} 0h1v100h-1z" for x in np.flatnonzero(np.logical_or.reduceat(valid, starts))
    )
    paths = tag("path", d=ground, class_="ground"), tag("path", d="".join(line), class_="line")
    return stretched_svg(len(starts), paths, "curve", "the example's values")
