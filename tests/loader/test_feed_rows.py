"""A state resumes on the rows that it was saved with, wherever they are, and on no others."""

import json
from itertools import islice

import numpy as np
import pytest

import mds
from mds import Feed, Field, MultiDataSet, SchemaError
from mds.loader import state as feed_state
from mds.ops import identity
from mds.storage.read.stored import Stored
from tests.support import flip, ids, numbered, speech

OTHER_ROWS = "cannot resume: the rows.* are not those.*strict=False"


@pytest.fixture(params=["feed", "batches"])
def make(request):
    if request.param == "feed":
        return lambda data: Feed(data, 10)
    return lambda data: data.batches(10, shuffle=True, seed=0)


def state_after(batches, steps):
    list(islice(batches, steps))
    return json.loads(json.dumps(batches.state_dict()))


def forms(data, folder):
    data.save(folder / "set.mds", compression="lz4")
    data.save(folder / "set.zarr")
    yield from (data, mds.open(folder / "set.mds"), mds.open(folder / "set.zarr"))
    yield mds.reshard(data, folder / "shards", shards=3)
    yield mds.open(data[::-1]).select(slice(None, None, -1)).replace(attrs={"new": 1})


def test_equal_rows_in_any_form_resume(make, tmp_path):
    sets = list(forms(speech(300), tmp_path))
    expected = ids(make(sets[0]))[2:]
    for state in [state_after(make(data), 2) for data in sets]:
        for data in sets:
            (resumed := make(data)).load_state_dict(state)
            assert ids(resumed) == expected


def test_other_rows_in_any_form_are_refused_unless_overruled(make, tmp_path):
    states = [state_after(make(data), 2) for data in forms(speech(300), tmp_path)]
    for data in forms(speech(300).shuffle(0), tmp_path):
        for state in states:
            with pytest.raises(SchemaError, match=OTHER_ROWS):
                make(data).load_state_dict(state)
            (resumed := make(data)).load_state_dict(state, strict=False)
            assert len(list(resumed)) == 28


@pytest.mark.parametrize("lazy", [False, True])
def test_two_rows_that_traded_places_are_noticed(make, tmp_path, lazy):
    numbered(5000).save(tmp_path / "set.mds")
    data, rows = (mds.open if lazy else mds.load)(tmp_path / "set.mds"), np.arange(5000)
    rows[[100, 200]] = 200, 100
    with pytest.raises(SchemaError, match=OTHER_ROWS):
        make(data.select(rows)).load_state_dict(state_after(make(data), 2))


@pytest.mark.parametrize(
    "view", [lambda data: data, lambda data: data.shuffle(0), lambda data: data.rename({"id": "n"})]
)
def test_every_file_is_sampled_and_none_is_read_whole(make, tmp_path, monkeypatch, view):
    for number, rows in enumerate([30_000, 3, 50_000]):
        numbered(rows).save(tmp_path / f"{number}.mds")
    asked, take, batches = [], Stored.take, make(view(mds.open(tmp_path)))
    monkeypatch.setattr(
        Stored, "take", lambda self, rows, keys: asked.append(len(rows)) or take(self, rows, keys)
    )
    state = batches.state_dict()
    assert 0 < (sampled := sum(asked)) < 200
    batches.state_dict()
    make(view(mds.open(tmp_path))).load_state_dict(state)
    assert sum(asked) == sampled
    MultiDataSet(labels={"id": [7, 8, 9]}).save(tmp_path / "1.mds")
    with pytest.raises(SchemaError, match=OTHER_ROWS):
        make(view(mds.open(tmp_path))).load_state_dict(state)


def test_a_state_is_saved_and_resumed_in_spite_of_damage(tmp_path):
    numbered(100).save(path := tmp_path / "set.mds")
    flip(path, 70)
    with pytest.raises(mds.CorruptFileError):
        mds.open(path)[0]
    Feed(mds.open(path), 10).load_state_dict(Feed(mds.open(path), 10).state_dict())


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_at_the_end_of_an_epoch_a_set_may_have_grown(tmp_path, shuffle):
    speech(35).save(path := tmp_path / "set.mds")
    feed = Feed(mds.open(path), 10, shuffle=shuffle)
    midway, at_end = state_after(feed, 2), state_after(feed, 4)
    with mds.Writer(path, "a") as writer:
        writer.append(speech(12, first=35))
    grown = Feed(mds.open(path), max_tokens={"tokens": 20}, shuffle=shuffle)
    grown.load_state_dict(at_end)
    assert grown.epochs_completed == 2
    for _ in range(2):
        assert sorted(row for rows in ids(grown) for row in rows) == list(range(47))
    for data, problem in [(speech(34), "length is 35"), (speech(47)[::-1], "are not those")]:
        with pytest.raises(SchemaError, match=problem):
            Feed(data, 10, shuffle=shuffle).load_state_dict(at_end)
    grown = Feed(mds.open(path), 10, shuffle=shuffle)
    with pytest.raises(SchemaError, match=r"length is 35.*at the end of an epoch.*epoch again"):
        grown.load_state_dict(midway)
    grown.load_state_dict(midway, strict=False)
    assert sorted(row for rows in ids(grown) for row in rows) == list(range(47))


def test_lazily_packed_rows_may_have_more_documents_between_epochs(tmp_path):
    def packed(documents):
        return documents.packed("tokens", 9, keep="id")

    old = mds.append(tmp_path, speech(35), sync=False)
    list(feed := Feed(packed(old), 4))
    new = mds.append(tmp_path, speech(12, first=35), sync=False)
    (grown := Feed(packed(new), 4)).load_state_dict(feed.state_dict())
    assert grown.epochs_completed == 1
    for other in (packed(new.shuffle(0)), packed(new).select(slice(1, None))):
        with pytest.raises(SchemaError, match="are not those"):
            Feed(other, 4).load_state_dict(feed.state_dict())


def test_a_mix_keeps_its_class_codes():
    sets = {name: MultiDataSet(labels={"y": Field([0] * 4, classes=[name])}) for name in "cda"}
    state = state_after(Feed({name: sets[name] for name in "cd"}, 2), 2)
    for order in ("dc", "acd"):
        with pytest.raises(
            SchemaError, match=r"classes of 'y' would get other codes.*new ones last"
        ):
            Feed({name: sets[name] for name in order}, 2).load_state_dict(state)
    (feed := Feed(sets, 2)).load_state_dict(state)
    assert next(iter(feed)).fields["y"].classes == ("c", "d", "a")


def test_each_source_is_visited_a_few_times_however_many_paths_lead_to_it(tmp_path, monkeypatch):
    numbered(10).save(tmp_path / "set.mds")
    data = mds.open(tmp_path / "set.mds")
    for seed in range(12):
        data = mds.open(list(data.split([0.5, 0.5], seed=seed)))
    visits, children = [], Stored.children
    monkeypatch.setattr(Stored, "children", lambda self: visits.append(self) or children(self))
    digests, digest = [], identity._identity
    monkeypatch.setattr(identity, "_identity", lambda *given: digests.append(1) or digest(*given))
    Feed(data, 2).load_state_dict(Feed(data, 2).state_dict())
    assert 0 < len(visits) < 20
    assert 0 < len(digests) < 100


def test_classes_are_digested_once(monkeypatch):
    calls, digest = [], feed_state._digest
    monkeypatch.setattr(feed_state, "_digest", lambda each: calls.append(each) or digest(each))
    feed = Feed(MultiDataSet(labels={"y": Field([0] * 4, classes=["a"])}), 2)
    assert feed.state_dict() == feed.state_dict()
    assert len(calls) == 1
