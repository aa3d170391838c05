"""What release 1.0 pickled, saved and promised; and what is pickled now."""

import copy
import io
import json
import pickle
from itertools import islice

import pytest

import mds
from fixtures.release_1_0 import make
from fixtures.release_1_1 import make as release_1_1
from tests.support import ids, run_python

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


def names_in(value):
    """Those of the package that the value's pickle holds, and the value that it gives."""
    again = (spy := Spy(value)).load()
    return {name for name in spy.names if name.startswith("mds")}, again


@pytest.mark.parametrize("name", release_1_1.FEEDS)
def test_the_pickle_of_a_feed_names_one_entry_point(name):
    feed = release_1_1.feed(release_1_1.make_set(), name, rank=1, world_size=2)
    list(islice(feed, 2))
    feed.load_state_dict(state := feed.state_dict())
    names, again = names_in(feed)
    assert (names, again.state_dict()) == ({"mds._restore"}, state)
    assert [*again, *again] == [*feed, *feed]


def test_the_pickle_of_batches_names_one_entry_point():
    batches = DATA.batches(4, **make.LOADERS["buckets"])
    batches.load_state_dict(FACTS["loaders"]["buckets"]["state"])
    names, again = names_in(batches)
    assert (names, ids(again)) == ({"mds._restore"}, FACTS["loaders"]["buckets"]["rest"])


def test_a_feed_s_pickle_loads_where_nothing_was_imported(tmp_path):
    (tmp_path / "feed").write_bytes(pickle.dumps(feed := mds.Feed(DATA, 43)))
    code = "import pickle; print(next(iter(pickle.load(open(sys.argv[1], 'rb')))).fingerprint())"
    assert run_python(code, tmp_path / "feed") == next(iter(feed)).fingerprint()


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
