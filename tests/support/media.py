"""Image and audio files, and folders and archives of them."""

import io
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image


def photo(height=30, width=40, seed=0):
    """Smooth, so that JPEG keeps it well, and like none of its turns."""
    coarse = np.random.RandomState(seed).randint(256, size=(5, 6, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def image_file(pixels=None, kind="PNG", mode=None, orientation=None, **options):
    image = Image.fromarray(photo() if pixels is None else pixels)
    if orientation:
        (exif := options.setdefault("exif", Image.Exif()))[0x0112] = orientation
        options["exif"] = exif.tobytes()
    (image.convert(mode) if mode else image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def noise(frames=800, channels=1, seed=0):
    """Values that 16 bits hold exactly."""
    levels = np.random.RandomState(seed).randint(-9000, 9000, (frames, channels))
    return (levels / 32768).astype(np.float32)


def audio_file(samples=None, rate=8000, kind="WAV", **options):
    samples = noise() if samples is None else samples
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind, **options)
    return file.getvalue()


def folder_of(files, name="folder"):
    for path, content in files.items():
        (target := Path(name, path)).parent.mkdir(parents=True, exist_ok=True)
        target.mkdir(exist_ok=True) if path.endswith("/") else target.write_bytes(content)
    return name


def zip_of(files, name="all.zip"):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return name


def tar_of(files, name="all.tar"):
    """`files` is a dict, or a list of pairs."""
    with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as archive:
        for path, content in files.items() if isinstance(files, dict) else files:
            entry = tarfile.TarInfo(path)
            entry.size, entry.type = len(content), b"5" if path.endswith("/") else b"0"
            archive.addfile(entry, io.BytesIO(content))
    return name


def tgz_of(files):
    return tar_of(files, "all.tar.gz")
