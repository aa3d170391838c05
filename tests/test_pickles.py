"""What release 1.0 pickled, saved and promised; and what is pickled now."""

import json
import pickle

import pytest

import mds
from fixtures.release_1_0 import make

FACTS = json.loads((make.FOLDER / "facts.json").read_text())
DATA = make.make_set()


def assert_as_made(things):
    for name, expected in make.things(DATA).items():
        assert type(things[name]) is type(expected)
        if isinstance(expected, mds.MultiDataSet):
            assert things[name] == expected
        else:
            assert mds.MultiDataSet(things[name]) == mds.MultiDataSet(expected)
    assert things["set"].shuffle(1).padded() == DATA.shuffle(1).padded()


@pytest.mark.parametrize("protocol", [2, 5])
def test_pickles_of_release_1_0_load(protocol):
    assert_as_made(pickle.loads((make.FOLDER / f"protocol-{protocol}.pickle").read_bytes()))


@pytest.mark.parametrize("name", ["set.mds", "set.zarr", "shards"])
def test_files_states_and_orders_of_release_1_0(name):
    lazy = mds.open(make.FOLDER / name)
    assert lazy.fingerprint() == DATA.fingerprint() == FACTS["fingerprint"]
    assert make.orders(lazy.load()) == FACTS["orders"]
    for loader, options in make.LOADERS.items():
        for data in (lazy, DATA):
            batches = data.batches(4, **options)
            batches.load_state_dict(FACTS["loaders"][loader]["state"])
            assert batches.state_dict() == FACTS["loaders"][loader]["state"]
            assert make.ids_of(batches) == FACTS["loaders"][loader]["rest"]
