import gc
import io
import multiprocessing
import os
import pickle
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

import mds
from tests.support import flip, speech, text
from tests.support.damage.interrupts import Breaker, in_own_thread, moments
from tests.support.servers import web

GROUPS = ("features", "labels", "features_masks", "labels_masks")

pytestmark = pytest.mark.filterwarnings("error:.*not writable")


def ids(batches):
    return [batch.labels["id"].tolist() for batch in batches]


def assert_same(batch, expected):
    assert len(batch) == len(expected)
    assert batch.metadata == expected.metadata
    for group in GROUPS:
        ours, theirs = getattr(batch, group), getattr(expected, group)
        assert list(ours) == list(theirs)
        for position, name in enumerate(theirs):
            assert ours[position] is ours[name]
            if theirs[name] is None:
                assert ours[name] is None
            else:
                np.testing.assert_array_equal(ours[name].numpy(), theirs[name], strict=True)


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_the_loader_of_a_set_is_that_of_its_feed(tmp_path, start):
    speech(20).save(tmp_path / "a.mds")
    speech(20, steps=7, first=20).save(tmp_path / "b.zarr", compression="zstd")
    data = mds.open(tmp_path).shuffle(1)
    options = {"shuffle": True, "seed": 2, "last": "fill", "bucket_by": "tokens"}
    workers = {"num_workers": 2, "multiprocessing_context": start, "persistent_workers": True}
    loader = mds.torch.loader(data, 6, **options, **(workers if start else {}))
    assert isinstance(loader, DataLoader)
    assert len(loader) == 7
    feed = mds.Feed(data, 6, **options)
    for batch, expected in zip([*loader, *loader], [*feed, *feed], strict=True):
        assert_same(batch, expected)
        batch.features["audio"].zero_()
    assert loader.epochs_completed == 2


@pytest.mark.parametrize("consumed", [0, 3, 5, 7])
def test_resuming_counts_what_was_consumed(consumed):
    first = mds.torch.loader(speech(20), 4, shuffle=True, num_workers=2)
    seen = ids(islice((batch for _ in range(2) for batch in first), consumed))
    torch.save(first.state_dict(), checkpoint := io.BytesIO())
    state = torch.load(io.BytesIO(checkpoint.getvalue()))
    resumed = mds.torch.loader(speech(20), 4, shuffle=True)
    resumed.load_state_dict(state)
    while resumed.epochs_completed < 3:
        seen += ids(resumed)
    feed = mds.Feed(speech(20), 4)
    assert seen == ids([*feed, *feed, *feed])


def test_ranks():
    assert ids(mds.torch.loader(speech(), 3, rank=1, world_size=2)) == [[3, 4, 5], [9, 10, 11]]
    assert ids(mds.torch.loader(speech(), 99, last="drop")) == []


def test_what_would_miscount_is_refused():
    loader = mds.torch.loader(speech(), 4)
    stale = iter(loader)
    next(stale)
    assert ids(loader) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    with pytest.raises(RuntimeError, match="one iterator at a time"):
        next(stale)
    with pytest.raises(mds.SchemaError, match="takes no in_order"):
        mds.torch.loader(speech(), 4, in_order=False)
    with pytest.raises(mds.SchemaError, match="no option 'epochs'"):
        mds.torch.loader(speech(), 4, epochs=2)


def test_damage_in_a_worker_reaches_the_caller(tmp_path):
    mds.MultiDataSet(np.zeros((4, 100_000), np.uint8)).save(path := tmp_path / "set.mds")
    flip(path, 250_000)
    loader = mds.torch.loader(mds.open(path), 1, num_workers=1)
    with pytest.raises(mds.CorruptFileError):
        list(loader)
    assert loader.state_dict()["offset"] == 2


def test_every_dtype_survives_a_worker():
    names = ["bool", "uint16", "uint64", "float16", "complex64", "U3", "datetime64[s]"]
    fields = {name: np.arange(6).reshape(3, 2).astype(name) for name in names}
    brain = np.array([1.5, -3e38, 1e-30], ml_dtypes.bfloat16)
    data = mds.MultiDataSet({**fields, "brain": brain, "none": np.ones((3, 0))})
    dataset = mds.torch.Dataset(data)
    stock = DataLoader(dataset, 3, collate_fn=dataset.collate)
    for (batch,) in (mds.torch.loader(data, 3, num_workers=1), stock):
        assert batch.features["brain"].dtype == torch.bfloat16
        assert mds.MultiDataSet(batch.to("cpu").features) == data


def test_moving_and_pinning_reach_every_tensor(monkeypatch):
    (batch,) = mds.torch.loader(speech(), 12, pad=False)
    assert mds.Ragged(*batch.features["tokens"]) == speech().features["tokens"]
    # Pinning needs an accelerator, so a move stands in for it.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))
    for moved in (batch.to("meta"), torch.utils.data._utils.pin_memory.pin_memory(batch)):
        tensors = [*moved.features["tokens"], moved.features_masks[0], moved.labels["id"]]
        assert {tensor.device.type for tensor in tensors} == {"meta"}
        assert moved.metadata == speech().metadata
    assert batch.labels["id"].device.type == "cpu"


def test_the_default_collate_takes_dense_fields():
    data = speech().replace(features={"tokens": None})
    dataset = mds.torch.Dataset(data)
    assert dataset[-1]["labels"]["id"] == 11
    for each in (Subset(dataset, [5, 2]), Subset(ConcatDataset([dataset] * 2), [17, 2])):
        (batch,) = DataLoader(each, batch_size=2)
        assert np.array_equal(batch["features"]["audio"], data.features["audio"][[5, 2]])
        assert list(batch["features_masks"]) == ["audio"]
    dataset[0]["features"]["audio"].zero_()
    assert data.features["audio"][0].all()


def test_our_collate_pads_ragged_fields(path):
    nested = mds.Ragged.from_rows([[[1] * (i % 3)] * (i % 2 + 1) for i in range(12)])
    data = speech().replace(labels={"nested": mds.Field(nested, pad_value=-100)})
    data.save(path)
    dataset = mds.torch.Dataset(mds.open(path), metadata=True)
    for size, workers in [(5, 1), (1, 0)]:
        loader = DataLoader(dataset, size, collate_fn=dataset.collate, num_workers=workers)
        for batch, expected in zip(loader, data.batches(size), strict=True):
            assert_same(batch, expected)


def own_memory(batch):
    """In a worker: its bytes, without the file's pages, which the system shares and reclaims."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_a_worker_does_not_grow_with_the_set(tmp_path):
    peaks = []
    for rows in (200_000, 4_000_000):
        mds.MultiDataSet(np.ones((rows, 16), np.uint8)).save(tmp_path / "set.mds", sync=False)
        view, _ = mds.open(tmp_path / "set.mds").split([0.9, 0.1], seed=0)
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": own_memory}
        peaks.append(max(mds.torch.loader(view, 4096, shuffle=True, **options)))
    assert peaks[1] - peaks[0] < 8 << 20  # Its row numbers alone are 29 MB.


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@in_own_thread
def test_an_interrupt_skips_no_batch():
    def trial(breaker):
        batches, seen = iter(mds.torch.loader(speech(6), 2)), []
        with suppress(KeyboardInterrupt), breaker:
            while (batch := next(batches, None)) is not None:
                seen.append(batch)
        return [int(batch.labels["id"][0]) for batch in [*seen, *batches]]

    for at in moments(trial):
        assert trial(Breaker(at)) == [0, 2, 4]


@pytest.mark.parametrize("workers", [0, 1])
def test_strings_and_loss_masks_reach_both_loaders(tmp_path, workers):
    loss = mds.Ragged(np.array([0, 0.5, 1], np.float32), [0, 2, 3])
    features = {
        "text": text("a\0", "é"),
        "blob": np.array([b"\0", b"bc"], object),
        "words": mds.Ragged(text("a", "b\0", "c"), [0, 1, 3]),
        "tokens": mds.Field(mds.Ragged([5, 6, 7], [0, 2, 3]), mask=loss),
        "rows": mds.Field(mds.Ragged([5, 6, 7], [0, 2, 3]), mask=[True, False]),
    }
    data = mds.merge(mds.MultiDataSet(features), out=tmp_path / "set.mds")
    examples, expected = mds.torch.Dataset(data), data.padded()
    stock = DataLoader(examples, 2, num_workers=workers, collate_fn=examples.collate)
    for (batch,) in (mds.torch.loader(data, 2, num_workers=workers), stock):
        assert (
            mds.MultiDataSet(
                batch.features,
                features_masks=batch.features_masks,
                time_axis={"words": 1, "tokens": 1, "rows": 1},
            )
            == expected
        )
    (unpadded,) = mds.torch.loader(data, 2, pad=False)
    assert unpadded.features_masks["tokens"].values.tolist() == [0, 0.5, 1]
    (plain,) = DataLoader(mds.torch.Dataset(mds.open(data, fields=["text", "blob"])), 2)
    assert [list(each) for each in plain["features"].values()] == [["a\0", "é"], [b"\0", b"bc"]]


def test_each_iteration_of_a_set_s_loader_starts_an_epoch():
    loader = mds.torch.loader(speech(), 4)
    whole = ids(loader)
    for taken in (1, 2):
        assert ids(islice(loader, taken)) == whole[:taken]
        assert ids(loader) == whole


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=str,
)
def test_the_loader_of_a_feed_gives_its_batches_and_state(options, tmp_path):
    def plain(batch):
        return {name: values.tolist() for name, values in batch.to_dict().items()}

    speech(30).save(path := tmp_path / "set.mds")
    feed, alone = (
        mds.Feed(mds.open(path), 4, crop={"tokens": 2}, bucket_by="tokens") for _ in range(2)
    )
    loader = mds.torch.loader(feed, **options)
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert (len(loader), len(loader.dataset)) == (8, 30)
    for steps in (3, None, 1):
        assert list(map(plain, islice(loader, steps))) == list(map(plain, islice(alone, steps)))
        assert loader.state_dict() == feed.state_dict() == alone.state_dict()
    copy = pickle.loads(pickle.dumps(mds.torch.loader(feed))) if options else loader
    copy.load_state_dict(state := alone.state_dict())
    alone.load_state_dict(state)
    assert list(map(plain, copy)) == list(map(plain, alone))


def test_a_transform_s_dict_becomes_tensors():
    def flipped(batch, rng):
        return {"audio": batch.features["audio"][:, ::-1], "names": batch.column("utt"), "count": 4}

    (batch, *_) = mds.torch.loader(mds.Feed(speech(), 4, shuffle=False, transform=flipped))
    assert torch.equal(batch["audio"], torch.from_numpy(speech().features["audio"][:4]).flip(1))
    assert (batch["names"].tolist(), batch["count"]) == (["u0", "u1", "u2", "u3"], 4)


def test_damage_in_a_worker_is_told_here(tmp_path):
    speech().save(path := tmp_path / "set.mds", block_bytes=60)
    flip(path, 70)
    loader = mds.torch.loader(
        mds.Feed(mds.open(path), 4, on_damage="mask"),
        num_workers=2,
        collate_fn=mds.torch.Batch.to_dict,
    )
    with pytest.warns(UserWarning, match=r"masks its rows \[0\]"):
        assert sum(batch["id_mask"].sum() for batch in loader) == 11


@pytest.mark.parametrize("culprit", ["transform", "collate_fn"])
def test_a_stop_iteration_is_not_the_end_of_the_epoch(culprit):
    def stop_once(batch, rng=None):
        return next(iter(())) if next(stops, False) else batch

    stops, chosen = iter([True]), {culprit: stop_once}
    feed = mds.Feed(speech(), 4, transform=chosen.pop("transform", None))
    with pytest.raises(RuntimeError, match=f"{culprit} raised StopIteration"):
        list(mds.torch.loader(feed, **chosen))


def test_workers_end_with_the_epoch():
    before = set(multiprocessing.active_children())
    kept = iter(mds.torch.loader(mds.Feed(speech(), 4), num_workers=1))
    assert len(list(kept)) == 3
    assert set(multiprocessing.active_children()) <= before


def test_a_persistent_worker_that_died_is_replaced(tmp_path):
    def die_once(batch, rng):
        if not (mark := tmp_path / "died").exists():
            mark.touch()
            os._exit(0)  # As at Ctrl-C.
        return batch

    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    batches = iter(mds.torch.loader(mds.Feed(speech(), 4, transform=die_once), **options))
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        next(batches)
    assert len(list(batches)) == 3


def test_loaders_that_trainers_make_from_ours():
    ours = mds.torch.loader(mds.Feed(speech(), 4))
    with pytest.raises(RuntimeError, match="takes no other sampler"):
        type(ours)(ours.dataset, sampler=range(3))
    ours.load_state_dict(ours.state_dict() | {"epoch": 2, "offset": 4})
    theirs = DataLoader(ours.dataset, sampler=ours.sampler, collate_fn=ours.collate_fn)
    theirs.sampler.set_epoch(0)
    with pytest.raises(RuntimeError, match="would not go on from the loaded state"):
        list(theirs)


def test_a_feed_s_options_are_its_own():
    for options in ({"batch_size": 2}, {"shuffle": True}):
        with pytest.raises(TypeError, match=f"{next(iter(options))} has no place here"):
            mds.torch.loader(mds.Feed(speech(), 4), **options)


def test_flat_examples():
    dataset = mds.torch.Dataset(speech(), flat=True, metadata=True)
    assert list(dataset[1]) == ["audio", "audio_mask", "tokens", "id", "speaker", "metadata"]
    batch, expected = dataset.collate([dataset[1], dataset[3]]), speech()[[1, 3]].padded()
    assert {k: v.tolist() for k, v in batch.to_dict().items()} == {
        k: v.tolist() for k, v in expected.to_dict().items()
    }
    assert (list(batch.labels), batch.metadata) == (
        ["id", "speaker"],
        [{"utt": "u1"}, {"utt": "u3"}],
    )


def test_a_loader_is_refused_under_torchrun_with_no_process_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = mds.torch.loader(mds.Feed(mds.MultiDataSet(np.arange(8)), 2))
    assert isinstance(loader, mds.torch.Loader)
    with pytest.raises(RuntimeError, match="init_process_group"):
        list(loader)


@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_two_ranks_of_two_workers_fetch_the_set_about_once(tmp_path, monkeypatch, start):
    data = mds.MultiDataSet({"x": np.arange(8 << 20, dtype=np.int32).reshape(-1, 1024)})
    data.save(tmp_path / "set.mds", sync=False)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    rows = []
    with web.server(tmp_path) as server:
        for rank in range(2):
            feed = mds.Feed(
                mds.open(f"{server.url}/set.mds"),
                64,
                shuffle="blocks",
                transform=lambda batch, rng: {"first": batch.features["x"][:, 0] // 1024},
                rank=rank,
                world_size=2,
            )
            options = {"multiprocessing_context": start, "collate_fn": lambda batch: batch["first"]}
            rows += list(mds.torch.loader(feed, num_workers=2, **options))
        assert server.sent < 1.05 * data.nbytes
    assert sorted(torch.cat(rows).tolist()) == list(range(len(data)))
    assert list(scratch.glob("mds-cache-*"))
    del feed
    gc.collect()
    assert not list(scratch.glob("mds-cache-*"))


def test_keep_gives_each_rank_its_own_length():
    data = mds.MultiDataSet(np.arange(5))
    loaders = [mds.torch.loader(data, 1, last="keep", rank=r, world_size=3) for r in range(3)]
    assert [(len(each), len(list(each))) for each in loaders] == [(2, 2), (2, 2), (1, 1)]
