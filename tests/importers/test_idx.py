import gzip
import lzma

import numpy as np
import pytest

import mds
from tests.importers.helpers import IDX_CODES, idx_header, idx_of
from tests.support import importing, peak_bytes
from tests.support.importing import expected_of

write = importing.write

PACKERS = [bytes, gzip.compress, lzma.compress]
IMAGES = np.array([0, 51, 255, 1, 2, 3] * 3, np.uint8).reshape(3, 2, 3)
LABELS = np.array([7, 2, 1], np.uint8)


@pytest.mark.parametrize("pack", PACKERS)
@pytest.mark.parametrize("dtype", IDX_CODES)
def test_every_type_and_packing_whatever_the_suffix(write, dtype, pack):
    array = (np.arange(24).reshape(2, 3, 4) * 5 - 3).astype(dtype)
    data = mds.read_idx(write(pack(idx_of(array)), "images.gz"))
    assert data == mds.MultiDataSet({"image": array})
    assert data.features["image"].flags.writeable


def test_no_examples(write):
    assert mds.read_idx(write(idx_header(8, 0, 28, 28))).features[0].shape == (0, 28, 28)


@pytest.mark.parametrize(("split", "prefix"), [("train", "train"), ("test", "t10k")])
@pytest.mark.parametrize("name", ["-idx{}-ubyte", ".idx{}-ubyte", "-idx{}-ubyte.gz"])
def test_mnist_names(write, tmp_path, split, prefix, name):
    write(idx_of(IMAGES), f"{prefix}-images{name.format(3)}")
    write(idx_of(LABELS), f"{prefix}-labels{name.format(1)}")
    assert mds.read_mnist(tmp_path, split) == mds.MultiDataSet({"image": IMAGES}, {"label": LABELS})
    scaled = mds.read_mnist(tmp_path, split, normalize=True).features["image"]
    assert scaled.dtype == np.float32
    assert scaled[0, 0].tolist() == [0, np.float32(0.2), 1]


def test_mnist_says_what_it_looked_for(tmp_path):
    (tmp_path / "t10k-images-idx3-ubyte").mkdir()
    with pytest.raises(FileNotFoundError, match="t10k-images-idx3-ubyte"):
        mds.read_mnist(tmp_path, "test")
    with pytest.raises(mds.SchemaError, match="'valid'"):
        mds.read_mnist(tmp_path, "valid")
    with pytest.raises(FileNotFoundError, match="No such folder"):
        mds.read_mnist(tmp_path / "missing")


@pytest.mark.parametrize("pack", PACKERS)
def test_every_cut_is_refused(write, pack):
    whole = pack(idx_of(IMAGES))
    for end in range(0 if pack is bytes else 6, len(whole)):
        with pytest.raises(mds.CorruptFileError, match=f"cut.idx: .*cut short at byte {end}"):
            mds.read_idx(write(whole[:end], "cut.idx"))


def test_a_gzip_checksum_is_compared(write):
    packed = bytearray(gzip.compress(idx_of(IMAGES), compresslevel=0))
    packed[-10] ^= 1
    with pytest.raises(mds.CorruptFileError, match="damaged"):
        mds.read_idx(write(packed))


@pytest.mark.parametrize(
    ("content", "error", "words"),
    [
        (b"\n<!DOCTYPE html><title>403</title>", mds.FormatError, "HTML"),
        (b"PK\3\4 and so on", mds.FormatError, "not an IDX file"),
        (b"P", mds.FormatError, "not an IDX file"),
        (idx_header(0x0A, 1) + b"\0", mds.FormatError, "not an IDX file"),
        (idx_header(8) + b"\0", mds.FormatError, "not an IDX file"),
        (idx_of(LABELS) + b"\0", mds.CorruptFileError, "more data follows"),
        (idx_header(8, 3 << 24) + b"abc", mds.CorruptFileError, "3 written little-endian"),
        (idx_header(8, 0, 2**32 - 1, 2**32 - 1), mds.LimitError, "memory"),
    ],
)
def test_bad_files(write, content, error, words):
    with pytest.raises(error, match=f"bad.idx: .*{words}"):
        mds.read_idx(write(content, "bad.idx"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_false_claim_is_not_allocated(write, pack):
    path = write(pack(idx_header(8, 1000, 1000, 1000) + bytes(100)))
    with peak_bytes() as peak, pytest.raises(mds.CorruptFileError, match="only 100 follow"):
        mds.read_idx(path)
    assert peak() < 10e6


def test_mismatched_arguments(write):
    images, labels = write(idx_of(IMAGES), "images"), write(idx_of(LABELS), "labels")
    with pytest.raises(mds.SchemaError, match=r"3 images, but .*two has 2 labels"):
        mds.read_idx(images, write(idx_of(LABELS[:2]), "two"))
    with pytest.raises(mds.SchemaError, match="swap"):
        mds.read_idx(labels, images)
    with pytest.raises(mds.SchemaError, match="found float32"):
        mds.read_idx(write(idx_of(IMAGES.astype("f4"))), normalize=True)


def test_sample_mnist(samples):
    data = mds.read_mnist(samples / "idx/mnist", "test")
    image, label = data.features["image"], data.labels["label"]
    assert expected_of(samples, "idx/mnist/t10k-images-idx3-ubyte.gz") == {
        "shape": list(image.shape),
        "dtype": image.dtype.name,
        "sum": image.sum(),
        "first_image_sum": image[0].sum(),
        "last_image_sum": image[-1].sum(),
    }
    assert label.sum() == expected_of(samples, "idx/mnist/t10k-labels-idx1-ubyte.gz")["sum"]


@pytest.mark.parametrize(
    "name",
    [
        "idx/mnist/t10k-labels-idx1-ubyte.gz",
        "idx/dotted/t10k-labels.idx1-ubyte",
        "idx/qmnist/qmnist-test-labels-idx2-int.gz",
    ],
)
def test_sample_labels(samples, name):
    values, expected = mds.read_idx(samples / name).features[0], expected_of(samples, name)
    assert list(values.shape) == expected["shape"]
    assert values.dtype.name == np.dtype(expected["dtype"]).name
    assert values.sum() == expected["sum"]
    assert values.ravel()[: len(expected["first"])].tolist() == expected["first"]
    digits = values.reshape(len(values), -1)[:, 0]
    assert np.bincount(digits).tolist() == list(expected["label_counts"].values())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("idx/broken/little_endian/t10k-labels.idx1-ubyte", "270,991,360 .* little-endian"),
        ("idx/broken/truncated/t10k-images-idx3-ubyte.gz", "cut short at byte 8,192"),
    ],
)
def test_broken_samples(samples, name, words):
    assert expected_of(samples, name) == {"expect": "error"}
    with pytest.raises(mds.CorruptFileError, match=words):
        mds.read_idx(samples / name)
