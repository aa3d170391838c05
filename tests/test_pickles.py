"""What release 1.0 pickled, saved and promised; and what is pickled now."""

import copy
import io
import json
import pickle

import pytest

import mds
from fixtures.release_1_0 import make
from tests.support import run_python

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


class Spy(pickle.Unpickler):
    def __init__(self, value):
        super().__init__(io.BytesIO(pickle.dumps(value)))
        self.names = set()

    def find_class(self, module, name):
        self.names.add(f"{module}.{name}")
        return super().find_class(module, name)


def test_new_pickles_name_one_entry_point():
    files = [make.FOLDER / name for name in ("set.mds", "set.zarr", "shards")]
    DATA.save(url := "memory://pickles/set.mds")
    lazy = mds.open([*files, url, DATA], fields=["audio", "id"]).shuffle(0)
    spy = Spy([make.things(DATA), lazy, lazy.fields["audio"], lazy.metadata, mds.Limits(rank=9)])
    things, *others = spy.load()
    assert {name for name in spy.names if not name.startswith("numpy")} == {"mds._restore"}
    assert_as_made(things)
    assert others[0] == lazy
    assert (others[1].values[:] == lazy.features["audio"]).all()
    assert others[2:] == [lazy.metadata, mds.Limits(rank=9)]


def test_a_pickle_loads_where_nothing_was_imported(tmp_path):
    (tmp_path / "lazy").write_bytes(pickle.dumps(mds.open(make.FOLDER / "shards").shuffle(0)))
    code = "import pickle; print(pickle.load(open(sys.argv[1], 'rb')).fingerprint())"
    assert run_python(code, tmp_path / "lazy") == DATA.shuffle(0).fingerprint()


class Tagged(mds.MultiDataSet):
    pass


def test_a_subclass_keeps_its_type_and_attributes():
    tagged = Tagged([1, 2])
    tagged.tag = "mine"
    for again in (pickle.loads(pickle.dumps(tagged)), copy.deepcopy(tagged)):
        assert (type(again), again.tag, again) == (Tagged, "mine", tagged)
