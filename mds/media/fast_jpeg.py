"""Pillow's steps for scaling a colour JPEG, in a third of its time and within 2 levels of it."""

import cykooz_resizer as resizer
import numpy as np
import simplejpeg

from mds.core.dtypes import Array

_RGB = resizer.PixelType.U8x3


def scaled(
    content: bytes,
    drafted: tuple[int, int],
    box: tuple[float, float, float, float],
    size: tuple[int, int],
) -> Array:
    """Decode at the width and height `drafted`, and scale `box` to the height and width `size`."""
    pixels = simplejpeg.decode_jpeg(content, min_width=drafted[0], min_height=drafted[1])
    (left, top, right, bottom), (height, width) = box, size
    options = resizer.ResizeOptions(
        resizer.ResizeAlg.convolution(resizer.FilterType.bilinear),
        crop_box=resizer.CropBox(left, top, right - left, bottom - top),
    )
    result = resizer.ImageData(width, height, _RGB)
    resizer.Resizer().resize(resizer.ImageData(*drafted, _RGB, pixels.tobytes()), result, options)
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(height, width, 3)
