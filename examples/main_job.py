"""Several processes write shards of unequal length; another merges, reloads and checks them.

By default the shards are random speech features, with more frames in each shard than in the last.
"""

import argparse
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import mds

SHARDS = 12
MakeShard = Callable[[int], mds.MultiDataSet]


def speech_shard(rank: int) -> mds.MultiDataSet:
    random = np.random.default_rng(rank)
    examples, frames = 20 + rank, 50 + 5 * rank
    audio = random.random((examples, frames, 13), np.float32)
    valid = np.arange(frames) < random.integers(10, frames, (examples, 1))
    return mds.MultiDataSet(
        features={"audio": mds.Field(audio, mask=valid, time_axis=1)},
        labels={"word": mds.Field(random.integers(2, size=examples), classes=["no", "yes"])},
        metadata=[{"utterance": f"{rank}-{row}"} for row in range(examples)],
    )


def mnist_shard(folder: Path, rank: int) -> mds.MultiDataSet:
    digits = mds.read_mnist(folder, "test")
    start, stop = (len(digits) * edge**2 // SHARDS**2 for edge in (rank, rank + 1))
    return digits[start:stop]


def write_shard(make: MakeShard, folder: Path, rank: int) -> None:
    make(rank).save(folder / "shards" / f"{rank}.mds")


def contents(data: mds.MultiDataSet) -> list[np.ndarray]:
    """The labels, and the feature without its padding."""
    values, mask = data.features[0], data.features_masks[0]
    return [data.labels[0], values if mask is None else values[mask]]


def merge_and_check(make: MakeShard, folder: Path) -> mds.MultiDataSet:
    mds.merge(folder / "shards", out=folder / "all.mds").close()
    data = mds.load(folder / "all.mds")
    start = 0
    for shard in map(make, range(SHARDS)):
        rows = data[start : start + len(shard)]
        assert all(map(np.array_equal, contents(rows), contents(shard)))
        assert rows.metadata == shard.metadata
        start += len(shard)
    assert start == len(data)
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, metavar="FOLDER", help="use its two t10k files")
    mnist = parser.parse_args().mnist
    make = partial(mnist_shard, mnist) if mnist else speech_shard

    with tempfile.TemporaryDirectory() as scratch:
        with ProcessPoolExecutor(3) as writers:
            list(writers.map(partial(write_shard, make, Path(scratch)), range(SHARDS)))
        data = merge_and_check(make, Path(scratch))

    print(data)
    print(f"all {len(data):,} examples match their {SHARDS} shards")
    if mnist:
        print(f"pixel sum: {data.features['image'].sum():,}")


if __name__ == "__main__":
    main()
