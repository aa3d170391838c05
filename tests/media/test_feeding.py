"""A decoded set is a lazy set like any other."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest

import mds
from mds.media import audio, images
from tests.support.media import audio_file, folder_of, image_file, noise, photo


def pictures(count=20, broken=()):
    files = {f"{n:02}.jpg": image_file(photo(20 + n, 50 - n, n), "JPEG") for n in range(count)}
    files |= {name: files[name][:-40] for name in broken}
    return mds.read_folder(folder_of(files, "pictures"), out="pictures.mds", sync=False)


def clips(count=20):
    files = {
        f"{n:02}.flac": audio_file(noise(300 + 70 * n, seed=n), 8000 << n % 2, "FLAC")
        for n in range(count)
    }
    return mds.read_folder(folder_of(files, "clips"), out="clips.mds", sync=False)


VIEWS = {
    "dense": lambda: pictures().decode_images("image", size=(8, 6)),
    "ragged": lambda: pictures().decode_images("image"),
    "measured": lambda: pictures().load().rename({"image": "x"}).decode_images("x", size=9),
    "audio": lambda: clips().decode_audio("audio", rate=16000),
}
FEEDS = [
    ("dense", {"batch_size": 3, "shuffle": "blocks"}),
    ("dense", {"batch_size": 3, "last": "fill"}),
    ("ragged", {"batch_size": 3, "bucket_by": "image", "pad_multiple": 8}),
    ("ragged", {"batch_size": 3, "crop": {"image": 5}}),
    ("audio", {"max_tokens": {"audio": 6000}}),
    ("audio", {"batch_size": 3, "crop": {"audio": 500}}),
    ("audio", {"batch_size": 3, "bucket_by": "audio", "pad": False}),
]


@pytest.fixture
def opened(monkeypatch):
    """Each file that a decoder is given."""
    files = []
    for module in (images, audio):
        monkeypatch.setattr(
            module,
            "opened",
            lambda file, *a, own=module.opened: files.append(file) or own(file, *a),
        )
    return files


@pytest.mark.parametrize("name", VIEWS)
def test_it_saves_pickles_and_ships_as_what_it_decodes_to(name, path):
    whole = (view := VIEWS[name]()).load()
    view.save(path, sync=False)
    assert mds.load(path) == whole == pickle.loads(pickle.dumps(view))
    assert (view.nbytes, view.fingerprint()) == (whole.nbytes, whole.fingerprint())
    assert view.shuffle(1).padded() == whole.shuffle(1).padded()
    assert view[:0] == whole[:0]
    source, rows = view._source.narrowed(np.array([7, 2, 2]))
    assert mds.LazyDataSet(source, mds.Limits())[rows] == whole[[7, 2, 2]]


@pytest.mark.parametrize(("name", "options"), FEEDS)
def test_a_feed_plans_without_decoding_and_resumes_exactly(name, options, opened):
    view = VIEWS[name]()
    expected = list(mds.Feed(view.load(), **options))
    opened.clear()
    feed = mds.Feed(view, **options)
    assert (len(feed), opened) == (len(expected), [])
    first = list(islice(feed, 3))
    (resumed := mds.Feed(VIEWS[name](), **options)).load_state_dict(
        json.loads(json.dumps(feed.state_dict()))
    )
    assert [*first, *resumed] == expected


@pytest.mark.parametrize("name", ["dense", "ragged", "audio"])
def test_a_normalizer_and_a_mixture(name):
    whole = (view := VIEWS[name]()).load()
    field = next(iter(view.schema))
    normalize = mds.Normalizer.fit(view, field)
    assert normalize(view).equals(mds.Normalizer.fit(whole, field)(whole), atol=1e-5)

    def mixed(data):
        parts = {"a": data.select(slice(9)), "b": data.select(slice(9, None))}
        return list(mds.Feed(parts, 4, weights={"a": 3, "b": 1}))

    assert mixed(view) == mixed(whole)


def test_other_fields_are_read_without_decoding(opened):
    view = VIEWS["ragged"]()
    opened.clear()
    tall = view.filter(lambda batch: batch.features[0] > 30, fields="image.height").sort("image")
    assert (tall.column("path")[0], opened) == ("11.jpg", [])


def test_without_size_fields_each_header_is_read_once(opened):
    view = VIEWS["measured"]()
    opened.clear()
    assert len(mds.Feed(pickle.loads(pickle.dumps(view)), 4, bucket_by="x")) == 5
    assert not opened


@pytest.mark.parametrize("size", [(8, 6), None])
def test_a_picture_that_does_not_decode_is_damage(size):
    view = pictures(broken=["07.jpg"]).decode_images("image", size=size)
    with pytest.raises(mds.CorruptFileError, match=r'row 7 \(07\.jpg\): .*on_damage="mask"'):
        list(mds.Feed(view, 4))
    with pytest.raises(mds.CorruptFileError, match=r"row 7 \(07\.jpg\)"):
        mds.LazyDataSet(view._source.narrowed(range(6, 9))[0], mds.Limits()).load()
    with pytest.warns(mds.MdsWarning, match=r"masks its rows \[7\].*07\.jpg"):
        batches = list(feed := mds.Feed(view, 4, on_damage="mask"))
    seen = [path for batch in batches for path in np.ma.compressed(batch.column("path"))]
    assert sorted(seen) == [f"{n:02}.jpg" for n in range(20) if n != 7]
    mds.Feed(view, 4, on_damage="mask").load_state_dict(feed.state_dict())


def test_a_remote_epoch_decodes_each_picture_once(opened):
    pictures().save("memory://media/pictures.mds")
    view = mds.open("memory://media/pictures.mds").decode_images("image", size=(4, 4))
    opened.clear()
    assert sum(map(len, mds.Feed(view, 10, shuffle="blocks"))) == len(opened) == 20


def test_a_field_of_something_else():
    with pytest.raises(mds.SchemaError, match=r"'path' is text \[N\], not one file's bytes"):
        pictures().decode_images("path")
