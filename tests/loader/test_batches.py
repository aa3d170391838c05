"""`batches`: what it adds to a feed, and that it otherwise is one."""

import gc
import json
import pickle
import threading
from collections import deque
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds.dataset.sets import source_of
from mds.loader import prefetch, reading
from mds.sampling.plans import plan, pools
from mds.sources.base import Access
from mds.sources.memory import Memory
from mds.storage.layout import codecs
from tests.support import ids, numbered, peak_bytes, run_python, speech


def flat(batches):
    return [row for batch in ids(batches) for row in batch]


class Watched(Memory):
    """A set that passes for one on disk, notes what is read, and fails on the rows in `bad`."""

    access = Access.DISK

    def __init__(self, data, bad=()):
        source = source_of(data)
        super().__init__(source.schema, source.length, source.table)
        self.bad, self.reads, self.threads = set(bad), [], set()

    def take(self, rows, keys):
        self.reads.append(list(rows))
        self.threads.add(threading.current_thread())
        if self.bad.intersection(rows):
            raise mds.CorruptFileError("a bad row")
        return super().take(rows, keys)

    def batches(self, *arguments, **options):
        return mds.LazyDataSet(self, mds.Limits()).batches(*arguments, **options)

    def settle(self):
        gc.collect()
        for thread in self.threads - {threading.current_thread()}:
            thread.join(10)
            assert not thread.is_alive()


@pytest.fixture
def small_prefetches(monkeypatch):
    monkeypatch.setitem(prefetch._PREFETCH_BYTES, Access.DISK, 400)


@pytest.fixture
def small_groups(monkeypatch):
    """So that an epoch of a few rows is planned in several pieces."""
    monkeypatch.setattr(plan, "_DRAWS_AT_ONCE", 8)
    monkeypatch.setattr(plan, "_FIRST_DRAWS", 2)
    monkeypatch.setattr(pools, "_POOL_BATCHES", 3)
    monkeypatch.setattr(pools, "_FEWEST_POOL_ROUNDS", 2)


settings = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 9),
        "shuffle": st.sampled_from([False, True, "blocks"]),
        "last": st.sampled_from(["keep", "drop", "overlap", "repeat"]),
        "bucket_by": st.sampled_from([None, "tokens", "audio"]),
        "seed": st.integers(0, 3),
        "window_bytes": st.sampled_from([1, 1000, 8000]),
    }
)


@pytest.mark.parametrize(
    ("size", "last", "expected"),
    [
        (2, "keep", [[0, 1], [2, 3], [4]]),
        (2, "drop", [[0, 1], [2, 3]]),
        (2, "overlap", [[0, 1], [2, 3], [3, 4]]),
        (5, "overlap", [[0, 1, 2, 3, 4]]),
        (9, "keep", [[0, 1, 2, 3, 4]]),
        (9, "overlap", [[0, 1, 2, 3, 4]]),
        (9, "drop", []),
    ],
)
def test_the_last_batch(size, last, expected):
    for data in (numbered(5), Watched(numbered(5))):
        batches = data.batches(size, last=last, epochs=2)
        assert len(batches) == 2 * len(expected)
        assert ids(batches) == 2 * expected
        assert ids(batches) == []


@given(st.integers(0, 40), st.integers(1, 4), settings, st.booleans(), st.data())
def test_batches_and_a_feed_agree(small_groups, rows, world_size, options, pad, choices):
    data, rank = speech(rows), choices.draw(st.integers(0, world_size - 1))
    options |= {"rank": rank, "world_size": world_size, "pad": pad}
    options["last"] = choices.draw(st.sampled_from(["repeat", "drop", "fill"]))
    feed, batches = mds.Feed(data, **options), data.batches(**options, epochs=2)
    expected = [*feed, *feed]
    if options["last"] == "repeat" and len(feed) * world_size <= rows:  # No row is repeated.
        assert list(data.batches(**options | {"last": "keep"}, epochs=2)) == expected
    assert (len(batches), list(batches)) == (2 * len(feed), expected)
    if expected:
        batches = data.batches(**options, epochs=2)
        next(batches)
        (feed := mds.Feed(data, **options)).load_state_dict(batches.state_dict())
        assert next(iter(feed)) == expected[1]


def test_the_defaults_differ_from_a_feed_s_only_in_shuffle():
    assert list(speech().batches(5, shuffle=True, seed=0)) == list(mds.Feed(speech(), 5))
    assert list(speech().batches(5)) == list(mds.Feed(speech(), 5, shuffle=False))


def test_a_launcher_changes_nothing(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert flat(numbered(4).batches(2)) == [0, 1, 2, 3]


@pytest.mark.parametrize("bucket_by", [None, "tokens"])
def test_a_batch_may_be_far_larger_than_the_set(bucket_by):
    assert [len(batch) for batch in speech().batches(10**30, bucket_by=bucket_by)] == [12]


def test_epochs_are_completed_with_their_last_batch():
    batches = numbered(5).batches(2, epochs=None)
    assert [batches.epochs_completed for _ in islice(batches, 7)] == [0, 0, 1, 1, 1, 2, 2]
    with pytest.raises(TypeError, match="never end"):
        len(batches)


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_an_empty_set_has_no_batches(shuffle):
    assert list(speech()[:0].batches(4, shuffle=shuffle, bucket_by="tokens")) == []


@pytest.mark.parametrize("pad", [True, False])
@pytest.mark.parametrize("size", [1, 2, 7])
@pytest.mark.parametrize("shuffle", [False, "blocks"])
def test_a_batch_is_its_rows_wherever_they_are(path, small_prefetches, pad, size, shuffle):
    data = speech(23)
    data.save(path, compression="zstd")
    options = {"shuffle": shuffle, "seed": 0, "pad": pad, "last": "overlap", "window_bytes": 900}
    found = list(mds.open(path).batches(size, **options))
    assert found == list(data.batches(size, **options))
    assert found == [data[rows].padded() if pad else data[rows] for rows in ids(found)]


@pytest.mark.parametrize("pad", [True, False])
def test_batches_are_writable_and_share_nothing(path, pad):
    data = speech()
    data.save(path)
    for each in (data, mds.open(path), mds.open(data)):
        for number, batch in enumerate(each.batches(5, epochs=2, last="overlap", pad=pad)):
            expected = speech()[[0, 5, 7][number % 3] :][:5]
            assert batch == (expected.padded() if pad else expected)
            tokens = batch.features["tokens"]
            (tokens if pad else tokens.values)[...] = 0
            batch.features["audio"][...] = batch.features_masks["audio"][...] = 0


@given(st.integers(1, 40), st.integers(1, 5), settings)
def test_ranks_share_an_epoch(small_groups, rows, world_size, options):
    data, size = speech(rows), options["batch_size"]
    ranks = [data.batches(**options, rank=r, world_size=world_size) for r in range(world_size)]
    counts = [len(rank) for rank in ranks]
    batches = [batch for rank in ranks for batch in ids(islice(rank, len(rank)))]
    assert [rank.epochs_completed for rank in ranks] == [min(count, 1) for count in counts]
    assert (len(batches), [list(rank) for rank in ranks]) == (sum(counts), [[]] * world_size)
    seen = sorted(row for batch in batches for row in batch)
    assert all(0 < len(set(batch)) == len(batch) for batch in batches)
    assert max(counts) - min(counts) <= (options["last"] == "keep")
    if options["last"] == "keep":
        assert seen == list(range(rows))
    elif options["last"] == "drop":
        assert len(seen) == len(set(seen)) == rows - rows % (size * world_size)
    elif options["last"] == "repeat":
        assert set(seen) == set(range(rows))
        assert len(seen) - rows < world_size
    else:
        assert set(seen) == set(range(rows))
        assert {len(batch) for batch in batches} == {min(size, -(-rows // world_size))}


@given(st.integers(1, 12), settings)
def test_resuming_at_every_batch(small_groups, rows, options):
    data = speech(rows)
    first = data.batches(**options, epochs=2)
    states, expected = [first.state_dict()], []
    for batch in first:
        expected += ids([batch])
        states.append(json.loads(json.dumps(first.state_dict())))
    resumed = Watched(data).batches(**options, epochs=2)
    for done, state in enumerate(states):
        resumed.load_state_dict(state)
        assert resumed.epochs_completed == 2 * done // max(1, len(expected))
        assert ids(islice(resumed, 3)) == expected[done : done + 3]


@pytest.mark.parametrize("bucket_by", [None, np.arange(100) % 7])
@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_resuming_keeps_a_drawn_seed_and_reads_nothing_that_it_skips(shuffle, bucket_by):
    options = {"shuffle": shuffle, "bucket_by": bucket_by}
    first = numbered(100).batches(10, **options)
    skipped, state = flat(islice(first, 6)), first.state_dict()
    watched = Watched(numbered(100))
    resumed = watched.batches(10, **options)
    resumed.load_state_dict(state)
    watched.reads.clear()  # They are the sample that tells whether these are the same rows.
    assert ids(resumed) == ids(first)
    assert not set(skipped) & {row for rows in watched.reads for row in rows}


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 4), settings, st.integers(0, 5))
def test_a_state_resumes_on_any_ranks_and_more_epochs(small_groups, rows, old, new, options, done):
    def run(world_size, **more):
        return [
            speech(rows).batches(
                **options | {"last": "keep"}, rank=r, world_size=world_size, **more
            )
            for r in range(world_size)
        ]

    before, after = run(old), run(new, epochs=2)
    seen = [row for rank in before for row in flat(islice(rank, done))]
    for rank in after:
        rank.load_state_dict(before[0].state_dict())
        seen += flat(rank)
    assert sorted(seen) == sorted([*range(rows)] * 2)


def test_a_pickle_goes_on():
    batches = speech().batches(5, shuffle=True, epochs=2)
    next(batches)
    assert list(pickle.loads(pickle.dumps(batches))) == list(batches)


def test_a_state_of_numpy_settings_is_plain():
    one = np.int64(1)
    batches = speech().batches(one, shuffle=np.True_, seed=one, epochs=one, world_size=one)
    assert json.loads(json.dumps(batches.state_dict())) == batches.state_dict()


@pytest.mark.parametrize(
    ("data", "change", "named"),
    [
        (speech(13), {}, "length is 12 in the state, but 13 here"),
        (speech(steps=6), {}, "schema"),
        (speech(), {"shuffle": "blocks"}, "shuffle"),
        (speech(), {"seed": 1}, "seed"),
        (speech(), {"bucket_by": "tokens"}, "batch_size is None in the state"),
        (speech(), {"epochs": 0}, "past the end of all 0 epochs"),
    ],
)
def test_a_state_is_refused_for_other_settings(data, change, named):
    options = {"batch_size": 4, "shuffle": True, "seed": 0, "world_size": 2}
    next(first := speech().batches(**options))
    with pytest.raises(mds.SchemaError, match=named):
        data.batches(**options | change).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        {"offset": -1},
        {"offset": 13},
        {"epoch": 2},
        {"epoch": "1"},
        {"settings": {"shuffle": True, "seed": None}},
        {"settings": {"shuffle": True, "seed": 1}, "epoch": 2},
        {"mds_feed": 9},
    ],
)
def test_a_damaged_state_changes_nothing(change):
    batches = speech().batches(4, shuffle=True)
    state = batches.state_dict()
    for damaged in (state | change, {}, None):
        with pytest.raises(mds.SchemaError, match="cannot resume"):
            batches.load_state_dict(damaged)
    assert batches.state_dict() == state


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must"),
        ({"batch_size": 2.0}, "batch_size must"),
        ({"last": "pad"}, "last must"),
        ({"shuffle": "yes"}, "shuffle must"),
        ({"epochs": -1}, "epochs must"),
        ({"rank": 2, "world_size": 2}, "rank must be below"),
        ({"shuffle": True, "world_size": 2}, "one seed"),
        ({"batch_size": 99, "last": "drop", "epochs": None}, "a batch to repeat"),
        ({"bucket_by": "id"}, "bucket_by: .* all have one length"),
        ({"bucket_by": "none"}, "bucket_by: 'none' is neither a field nor a key"),
        ({"bucket_by": np.ma.masked_equal(np.arange(12), 5)}, "row 5 has no value"),
        ({"bucket_by": "utt"}, "cannot hold 'u0'"),
        ({"bucket_by": [1, 2]}, "2 values for 12"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(mds.SchemaError, match=message):
        speech().batches(**{"batch_size": 2} | options)


def padding(batches, name):
    masks = [batch.features_masks[name] for batch in batches]
    return 1 - sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks)


@pytest.fixture(scope="module")
def sentences():
    lengths = np.random.RandomState(0).lognormal(3, 0.7, 3001).astype(int)
    tokens = mds.Ragged(np.zeros(lengths.sum(), np.int8), np.append(0, lengths.cumsum()))
    return mds.MultiDataSet({"tokens": tokens}, {"id": np.arange(len(lengths))})


@pytest.mark.parametrize("last", ["keep", "drop", "overlap"])
def test_buckets_pad_little_and_still_vary(sentences, last):
    options = {"shuffle": True, "seed": 0, "epochs": 2, "last": last}
    assert padding(sentences.batches(32, **options), "tokens") > 0.6
    batches = list(sentences.batches(32, bucket_by="tokens", **options))
    assert padding(batches, "tokens") < 0.15
    assert len({frozenset(rows) for rows in ids(batches)}) > 0.9 * len(batches)
    widths = [batch.features["tokens"].shape[1] for batch in batches[:40]]
    assert widths != sorted(widths)


def test_buckets_pad_real_recordings_little(samples):
    names = ("feats.ark", "ali.ark", "conf.ark", "mini_librispeech/feats.scp")
    fields = [mds.read_kaldi(samples / "kaldi" / name).features[0] for name in names]
    data = mds.MultiDataSet(
        {"frames": mds.Ragged.from_rows([np.ones(len(row)) for field in fields for row in field])}
    )
    assert padding(data.batches(4, shuffle=True, seed=0), "frames") > 0.4
    # No other full batches pad less than those of the sorted lengths.
    lengths = np.sort(data.features["frames"].lengths)[::-1]
    least = 1 - lengths.sum() / lengths[::4].repeat(4)[: len(lengths)].sum()
    bucketed = data.batches(4, shuffle=True, seed=0, bucket_by="frames")
    assert padding(bucketed, "frames") == pytest.approx(least)
    budgeted = mds.Feed(data, 4, max_tokens={"frames": int(lengths[0])})
    assert padding(budgeted, "frames") < 0.15


def test_dropping_does_not_single_out_the_longest_rows(sentences):
    batches = sentences.batches(32, shuffle=True, seed=0, last="drop", bucket_by="tokens", epochs=8)
    times_dropped = 8 - np.bincount(flat(batches), minlength=len(sentences))
    lengths = sentences.features["tokens"].lengths
    assert np.average(lengths, weights=times_dropped) == pytest.approx(lengths.mean(), rel=0.2)


def test_every_way_to_give_lengths():
    lengths = np.array([3, 1, 4, 2])
    mask = np.arange(5) < lengths[:, None]
    data = mds.MultiDataSet(
        {
            "ragged": mds.Ragged.from_rows([np.ones(n) for n in lengths]),
            "nct": mds.Field(np.ones((4, 2, 5)), mask=mask[:, None], time_axis=2),
        },
        {"id": np.arange(4)},
        metadata=[{"frames": n} for n in lengths],
    )
    for way in ("ragged", "nct", "frames", lengths, lengths.tolist()):
        assert ids(data.batches(2, bucket_by=way)) == [[2, 0], [3, 1]]


class TestDecoding:
    """4,096 rows of 256 bytes, in 256 blocks of 16 rows."""

    @pytest.fixture
    def decodes(self, path, monkeypatch):
        monkeypatch.setattr("mds.storage.binary.encoder.BLOCK_BYTES", 4096)
        monkeypatch.setattr("mds.storage.zarr.writer.CHUNK_BYTES", 4096)
        monkeypatch.setitem(prefetch._PREFETCH_BYTES, Access.DISK, 8192)
        rows = np.repeat(np.arange(4096), 32).reshape(4096, 32)
        mds.MultiDataSet(labels={"id": rows}).save(path, compression="zstd", sync=False)
        sizes, fill = [], codecs._fill
        monkeypatch.setattr(
            codecs, "_fill", lambda *given: sizes.append(len(given[-1])) or fill(*given)
        )

        def count(cache_bytes, choose=lambda data: data, **options):
            data = choose(mds.open(path, limits=mds.Limits(cache_bytes=cache_bytes)))
            sizes.clear()
            batches = data.batches(16, seed=0, window_bytes=128 << 10, **options)
            assert sum(map(len, batches)) >= len(data) // options.get("world_size", 1)
            return sum(sizes) // 4096

        return count

    def test_a_set_that_fits_the_cache_is_decoded_once(self, decodes):
        assert decodes(2 << 20, shuffle=True, epochs=3) == 256

    def test_a_larger_set_needs_the_block_wise_shuffle(self, decodes):
        assert decodes(256 << 10, shuffle=True) > 2500
        assert 200 < decodes(256 << 10, shuffle="blocks") <= 256
        assert decodes(256 << 10, shuffle="blocks", rank=1, world_size=4) <= 256

    def test_a_rank_decodes_only_its_share(self, decodes):
        assert decodes(256 << 10, shuffle="blocks", rank=1, world_size=4) <= 64

    def test_the_part_of_a_split_keeps_its_blocks_together(self, decodes):
        found = decodes(512 << 10, lambda data: data.split([0.8, 0.2], seed=0)[0], shuffle="blocks")
        assert found < 2 * 256


def test_the_block_wise_shuffle_mixes_the_whole_set():
    batches = numbered(100_000).batches(
        200, shuffle="blocks", seed=0, window_bytes=32_000, epochs=2
    )
    first, second = np.reshape(flat(batches), (2, -1))
    assert np.array_equal(np.sort(first), np.arange(100_000))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
    assert min(len(set(batch // 10_000)) for batch in first.reshape(-1, 200)) >= 7


def test_an_error_comes_at_its_own_batch_and_can_be_tried_again():
    watched = Watched(numbered(40), bad=[21])
    batches = watched.batches(4)
    assert flat(islice(batches, 5)) == list(range(20))
    for _ in range(2):
        with pytest.raises(mds.CorruptFileError) as kept:
            next(batches)
    watched.settle()
    assert kept.value.__traceback__
    watched.bad.clear()
    assert flat(batches) == list(range(20, 40))


def test_reading_ahead_is_bounded_and_ends_with_the_iterator(small_prefetches):
    watched = Watched(numbered(10_000))
    batches = watched.batches(10, epochs=None)
    next(batches)
    del batches
    watched.settle()
    assert threading.current_thread() not in watched.threads
    assert 1 <= len(watched.reads) <= 3
    assert {len(rows) for rows in watched.reads} == {50}


def test_prefetches_are_bounded_when_long_rows_come_together(small_prefetches):
    rows = [np.zeros(300 if 100 <= row < 120 else 1, np.uint8) for row in range(1000)]
    watched = Watched(mds.MultiDataSet(mds.Ragged.from_rows(rows)))
    assert sum(map(len, watched.batches(2, pad=False))) == 1000
    assert max(sum(len(rows[row]) for row in read) for read in watched.reads) <= 400 + 600


@pytest.mark.parametrize(("most_tasks", "expected"), [(100, [40]), (6, [12, 12, 12, 4])])
def test_a_window_is_one_prefetch_unless_it_has_very_many_batches(
    monkeypatch, most_tasks, expected
):
    monkeypatch.setattr(prefetch, "_MEASURED_ROWS", 4)
    monkeypatch.setattr(prefetch, "_MOST_TASKS", most_tasks)
    monkeypatch.setattr(Watched, "access", Access.NETWORK)
    monkeypatch.setattr(reading, "fetch_ahead", lambda source, window, keys: None)
    watched = Watched(numbered(40))
    assert sorted(flat(watched.batches(2, shuffle="blocks"))) == list(range(40))
    assert sorted(map(len, watched.reads), reverse=True) == expected


def test_an_iterator_outlives_a_fork_and_does_not_hold_up_the_exit(path):
    numbered(1000).save(path, compression="zstd")
    code = """
        import os, signal
        from mds.loader import prefetch
        prefetch._PREFETCH_BYTES[prefetch.Access.DISK] = 400
        batches = mds.open(sys.argv[1]).batches(10, epochs=None)
        next(batches)
        child = os.fork()
        signal.alarm(30)
        rows = [row for _ in range(99) for row in next(batches).labels["id"].tolist()]
        assert rows == list(range(10, 1000))
        if child:
            print(os.waitpid(child, 0)[1])
    """
    assert run_python(code, path) == "0"


def test_batches_that_are_used_up_are_empty():
    batches = numbered(4).batches(2)
    assert (flat(batches), flat(batches)) == ([0, 1, 2, 3], [])


def test_a_block_wise_shuffle_holds_one_epoch_s_order_at_a_time():
    data = mds.MultiDataSet(np.zeros(10**6, np.uint8))
    with peak_bytes() as peak:
        deque(data.batches(10_000, shuffle="blocks", window_bytes=1 << 16, epochs=2), maxlen=0)
    assert peak() < 11 * len(data)
