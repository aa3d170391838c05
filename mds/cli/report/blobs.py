"""Telling the kind of file that a bytes value holds, from its first bytes."""

import re
import struct

from mds.core.display import format_bytes

_KINDS = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "GIF": rb"GIF8[79]a",
    "WebP": rb"RIFF....WEBP",
    "WAV": rb"RIFF....WAVE",
    "FLAC": rb"fLaC",
    "Ogg": rb"OggS",
    "MP3": rb"ID3[\x02-\x04]|\xff[\xf2\xf3\xfa\xfb]",
    "MP4": rb"....ftyp",
    "PDF": rb"%PDF-",
    "zip": rb"PK\x03\x04",
    "gzip": rb"\x1f\x8b\x08",
    "npy": rb"\x93NUMPY",
}
_SPELLED_OUT_BYTES = 24
# The markers that begin a JPEG's frame. The three that are left out mean other things.
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def kind_of(blob: bytes) -> str | None:
    return next((kind for kind, start in _KINDS.items() if re.match(start, blob, re.DOTALL)), None)


def described(blob: bytes) -> str:
    """Such as "<JPEG, 640 x 480, 31.2 kB>"."""
    kind, size = kind_of(blob), pixel_size(blob)
    if kind is None and len(blob) <= _SPELLED_OUT_BYTES:
        return repr(blob)
    pixels = ["{} \N{MULTIPLICATION SIGN} {}".format(*size)] if size else []
    return f"<{', '.join([kind or 'bytes', *pixels, format_bytes(len(blob))])}>"


def pixel_size(blob: bytes) -> tuple[int, int] | None:
    """The width and height that a PNG or a JPEG claims."""
    kind, at = kind_of(blob), 2
    if kind == "PNG" and len(blob) >= 24:
        return struct.unpack_from(">II", blob, 16)
    while kind == "JPEG" and at + 9 <= len(blob) and blob[at] == 0xFF:
        if blob[at + 1] in _JPEG_FRAMES:
            height, width = struct.unpack_from(">HH", blob, at + 5)
            return width, height
        at += 2 + int.from_bytes(blob[at + 2 : at + 4])
    return None
