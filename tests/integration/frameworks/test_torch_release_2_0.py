"""The pickles of release 2.0's torch loader and Keras dataset."""

import json
import pickle

import pytest

from fixtures.release_2_0 import make


@pytest.mark.parametrize("name", ["torch", "keras"])
def test_a_pickled_loader_goes_on(tmp_path, name):
    pickled = pickle.loads((make.FOLDER / "things.pickle").read_bytes())["loaders"][name]
    rows = json.loads((make.FOLDER / "facts.json").read_text())["loaders"][name]
    with make.among_the_files(tmp_path):
        assert make.rows_of(pickle.loads(pickled)) == rows
