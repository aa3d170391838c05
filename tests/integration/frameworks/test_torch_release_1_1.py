"""The states and pickles of release 1.1's torch loaders and Keras datasets."""

import json
import pickle
from itertools import islice

import pytest

import mds
from fixtures.release_1_1 import make_lazy, make_loaders
from tests.support import ids

LAZY = json.loads((make_lazy.FOLDER / "lazy.json").read_text())


@pytest.mark.parametrize("name", make_lazy.FEEDS)
def test_the_loader_of_a_feed_resumes(tmp_path, name):
    with make_lazy.among_the_files(tmp_path):
        loader = mds.torch.loader(make_lazy.feed(name, rank=1, world_size=2))
        loader.load_state_dict(LAZY["feeds"][name]["state"])
        assert ids(loader) == LAZY["feeds"][name]["rest"]


def set_loader(name):
    """Without the options that a feed lacks. The state brings its own."""
    options = {k: v for k, v in make_lazy.SET_LOADERS[name].items() if k not in ("epochs", "last")}
    return mds.torch.loader(mds.open(make_lazy.FILES / "set.mds"), 4, **options)


@pytest.mark.parametrize("name", make_lazy.SET_LOADERS)
def test_the_loader_of_a_set_resumes(name):
    kept = LAZY["set loaders"][name]
    (first := set_loader(name)).load_state_dict(kept["state"])
    rest = ids(islice(first, 1))
    (second := set_loader(name)).load_state_dict(first.state_dict())
    while second.epochs_completed < 3:
        rest += ids(second)
    assert rest == kept["rest"]


LOADERS = pickle.loads(make_loaders.FILE.read_bytes())["torch"]


@pytest.mark.parametrize("name", LOADERS)
def test_a_pickled_loader_goes_on(name):
    pickled, rows = LOADERS[name]
    assert make_loaders.rows_of(pickle.loads(pickled)) == rows
    assert make_loaders.rows_of(pickle.loads(pickle.dumps(pickle.loads(pickled)))) == rows
