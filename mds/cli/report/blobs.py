"""Telling the kind of file that a bytes value holds, from its first bytes."""

import re
from contextlib import suppress

from mds.base.errors import MdsError
from mds.core.display import format_bytes
from mds.media import images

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


def kind_of(blob: bytes) -> str | None:
    return next((kind for kind, start in _KINDS.items() if re.match(start, blob, re.DOTALL)), None)


def described(blob: bytes) -> str:
    """Such as "<JPEG, 640 x 480, 31.2 kB>"."""
    kind, pixels = kind_of(blob), []
    if kind is None and len(blob) <= _SPELLED_OUT_BYTES:
        return repr(blob)
    with suppress(MdsError, ModuleNotFoundError):
        height, width = images.size_of(blob)
        pixels = [f"{width} \N{MULTIPLICATION SIGN} {height}"]
    return f"<{', '.join([kind or 'bytes', *pixels, format_bytes(len(blob))])}>"
