"""Decoding images and audio in a loader with two workers, beside torchvision and Lhotse."""

import lhotse
import numpy as np
import soundfile
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import mds
from benchmarks import workloads
from benchmarks.measure import compare

BATCH_SIZE, RATE = 64, 16000
WORKERS = {"num_workers": 2, "persistent_workers": True}


def epoch_of(loader):
    return lambda: sum(1 for _ in loader)


def images(folder, size):
    """Both give uint8 tensors of the same part of each picture."""
    workloads.write_photos(folder / "photos", count := size // 100_000)
    photos = mds.read_folder(folder / "photos", labels="folder", out=folder / "set.mds")
    ours = photos.decode_images("image", size=(224, 224))
    steps = [transforms.Resize(224), transforms.CenterCrop(224), transforms.PILToTensor()]
    theirs = datasets.ImageFolder(folder / "photos", transforms.Compose(steps))
    assert (
        np.abs(ours.features["image"][0] - theirs[0][0].permute(1, 2, 0).numpy() * 1.0).mean() < 3
    )
    print(f"{count:,} JPEGs of {photos.nbytes // count:,} bytes on average")
    yield compare(
        "64 JPEGs of 500x375 to 224x224",
        "torchvision",
        epoch_of(mds.torch.loader(mds.Feed(ours, BATCH_SIZE), **WORKERS)),
        epoch_of(DataLoader(theirs, BATCH_SIZE, shuffle=True, **WORKERS)),
        rounds=3,
        per=count / BATCH_SIZE,
    )


class LhotseCrops(torch.utils.data.Dataset):
    def __init__(self, paths, length):
        self.recordings, self.length = list(map(lhotse.Recording.from_file, paths)), length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        recording = self.recordings[index % len(self.recordings)]
        start = int(torch.randint(recording.num_samples - RATE, ()))
        return recording.load_audio(offset=start / RATE, duration=1)[0]


def audio(folder, size):
    """Recordings of ten minutes. Their loudness varies, and so does their bit rate."""
    (folder / "clips").mkdir()
    paths = [folder / f"clips/{number}.flac" for number in range(max(1, size // 15_000_000))]
    for seed, path in enumerate(paths):
        random = np.random.default_rng(seed)
        loudness = 10 ** random.uniform(-3, -1, 600).repeat(RATE)
        soundfile.write(path, random.normal(0, loudness), RATE)
    clips, count = mds.read_folder(folder / "clips", out=folder / "set.mds"), 64 * BATCH_SIZE
    ours = clips.decode_audio("audio").select(np.arange(count) % len(paths))
    feed = mds.Feed(ours, BATCH_SIZE, crop={"audio": RATE})
    yield compare(
        "64 crops of a second from long FLAC files",
        "Lhotse",
        epoch_of(mds.torch.loader(feed, **WORKERS)),
        epoch_of(DataLoader(LhotseCrops(paths, count), BATCH_SIZE, shuffle=True, **WORKERS)),
        rounds=5,
        per=count / BATCH_SIZE,
    )
