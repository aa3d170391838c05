"""`read_folder`, on folders and archives as people have them."""

import io
import os
import shutil
import struct
import tarfile
import zipfile
import zlib
from contextlib import nullcontext
from pathlib import Path

import fsspec
import numpy as np
import pytest
from PIL import Image

import mds
from mds.cli import main
from tests.support.media import (
    audio_file,
    folder_of,
    image_file,
    noise,
    photo,
    tar_of,
    tgz_of,
    zip_of,
)

PNG, JPEG, WAV = image_file(), image_file(kind="JPEG"), audio_file()
PETS = {
    "dog/b.JPG": JPEG,
    "dog/puppies/a.jpg": PNG,
    "Zebra/ü 猫.jpeg": image_file(kind="JPEG", mode="CMYK"),
    "cat/10.Png": image_file(photo(7, 9)),
    "cat/2.jpg": image_file(kind="JPEG", mode="L", orientation=6),
}
LITTER = {
    "cat/._2.jpg": b"\0\5\x16\7",
    "__MACOSX/cat/2.jpg": b"\0\5\x16\7",
    ".ipynb_checkpoints/a.png": PNG,
    "cat/Thumbs.db": b"?",
    "README.txt": b"\xff",
    "annotations.json": b"{",
}
trees = pytest.mark.parametrize("tree", [folder_of, zip_of, tar_of, tgz_of])


def read(folder, **options):
    whole = mds.read_folder(folder, **options)
    with mds.read_folder(folder, out="out.mds", sync=False, **options) as streamed:
        assert mds.diff(streamed, whole) == []
    return whole


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@trees
def test_files_stay_as_they_came_in_sorted_order(tree):
    pets = read(tree(PETS | LITTER), labels="folder")
    assert list(pets.schema) == ["image", "image.height", "image.width", "path", "label"]
    assert pets.column("path").tolist() == sorted(PETS)
    assert pets.column("image").tolist() == [PETS[path] for path in sorted(PETS)]
    assert pets.column("image.height").tolist() == [30, 7, 40, 30, 30]
    assert pets.column("image.width").tolist() == [40, 9, 30, 40, 40]
    assert pets.fields["label"].classes == ("Zebra", "cat", "dog")
    assert pets.labels["label"].tolist() == [0, 1, 1, 2, 2]
    assert not pets.has_masks


@trees
def test_an_empty_folder_keeps_its_code(tree):
    pets = read(tree({"10/a.png": PNG, "2/": b"", "3/a.png": PNG}), labels="folder")
    assert (pets.fields["label"].classes, pets.labels[0].tolist()) == (("10", "2", "3"), [0, 2])


def test_a_zip_from_a_mac():
    """It wraps all in one folder, and has UTF-8 names without the flag that says so."""
    files = {f"pets/{path}": content for path, content in PETS.items()}
    name = zip_of({"pets/": b""} | files | {"__MACOSX/pets/._cat": b"?"})
    data = bytearray(Path(name).read_bytes())
    at = data.rindex("pets/Zebra/ü".encode()) - 46
    data[at + 9] = data[data.index("pets/Zebra/ü".encode()) - 30 + 7] = 0
    Path(name).write_bytes(data)
    assert "pets/Zebra/ü 猫.jpeg" not in zipfile.ZipFile(name).namelist()
    pets = read(name, labels="folder")
    assert pets.column("path").tolist() == sorted(files)
    assert pets.column("label").tolist() == ["Zebra", "cat", "cat", "dog", "dog"]


def test_splits_are_not_taken_for_classes():
    folder_of({f"{split}/{kind}/a.png": PNG for split in ("train", "val") for kind in "ab"})
    with pytest.raises(
        mds.SchemaError, match=r"splits train, val, not classes.*folder.train, .*conform"
    ):
        mds.read_folder("folder", labels="folder")
    assert read("folder/train", labels="folder").column("label").tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("names", "are_splits"),
    [
        (["seg_train", "seg_test", "seg_pred"], True),
        (["train2017", "val2017"], True),
        (["steam_train", "freight_train", "valley"], False),
    ],
)
def test_splits_are_told_by_what_their_names_share(names, are_splits):
    folder = folder_of({f"{name}/inner/a.png": PNG for name in names})
    with pytest.raises(mds.SchemaError, match="not classes") if are_splits else nullcontext():
        assert len(mds.read_folder(folder, labels="folder")) == len(names)


@trees
def test_files_of_one_stem_and_nulls_for_what_an_example_lacks(tree):
    files = {
        "b.txt": b"\xef\xbb\xbfzw\xc3\xb6lf\r\nmehr\r\n",
        "b.wav": audio_file(noise(5, 2), 16000),
        "b.png": PNG,
        "a.png": PNG,
        "a.JSON": b'{"id": 1, "who": {"name": "x"}}',
        "c.json": b'{"id": 2.5, "tags": ["p", "q"]}',
        "c.flac": audio_file(kind="FLAC"),
        "c.cls": b"7\n",
        "c.npy": npy(np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))),
    }
    found = read(tree(files))
    columns = {name: found.column(name).tolist() for name in found.schema if "tags" not in name}
    assert columns == {
        "image": [PNG, PNG, None, None],
        "image.height": [30, 30, None, None],
        "image.width": [40, 40, None, None],
        "audio": [None, None, files["b.wav"], files["c.flac"]],
        "audio.rate": [None, None, 16000, 8000],
        "audio.frames": [None, None, 5, 800],
        "audio.channels": [None, None, 2, 1],
        "path": ["a.png", "b.png", "b.wav", "c.flac"],
        "text": [None, "zwölf\nmehr", "zwölf\nmehr", None],
        "json.id": [1, None, None, 2.5],
        "json.who.name": ["x", None, None, None],
        "npy": [*[[[None] * 3] * 2] * 3, [[0, 1, 2], [3, 4, 5]]],
        "label": [None, None, None, 7],
    }
    assert found.features["json.tags"][3].tolist() == ["p", "q"]
    assert list(found.labels) == ["label"]


def test_arrays_of_unequal_length_are_ragged():
    files = {
        "a.png": PNG,
        "b.png": PNG,
        "a.npy": npy(np.ones((2, 4))),
        "b.npy": npy(np.ones((0, 4))),
    }
    assert read(folder_of(files)).features["npy"].lengths.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("json", b'{"a": 1}', b'{"a": [1]}'), ("npy", npy(np.ones((1, 2))), npy(np.ones((1, 3))))],
)
def test_what_no_field_holds_goes_into_the_metadata(name, first, second):
    folder_of({"a.png": PNG, "b.png": PNG, f"a.{name}": first, f"b.{name}": second})
    with pytest.raises(mds.SchemaError, match=rf"b\.{name}.*pass metadata='{name}'$"):
        mds.read_folder("folder")
    kept = read("folder", metadata=name).metadata[1][name]
    assert np.array_equal(kept, {"a": [1]} if name == "json" else np.ones((1, 3)))


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 10**5, 10**5, 8, 2, 0, 0, 0)
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


BROKEN = {
    "empty.jpg": (b"", "it is empty"),
    "cut.png": (PNG[:20], "does not decode"),
    "page.jpg": (b"<html>", "starts like an HTML"),
    "lfs.wav": (b"version https://git-lfs.github.com/spec/v1", "pointer of Git LFS"),
    "script.jpg": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
    "huge.png": (huge_png(), "exceeds limit"),
    "phone.m4a": (b"\0\0\0\x18ftypM4A ", "not audio"),
    "p.txt": (b"\xe9", "not UTF-8"),
    "q.cls": (b"cat", "not the number of a class"),
    "r.json": (b"{", "not valid JSON"),
    "s.npy": (npy(np.array([{}])), "never unpickles"),
}


@trees
def test_one_error_lists_the_broken_files(tree):
    good = {f"{stem}.png": PNG for stem in "apqrsz"}
    name = tree(good | {path: content for path, (content, _) in BROKEN.items()})
    with pytest.raises(mds.CorruptFileError, match=r"11 files .*skip_broken=True$") as caught:
        mds.read_folder(name, out="out.mds")
    assert not Path("out.mds").exists()
    for path, (_, problem) in BROKEN.items():
        assert problem in str(caught.value).partition(f"{path}: ")[2].partition("; ")[0]
    with pytest.warns(mds.MdsWarning, match="11 files .*empty.jpg"):
        assert read(name, skip_broken=True).column("path").tolist() == ["a.png", "z.png"]


def test_a_picture_beside_the_classes_has_none():
    with pytest.raises(mds.CorruptFileError, match=r"cover\.png: it lies in no subfolder"):
        mds.read_folder(folder_of(PETS | {"cover.png": PNG}), labels="folder")


def test_links_pipes_and_names_that_are_not_text():
    folder_of({"a/1.png": PNG})
    folder_of({"2.png": PNG}, "elsewhere")
    os.symlink("..", "folder/a/up")
    os.symlink("../..", "folder/a/outside")
    os.symlink("../elsewhere", "folder/b")
    assert read("folder").column("path").tolist() == ["a/1.png", "b/2.png"]
    os.symlink("loop.png", "folder/loop.png")
    os.symlink("nothing", "folder/dangling.png")
    os.mkfifo("folder/pipe.wav")
    Path(os.fsdecode(b"folder/\xe9\x1b.png")).write_bytes(PNG)
    with pytest.raises(mds.CorruptFileError, match="4 files") as caught:
        mds.read_folder("folder")
    assert r"\udce9\x1b.png: its name is not UTF-8" in str(caught.value)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_hard_link_in_a_tar_is_its_file(mode):
    folder_of({"a.png": PNG, "c.jpg": JPEG})
    os.link("folder/a.png", "folder/d.png")
    with tarfile.open("all.tar", mode) as archive:
        archive.add("folder", ".")
    assert read("all.tar") == read("folder")


@pytest.mark.parametrize("name", ["all.tar", "all.tar.gz"])
def test_a_file_that_was_added_again_replaces_the_first(name):
    files = [("a.png", PNG), ("b.png", PNG), ("b.txt", b"old"), ("a.png", JPEG), ("b.txt", b"new")]
    found = read(tar_of(files, name))
    assert found.column("image").tolist() == [JPEG, PNG]
    assert found.column("text").tolist() == [None, "new"]


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_link_to_a_folder_in_an_archive_is_not_lost_in_silence(kind):
    links = {"cat/more": "../bee", "cat/up": "..", "docs": "nothing"}
    files = {"cat/1.png": PNG, "bee/2.png": PNG}
    if kind == "tar":
        with tarfile.open(tar_of(files), "a") as archive:
            for path, target in links.items():
                entry = tarfile.TarInfo(path)
                entry.type, entry.linkname = tarfile.SYMTYPE, target
                archive.addfile(entry)
    else:
        with zipfile.ZipFile(zip_of(files), "a") as archive:
            for path, target in links.items():
                (entry := zipfile.ZipInfo(path)).external_attr = 0o120777 << 16
                archive.writestr(entry, target)
    with pytest.raises(mds.CorruptFileError, match=r"1 file .*cat/more: it is a link to .* bee/"):
        mds.read_folder(f"all.{kind}")


def test_an_earlier_output_in_the_folder_is_no_class():
    first = mds.read_folder(folder_of(PETS), labels="folder", out="folder/all.zarr")
    assert read("folder", labels="folder") == first


def test_the_output_may_lie_in_the_folder():
    for _ in range(2):
        pets = mds.read_folder(folder_of(PETS), labels="folder", out="folder/pets.zarr")
        assert pets.fields["label"].classes == ("Zebra", "cat", "dog")
    with pytest.raises(mds.SchemaError, match="would overwrite the input"):
        mds.read_folder(zip_of(PETS, "all"), out="all")


@pytest.mark.parametrize("tree", [zip_of, tar_of, tgz_of])
def test_a_cut_archive_is_refused(tree):
    whole = Path(name := tree(PETS)).read_bytes()
    for size in range(0, len(whole.rstrip(b"\0")) - 8, 256):
        Path(name).write_bytes(whole[:size])
        with pytest.raises((mds.CorruptFileError, mds.FormatError), match=name):
            mds.read_folder(name)


def test_a_damaged_header_does_not_pass_for_the_end_of_a_tar():
    data = Path(name := tar_of(PETS)).read_bytes()
    Path(name).write_bytes(data.replace(b"cat/10.Png", b"cat/11.Png"))
    with pytest.raises(mds.CorruptFileError, match="damaged or cut short near byte"):
        mds.read_folder(name)


def test_a_remote_zip_is_not_asked_for_each_file(monkeypatch):
    content = Path(zip_of({f"{n:02}.png": image_file(photo(90, 90, n)) for n in range(20)}))
    (store := fsspec.filesystem("memory")).pipe_file("media/all.zip", content.read_bytes())
    reads, own = [], type(store).cat_file
    monkeypatch.setattr(type(store), "cat_file", lambda *a, **k: reads.append(a) or own(*a, **k))
    assert mds.read_folder("memory://media/all.zip") == mds.read_folder("all.zip")
    assert 0 < len(reads) < 10


def test_a_failed_transfer_does_not_pass_for_a_damaged_zip(monkeypatch):
    store = fsspec.filesystem("memory")
    store.pipe_file("media/pets.zip", Path(zip_of(PETS)).read_bytes())
    own = type(store).cat_file

    def only_the_start(self, path, start=None, end=None):
        if start:
            raise ConnectionResetError
        return own(self, path, start, end)

    monkeypatch.setattr(type(store), "cat_file", only_the_start)
    with pytest.raises(OSError, match="the transfer failed"):
        mds.read_folder("memory://media/pets.zip")


def test_nothing_to_read():
    with pytest.raises(FileNotFoundError, match="No image or audio file"):
        mds.read_folder(folder_of({"a.csv": b"a\n1"}))
    with pytest.raises(FileNotFoundError):
        mds.read_folder("missing")


def test_the_files_are_never_opened_again():
    pets = mds.read_folder(folder_of(PETS), out="pets.mds")
    expected = mds.read_folder("folder").decode_images("image", size=(4, 4)).load()
    shutil.rmtree("folder")
    found = pets.decode_images("image", size=(4, 4)).load()
    assert found == expected
    assert found.features["image"].all(axis=(1, 2, 3)).any()


def test_progress_counts_examples():
    calls = []
    mds.read_folder(folder_of(PETS), progress=lambda *call: calls.append(call))
    assert calls == [(done, 5) for done in range(1, 6)]


@pytest.mark.parametrize(
    "call",
    [
        lambda image: mds.MultiDataSet(image),
        lambda image: mds.MultiDataSet({"image": [image, image]}),
        lambda image: mds.Ragged.from_rows([image]),
        lambda image: mds.from_table({"image": [image]}),
        lambda image: mds.from_table([{"image": image}]),
    ],
)
def test_a_pil_image_names_the_right_call(call):
    with pytest.raises(mds.SchemaError, match=r"PIL image.*read_folder.*decode_images"):
        call(Image.new("P", (2, 2)))


@pytest.mark.parametrize("call", [mds.open, mds.read_table, mds.read_idx, mds.read_tokens])
def test_a_file_in_the_wrong_call_names_the_right_one(call):
    folder_of({"a.png": PNG, "a.wav": WAV, "lfs": BROKEN["lfs.wav"][0]}, ".")
    for name, advice in {
        tar_of(PETS): "mds.read_webdataset.*mds.read_folder",
        zip_of(PETS): "mds.read_folder",
        "a.png": "mds.read_folder",
        "a.wav": "mds.read_folder",
        "lfs": "git lfs pull",
    }.items():
        with pytest.raises(mds.FormatError, match=advice):
            call(name)


def test_the_command(capsys):
    zip_of(PETS | {"cat/empty.jpg": b""})
    line = ["import", "folder", "all.zip", "--labels", "folder", "-o", "pets.mds"]
    assert main(line) == 1
    assert "--skip-broken" in capsys.readouterr().err
    assert main([*line, "--skip-broken"]) == 0
    assert mds.load("pets.mds") == mds.read_folder(folder_of(PETS), labels="folder")
