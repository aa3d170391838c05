"""Time and added memory at one size and at ten times that, each in a new process."""

from benchmarks.measure import in_new_process, remove
from benchmarks.workloads import MB

SAVED = "wide({size}).save('{folder}/set.mds', sync=False)"
SMALL_SHARDS = """
shards = [wide(500_000, steps) for steps in range(150, 201)]
for number in range({shards}):
    shards[number % 51].save(f'{folder}/shards/{{number}}.mds', sync=False)
"""
OWN_CLASSES = """
for number in range({shards}):
    speakers = mds.Field(np.arange(100), classes=[f'{{number}} {{code}}' for code in range(100)])
    mds.MultiDataSet(labels=speakers).save(f'{folder}/shards/{{number}}.mds', sync=False)
"""
COMMITS = """
with mds.Writer('{folder}/set.mds', sync=False) as writer:
    for number in range({shards}):
        writer.append(batches[number % 51])
        writer.commit()
"""
ROWS = """
ds = tokens({size} * 0.532)
column = noise(len(ds), np.int64)
ds = ds.replace(features={{'n': column, 'id': np.arange(len(ds))}})
ds.save('{folder}/set.mds', sync=False)
keyed = mds.MultiDataSet({{'id': np.arange(len(ds))[::-1], 'x': column}})
ds = mds.open('{folder}/set.mds')
"""
SMALL_BATCHES = "batches = [wide(60_000, 10 + steps) for steps in range(51)]"

# For each case: what is not measured, and what is.
CASES = {
    "save": ("ds = wide({size})", "ds.save('{folder}/out.mds', sync=False)"),
    "save, strided": (
        "ds = mds.MultiDataSet(wide({size}).features['audio'].transpose(0, 2, 1))",
        "ds.save('{folder}/out.mds', sync=False)",
    ),
    "save, ragged": ("ds = tokens({size})", "ds.save('{folder}/out.mds', sync=False)"),
    "save, lazy": (SAVED, "mds.open('{folder}/set.mds').save('{folder}/out.mds', sync=False)"),
    "save, lazy and shuffled": (
        SAVED,
        "ds = mds.open('{folder}/set.mds'); ds.shuffle(0).save('{folder}/out.mds', sync=False)",
    ),
    "save, lazy, to Zarr": (
        f"import zarr; {SAVED}",
        "mds.open('{folder}/set.mds').save('{folder}/out.zarr', sync=False)",
    ),
    "load, beyond the set": (SAVED, "ds = mds.load('{folder}/set.mds'); before += ds.nbytes"),
    "load, ragged, beyond the set": (
        "tokens({size}).save('{folder}/set.mds', sync=False)",
        "ds = mds.load('{folder}/set.mds'); before += ds.nbytes",
    ),
    "Parquet of documents to .mds, with importing pyarrow": (
        # In another process, or the measured one would reuse the memory that this frees.
        """
        from benchmarks.measure import in_new_process
        in_new_process("", "write_documents('{folder}/set.parquet', {size})")
        """,
        "mds.read_table('{folder}/set.parquet', out='{folder}/out.mds', sync=False)",
    ),
    "CSV of readings to .mds, with importing pyarrow": (
        """
        from benchmarks.measure import in_new_process
        in_new_process("", "write_csv('{folder}/set.csv', readings, {size})")
        """,
        "mds.read_table('{folder}/set.csv', out='{folder}/out.mds', sync=False)",
    ),
    "a folder of 10,000 or 100,000 JPEGs to .mds, with importing Pillow": (
        """
        from benchmarks.measure import in_new_process
        in_new_process("", "write_photos('{folder}/photos', 10 * {shards})")
        """,
        "mds.read_folder('{folder}/photos', labels='folder', out='{folder}/out.mds', sync=False)",
    ),
    "a deflated npz to .mds": (
        """
        from benchmarks.measure import in_new_process
        in_new_process("", "np.savez_compressed('{folder}/set.npz', **arrays_of(narrow({size})))")
        """,
        "mds.read_arrays('{folder}/set.npz', features=['image', 'extra'], labels='label', "
        "out='{folder}/out.mds', sync=False)",
    ),
    **{
        f"{name}, 1 or 10 million rows": (ROWS, work)
        for name, work in {
            "filter": "ds.filter(lambda batch: batch.features['n'] > 50, fields='n')",
            "sort": "ds.sort('n')",
            "unique, by tokens": "ds.unique('rows')",
            "add a column": "ds.replace(features={{'more': column}})",
            "join on a key": "ds.join(keyed, on='id')",
            "map, in the parent": "ds.map(lambda b: {{'x': b.features['n']}}, fields='n', "
            "out='{folder}/out.mds', workers=2, sync=False)",
            "plan packing": "ds.packed('rows', 2048)",
            "stats of tokens": "ds.stats('rows')",
        }.items()
    },
    "merge of 16 files": (
        """
        for number, shard in enumerate(unequal_shards({size}, 16)):
            shard.save(f'{folder}/shards/{{number}}.mds', sync=False)
        """,
        "mds.merge('{folder}/shards', out='{folder}/out.mds', sync=False)",
    ),
    "Writer, single examples, T growing": (
        "examples = [wide(31_250, steps) for steps in range(150, 250)]; count = {size} // 32_000",
        """
        with mds.Writer('{folder}/out.mds', sync=False) as writer:
            for number in range(count):
                writer.append(examples[100 * number // count])
        """,
    ),
    "open 1,000 or 10,000 shards": (SMALL_SHARDS, "mds.open('{folder}/shards')[0]"),
    "merge 1,000 or 10,000 shards": (
        SMALL_SHARDS,
        "mds.merge('{folder}/shards', out='{folder}/out.mds', sync=False)",
    ),
    "the same, with 100 new classes in each": (
        OWN_CLASSES,
        "mds.merge('{folder}/shards', out='{folder}/out.mds', sync=False)",
    ),
    "split by 33,000 or 330,000 strata into 100 parts": (
        "values = np.arange(99 * {shards}) // 3; ds = mds.MultiDataSet(values)",
        "ds.split([0.01] * 100, stratify=values, seed=0)",
    ),
    "a shuffled epoch of 10 or 100 million rows": (
        "ds = mds.MultiDataSet(np.ones(10_000 * {shards}, np.uint8))",
        "for batch in ds.batches(10_000, shuffle=True): pass",
    ),
    "merge 10,000 or 100,000 sets of one example": (
        """
        arrays = (np.ones((1, 5 + number % 9, 4)) for number in range(10 * {shards}))
        sets = [mds.MultiDataSet(each, [1], metadata=['m'], time_axis=1) for each in arrays]
        """,
        "mds.merge(sets)",
    ),
    "1,000 or 10,000 small commits": (SMALL_BATCHES, COMMITS),
    "open that file and read a batch": (
        SMALL_BATCHES + COMMITS,
        "ds = mds.open('{folder}/set.mds'); ds[epoch(len(ds))[0]]",
    ),
    "load that file, beyond the set": (
        SMALL_BATCHES + COMMITS,
        "ds = mds.load('{folder}/set.mds'); before += ds.nbytes",
    ),
}


def run(folder, size):
    for name, codes in CASES.items():
        cells = []
        for scale in (1, 10):
            (scratch := folder / "growth").mkdir()
            values = {"folder": scratch, "size": size * scale, "shards": size * scale // 500_000}
            duration, added, mapped = in_new_process(*(code.format(**values) for code in codes))
            memory = f"{added / MB:.0f} MB"
            if mapped > 20 * MB:
                memory = f"{(added - mapped) / MB:.0f} MB, and {mapped / MB:,.0f} MB mapped"
            cells.append(f"{duration:.2f} s | {memory}")
            remove(scratch)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
