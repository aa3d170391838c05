"""What a feed promises of its rows, on every rank, over every combination of options."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import mds
from mds import Feed, MultiDataSet, Ragged, SchemaError
from mds.sampling.plans import pools
from mds.sampling.plans.permutation import hashed, permuted
from tests.support import peak_bytes, sampled

BUDGET = 24


@pytest.fixture(autouse=True)
def small_pools_and_windows(monkeypatch):
    monkeypatch.setattr(pools, "_POOL_BATCHES", 4)
    monkeypatch.setattr(pools, "_FEWEST_POOL_ROUNDS", 2)
    monkeypatch.setitem(Feed.__init__.__wrapped__.__kwdefaults__, "window_bytes", 1000)


def sequences(rows, first=0):
    ids = np.arange(first, first + rows)
    lengths = np.random.RandomState(first).randint(0, 13, rows)
    tokens = Ragged(np.ones(lengths.sum(), np.int8), np.cumsum([0, *lengths]))
    return MultiDataSet({"id": ids, "tokens": tokens, "kind": np.minimum(ids % 7, 2)})


def ids_of(batch):
    mask = batch.features_masks["id"]
    return batch.features["id"][slice(None) if mask is None else mask].tolist()


class Ranks:
    """One feed for each rank, which go in step."""

    def __init__(self, world_size, state=None, **options):
        self.feeds = [
            Feed(rank=rank, world_size=world_size, **options) for rank in range(world_size)
        ]
        for feed in self.feeds if state else ():
            feed.load_state_dict(json.loads(json.dumps(state)))

    def epoch(self, steps=None):
        return list(islice(zip(*self.feeds, strict=True), steps))

    def state(self):
        first, *others = (feed.state_dict() for feed in self.feeds)
        assert all(other == first for other in others)
        return first


def drawn(steps):
    return [row for step in steps for batch in step for row in ids_of(batch)]


@st.composite
def options(draw):
    sizes = draw(st.lists(st.sampled_from([23, 40, 1, 2, 7, 64]), min_size=1, max_size=3))
    sets = {f"s{n}": sequences(size, 1000 * n) for n, size in enumerate(sizes)}
    chosen = {"data": sets if len(sets) > 1 else sets["s0"], "seed": draw(st.integers(0, 3))}
    chosen["shuffle"] = draw(st.sampled_from([True, False, "blocks"]))
    chosen["last"] = draw(st.sampled_from(["repeat", "drop", "fill"]))
    chosen |= draw(
        st.sampled_from([{}, {"bucket_by": "tokens"}, {"max_tokens": {"tokens": BUDGET}}])
    )
    chosen["batch_size"] = draw(
        st.sampled_from([3, 1, 2, 5, *[None] * 3 * ("max_tokens" in chosen)])
    )
    chosen |= draw(
        st.sampled_from([{}, {"crop": {"tokens": 5}}, {"pad_multiple": 4}, {"pad": False}])
    )
    if chosen["last"] != "fill":
        chosen["balance"] = draw(st.sampled_from([None, None, "kind"]))
        if len(sets) > 1 and draw(st.booleans()):
            chosen["weights"] = {name: draw(st.sampled_from([1, 0.2, 3])) for name in sets}
    return chosen


def draws_of(chosen, epoch):
    """The epoch's rows, by a plan that cuts nothing."""
    plain = {name: chosen.get(name) for name in ("data", "seed", "shuffle", "weights", "balance")}
    feed = Feed(batch_size=1000, **plain)
    feed.set_epoch(epoch)
    return Counter(ids_of(next(iter(feed))))


def assert_as_promised(steps, expected, chosen, world_sizes):
    found, world_size = Counter(drawn(steps)), max(world_sizes)
    is_budgeted, size = "max_tokens" in chosen, chosen["batch_size"]
    if chosen["last"] == "drop":
        assert not found - expected
        assert (expected - found).total() < world_size * (1 if is_budgeted else size)
    else:
        assert not expected - found
        assert (found - expected).total() < (world_size if chosen["last"] == "repeat" else 1)
    if (found - expected).total():  # Then there was no other way to give each rank a row.
        assert {len(batch) for batch in steps[-1]} == {1} or min(
            len(b) for s in steps for b in s
        ) == 1
    for batch in (batch for step in steps for batch in step):
        tokens = batch.features["tokens"]
        width = tokens.lengths.max() if isinstance(tokens, Ragged) else tokens.shape[1]
        assert 0 < len(batch) <= (size or BUDGET)
        assert width % chosen.get("pad_multiple", 1) == 0
        assert width <= chosen.get("crop", {"tokens": 12})["tokens"]
        assert (
            len(batch) * width <= BUDGET
            if is_budgeted
            else chosen["last"] == "repeat" or len(batch) == size
        )


@settings(max_examples=2 * settings().max_examples)
@given(options(), st.integers(1, 4))
def test_each_row_as_often_as_promised_in_equal_steps(chosen, world_size):
    ranks = Ranks(world_size, **chosen)
    for epoch in range(2):
        steps = ranks.epoch()
        assert {len(feed) for feed in ranks.feeds} == {len(steps)}
        assert {feed.epochs_completed for feed in ranks.feeds} == {epoch + 1}
        assert_as_promised(steps, draws_of(chosen, epoch), chosen, [world_size])


@settings(max_examples=2 * settings().max_examples)
@given(options(), st.lists(st.integers(1, 4), min_size=2, max_size=4), st.data())
def test_a_resume_on_any_world_size_repeats_and_skips_nothing(chosen, world_sizes, choices):
    (ranks := Ranks(world_sizes[0], **chosen)).epoch()
    steps, state = [], ranks.state()
    for world_size in world_sizes:
        whole = Ranks(world_size, state, **chosen).epoch()
        ranks = Ranks(world_size, state, **chosen)
        count = choices.draw(st.integers(0, len(whole)))
        steps += ranks.epoch(count)
        state = ranks.state()
        rest = Ranks(world_size, state, **chosen).epoch() if count < len(whole) else []
        assert rest == whole[count:]
        if not rest:
            break
    assert_as_promised(steps + rest, draws_of(chosen, 1), chosen, world_sizes)


@given(options(), st.integers(0, 30), st.integers(1, 3))
def test_new_weights_and_sources_go_on_where_each_source_was(chosen, count, world_size):
    assume(chosen["last"] == "repeat")
    old = {"a": sequences(40), "b": sequences(23, 1000)}
    chosen |= {"data": old, "weights": {"a": 1, "b": 1}}
    before = Ranks(1, **chosen)
    rows = drawn(before.epoch(count))
    new = {"data": {"c": sequences(7, 2000), **old}, "weights": {"a": 1, "b": 0, "c": 3}}
    after = Ranks(world_size, before.state(), **chosen | new)
    rows += drawn(after.epoch())
    later = drawn(after.epoch())
    assert Counter(row // 1000 for row in later)[2] == pytest.approx(70 * 3 / 4, abs=world_size)
    assert not any(row // 1000 == 1 for row in later)
    for number, (name, data) in enumerate(sorted(new["data"].items()) if world_size == 1 else ()):
        own = Counter(row for row in rows + later if row // 1000 == number)
        # A block-wise shuffle hides the order of the draws.
        if chosen["shuffle"] == "blocks" and not chosen["balance"]:
            assert np.ptp([own[row] for row in data.features["id"]]) <= 1
            continue
        alone = Feed(
            {name: data}, 1000, **{key: chosen[key] for key in ("seed", "shuffle", "balance")}
        )
        expected = (row for _ in range(99) for batch in alone for row in ids_of(batch))
        assert own == Counter(islice(expected, own.total()))


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("shuffle", [False, "blocks"])
@pytest.mark.parametrize(
    "mix", sampled([{}, {"weights": {"a": 1, "b": 3}}, {"balance": "kind"}], every=3), ids=str
)
def test_len_holds_for_sets_that_are_sorted_by_length(monkeypatch, world_size, shuffle, mix):
    """Lightning ends an epoch after `len` batches, and so would skip the rest."""
    monkeypatch.setattr(pools, "_POOL_BATCHES", 200)
    lengths = np.repeat([1, 40], [5000, 1000])
    tokens = Ragged(np.ones(lengths.sum(), np.int8), np.cumsum([0, *lengths]))
    data = MultiDataSet({"tokens": tokens, "kind": np.arange(6000) % 5 == 0})
    ranking = {"rank": 0, "world_size": world_size}
    sets = {"a": data, "b": data[:500]}
    feed = Feed(
        sets, max_tokens={"tokens": 80}, shuffle=shuffle, window_bytes=1 << 15, **mix, **ranking
    )
    assert {sum(1 for _ in feed) for _ in range(4)} == {len(feed)}


def test_without_buckets_any_batch_size_resumes():
    first = Ranks(2, data=sequences(50), batch_size=4)
    rows = drawn(first.epoch(3))
    rows += drawn(Ranks(3, first.state(), data=sequences(50), batch_size=7).epoch())
    assert rows == drawn(Ranks(1, data=sequences(50), batch_size=1).epoch())


@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 3, 9]), st.integers(1, 5)), min_size=2, max_size=5),
    st.data(),
)
def test_windows_resume_on_any_ranks_and_batch_size(stages, choices):
    sets, state, rows = {"a": sequences(400), "b": sequences(90, 1000)}, None, []
    for number, (world_size, size) in enumerate(stages, 1):
        ranks = Ranks(world_size, state, data=sets, batch_size=size, shuffle="blocks")
        rows += drawn(
            ranks.epoch(choices.draw(st.integers(0, 12)) if number < len(stages) else None)
        )
        if (state := ranks.state())["epoch"]:
            break
    assert set(rows) == {*range(400), *range(1000, 1090)}
    assert len(rows) - 490 < world_size


def test_windows_keep_a_mix_even_on_each_rank():
    sets = {"a": sequences(900), "b": sequences(900, 1000)}
    options = {"weights": {"a": 3, "b": 1}, "shuffle": "blocks", "window_bytes": 10_000}
    batches = [
        batch for step in Ranks(3, data=sets, batch_size=20, **options).epoch() for batch in step
    ]
    assert {int((batch.features["id"] >= 1000).sum()) for batch in batches} <= {4, 5, 6}


def test_one_of_1024_ranks_plans_only_its_own_window_of_a_billion_rows():
    data = MultiDataSet({"x": np.broadcast_to(np.int8(1), (10**9, 1000))})
    options = {"shuffle": "blocks", "with_rows": True, "window_bytes": 64 << 20}
    with peak_bytes() as peak:
        batch = next(iter(Feed(data, 256, rank=1000, world_size=1024, **options)))
    assert peak() < 50e6
    assert 25 < len(set(batch.features["mds.row"] // 2097)) <= 34


@settings(max_examples=2 * settings().max_examples)
@given(options(), st.integers(1, 4))
def test_keep_gives_each_row_once(chosen, world_size):
    chosen |= {"last": "keep", "weights": None, "balance": None}
    feeds = Ranks(world_size, **chosen).feeds
    for epoch in range(2):
        batches = list(map(list, feeds))
        assert list(map(len, batches)) == list(map(len, feeds))
        assert np.ptp(list(map(len, batches))) <= 1
        assert Counter(drawn(batches)) == draws_of(chosen, epoch)


def ids_at(feed, data, step, **options):
    rows = feed.rows_at(step, **options)
    if isinstance(data, dict):
        return sorted(id for name in data for id in data[name].features["id"][rows[name]])
    return sorted(data.features["id"][rows])


@given(options(), st.integers(1, 3), st.integers(0, 40))
def test_rows_at_and_skip_agree_with_the_batches(chosen, world_size, count):
    whole = Ranks(world_size, **chosen, with_rows=True)
    assume(length := len(feed := whole.feeds[0]))
    steps = [step for _ in range(2) for step in whole.epoch()]
    count, data = count % len(steps), chosen["data"]
    assert ids_at(feed, data, count) == sorted(drawn([steps[count]]))
    assert ids_at(feed, data, count % length, epoch=count // length) == ids_at(feed, data, count)
    for batch in steps[count]:
        names = batch.column("mds.source") if isinstance(data, dict) else [None] * len(batch)
        pairs = zip(names, batch.features["mds.row"], strict=True)
        found = [
            (data[name] if name else data).features["id"][row] for name, row in pairs if row >= 0
        ]
        assert found == ids_of(batch)
    skipping = Ranks(world_size, **chosen, with_rows=True)
    for each in skipping.feeds:
        each.skip(count)
    assert skipping.epoch() == steps[count : (count // length + 1) * length]


@pytest.mark.parametrize("plan", [{}, {"shuffle": "blocks"}, {"bucket_by": "tokens"}], ids=str)
def test_a_loop_may_skip_as_it_runs(plan):
    feed, whole = Feed(sequences(40), 4, **plan), Feed(sequences(40), 4, **plan)
    expected, seen = [*whole, *whole], []
    for _ in range(2):
        for batch in feed:
            seen.append(batch)
            for steps in {1: [2], 3: [1, 1], 5: [3]}.get(len(seen), []):
                feed.skip(steps)
    assert seen == [expected[step] for step in (0, 3, 4, 7, 8, *range(12, 20))]
    assert feed.epochs_completed == 2


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_rows_at_follows_a_resume_and_refuses_what_it_cannot_know(shuffle):
    chosen = {"data": sequences(200), "batch_size": 4, "shuffle": shuffle}
    steps = (first := Ranks(3, **chosen)).epoch(4)
    same, other = Ranks(3, first.state(), **chosen), Ranks(2, first.state(), **chosen)
    assert sorted(same.feeds[0].rows_at(1)) == sorted(drawn(steps[1:2]))
    steps += other.epoch(3)
    feed, again = other.feeds[0], Ranks(2, other.state(), **chosen)
    steps += again.epoch() + again.epoch(2)
    for step in range(4, len(steps)):  # As the run itself counts them.
        assert sorted(feed.rows_at(step)) == sorted(drawn([steps[step]]))
    assert sorted(again.feeds[0].rows_at(7)) == sorted(drawn([steps[7]]))
    later = Ranks(2, again.state(), **chosen).feeds[0]
    assert sorted(later.rows_at(1, epoch=1)) == sorted(drawn(steps[-1:]))
    for each, step in ((feed, 3), (again.feeds[0], 3), (later, len(steps))):
        with pytest.raises(SchemaError, match="before a resume with other ranks"):
            each.rows_at(step)


def test_rows_at_goes_on_to_the_next_epoch_if_a_resume_drops_the_rest_of_its_own():
    chosen = {"data": sequences(20), "batch_size": 4, "last": "drop"}
    (first := Ranks(1, **chosen)).epoch(4)
    more = Ranks(2, first.state(), **chosen)
    assert not more.epoch()
    assert more.feeds[0].rows_at(4).tolist() == drawn(more.epoch(1))


def test_rows_at_does_not_count_from_a_state_of_1_1_as_if_it_began_the_epoch():
    chosen = {"data": sequences(40), "batch_size": 4}
    steps = (first := Ranks(1, **chosen)).epoch(4)
    old = {name: value for name, value in first.state().items() if name not in ("step", "pace")}
    steps += (second := Ranks(1, old | {"mds_feed": 1}, **chosen)).epoch(2)
    steps += (third := Ranks(1, second.state(), **chosen)).epoch()
    assert [third.feeds[0].rows_at(n).tolist() for n in range(10)] == [drawn([s]) for s in steps]
    with pytest.raises(SchemaError, match="counted from there"):
        Ranks(1, third.state(), **chosen).feeds[0].rows_at(0)


@pytest.mark.parametrize("change", [{"bucket_by": np.arange(42)}, {"last": "drop"}])
def test_rows_at_refuses_the_epochs_before_a_resume_with_another_plan(change):
    chosen = {"data": sequences(42), "batch_size": 4, "bucket_by": "tokens"}
    steps = (first := Ranks(1, **chosen)).epoch()
    same, other = Ranks(1, first.state(), **chosen), Ranks(1, first.state(), **chosen | change)
    assert same.feeds[0].rows_at(0).tolist() == drawn(steps[:1])
    assert other.feeds[0].rows_at(0, epoch=1).tolist() == drawn(other.epoch(2)[:1])
    for each in (other, Ranks(1, other.state(), **chosen | change)):
        with pytest.raises(SchemaError, match="before a resume with other ranks"):
            each.feeds[0].rows_at(0)


@pytest.mark.parametrize(("last", "version"), [("drop", 2), ("repeat", 1)])
def test_steps_are_not_counted_from_an_epoch_that_was_planned_otherwise(last, version):
    list(feed := Feed(data := sequences(42), 4))
    (resumed := Feed(data, 4, last=last)).load_state_dict(feed.state_dict() | {"mds_feed": version})
    assert list(resumed.rows_at(0, epoch=1)) == list(feed.rows_at(11))
    with pytest.raises(SchemaError, match="counted from there"):
        resumed.rows_at(11)


def test_a_step_among_a_trillion_rows_is_found_at_once():
    feed = Feed(MultiDataSet({"id": np.broadcast_to(np.int8(1), 10**12)}), 4, with_rows=True)
    feed.skip(step := 10**11)
    assert next(iter(feed)).features["mds.row"].tolist() == feed.rows_at(step).tolist()


@pytest.mark.parametrize("more", [{}, {"crop": {"tokens": 20}}, {"balance": "kind"}], ids=str)
def test_weigh_by_makes_weights_shares_of_steps(more):
    def with_lengths(*lengths):
        rows = [np.ones(lengths[row % 10 == 0], np.int8) for row in range(2000)]
        return MultiDataSet({"tokens": Ragged.from_rows(rows), "kind": np.arange(2000) % 10 == 0})

    sets = {"a": with_lengths(2, 9), "b": with_lengths(10, 10), "c": with_lengths(40, 5)}
    weights, steps = {"a": 60, "b": 30, "c": 10}, np.zeros(3)
    for batch in Feed(sets, 500, weights=weights, weigh_by="tokens", with_rows=True, **more):
        steps += np.bincount(batch.features["mds.source"], batch.features_masks["tokens"].sum(1), 3)
    assert steps / steps.sum() == pytest.approx([0.6, 0.3, 0.1], abs=0.015)


@pytest.mark.parametrize(
    ("chosen", "problem"),
    [
        ({"weigh_by": "id"}, "weigh_by: field 'id'.* has no steps"),
        ({"weigh_by": "token"}, "weigh_by: .*'token'"),
        ({"last": "keep", "balance": "kind"}, "each row exactly once"),
        ({"with_rows": True, "data": sequences(3).rename({"id": "mds.row"})}, "rename it"),
    ],
)
def test_options_that_cannot_be_served_are_refused(chosen, problem):
    with pytest.raises(SchemaError, match=problem):
        Feed(**{"data": sequences(9), "batch_size": 2} | chosen)


def test_any_span_is_near_the_weights():
    weights = {"a": 0.7, "b": 0.2, "c": 0.07, "d": 0.03}
    feed = Feed(
        {name: sequences(50, 1000 * n) for n, name in enumerate(weights)}, 9, weights=weights
    )
    rows = np.array([row for _ in range(5) for batch in feed for row in ids_of(batch)])
    for number, weight in enumerate(weights.values()):
        assert np.ptp((rows // 1000 == number).cumsum() - weight * np.arange(len(rows))) < 2
    laps = rows[rows < 1000].reshape(-1, 50)
    assert (np.sort(laps) == np.arange(50)).all()
    assert len(np.unique(laps, axis=0)) == len(laps)


def test_balance():
    data = sequences(60).replace(features_masks={"kind": np.arange(60) > 0})
    with pytest.warns(UserWarning, match="1 of 60 rows have no value"):
        feed = Feed(data, 6, balance="kind")
    batches = [batch for _ in range(4) for batch in feed]
    assert all(np.bincount(batch.features["kind"]).tolist() == [2, 2, 2] for batch in batches)
    assert {row for batch in batches for row in ids_of(batch)} == set(range(1, 60))


def test_buckets_give_ranks_like_lengths_and_favour_no_place(monkeypatch):
    monkeypatch.setattr(pools, "_POOL_BATCHES", 50)
    ranks = Ranks(2, data=sequences(400), max_tokens={"tokens": 50})
    widths = np.array(
        [
            [[b.features["tokens"].shape[1] for b in step] for step in ranks.epoch()]
            for _ in range(40)
        ]
    )
    assert np.abs(np.diff(widths)).mean() < 0.6
    assert np.ptp(widths.mean(axis=(0, 1))) < 0.1
    assert np.abs(widths.mean(axis=(0, 2)) - widths.mean()).max() < 2


@pytest.mark.parametrize("length", [1, 2, 3, 16, 17, 2**8 + 1, 2**16, 2**16 + 1, 2**18 + 1])
def test_a_shuffle_is_a_permutation(length):
    assert (np.sort(permuted(np.arange(length), length, hashed(length))) == np.arange(length)).all()


def test_a_shuffle_of_very_many_stays_within_them():
    length = 2**48 - 5
    entries = permuted(np.arange(length - 9999, length), length, hashed(0))
    assert 0 <= entries.min() <= entries.max() < length
    assert len(set(entries)) == 9999
    assert np.histogram(entries, 10, (0, length))[0] == pytest.approx(1000, abs=150)


@pytest.mark.parametrize("length", [3, 5, 17, 100])
def test_each_pair_of_neighbours_is_about_as_likely(length):
    keys = hashed(np.arange(count := 30 * length**2))
    first, second = (permuted(np.full(count, position), length, keys) for position in (0, 1))
    pairs = np.bincount(first * length + second, minlength=length**2)[
        np.arange(length**2) % (length + 1) > 0
    ]
    chi_squared = ((pairs - pairs.mean()) ** 2 / pairs.mean()).sum()
    assert chi_squared < len(pairs) + 5 * (2 * len(pairs)) ** 0.5


def test_a_trillion_rows_start_and_resume_at_once():
    data = MultiDataSet({"id": np.broadcast_to(np.int8(1), 10**12)})
    feed = Feed(data, 4)
    feed.load_state_dict(feed.state_dict() | {"offset": 10**12 - 6})
    assert list(map(len, feed)) == [4, 2]


def test_orders_never_change():
    """Saved states rest on them."""
    sets = {"a": sequences(20), "b": sequences(9, 100)}
    plans = [
        {"shuffle": True},
        {"shuffle": "blocks"},
        {"balance": "kind"},
        {"weights": {"a": 1, "b": 2}, "max_tokens": {"tokens": 30}},
    ]
    assert [
        drawn(Ranks(2, data=sets, batch_size=4, seed=1, **plan).epoch())[:6] for plan in plans
    ] == [
        [17, 104, 8, 3, 107, 10],
        [9, 107, 11, 16, 17, 3],
        [15, 106, 12, 0, 104, 8],
        [17, 100, 106, 107, 3, 103],
    ]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"seed": 1}, "seed is 0 in the state, but 1 here"),
        ({"shuffle": False}, "shuffle is True"),
        ({"max_tokens": {"tokens": 25}}, "max_tokens is"),
        ({"batch_size": 4}, "batch_size is None"),
        ({"crop": {"tokens": 5}}, "widths in 'tokens' of 'a' is"),
        ({"balance": "kind"}, "balance of 'a' is None"),
        ({"data": {"a": sequences(21)}}, "length of 'a' is 20"),
        ({"data": {"a": sequences(20).rename({"kind": "sort"})}}, "schema of 'a'"),
        ({"data": {"b": sequences(20)}}, "the source 'a', which this feed lacks"),
    ],
)
def test_a_state_of_another_feed_is_refused(changes, problem):
    chosen = {"data": {"a": sequences(20)}, "max_tokens": {"tokens": 24}}
    (ranks := Ranks(1, **chosen)).epoch(1)
    feed = Feed(**chosen | changes)
    before = feed.state_dict()
    with pytest.raises(SchemaError, match=f"cannot resume: .*{problem}"):
        feed.load_state_dict(ranks.state())
    assert feed.state_dict() == before
    for state in (
        sequences(20).batches(2).state_dict(),
        before | {"deals": [[1, 1, 1]]},
        before | {"mds_feed": 3},
    ):
        with pytest.raises(SchemaError, match="cannot resume"):
            feed.load_state_dict(state)


def test_a_state_past_its_pool_is_refused():
    feed = Feed(sequences(20), max_tokens={"tokens": 2**70}, batch_size=4)
    next(iter(feed))
    with pytest.raises(SchemaError, match="cannot resume"):
        feed.load_state_dict(feed.state_dict() | {"epoch": 2**70})
    feed.load_state_dict(feed.state_dict() | {"deals": [[1, 3, 99]]})
    with pytest.raises(SchemaError, match="at round 99 of a pool"):
        next(iter(feed))


def test_a_second_set_joins_one_with_no_name():
    first, old, new = Feed(sequences(20), 4), sequences(20), sequences(9, 100)
    next(iter(first))
    with pytest.raises(SchemaError, match="under the name ''"):
        Feed({"old": old, "new": new}, 4).load_state_dict(first.state_dict())
    with pytest.raises(SchemaError, match="could not give each row exactly once"):
        Feed({"": old, "new": new}, 4, last="fill").load_state_dict(first.state_dict())


@given(options(), st.integers(1, 3), st.integers(0, 3), st.integers(1, 6))
def test_peeks_cost_no_row_and_a_loop_of_them_moves_on(chosen, world_size, done, peeks):
    (first := Ranks(world_size, **chosen)).epoch(done)
    rest = Ranks(world_size, first.state(), **chosen).epoch()
    assume(len(rest) >= peeks)
    ranks = Ranks(world_size, first.state(), **chosen)
    *peeked, epoch = [ranks.epoch(steps) for steps in [*[1] * peeks, None]]
    assert peeked == [[step] for step in (rest[0], *rest[: peeks - 1])]
    assert epoch == [rest[peeks - 1], *rest[: peeks - 1], *rest[peeks:]]
    assert ranks.epoch() == Ranks(world_size, ranks_after(first, chosen), **chosen).epoch()


def ranks_after(ranks, chosen):
    """The state at the end of the epoch that the ranks are in."""
    (others := Ranks(len(ranks.feeds), ranks.state(), **chosen)).epoch()
    return others.state()


def test_an_iteration_after_peeks_elsewhere_is_in_order():
    feed, firsts = Feed(sequences(20), 4, shuffle=False), []
    for _ in range(3):
        firsts.append(ids_of(next(iter(feed)))[0])
        firsts.append(ids_of(next(iter(feed)))[0])
    assert firsts == [0, 0, 4, 8, 12, 16]
    assert [row for batch in feed for row in ids_of(batch)] == list(range(20))


def test_a_loop_of_peeks_goes_through_the_epochs():
    feed, plain = Feed(sequences(10), 4), Feed(sequences(10), 4)
    expected = [ids_of(batch) for _ in range(3) for batch in plain]
    assert [ids_of(next(iter(feed))) for _ in range(10)] == [expected[0], *expected]


@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("world_size", [1, 3])
def test_a_budget_without_shuffle_keeps_the_order(batch_size, world_size):
    chosen = {"data": sequences(64), "max_tokens": {"tokens": BUDGET}, "batch_size": batch_size}
    chosen |= {"shuffle": False, "last": "fill"}
    first = Ranks(world_size, **chosen)
    rows = drawn(first.epoch(2))
    assert rows + drawn(Ranks(2, first.state(), **chosen).epoch()) == list(range(64))
    assert drawn(Ranks(1, **chosen, bucket_by="tokens").epoch()) != list(range(64))


@pytest.mark.parametrize(
    ("chosen", "share"),
    [
        ({"batch_size": 1}, 1 / 2),
        ({"batch_size": 2, "weights": {"a": 1, "b": 7}}, 1 / 8),
        ({"batch_size": 1, "weights": {"a": 1, "b": 1.001}, "shuffle": False}, 1 / 2),
        ({"batch_size": 1, "max_tokens": {"tokens": BUDGET}, "shuffle": False}, 1 / 2),
        ({"batch_size": 1, "bucket_by": np.zeros(2000), "shuffle": False}, 1 / 2),
        ({"batch_size": 1, "balance": np.arange(2000) < 1000, "shuffle": False}, 1 / 2),
    ],
)
def test_each_rank_sees_the_mix(chosen, share):
    sets = {"a": sequences(1000), "b": sequences(1000, 1000)}
    data = mds.merge(sets.values()) if "balance" in chosen else sets
    for feed in Ranks(4, data=data, **chosen).feeds:
        rows = np.array([row for batch in feed for row in ids_of(batch)])
        assert (rows < 1000).mean() == pytest.approx(share, abs=0.07)


def test_ranks_keep_their_places_in_a_bucketed_mix_that_is_fair_to_them():
    sets = {"a": sequences(64), "b": sequences(64, 64)}
    feeds = Ranks(2, data=sets, batch_size=8, bucket_by=np.zeros(128), shuffle=False).feeds
    steps = list(zip(*(map(ids_of, feed) for feed in feeds), strict=True))
    assert [min(first) < min(second) for first, second in steps] == [True] * 8
