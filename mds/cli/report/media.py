"""An example's image or audio, as a small picture or a player."""

import base64
import io
import wave
from contextlib import suppress

import numpy as np

from mds.base.errors import MdsError
from mds.cli.report.examples import Entry
from mds.cli.report.markup import Markup, tag
from mds.cli.report.pictures import png_tag
from mds.core.dtypes import BYTE, BYTES, Array
from mds.core.ragged import unnest
from mds.media import audio, images

_LONGEST_SIDE = 240
_SECONDS = 30
_LOWEST_RATE, _HIGHEST_RATE = 8000, 24000


class Media:
    """`notes` gathers what a reader should know of the media that was shown, or could not be."""

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}

    def of(self, entry: Entry, rate: int | None) -> Markup | None:
        """For an entry's first file, or its decoded values. `rate` is that of decoded audio."""
        field, items = entry.field, unnest(entry.values)[1]
        if not items.size or (entry.valid is not None and not entry.valid.all()):
            return None
        if field.dtype == BYTES:
            return self._of_file(items.flat[0])
        if rate and field.dtype.kind == "f" and items.ndim in (1, 2):
            return self._player(items.reshape(len(items), -1).mean(axis=1), rate)
        if (field.dtype, field.depth) == (BYTE, 2) and field.shape in ((1,), (3,), (4,)):
            with suppress(TypeError):  # Its rows are not those of a picture.
                pixels = np.asarray(entry.values)
                step = -(-max(pixels.shape) // _LONGEST_SIDE)
                return png_tag(pixels[::step, ::step], "photo")
        return None

    def _of_file(self, content: bytes) -> Markup | None:
        for show in (_photo, self._recording):
            try:
                return show(content)
            except MdsError:
                pass
            except ModuleNotFoundError as error:
                self.notes[f"To show images or audio, {error}."] = None
        return None

    def _recording(self, content: bytes) -> Markup:
        size = audio.size_of(content)
        rate = min(max(size.rate, _LOWEST_RATE), _HIGHEST_RATE)
        length = min(audio.resampled_length(size.frames, size.rate, rate), _SECONDS * rate + 1)
        with audio.opened(io.BytesIO(content)) as recording:
            samples = recording.samples(range(length), size.frames, rate, mixes_down=True)
        return self._player(samples[:, 0], rate)

    def _player(self, samples: Array, rate: int) -> Markup:
        if len(samples) > _SECONDS * rate:
            self.notes[f"Players have the first {_SECONDS} seconds."] = None
        levels = np.nan_to_num(samples[: _SECONDS * rate]).clip(-1, 1) * 32767
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((1, 2, rate, 0, "NONE", ""))
            sound.writeframes(levels.round().astype(np.int16).tobytes())
        address = f"data:audio/wav;base64,{base64.b64encode(file.getvalue()).decode()}"
        return tag("audio", src=address, controls="")


def _photo(content: bytes) -> Markup:
    with images.opened(content, upright=True) as picture:
        scale = min(1, _LONGEST_SIDE / max(picture.size))
        size = images.Size(*(max(1, round(scale * side)) for side in picture.size))
        return png_tag(picture.first_page(size, "RGBA"), "photo")
