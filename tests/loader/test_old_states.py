"""The states that `batches` and the loaders of bare sets gave in releases 1.0 and 1.1."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest
import xxhash

import mds
from fixtures.release_1_0 import make
from fixtures.release_1_1 import make_lazy
from mds.sources.compare import schema_digest
from tests.support import ids, numbered

DATA = make.make_set()
OF_1_0 = json.loads((make.FOLDER / "facts.json").read_text())["loaders"]
OF_1_1 = json.loads((make_lazy.FOLDER / "lazy.json").read_text())["set loaders"]


@pytest.mark.parametrize("name", make.LOADERS)
def test_a_state_of_1_0_goes_on_through_later_states_and_pickles(name):
    state, rest = OF_1_0[name]["state"], []
    for count in (3, None):
        batches = DATA.batches(4, **make.LOADERS[name])
        batches.load_state_dict(state)
        assert len(batches) == 2 + len(OF_1_0[name]["rest"])
        rest += ids(islice(batches := pickle.loads(pickle.dumps(batches)), count))
        state = json.loads(json.dumps(batches.state_dict()))
    assert (rest, batches.epochs_completed) == (OF_1_0[name]["rest"], state["epochs"])


@pytest.mark.parametrize("name", make_lazy.SET_LOADERS)
def test_a_state_of_1_1_goes_on_in_batches_and_in_a_feed(name):
    data, options = mds.open(make_lazy.FILES / "set.mds"), make_lazy.SET_LOADERS[name]
    batches = data.batches(4, **options | {"epochs": 3})
    of_feed = {key: value for key, value in options.items() if key not in ("epochs", "last")}
    feed = mds.Feed(data, 4, **{"shuffle": False} | of_feed)
    for each in (batches, feed):
        each.load_state_dict(OF_1_1[name]["state"])
    assert ids(batches) == ids(feed) + ids(feed) + ids(feed) == OF_1_1[name]["rest"]


def old_rows(data, size, pinned, **options):
    """What a run gives from its start, if its state is in the old form."""
    state = OF_1_0["plain"]["state"] | {"position": 0, "length": len(data), "batch_size": size}
    state |= {"schema": schema_digest(data.schema), "shuffle": options["shuffle"]}
    batches = data.batches(size, **options)
    batches.load_state_dict(state | {"seed": options["seed"]} | pinned)
    return [row for batch in ids(batches) for row in batch]


def test_the_old_orders():
    expected = [row for n in range(3) for row in np.random.RandomState([7, n]).permutation(10)]
    assert old_rows(numbered(10), 10, {}, shuffle=True, seed=7, epochs=3) == expected
    data, lengths = numbered(12), np.arange(12, dtype="<i8") % 4
    blocks = old_rows(data, 4, {"window": [1, 4]}, shuffle="blocks", seed=0, window_bytes=32)
    assert blocks == [11, 4, 0, 2, 1, 7, 6, 3, 10, 5, 9, 8]
    pinned = {"pool": 512, "bucket_by": xxhash.xxh3_64_hexdigest(lengths.data)}
    buckets = old_rows(data, 3, pinned, shuffle=True, seed=0, bucket_by=lengths)
    assert buckets == [4, 0, 8, 1, 5, 9, 2, 6, 10, 11, 3, 7]


@pytest.mark.parametrize(
    "change",
    [
        {"length": 44},
        {"schema": "0" * 32},
        {"batch_size": 5},
        {"shuffle": "blocks"},
        {"window": [1, 2]},
        {"seed": 1},
        {"last": "drop"},
        {"bucket_by": "0" * 16},
        {"rank": 1},
        {"world_size": 3},
        {"position": -1},
        {"position": "1"},
        {"position": 34},
        {"version": 9},
    ],
    ids=str,
)
def test_a_state_of_other_settings_is_refused_and_changes_nothing(change):
    batches = DATA.batches(4, **make.LOADERS["shuffled"])
    before, named = batches.state_dict(), next(iter(change))
    with pytest.raises(mds.SchemaError, match=f"cannot resume: .*({named}|past the end)"):
        batches.load_state_dict(OF_1_0["shuffled"]["state"] | change)
    assert batches.state_dict() == before


def test_a_new_state_brings_back_the_new_order():
    batches = DATA.batches(4, **make.LOADERS["shuffled"])
    start = batches.state_dict()
    batches.load_state_dict(OF_1_0["shuffled"]["state"])
    batches.load_state_dict(start)
    assert ids(batches) == ids(DATA.batches(4, **make.LOADERS["shuffled"]))


def test_strict_false_overrules_the_schema_of_an_old_state_too():
    kept = OF_1_0["plain"]
    batches = DATA.replace(features={"name": ["a"] * 43}).batches(4)
    with pytest.raises(mds.SchemaError, match="schema is"):
        batches.load_state_dict(kept["state"])
    batches.load_state_dict(kept["state"], strict=False)
    assert ids(batches) == kept["rest"]
