import io
import json
import pickle
import zipfile

import h5py
import numcodecs
import numpy as np
import pytest
import zarr

import mds
from tests.support import importing, peak_bytes
from tests.support.importing import expected_of

write = importing.write

X = np.arange(1, 25, dtype=np.float32).reshape(4, 3, 2)
ARRAYS = {"x": X, "train/y": np.array([3, 0, 1, 2], ">i2"), "valid": X[:, :, 0] % 3 > 0}


def save_npz(path, arrays):
    with open(path, "wb") as file:
        np.savez_compressed(file, **arrays)


def save_hdf5(path, arrays, **options):
    with h5py.File(path, "w", **options) as file:
        file.update(arrays)


def save_zarr(path, arrays, version=3, **options):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    for name, array in arrays.items():
        group.create_array(name, data=array, **options)


SAVERS = {
    "npz": save_npz,
    "hdf5": save_hdf5,
    "matlab": lambda path, arrays: save_hdf5(path, arrays, userblock_size=512),
    "zarr2": lambda path, arrays: save_zarr(path, arrays, 2),
    "zarr3": save_zarr,
}
ZARR_LAYOUTS = {
    "v2": ({"version": 2, "chunks": (2, 3, 2)}, "1.0.0"),
    "v2 blosc": ({"version": 2, "chunks": (2, 3, 2), "compressors": numcodecs.Blosc()}, "1.0.0"),
    "v3": ({"chunks": (2, 3, 2)}, "c/1/0/0"),
    "v3 blosc": ({"chunks": (2, 3, 2), "compressors": zarr.codecs.BloscCodec()}, "c/1/0/0"),
    "v3 raw": ({"chunks": (2, 3, 2), "compressors": None}, "c/1/0/0"),
    "v3 sharded": ({"chunks": (1, 3, 2), "shards": (2, 3, 2)}, "c/1/0/0"),
}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture(params=SAVERS)
def save(request, store):
    return lambda arrays: SAVERS[request.param](store, arrays)


class Tripwire:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.filterwarnings("error")
def test_names_masks_and_renaming(save, store):
    save(ARRAYS)
    data = mds.read_arrays(
        store, features="x", labels={"y": "train/y"}, masks={"x": "valid"}, time_axis=1
    )
    x = mds.Field(X, mask=ARRAYS["valid"], time_axis=1)
    assert data == mds.MultiDataSet({"x": x}, {"y": ARRAYS["train/y"]})
    assert data.features["x"].flags.writeable
    assert list(mds.read_arrays(store, features=["valid", "x"]).features) == ["valid", "x"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("array", [np.asfortranarray(X), X[:0], X.astype("c8"), X.astype(">f2")])
def test_layouts_and_types(save, store, array):
    save({"x": array})
    assert mds.read_arrays(store, features="x") == mds.MultiDataSet({"x": array})


def test_wrong_choices(save, store):
    save({**ARRAYS, "short": X[:1], "scalar": np.array(1)})
    for options, words in [
        ({"features": "z"}, "store: there is no array 'z'; choose among .*'train/y'"),
        ({"features": "train"}, "no array 'train'"),
        ({"features": []}, "store: no array was chosen; choose among"),
        ({"features": ["x", "short"]}, "store: 'short' has 1 examples"),
        ({"features": "scalar"}, "store: .*'scalar': .*no axes"),
        ({"features": "x", "masks": {"valid": "x"}}, r"among \['x'\]"),
        ({"features": "x", "masks": {"x": "valid"}}, "store: field 'x': .*time_axis"),
    ]:
        with pytest.raises(mds.SchemaError, match=words):
            mds.read_arrays(store, **options)


def test_other_files(write, store):
    with pytest.raises(FileNotFoundError):
        mds.read_arrays(store, features="x")
    with pytest.raises(mds.FormatError, match="page: it is not an npz or HDF5"):
        mds.read_arrays(write("<html>", "page"), features="x")
    with pytest.raises(mds.SchemaError, match="download it first"):
        mds.read_arrays("memory://arrays.npz", features="x")
    mds.MultiDataSet({"x": X}).save(store, format="zarr")
    with pytest.raises(mds.FormatError, match=r"mds\.load"):
        mds.read_arrays(store, features="x")


@pytest.mark.parametrize("saver", [save_npz, save_hdf5])
def test_a_cut_file(store, saver):
    saver(store, ARRAYS)
    store.write_bytes(store.read_bytes()[:-30])
    with pytest.raises(mds.CorruptFileError, match=r"store: .*cut short"):
        mds.read_arrays(store, features="x")


def test_npz_checksums_are_compared(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=X)
    path.write_bytes(path.read_bytes().replace(X.tobytes(), (X + 1).tobytes()))
    with pytest.raises(mds.CorruptFileError, match=r"array 'x': .*CRC"):
        mds.read_arrays(path, features="x")


def test_npz_is_never_unpickled(store, tmp_path):
    save_npz(store, {"x": X, "objects": np.array([Tripwire(tmp_path / "ran")])})
    assert len(mds.read_arrays(store, features="x")) == 4
    with pytest.raises(mds.FormatError, match=r"array 'objects': .*never unpickles"):
        mds.read_arrays(store, features="objects")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("shape", "error"),
    [((10**9,), mds.CorruptFileError), ((-1,), mds.CorruptFileError), ((10**18,), mds.LimitError)],
)
def test_a_false_npz_claim_is_not_allocated(store, shape, error):
    read, header = mds.read_arrays, io.BytesIO()
    fields = {"descr": "u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(store, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(100))
    with peak_bytes() as peak, pytest.raises(error, match="store: array 'x'"):
        read(store, features="x")
    assert peak() < 10e6


def test_huge_claims(store, tmp_path):
    with h5py.File(store, "w") as file:
        file.create_dataset("x", (10**9, 10**6), "u1", chunks=(100, 100))
    group = zarr.open_group(tmp_path / "z", mode="w")
    group.create_array("x", shape=(10**9, 10**6), dtype="u1")
    group.create_array("chunk", shape=(1,), chunks=(10**15,), dtype="u1")
    group.create_array("many", shape=(10**8,), chunks=(1,), dtype="u1")
    for path, name in [(store, "x"), *((tmp_path / "z", name) for name in ("x", "chunk", "many"))]:
        with pytest.raises(mds.LimitError, match=f"array '{name}'"):
            mds.read_arrays(path, features=name)


@pytest.mark.parametrize("kind", ["hdf5", "zarr2", "zarr3"])
def test_text_of_variable_length(store, kind):
    dtype = h5py.string_dtype() if kind == "hdf5" else np.dtypes.StringDType()
    SAVERS[kind](store, {"x": np.array(["a", "übel"], dtype)})
    assert mds.read_arrays(store, features="x") == mds.MultiDataSet({"x": ["a", "übel"]})


@pytest.mark.parametrize("name", ["link", "outer/x", "soft", "soft_outer/x", "raw", "virtual"])
def test_hdf5_never_leaves_its_file(store, write, tmp_path, name):
    save_hdf5(other := tmp_path / "other.h5", {"x": X})
    with h5py.File(store, "w") as file:
        file["link"], file["outer"] = h5py.ExternalLink(other, "x"), h5py.ExternalLink(other, "/")
        file["soft"], file["soft_outer"] = h5py.SoftLink("/outer/x"), h5py.SoftLink("outer")
        file.create_dataset("raw", (4,), "u1", external=[(str(write("text")), 0, 4)])
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:] = h5py.VirtualSource(other, "x", X.shape)
        file.create_virtual_dataset("virtual", layout)
    with pytest.raises(mds.FormatError, match="never follows"):
        mds.read_arrays(store, features=name)


def test_hdf5_links_within_the_file(store):
    links = {"g/near": "x", "g/far": "/g/near", "loop": "/loop", "broken": "/none"}
    save_hdf5(store, {"g/x": X, **{name: h5py.SoftLink(to) for name, to in links.items()}})
    assert mds.read_arrays(store, features={"x": "/g/far"}) == mds.MultiDataSet({"x": X})
    with pytest.raises(mds.FormatError, match="circle"):
        mds.read_arrays(store, features="loop")
    with pytest.raises(mds.SchemaError, match="no array 'broken'"):
        mds.read_arrays(store, features="broken")


@pytest.mark.parametrize(("name", "words"), [("half", "1 of its 2 chunks"), ("none", "all its")])
def test_unwritten_hdf5_values_are_refused(store, name, words):
    with h5py.File(store, "w") as file:
        file.create_dataset("half", (4,), "i4", chunks=(2,))[:2] = 1
        file.create_dataset("none", (4,), "i4")
        file.create_dataset("filled", (4,), "i4", chunks=(2,), fillvalue=7)[:2] = 1
    with pytest.raises(mds.FormatError, match=f"array '{name}': {words}.* never written"):
        mds.read_arrays(store, features=name)
    assert mds.read_arrays(store, features=name, raw=True).features[0][2:].tolist() == [0, 0]
    assert mds.read_arrays(store, features="filled").features[0].tolist() == [1, 1, 7, 7]


@pytest.mark.parametrize(("options", "key"), ZARR_LAYOUTS.values(), ids=ZARR_LAYOUTS)
def test_a_cut_or_lost_zarr_chunk(store, options, key):
    save_zarr(store, {"x": X}, **options)
    assert mds.read_arrays(store, features="x") == mds.MultiDataSet({"x": X})
    chunk = store / "x" / key
    whole = chunk.read_bytes()
    for end in (0, 8, len(whole) - 4):
        chunk.write_bytes(whole[:end])
        with pytest.raises(mds.CorruptFileError, match="store: array 'x'"):
            mds.read_arrays(store, features="x")
    chunk.unlink()
    x = mds.read_arrays(store, features="x").features["x"]
    np.testing.assert_array_equal(x, [*X[:2], *0 * X[2:]])


@pytest.mark.parametrize("place", ["filters", "compressor", "codecs", "sharded"])
def test_zarr_is_never_unpickled(store, tmp_path, place):
    is_v2 = place in ("filters", "compressor")
    save_zarr(store, {"x": np.ones(1, "u1")}, 2 if is_v2 else 3, compressors=None)
    path = store / "x" / (".zarray" if is_v2 else "zarr.json")
    codecs = [{"name": "bytes"}, {"name": "numcodecs.pickle", "configuration": {}}]
    sharding = {"name": "sharding_indexed", "configuration": {"chunk_shape": [1], "codecs": codecs}}
    change = {
        "filters": {"filters": [{"id": "pickle"}]},
        "compressor": {"compressor": {"id": "pickle"}},
        "codecs": {"codecs": codecs},
        "sharded": {"codecs": [sharding]},
    }[place]
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    (store / "x" / ("0" if is_v2 else "c/0")).write_bytes(pickle.dumps(Tripwire(tmp_path / "ran")))
    with pytest.raises(mds.FormatError, match="the codec 'pickle'"):
        mds.read_arrays(store, features="x")
    assert not (tmp_path / "ran").exists()


def test_a_zarr_array_outside_any_group(store, tmp_path):
    zarr.create_array(store, data=X)
    with pytest.raises(mds.FormatError, match="the folder above it, with 'store'"):
        mds.read_arrays(store, features="x")
    assert mds.read_arrays(tmp_path, features={"x": "store"}) == mds.MultiDataSet({"x": X})


@pytest.mark.parametrize("sample", ["h5/sample_data.h5", "npz/topobathy.npz"])
def test_samples(samples, sample):
    for name, expected in expected_of(samples, sample).items():
        values = mds.read_arrays(samples / sample, features=name).features[name]
        assert (list(values.shape), values.dtype) == (expected["shape"], expected["dtype"])
        assert values.sum(dtype=float) == pytest.approx(expected["sum"], abs=1e-6)


@pytest.mark.parametrize("item", ["<f4", ">i2"])
def test_an_hdf5_array_dtype_gives_further_axes(tmp_path, item):
    values = np.arange(24).reshape(4, 2, 3).astype(item)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4,), np.dtype((item, (2, 3))))[...] = values
    assert mds.read_arrays(tmp_path / "a.h5", features="x") == mds.MultiDataSet({"x": values})


def test_a_rectilinear_chunk_grid_is_not_called_damage(tmp_path):
    zarr.open_group(tmp_path, mode="w").create_array("x", data=np.ones(3))
    document = json.loads((tmp_path / "x/zarr.json").read_text())
    grid = {"kind": "inline", "chunk_shapes": [[1, 2]]}
    document["chunk_grid"] = {"name": "rectilinear", "configuration": grid}
    (tmp_path / "x/zarr.json").write_text(json.dumps(document))
    with pytest.raises(mds.FormatError, match="'rectilinear', and only regular"):
        mds.read_arrays(tmp_path, features="x")
