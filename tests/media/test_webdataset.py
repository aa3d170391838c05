"""`read_webdataset`."""

import io
import pickle
from pathlib import Path

import pytest

import mds
from mds.cli import main
from tests.support.media import audio_file, image_file, photo, tar_of

PNG, JPEG, WAV = image_file(photo(3, 5)), image_file(kind="JPEG"), audio_file()


def read(paths, **options):
    whole = mds.read_webdataset(paths, **options)
    with mds.read_webdataset(paths, out="out.mds", sync=False, **options) as streamed:
        assert mds.diff(streamed, whole) == []
    return {name: whole.column(name).tolist() for name in whole.schema}


def test_the_sample_of_webdataset(samples):
    digits = mds.read_webdataset(samples / "webdataset/sample.tgz")
    assert (len(digits), digits.labels["label"].sum()) == (90, 392)
    assert digits.decode_images("image", mode="L").padded().features[0].shape == (90, 28, 28, 1)


@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
def test_a_field_for_each_suffix_wherever_the_files_lie(name):
    files = {
        "./v1.0/b.JPG": JPEG,
        "v1.0/a.png": PNG,
        "v1.0/b.seg.png": PNG,
        "README": b"?",
        "v1.0/._a.png": b"?",
        "v1.0/a.pyd": (pickled := pickle.dumps(print)),
        "v1.0/b.json": b'{"id": 7}',
        "v1.0/a.cls": b"3",
        "v1.0/a.de.txt": b"ja",
    }
    assert list(read(tar_of(files, name)).items()) == [
        ("image", [JPEG, PNG]),
        ("image.height", [30, 3]),
        ("image.width", [40, 5]),
        ("seg", [PNG, None]),
        ("seg.height", [3, None]),
        ("seg.width", [5, None]),
        ("key", ["v1.0/b", "v1.0/a"]),
        ("json.id", [7, None]),
        ("de.txt", [None, b"ja"]),
        ("pyd", [None, pickled]),
        ("label", [None, 3]),
    ]


def test_files_that_would_share_a_field_go_under_their_suffixes():
    files = {
        "a.png": PNG,
        "b.jpg": JPEG,
        "b.png": PNG,
        "b.txt": b"x",
        "a.text": b"y",
        "a.key": b"z",
    }
    found = read(tar_of(files))
    assert {name: found[name] for name in found if "." not in name} == {
        "jpg": [None, JPEG],
        "png": [PNG, PNG],
        "key": ["a", "b"],
        "txt": [None, "x"],
        "text": [b"y", None],
        "key_file": [b"z", None],
    }


@pytest.mark.parametrize("paths", ["s/a-{08..10}.tar", "s/*.tar", "s", Path("s/a-{08..10}.tar")])
def test_shards_may_use_the_same_keys_and_bring_new_fields(paths):
    Path("s").mkdir()
    tar_of({"0.wav": WAV}, "s/a-08.tar")
    tar_of({"0.wav": WAV, "0.json": b'{"x": 1}'}, "s/a-09.tar")
    tar_of({"0.txt": b"a", "0.json": b'{"x": 0.5}'}, "s/a-10.tar")
    found = read(paths)
    assert (found["key"], found["json.x"]) == (["0"] * 3, [None, 1, 0.5])
    assert (found["audio.frames"], found["text"]) == ([800, 800, None], [None, None, "a"])


def test_ranges_may_be_several_and_may_fall():
    for name in ("0-9", "0-10", "1-9", "1-10"):
        tar_of({f"{name}.txt": b""}, f"{name}.tar")
    assert read("{0..1}-{9..10}.tar")["key"] == ["0-9", "0-10", "1-9", "1-10"]
    assert read(["0-9.tar", "1-{10..9}.tar"])["key"] == ["0-9", "1-10", "1-9"]
    with pytest.raises(mds.LimitError, match="narrower"):
        mds.read_webdataset("{0..9999}-{0..9999}.tar")


def test_broken_and_repeated_files_are_listed_with_their_tars():
    tars = [tar_of({"a.png": PNG, "b.png": b""}, "1.tar"), tar_of([("c.png", PNG)] * 2, "2.tar")]
    with pytest.raises(mds.CorruptFileError, match=r"1.tar: b.png: it is empty; 2.tar: c.png: its"):
        mds.read_webdataset(tars)
    with pytest.warns(mds.MdsWarning, match="2 files"):
        assert read(tars, skip_broken=True)["key"] == ["a"]


def test_a_file_object_and_progress():
    content, calls = Path(tar_of({"a.png": PNG, "a.json": b"1"})).read_bytes(), []
    whole = mds.read_webdataset("all.tar", progress=lambda *call: calls.append(call))
    assert calls[-1] == (2 * len(content),) * 2 != calls[0]
    assert mds.read_webdataset(io.BytesIO(content)) == whole


def test_the_command():
    tar_of({"a.png": PNG}, "0.tar"), tar_of({"b.png": PNG}, "1.tar")
    assert main(["import", "webdataset", "{0..1}.tar", "-o", "all.mds"]) == 0
    assert mds.load("all.mds").column("key").tolist() == ["a", "b"]
