"""What users keep from release 1.1, besides the files in fixtures/v1_1."""

import json
import pickle

import pytest

import mds
from fixtures.release_1_1 import make

FACTS = json.loads((make.FOLDER / "facts.json").read_text())
DATA = make.make_set()


def test_pickles_and_a_normalizers_state_load():
    things = pickle.loads((make.FOLDER / "things.pickle").read_bytes())
    scaled = make.things(DATA)["normalizer"](DATA)
    assert things["set"] == DATA
    assert (
        things["normalizer"](DATA) == mds.Normalizer.from_state(FACTS["normalizer"])(DATA) == scaled
    )


def test_the_fingerprint_and_seeded_orders_stay():
    assert DATA.fingerprint() == FACTS["fingerprint"]
    assert make.orders(DATA) == FACTS["orders"]


@pytest.mark.parametrize("name", make.FEEDS)
def test_a_feed_resumes_to_the_same_rows_crops_and_generators(name):
    kept = FACTS["feeds"][name]
    assert make.state_after_two_steps(DATA, name) == kept["state"]
    assert make.rest(DATA, name, kept["state"]) == kept["rest"]
