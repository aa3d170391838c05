"""`Feed`: its padding beside that of Lhotse's sampler, and how soon it starts."""

import numpy as np

import mds
from benchmarks import operations
from benchmarks.measure import seconds


def _with_lengths(lengths):
    offsets = np.append(0, lengths.cumsum())
    return mds.MultiDataSet({"x": mds.Ragged(np.broadcast_to(np.int8(1), offsets[-1]), offsets)})


def _tell(name, batches, budget):
    """`batches` has the lengths of each batch's rows."""
    padded, real = (sum(len(each) * max(each) for each in batches), sum(map(sum, batches)))
    shares = (
        f"{1 - real / padded:.1%} padding, {padded / (budget * len(batches)):.1%} of the budget"
    )
    print(f"{name:46} {len(batches):,} batches, {shares}")


def budgets(folder, size):
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    lengths, budget = operations.paragraphs(200_000).lengths, 16_384
    data = _with_lengths(lengths)
    for world_size in (1, 8):
        feeds = (
            mds.Feed(data, max_tokens={"x": budget}, pad=False, rank=r, world_size=world_size)
            for r in range(world_size)
        )
        _tell(
            f"Feed on {world_size}",
            [b.features["x"].lengths for feed in feeds for b in feed],
            budget,
        )
    cuts = CutSet.from_cuts(MonoCut(str(row), 0, float(n), 0) for row, n in enumerate(lengths))
    for buckets in (10, 100):
        sampler = DynamicBucketingSampler(
            cuts, max_duration=budget, shuffle=True, num_buckets=buckets
        )
        _tell(
            f"Lhotse, {buckets} buckets",
            [[cut.duration for cut in batch] for batch in sampler],
            budget,
        )
    yield from ()


def starting(folder, size):
    mds.MultiDataSet(np.broadcast_to(np.uint8(1), 10**9)).save(
        billion := folder / "billion.mds", sync=False
    )
    print(
        "the first batch of a billion rows: "
        f"{seconds(lambda: next(iter(mds.Feed(mds.open(billion), 256)))):.3f} s"
    )
    _with_lengths(np.resize(operations.paragraphs().lengths, 10**7)).save(
        path := folder / "set.mds", sync=False
    )
    for options in ({"batch_size": 256}, {"max_tokens": {"x": 16_384}}):
        feed = mds.Feed(mds.open(path), **options)
        feed.load_state_dict(feed.state_dict() | {"offset": 5_000_000})
        next(iter(feed))

        def resume(state=feed.state_dict(), options=options):  # noqa: B008
            feed = mds.Feed(mds.open(path), **options)
            feed.load_state_dict(state)
            return len(feed), next(iter(feed))

        print(f"open and resume in the middle of ten million, {options}: {seconds(resume):.3f} s")
    yield from ()
