"""Audio files, by soundfile and soxr. A frame is one sample of each channel."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from mds.base import magic
from mds.base.errors import CorruptFileError, LimitError, import_extra
from mds.core.dtypes import Array, Ints
from mds.core.rows import ceil_divide

Frames = TypeVar("Frames", int, Ints)

# soundfile reads none of the last four. They are listed so that no recording is skipped in silence.
SUFFIXES = frozenset(
    {"wav", "wave", "flac", "mp3", "ogg", "oga", "opus", "aif", "aiff", "aifc", "au", "caf", "sph"}
    | {"w64", "rf64", "m4a", "aac", "wma", "amr"}
)
MOST_SAMPLES = 1 << 32  # Twelve hours of stereo at 48 kHz.

# In other encodings, a seek does not give exactly the samples that a read from the start does.
_EXACT_SEEKS = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")
# The resampling filter reaches less far than this, in frames at the lower rate.
_FILTER_REACH = 256
_COUNTED_AT_ONCE = 1 << 16


class Size(NamedTuple):
    rate: int
    frames: int
    channels: int


class TooManySamplesError(LimitError, CorruptFileError):
    """It counts as damage, since the length is most often that of a broken header."""


def soundfile() -> Any:
    return import_extra("soundfile", "audio")


def resampled_length(frames: Frames, rate: Frames, new_rate: int) -> Frames:
    """Rounded to the nearest frame, as soxr does."""
    return (2 * frames * new_rate + rate) // (2 * rate)


def size_of(content: bytes) -> Size:
    with opened(io.BytesIO(content)) as recording:
        return recording.counted_size()


@contextmanager
def opened(file: IO[bytes]) -> Iterator["Recording"]:
    """Whatever soundfile raises in the block becomes a `CorruptFileError`."""
    library = soundfile()
    try:
        sound = library.SoundFile(file)
        # Or soundfile seeks after each read to where it is, which in FLAC costs as much as a crop.
        sound.seekable = lambda: False
    except library.LibsndfileError:
        file.seek(0)
        head = file.read(magic.HEAD_BYTES)
        raise CorruptFileError(magic.unreadable("audio that soundfile reads", head)) from None
    try:
        with sound:
            yield Recording(sound)
    except library.LibsndfileError as error:
        raise CorruptFileError(f"it does not decode ({error.error_string})") from None


class Recording:
    """An audio file of which only the header has been read."""

    def __init__(self, sound: Any) -> None:
        self._sound, self._decoded = sound, None
        self.size = Size(sound.samplerate, sound.frames, sound.channels)
        # An MP3 need not state its length, and soundfile then guesses it from the first frame.
        self.is_length_stated = sound.format != "MP3"
        if sound.frames * sound.channels > MOST_SAMPLES:
            raise TooManySamplesError(
                f"it states no length, or one past the limit of {MOST_SAMPLES:,} samples",
                "encode it again to a file, or in shorter pieces",
            )

    def counted_size(self) -> Size:
        """The size, with the frames that it really has."""
        if self.is_length_stated:
            return self.size
        block, frames = np.empty((_COUNTED_AT_ONCE, self.size.channels), np.float32), 0
        while count := len(self._sound.read(out=block)):
            frames += count
        return self.size._replace(frames=frames)

    def samples(self, span: range, frames: int, rate: int, mixes_down: bool) -> Array:
        """`[T, C]`: a span of the recording at `rate`. `frames` is its whole length as stored.

        Each second is resampled on its own, with enough of its neighbours to leave no seam. So a
        crop has exactly the values that the whole has there.
        """
        own_rate = self.size.rate
        if rate == own_rate or not span:
            return self._stored(span if span else range(0), mixes_down)
        period = own_rate // math.gcd(own_rate, rate)  # At its multiples, both rates have a frame.
        margin = period * ceil_divide(_FILTER_REACH * own_rate, min(rate, own_rate) * period)

        def needed(first: int, last: int) -> range:
            start, stop = first * own_rate - margin, (last + 1) * own_rate + margin
            return range(max(0, start), min(frames, stop))

        seconds = range(span.start // rate, ceil_divide(span.stop, rate))
        stored = self._stored(whole := needed(seconds[0], seconds[-1]), mixes_down)
        resample = import_extra("soxr", "audio").resample
        result = np.zeros((len(seconds), rate, stored.shape[1]), np.float32)
        for second, out in zip(seconds, result, strict=True):
            own = needed(second, second)
            piece = resample(stored[own.start - whole.start :][: len(own)], own_rate, rate)
            piece = piece[second * rate - own.start * rate // own_rate :][:rate]
            out[: len(piece)] = piece
        return result.reshape(-1, stored.shape[1])[span.start % rate :][: len(span)]

    def _stored(self, span: range, mixes_down: bool) -> Array:
        sound = self._sound
        if sound.subtype.startswith(_EXACT_SEEKS):
            if sound.tell() != span.start:
                sound.seek(span.start)
            samples = sound.read(len(span), "float32", always_2d=True)
        else:
            if self._decoded is None:
                self._decoded = sound.read(sound.frames, "float32", always_2d=True)
            samples = self._decoded[span.start : span.stop]
        if len(samples) < len(span):
            raise CorruptFileError(f"it is cut short before frame {span.stop:,}")
        is_mixed = mixes_down and self.size.channels > 1
        result: Array = samples.mean(axis=1, keepdims=True) if is_mixed else samples
        return result
