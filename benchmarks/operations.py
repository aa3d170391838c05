"""Changing a set of a million real rows, beside Hugging Face datasets and TRL."""

import sysconfig
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

import mds
from benchmarks.measure import compare, each_of, remove

ROWS = 1_000_000


def source_files():
    """The Python source that is installed beside this, which every machine has plenty of."""
    for folder in ("purelib", "stdlib"):
        for path in sorted(Path(sysconfig.get_path(folder)).rglob("*.py")):
            yield path.read_text("utf-8", "replace")


def lines(rows=ROWS):
    texts = (line.strip() for text in source_files() for line in text.splitlines())
    texts = list(islice(filter(None, texts), rows))
    return pa.table({"text": texts, "length": list(map(len, texts)), "id": np.arange(len(texts))})


def paragraphs(rows=ROWS):
    """Ragged rows with a token for each four characters of the source between two blank lines."""
    lengths = (len(each) // 4 + 1 for text in source_files() for each in text.split("\n\n"))
    offsets = np.cumsum([0, *np.resize(list(islice(lengths, rows)), rows).clip(max=2048)])
    return mds.Ragged(np.arange(offsets[-1], dtype=np.int32) % 50_000, offsets)


def saved_by_both(table, folder):
    datasets.disable_progress_bars()
    datasets.disable_caching()
    datasets.Dataset(table, fingerprint="rows").save_to_disk(folder / "theirs")
    return mds.from_table(table, out=folder / "set.mds"), datasets.load_from_disk(folder / "theirs")


def choosing(folder, size):
    ours, theirs = saved_by_both(lines(), folder)
    column, as_arrow = np.random.default_rng(0).random(ROWS), theirs.with_format("arrow")
    jobs = {
        "filter by a number": (
            lambda: ours.filter(lambda batch: batch.features["length"] > 40, fields="length"),
            lambda: as_arrow.filter(
                lambda n: n.to_numpy() > 40, input_columns="length", batched=True
            ),
        ),
        "filter by text": (
            lambda: ours.filter(
                lambda batch: ["def" in t for t in batch.features["text"]], fields="text"
            ),
            lambda: theirs.filter(
                lambda ts: ["def" in t for t in ts], input_columns="text", batched=True
            ),
        ),
        "sort by a number": (lambda: ours.sort("length"), lambda: theirs.sort("length")),
        "sort by text": (lambda: ours.sort("text"), lambda: theirs.sort("text")),
        "add a column": (
            lambda: ours.replace(features={"score": column}),
            lambda: theirs.add_column("score", column),
        ),
    }
    for name, (mine, other) in jobs.items():
        assert mine().features["id"][:1000].tolist() == list(other().with_format(None)[:1000]["id"])
        yield compare(name, "datasets", mine, other, rounds=5)


def mapping(folder, size):
    from transformers import AutoTokenizer

    ours, theirs = saved_by_both(lines(), folder)
    tokenizer, out = (
        AutoTokenizer.from_pretrained("google-bert/bert-base-uncased"),
        folder / "out.mds",
    )
    fast = tokenizer.backend_tokenizer
    functions = {
        "word lengths": lambda texts: {"words": [list(map(len, text.split())) for text in texts]},
        "a tokenizer of tokenizers": lambda texts: {
            "ids": [each.ids for each in fast.encode_batch(texts)]
        },
        "the same of transformers": lambda texts: dict(tokenizer(texts, truncation=True)),
    }
    for name, fn in functions.items():
        yield compare(
            f"map on 2 workers, {name}",
            "datasets",
            lambda fn=fn: ours.map(
                lambda batch: fn(batch.features["text"].tolist()),
                fields="text",
                out=out,
                workers=2,
                sync=False,
            ),
            lambda fn=fn: theirs.map(
                fn,
                input_columns="text",
                remove_columns=theirs.column_names,
                batched=True,
                num_proc=2,
            ),
            before=lambda: remove(out),
            rounds=3,
        )


def packing(folder, size):
    from trl import pack_dataset

    tokens = paragraphs()
    table = pa.table(
        {"input_ids": pa.ListArray.from_arrays(tokens.offsets.astype(np.int32), tokens.values)}
    )
    ours, theirs = saved_by_both(table, folder)
    rows = len(ours.packed("input_ids", 2048)), len(pack_dataset(theirs, 2048, strategy="bfd"))
    print(
        "padding is {:.3%}, and TRL's {:.3%}".format(
            *(1 - len(tokens.values) / (2048 * n) for n in rows)
        )
    )
    jobs = {
        "plan packing": lambda: ours.packed("input_ids", 2048),
        "pack and save": lambda: ours.packed("input_ids", 2048).save(
            folder / "out.mds", sync=False
        ),
    }
    for name, job in jobs.items():
        yield compare(
            name, "TRL", job, lambda: pack_dataset(theirs, 2048, strategy="bfd"), rounds=3
        )


def cropping(folder, size):
    """Two seconds at 16 kHz."""
    crop, starts = 32_000, np.random.default_rng(0).random(200)

    def crops(seconds):
        length, path = 16_000 * seconds, folder / f"{seconds}.mds"
        mds.MultiDataSet({"x": mds.Ragged(np.ones(length, np.float32), [0, length])}).save(path)
        places = (starts * (length - crop)).astype(int)
        return each_of(lambda at: mds.open(path).features["x"][0, at : at + crop], places)

    yield compare(
        "open and crop 2 s of 30 minutes", "of 10 s", crops(1800), crops(10), per=len(starts)
    )
