"""What users keep from release 2.0, besides the histories and views in fixtures/v1_2."""

import json
import pickle
import sys

import pytest

import mds
from fixtures.release_2_0 import make
from tests.test_pickles import names_in

FACTS = json.loads((make.FOLDER / "facts.json").read_text())
PICKLES = pickle.loads((make.FOLDER / "things.pickle").read_bytes())

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="some files are found by /proc")


@pytest.fixture(autouse=True, scope="module")
def files(tmp_path_factory):
    with make.among_the_files(tmp_path_factory.mktemp("release")):
        yield


@pytest.mark.parametrize("name", PICKLES["sets"])
def test_a_pickled_set_has_the_same_rows_and_version(name):
    data = pickle.loads(PICKLES["sets"][name])
    assert (data.fingerprint(), data.version) == (
        FACTS["fingerprints"][name],
        FACTS["versions"][name],
    )


def test_the_same_calls_give_the_same_rows_and_versions():
    made = make.sets()
    assert {name: each.fingerprint() for name, each in made.items()} == FACTS["fingerprints"]
    assert {name: each.version for name, each in made.items()} == FACTS["versions"]


@pytest.mark.parametrize("name", make.FEEDS)
def test_a_feed_goes_on_from_its_state_and_its_pickle(name):
    kept = FACTS["feeds"][name]
    for state in (kept["state"], make.state_after_two_steps(name)):
        assert make.rest(name, state) == kept["rest"]
    assert list(pickle.loads(PICKLES["feeds"][name])) == kept["unpickled"]


def test_packed_rows_and_an_iterator_go_on():
    (feed := make.packed_feed()).load_state_dict(FACTS["packed"]["state"])
    assert list(feed) == FACTS["packed"]["rest"]
    assert make.rows_of(pickle.loads(PICKLES["loaders"]["batches"])) == FACTS["loaders"]["batches"]


def test_saved_windows_are_still_split_only_by_series():
    with pytest.raises(mds.SchemaError, match=r"may overlap.*\['speaker'\]"):
        mds.open("windows.mds").split([0.5, 0.5])


def test_no_pickle_names_a_module_that_may_move():
    for pickled in (each for kind in ("sets", "feeds") for each in PICKLES[kind].values()):
        assert names_in(pickle.loads(pickled))[0] == {"mds._restore"}
