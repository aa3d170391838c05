"""A feed's epochs, and what is in its batches."""

import pickle
from contextlib import nullcontext
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds import Feed, Field, MultiDataSet, Ragged, SchemaError
from tests.support import flip, ids, model, numbered, speech, strategies


def test_each_iteration_is_the_next_epoch_from_its_start():
    feed = Feed(speech(), 4)
    epochs = [ids(feed) for _ in range(4)]
    assert len(set(map(str, epochs))) == 4
    feed = Feed(speech(), 4)
    unused = iter(feed)
    assert ids(islice(feed, 2)) == epochs[0][:2]
    assert ids(feed) == epochs[1]
    feed.set_epoch(3)
    assert ids([next(unused)]) == epochs[3][:1]
    state = feed.state_dict()
    feed.set_epoch(3)
    assert feed.state_dict() == state
    assert ids(pickle.loads(pickle.dumps(feed))) == ids(feed) == epochs[3]
    with pytest.raises(RuntimeError, match="iterated again"):
        next(unused)
    for epoch, expected in ((3, epochs[3][1:]), (2, epochs[2])):
        feed.load_state_dict(state)
        feed.set_epoch(epoch)
        assert (len(feed), ids(feed)) == (3, expected)
    assert ids(feed) == epochs[3]


def test_a_state_after_the_last_batch_means_the_next_epoch():
    feed, other = Feed(speech(), 4), Feed(speech(), 4)
    assert len(list(islice(feed, 3))) == 3
    other.load_state_dict(feed.state_dict())
    assert other.epochs_completed == 1
    assert list(other) == list(feed)


def test_a_batch_that_fails_is_not_counted():
    def fail_once(batch, rng):
        if 4 in batch.labels["id"] and next(failures, False):
            raise KeyboardInterrupt
        return batch

    failures = iter([True])
    batches = iter(feed := Feed(speech(), 4, shuffle=False, transform=fail_once))
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert feed.state_dict()["offset"] == 4
    assert ids(batches) == [[4, 5, 6, 7], [8, 9, 10, 11]]


@given(strategies.datasets().filter(len), st.booleans(), st.integers(1, 4), st.booleans())
def test_filling_masks_every_field_and_changes_no_row(data, pad, multiple, is_lazy):
    options = {"shuffle": False, "last": "fill", "pad": pad, "pad_multiple": multiple}
    (batch,) = Feed(mds.open(data) if is_lazy else data, 9, **options)
    assert batch.replace() == batch
    assert all(field.mask for field in batch.schema.fields)
    for row in model.examples(batch[len(data) :]):
        assert row.pop(None) is None
        assert not any(weights.any() for _, weights in row.values())
    expected, found = (
        model.examples(data.padded() if pad else data),
        model.examples(batch[: len(data)]),
    )
    for field in data.schema.ragged_fields if pad else ():
        assert all(size % multiple == 0 for size in batch.schema[field.name].shape[: field.depth])
        for row, plain in zip(found, expected, strict=True):
            assert row[field.name][1].sum() == plain[field.name][1].sum()
            own = tuple(map(slice, plain[field.name][0].shape))
            row[field.name] = tuple(each[own] for each in row[field.name])
    assert model.comparable(found) == model.comparable(expected)


def test_pad_by_field():
    data = speech(4).replace(
        features={"more": speech(4).features["tokens"], "rest": speech(4).features["tokens"]}
    )
    (batch,) = Feed(data, 4, pad={"tokens": 7, "more": False}, pad_multiple=2)
    assert [batch.features[name].shape for name in ("tokens", "more", "rest")] == [
        (4, 7),
        (4, None),
        (4, 4),
    ]


def steps(lengths):
    return Ragged.from_rows([np.arange(n) for n in lengths])


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    ("options", "shape"),
    [({}, (1, 0, 4)), ({"pad": {"boxes": 3}}, (1, 3, 4)), ({"last": "fill"}, (1, 0, 4))],
)
def test_a_batch_with_no_boxes_keeps_their_width(options, shape, is_lazy, tmp_path):
    rows = [{"boxes": []}, {"boxes": [[1, 2, 3, 4], [5, 6, 7, 8]]}]
    data = mds.from_table(rows, out=tmp_path / "a.mds" if is_lazy else None)
    empty, _ = mds.Feed(data, 1, shuffle=False, **options)
    assert empty.features["boxes"].shape == empty.features_masks["boxes"].shape == shape
    assert not empty.features_masks["boxes"].any()


def test_a_mix_of_two_token_types_is_mended_as_the_error_says(tmp_path):
    narrow, wide = (
        mds.from_table([{"t": np.array([1, top], dtype)}], ragged="t", out=tmp_path / f"{top}.mds")
        for dtype, top in (("uint16", 65_535), ("int32", 70_000))
    )
    with pytest.raises(mds.SchemaError, match=r"one\.conform\(mds\.open\(other, fields='t'"):
        mds.Feed({"a": narrow, "b": wide}, 2)
    (batch,) = mds.Feed({"a": narrow.conform(mds.open(wide, fields="t")), "b": wide}, 2)
    assert sorted(batch.features["t"].tolist()) == [[1, 65_535], [1, 70_000]]


def test_crops_share_their_start_and_cover_every_one():
    ragged = steps([9, 2, 6])
    padded = MultiDataSet({"x": ragged}).padded().fields["x"]
    data = MultiDataSet(
        {"x": Field(ragged, mask=ragged), "short": ragged, "dense": padded, "row": [0, 1, 2]}
    )
    crop, starts = {"x": 4, "short": 2, "dense": 4}, [set(), set(), set()]
    feed = Feed(data, 3, crop=crop)
    for batch in (batch for _ in range(60) for batch in feed):
        x, mask = batch.features["x"], batch.features_masks["dense"]
        assert x.tolist() == batch.features["dense"].tolist() == batch.features_masks["x"].tolist()
        assert (batch.features["short"] == x[:, :2]).all()
        for row, values, valid in zip(batch.features["row"], x, mask, strict=True):
            assert values[valid].tolist() == list(
                range(values[0], values[0] + (2 if row == 1 else 4))
            )
            starts[row].add(values[0])
    assert starts == [set(range(6)), {0}, set(range(3))]
    assert (
        next(iter(Feed(data, 3, crop=crop, shuffle=False))).features["x"][:, 0].tolist() == [0] * 3
    )


def test_a_crop_longer_than_any_row_keeps_every_step():
    crop = {"tokens": 10**30, "audio": 10**30}
    for options in ({"batch_size": 4}, {"max_tokens": {"tokens": 9}}):
        assert list(Feed(speech(), crop=crop, **options)) == list(Feed(speech(), **options))


@pytest.mark.parametrize("options", [{}, {"bucket_by": "x"}])
def test_randomness_depends_on_the_place_alone(options):
    def noted(batch, rng):
        return {"x": batch.features["x"].tolist(), "noise": rng.random()}

    def feed(**more):
        return Feed(
            MultiDataSet({"x": steps([30] * 8)}),
            2,
            crop={"x": 3},
            transform=noted,
            **options | more,
        )

    whole, resumed, first = feed(), feed(), feed()
    epochs = [list(whole), list(whole)]
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert [list(resumed), list(resumed)] == [epochs[0][1:], epochs[1]]
    others = [*feed(seed=1), *epochs[0], *epochs[1]]
    assert len({batch["noise"] for batch in others}) == 12
    assert len({batch["noise"] for rank in (0, 1) for batch in feed(rank=rank, world_size=2)}) == 4


@pytest.fixture
def damaged(tmp_path):
    """Row 3 is damaged from its step 8 on."""
    values = np.arange(1000, 1080)
    data = MultiDataSet({"x": Ragged(values, np.arange(0, 81, 10))}, {"id": np.arange(8)})
    data.save(path := tmp_path / "set.mds", block_bytes=16)
    flip(path, path.read_bytes().index(values[38:40].tobytes()))
    return path


def test_training_through_damage(damaged):
    whole = ids(Feed(mds.open(damaged, fields="id"), 2))
    with pytest.raises(mds.CorruptFileError):
        list(Feed(mds.open(damaged), 2))
    with pytest.warns(UserWarning, match=r"masks its rows \[3\]: .*set\.mds"):
        batches = list(Feed(mds.open(damaged), 2, on_damage="mask"))
    assert [batch.column("id").tolist() for batch in batches] == [
        [None if n == 3 else n for n in b] for b in whole
    ]
    assert sum(batch.features_masks["x"].sum() for batch in batches) == 70


def test_only_cropped_steps_and_unskipped_rows_are_read(damaged):
    assert len(list(Feed(mds.open(damaged), 2, shuffle=False, crop={"x": 8}))) == 4
    feed = Feed(mds.open(damaged), 2, shuffle=False)
    feed.load_state_dict(feed.state_dict() | {"offset": 4})
    assert ids(feed) == [[4, 5], [6, 7]]


@pytest.mark.filterwarnings("ignore:the feed masks")
def test_what_still_raises(damaged):
    data = mds.open(damaged).select([3] * 99 + [0] + [3] * 100)
    feed, seen = Feed(data, 1, shuffle=False, on_damage="mask"), []
    with pytest.raises(mds.CorruptFileError, match="100 batches in a row"):
        seen.extend(feed)
    assert (len(seen), seen[0].features["x"].shape) == (199, (1, 1))
    lazy = mds.open(damaged)
    flip(damaged, damaged.read_bytes().index(np.array([60, 70]).tobytes()))
    with pytest.raises(mds.CorruptFileError):
        list(Feed(lazy, 2, on_damage="mask"))


def test_a_missing_shard_is_not_masked(shard_set):
    next(shard_set.glob("*/00001.mds")).unlink()
    with pytest.raises(FileNotFoundError):
        list(Feed(mds.open(shard_set), 4, on_damage="mask"))


def test_to_dict():
    flat = speech().padded().to_dict()
    assert list(flat) == ["audio", "audio_mask", "tokens", "tokens_mask", "id", "speaker"]
    with pytest.raises(SchemaError, match="'audio_mask' names both"):
        speech().rename({"id": "audio_mask"}).to_dict()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"batch_size": None}, "give batch_size or max_tokens"),
        ({"max_tokens": {"tokens": 2}}, "row 3 takes 3 steps in 'tokens', past the budget of 2"),
        ({"max_tokens": {"tokens": 3}, "pad_multiple": 2}, "row 3 takes 4 steps"),
        ({"max_tokens": {"audio": 99}}, "the same shape in every batch"),
        ({"pad": {"tokens": 2}}, "pad: row 3 has 3 steps"),
        ({"pad": {"tokens": 10**30}}, "no array can be padded to"),
        ({"pad_multiple": 10**30}, "no array can be padded to"),
        ({"crop": {"id": 2}}, "has no steps"),
        ({"crop": {"no": 2}}, "crop: there is no field 'no'"),
        ({"balance": "speaker", "last": "fill"}, "exactly once"),
        ({"weights": {"a": 1}}, "give data as a dict"),
        ({"data": {"a": speech()}, "weights": {"a": 0}}, "add up to 0"),
        ({"data": {"a": speech(0), "b": speech()}, "weights": {"a": 1, "b": 1}}, "'a' is empty"),
        (
            {"data": {"a": speech(), "b": speech().rename({"id": "n"})}},
            "data: field 'id' is not in every input: 'a' has",
        ),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"world_size": 2}, "give both"),
        ({"transform": lambda batch, rng: None}, "transform returned a NoneType"),
    ],
)
def test_refusals(options, problem):
    with pytest.raises(SchemaError, match=problem):
        next(iter(Feed(**{"data": speech(), "batch_size": 2} | options)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_tokens": {"tokens": 9}},
        {"bucket_by": "tokens", "shuffle": "blocks"},
        {"balance": "id"},
    ],
)
def test_an_empty_set_has_empty_epochs(options):
    feed = Feed(speech(0), 2, **options)
    assert (len(feed), list(feed), feed.epochs_completed) == (0, [], 1)


def test_fields_of_one_width_are_cropped_alike_whatever_their_masks():
    steps = np.tile(np.arange(50), (20, 1))
    data = MultiDataSet(
        {"x": Field(steps, time_axis=1), "ragged": Ragged.from_rows(steps)},
        {"y": Field(steps, mask=steps < 30, time_axis=1)},
    )
    for crop in ({"x": 8, "y": 8}, {"ragged": 8, "y": 8}):
        (batch,) = Feed(data, 20, crop=crop)
        assert batch.features[next(iter(crop))].tolist() == batch.labels["y"].tolist()
        assert batch.labels["y"].max() > 40


def test_the_bits_of_a_transform_s_generator_never_change():
    (batch,) = Feed(speech(), 12, transform=lambda _, rng: {"bits": rng.bit_generator.random_raw()})
    assert batch == {"bits": 6621532530419640792}


@pytest.mark.parametrize(
    ("variables", "is_alone"),
    [
        ({"WORLD_SIZE": "2"}, False),
        ({"SLURM_NTASKS": "4", "SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0"}, False),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, False),
        ({"PMI_SIZE": "4"}, False),
        ({"WORLD_SIZE": "1"}, True),
        ({"SLURM_NTASKS": "4", "SLURM_JOB_ID": "1"}, True),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"}, True),
    ],
    ids=str,
)
def test_one_of_several_processes_needs_a_rank(monkeypatch, variables, is_alone):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    feed = Feed(numbered(4), 2)
    with nullcontext() if is_alone else pytest.raises(mds.MdsError, match="knows no rank"):
        assert len(feed) == len(list(feed)) == 2
    assert len(list(Feed(numbered(4), 2, rank=0, world_size=1))) == 2
