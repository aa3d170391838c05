"""Text, Parquet and CSV, beside pyarrow and Hugging Face datasets."""

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import mds
from benchmarks import workloads
from benchmarks.measure import compare, each_of, remove


def text(folder, size):
    table = workloads.documents(size).select(["text"])
    ours = mds.from_table(table, out=folder / "set.mds").features["text"]
    least = pc.sum(pc.binary_length(table["text"])).as_py() + 8 * len(table)
    print(
        f"text takes {(folder / 'set.mds').stat().st_size / least:.4f} of UTF-8 and 8 bytes a row"
    )
    datasets.disable_progress_bars()
    datasets.Dataset(table, fingerprint="documents").save_to_disk(folder / "theirs")
    theirs, batches = datasets.load_from_disk(folder / "theirs"), workloads.epoch(len(table))
    assert ours[batches[0]].tolist() == theirs[batches[0]]["text"]
    yield compare(
        "256 random documents as str",
        "datasets",
        each_of(lambda rows: ours[rows].tolist(), batches),
        each_of(lambda rows: theirs[rows]["text"], batches),
        per=len(batches),
    )


def parquet(folder, size):
    path, out = folder / "set.parquet", folder / "set.mds"

    def write_tokens():
        mds.write_parquet(workloads.tokens(size), path, compression="zstd")

    writers = {"documents": lambda: workloads.write_documents(path, size), "tokens": write_tokens}
    for name, write in writers.items():
        write()
        yield compare(
            f"Parquet to .mds, sync=False, {name}",
            "pyarrow's read_table",
            lambda: mds.read_table(path, out=out, sync=False),
            lambda: pq.read_table(path),
            before=lambda: remove(out),
            rounds=5,
        )


def csv(folder, size):
    """Both write a file, and open it."""
    path, out, cache = folder / "set.csv", folder / "set.mds", folder / "cache"
    datasets.disable_progress_bars()
    datasets.config.HF_HUB_OFFLINE = True  # Or it reports each load to the Hub.
    for table_of in (workloads.documents, workloads.readings):
        workloads.write_csv(path, table_of, size)
        yield compare(
            f"CSV to .mds, sync=False, {table_of.__name__}",
            "datasets",
            lambda: mds.read_table(path, out=out, sync=False),
            lambda: datasets.load_dataset("csv", data_files=str(path), cache_dir=cache),
            before=lambda: remove(out, cache),
            rounds=3,
        )


def classes(folder, size):
    """A class for every tenth row, so that work for each class in each batch would show."""
    names = np.random.default_rng(0).integers(0, size // 2500, size // 250).astype(str)
    table = pa.table({"name": names.tolist()})
    yield compare(
        "text to classes",
        "np.unique",
        lambda: mds.from_table(table, classes="name"),
        lambda: np.unique(names, return_inverse=True),
        rounds=3,
    )
