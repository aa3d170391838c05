"""Sets of about `size` bytes."""

import io
from pathlib import Path

import numpy as np

import mds

MB = 10**6


def noise(shape, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    if dtype == np.float32:
        return random.random(shape, np.float32)
    return random.integers(0, 100, shape, dtype)


def wide(size, steps=200, seed=0):
    """At 0.5 GB, [16000, 200, 40] with a mask, a 400-wide vector and a label."""
    rows = round(16_000 * size / (500 * MB))
    lengths = np.random.default_rng(seed).integers(steps // 2, steps + 1, rows)
    audio = mds.Field(
        noise((rows, steps, 40), seed=seed), mask=np.arange(steps) < lengths[:, None], time_axis=1
    )
    return mds.MultiDataSet(
        {"audio": audio, "ivector": noise((rows, 400))}, {"label": noise(rows, np.int64)}
    )


def narrow(size):
    """At 0.5 GB, 600,000 images of 28x28 with 16 floats and a label."""
    rows = round(600_000 * size / (500 * MB))
    features = {"image": noise((rows, 28, 28), np.uint8), "extra": noise((rows, 16))}
    return mds.MultiDataSet(features, {"label": noise(rows, np.int64)})


def _ragged(size, shortest, longest, item, dtype):
    row_bytes = (shortest + longest) / 2 * np.prod(item) * np.dtype(dtype).itemsize
    lengths = np.random.default_rng(0).integers(shortest, longest + 1, round(size / row_bytes))
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return mds.MultiDataSet({"rows": mds.Ragged(noise((offsets[-1], *item), dtype), offsets)})


def frames(size):
    return _ragged(size, 50, 400, (40,), np.float32)


def tokens(size):
    return _ragged(size, 5, 128, (), np.int32)


def mixed(rows):
    """Ragged tokens, a vector and a label: about 540 bytes a row."""
    offsets = np.cumsum([0, *np.random.default_rng(0).integers(5, 129, rows)])
    tokens = mds.Ragged(noise(offsets[-1], np.int32), offsets)
    features = {"tokens": tokens, "vector": noise((rows, 64))}
    return mds.MultiDataSet(features, {"label": noise(rows, np.int64)})


def documents(size, seed=0):
    """A pyarrow table of texts of about 2 kB, with an id. One in four is not all ASCII."""
    import pyarrow as pa

    random = np.random.default_rng(seed)
    letters = np.array(list("etaoinshrdlcumwfgypbvk"))
    words = np.array(["".join(random.choice(letters, n)) for n in random.integers(1, 10, 30_000)])
    # Pieces of one long stream of words, whose frequencies follow Zipf's law.
    stream = " ".join(words[(random.zipf(1.1, 4_000_000) - 1) % len(words)])
    lengths = random.lognormal(7.3, 0.8, size // 2040).clip(20, 10**5).astype(int)
    starts = random.integers(0, len(stream) - 10**5, len(lengths))
    texts = [
        stream[start : start + length] + "\N{RIGHT SINGLE QUOTATION MARK}" * (start % 4 == 0)
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True)
    ]
    return pa.table({"text": texts, "id": np.arange(len(texts))})


def write_documents(path, size):
    """One Parquet file as pyarrow writes it by default, with a row group for each 100 MB."""
    import pyarrow.parquet as pq

    table = documents(min(size, 100 * MB))
    with pq.ParquetWriter(path, table.schema) as writer:
        for _ in range(max(1, size // (100 * MB))):
            writer.write_table(table)


def readings(size):
    """A pyarrow table that takes about 100 bytes a row as CSV: a key, a time, and ten numbers."""
    import pyarrow as pa

    random, rows = np.random.default_rng(0), size // 100
    return pa.table(
        {
            "sensor": np.char.add("s", random.integers(0, 1000, rows).astype(str)),
            "time": np.datetime64("2024-01-01T00:00:00") + np.arange(rows),
            **{f"count{n}": random.integers(0, 10**5, rows) for n in range(4)},
            **{f"level{n}": random.normal(size=rows).round(5) for n in range(6)},
        }
    )


def write_csv(path, table_of, size):
    import pyarrow.csv

    table = table_of(min(size, 100 * MB))
    with pyarrow.csv.CSVWriter(path, table.schema) as writer:
        for _ in range(max(1, size // (100 * MB))):
            writer.write_table(table)


def unequal_shards(size, count):
    """Shards of `wide` whose T runs from 150 to 200."""
    steps = np.linspace(150, 200, count).round().astype(int)
    np.random.default_rng(0).shuffle(steps)
    return (wide(size / count, each, seed) for seed, each in enumerate(steps))


def arrays_of(dataset):
    """A dense set as a peer would hold it."""
    arrays = {name: field.values for name, field in dataset.fields.items()}
    masks = {f"{name}_mask": f.mask for name, f in dataset.fields.items() if f.mask is not None}
    return arrays | masks


def epoch(rows, batches=None):
    """The rows of each shuffled batch of 256."""
    order = np.random.default_rng(1).permutation(rows)
    return [order[start : start + 256] for start in range(0, rows, 256)][:batches]


def write_photos(folder, count):
    """JPEGs of 500x375 in ten classes. Their detail falls off with its size, as a photo's does."""
    from PIL import Image

    random, kinds = np.random.default_rng(0), []
    for _ in range(16):
        layers = (
            random.normal(0, 1.6 * side**0.4, (750 // side, 1000 // side, 3))
            for side in (2, 4, 16, 64)
        )
        images = (
            Image.fromarray((128 + 5 * each).clip(0, 255).astype(np.uint8)) for each in layers
        )
        pixels = sum(np.asarray(each.resize((500, 375)), float) - 128 for each in images) + 128
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            file := io.BytesIO(), "JPEG", quality=90
        )
        kinds.append(file.getvalue())
    for number in range(count):
        (path := Path(folder, str(number % 10), f"{number}.jpg")).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(kinds[number % len(kinds)])
