"""HDF5 and Zarr files whose own conventions say what their numbers mean."""

import struct
import zipfile

import h5py
import numpy as np
import pytest
import xarray

import mds
from mds import Field, Ragged
from tests.importers.helpers import x

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def hdf5(tmp_path):
    """Write each (values, attributes) under its name, and read them all."""

    def read(raw=False, **arrays):
        with h5py.File(path := tmp_path / "data.h5", "w") as file:
            for name, (values, attributes) in arrays.items():
                file[name] = values
                file[name].attrs.update(attributes)
        return mds.read_arrays(path, features=list(arrays), raw=raw)

    return read


def of_matlab(values, name="double", **attributes):
    return np.asarray(values).T, {"MATLAB_class": np.bytes_(name), **attributes}


CUBE = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (of_matlab(CUBE), CUBE),
        (of_matlab(np.uint8([[1], [0]]), "logical"), [[True], [False]]),
        (of_matlab(np.uint16([[97, 233], [99, 32]]), "char"), np.array(["aé", "c "])),
        (
            of_matlab(np.array([[(1, 2)]], [("real", "f4"), ("imag", "f4")]), "single"),
            np.complex64([[1 + 2j]]),
        ),
        (of_matlab(np.uint64([0, 7]), "int8", MATLAB_empty=1), np.zeros((0, 7), np.int8)),
    ],
)
def test_matlab_arrays_are_as_matlab_shows_them(hdf5, stored, expected):
    assert hdf5(x=stored) == x(expected)


def test_matlab_examples_on_the_last_axis(hdf5):
    data = hdf5(x=of_matlab(CUBE), y=of_matlab(np.ones((1, 4))))
    assert data.features["x"].tolist() == CUBE.T.tolist()


@pytest.mark.parametrize("name", ["datetime", "string", "cell"])
def test_matlab_objects_are_not_read_as_numbers(hdf5, name):
    with pytest.raises(mds.FormatError, match=f"array 'x': it is MATLAB's '{name}'"):
        hdf5(x=of_matlab(np.uint32([[3707764736, 2, 1, 1, 1, 1]]), name))


@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        (
            np.int16([2, -9]),
            {"scale_factor": np.float32([0.5]), "add_offset": np.float32(1), "_FillValue": -9},
            x(np.float32([2, 0]), mask=[True, False]),
        ),
        (np.int32([2**24 + 1]), {"add_offset": np.float32(2)}, x([2.0**24 + 3])),
        (
            np.int8([[1, 7, 8]]),
            {"missing_value": [7, 8]},
            x(np.int8([[1, 0, 0]]), mask=[[True, False, False]]),
        ),
        (np.float32([1e20, 1]), {"missing_value": 1e20}, x(np.float32([0, 1]), mask=[False, True])),
        (
            np.int8([-2, -1]),
            {"_Unsigned": np.bytes_("true"), "_FillValue": np.int8(-1)},
            x(np.uint8([254, 0]), mask=[True, False]),
        ),
        (np.float32([np.nan]), {"_FillValue": np.nan}, x(np.float32([np.nan]))),
        (
            np.int8([3]),
            {"_FillValue": -1, "scale_factor": 1.0, "valid_range": [0, 3], "units": "days"},
            x(np.int8([3])),
        ),
    ],
)
def test_packed_values(hdf5, stored, attributes, expected):
    assert mds.diff(hdf5(x=(stored, attributes)), expected) == []


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"scale_factor": "0.5"}, "scale_factor"),
        ({"scale_factor": [1, 2]}, "scale_factor"),
        ({"valid_max": 2.0, "scale_factor": 0.5}, "packed or in unpacked units"),
        ({"units": np.array([b"Months Since 2000-01-01"])}, "Months Since"),
        ({"units": "days since 2000-02-30"}, "2000-02-30"),
        ({"units": "days since 2000-01-01", "calendar": "360_day"}, "360_day"),
        ({"units": "hours since 1-1-1 00:00:0.0"}, "Julian"),
        ({"units": "days since 2000-01-01", "scale_factor": 1e12}, "outside the range"),
    ],
)
def test_a_convention_that_cannot_be_applied_is_refused(hdf5, attributes, words):
    with pytest.raises(mds.FormatError, match=f"data.h5: array 'x': .*{words}.*raw=True"):
        hdf5(x=([1, 3], attributes))
    assert hdf5(raw=True, x=([1, 3], attributes)) == x([1, 3])


@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        ([1, 3], {"valid_max": 2}, x([1, 0], mask=[True, False])),
        ([1, 3], {"valid_range": [1, 3]}, x([1, 3])),
        (
            np.float32([0.1, -9]),
            {"valid_range": [0, 0.1]},
            x(np.float32([0.1, 0]), mask=[True, False]),
        ),
        ([1, 30], {"valid_min": 2, "scale_factor": 0.5}, x([0, 15.0], mask=[False, True])),
        ([1, 30], {"valid_max": 9.0, "scale_factor": 0.5}, x([0.5, 0], mask=[True, False])),
        ([7, 3, 1], {"valid_min": 2, "_FillValue": 7}, x([0, 3, 0], mask=[False, True, False])),
    ],
)
def test_values_outside_the_valid_range_are_masked(hdf5, stored, attributes, expected):
    assert hdf5(x=(stored, attributes)) == expected
    assert hdf5(raw=True, x=(stored, attributes)) == x(stored)


@pytest.mark.parametrize(
    ("stored", "attributes"),
    [
        ([0, -400, 9000], {"units": "days since 2000-01-01"}),
        ([0.25, np.nan], {"units": "Hours since 1900-1-1 6:30:0.5", "calendar": "gregorian"}),
        ([1], {"units": "seconds since 1970-01-01T00:00:00Z"}),
        ([1], {"units": "minutes since 1992-10-08 15:15:42 -06:00"}),
        ([1_700_000_000_000_000_001, -(2**63)], {"units": "nanoseconds since 1970-01-01"}),
        ([2, 3], {"units": "hours", "dtype": "timedelta64[s]"}),
    ],
)
def test_times_are_those_of_xarray(hdf5, stored, attributes):
    theirs = xarray.decode_cf(
        xarray.Dataset({"x": ("n", stored, attributes)}), decode_timedelta=True
    )
    ours = hdf5(x=(stored, attributes)).features["x"]
    assert ours.dtype.kind in "Mm"
    np.testing.assert_array_equal(ours, theirs["x"].values)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int16", "scale_factor": 0.25, "add_offset": 20, "_FillValue": -999},
        {"_FillValue": -999.0},
    ],
)
def test_zarr_as_xarray_packs_it(tmp_path, version, encoding):
    arrays = {
        "x": (("n", "t", "c"), [[[20.5], [np.nan], [21.25]]]),
        "valid": (("n", "t"), [[0.5, 1, 0]]),
    }
    xarray.Dataset(arrays).to_zarr(
        tmp_path, zarr_format=version, consolidated=False, encoding={"x": encoding}
    )
    data = mds.read_arrays(tmp_path, features="x", masks={"x": "valid"}, time_axis=1)
    assert data == x([[[20.5], [0], [21.25]]], mask=[[[0.5], [0], [0]]], time_axis=1)


@pytest.mark.parametrize("dtype", ["<i4", ">i4", ">f8"])
def test_rows_of_variable_length(tmp_path, dtype):
    with h5py.File(path := tmp_path / "rows.h5", "w") as file:
        flat = file.create_dataset("x", (3,), h5py.vlen_dtype(np.dtype(dtype)))
        flat[0], flat[2] = np.array([1, 2, 3], dtype), np.array([4], dtype)
        file.create_dataset("grid", (1, 2), h5py.vlen_dtype(np.dtype(dtype)))[0, 1] = np.array(
            [5, 6], dtype
        )
    assert mds.read_arrays(path, features="x") == x(
        Ragged.from_rows([[1, 2, 3], [], [4]], dtype[1:])
    )
    assert mds.read_arrays(path, features={"x": "grid"}) == x(
        Ragged.from_rows([[[], [5, 6]]], dtype[1:])
    )


def test_what_is_whole_is_not_called_damaged(tmp_path):
    with h5py.File(path := tmp_path / "odd.h5", "w") as file:
        packed = file.create_dataset(
            "packed", (1,), "u1", chunks=(1,), compression=50_000, allow_unknown_filter=True
        )
        packed.id.write_direct_chunk((0,), b"?")
        file["latin"] = np.array([b"caf\xe9"], h5py.string_dtype("ascii"))
        file["records"] = np.zeros(2, [("height", "f8")])
        file["references"] = np.array([file["records"].ref], h5py.ref_dtype)
    for name, cause in {
        "packed": "filter 50000",
        "latin": "Latin-1",
        "records": "'height'",
        "references": "references to",
    }.items():
        with pytest.raises((mds.FormatError, mds.SchemaError), match=cause):
            mds.read_arrays(path, features=name)
    with h5py.File(path) as file:
        assert Field(file["latin"].asstr("latin-1")[:]).values[0] == "café"


def test_a_zip_method_that_python_lacks_is_not_damage(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w") as file:
        file.writestr("x.npy", b"")
    data = bytearray(path.read_bytes())
    struct.pack_into("<H", data, data.index(b"PK\1\2") + 10, 9)  # Deflate64, as Windows writes.
    path.write_bytes(data)
    with pytest.raises(mds.FormatError, match="compression method"):
        mds.read_arrays(path, features="x")


def test_the_gaps_of_netcdf_need_no_attribute(tmp_path):
    with h5py.File(path := tmp_path / "data.nc", "w") as file:
        file.create_dataset("x", (2,), "f4", fillvalue=9.969209968386869e36)[0] = 3
    assert mds.read_arrays(path, features="x") == x(np.float32([3, 0]), mask=[True, False])


@pytest.mark.parametrize(
    ("dtype", "fill"), [("i2", -32767), (">i4", -2147483647), ("u8", 2**64 - 2)]
)
def test_the_gaps_of_netcdf_among_integers_are_refused(tmp_path, dtype, fill):
    with h5py.File(path := tmp_path / "gaps.nc", "w") as file:
        file.create_dataset("x", (2,), dtype, fillvalue=fill)[0] = 1
        file.create_dataset("whole", data=[1, 2], dtype=dtype, fillvalue=fill)
        file.create_dataset("plain", data=[1, fill], dtype=dtype)
    mds.read_arrays(path, features=["whole", "plain"])
    with pytest.raises(mds.FormatError, match=f"holds {fill}, which netCDF.*raw=True"):
        mds.read_arrays(path, features="x")
    assert mds.read_arrays(path, features="x", raw=True).features[0].tolist() == [1, fill]


@pytest.mark.parametrize(("flag", "first"), [("true", 200), ("True", 200), ([1, 2], -56)])
def test_bounds_are_unsigned_along_with_the_values(tmp_path, flag, first):
    with h5py.File(path := tmp_path / "bytes.nc", "w") as file:
        file["x"] = np.int8([-56, 3])
        bounds = np.int8([0, -6] if first > 0 else [-99, 99])
        file["x"].attrs.update(_Unsigned=flag, valid_range=bounds)
    assert mds.read_arrays(path, features="x").features[0].tolist() == [first, 3]


def test_matlab_text_of_32_bits(tmp_path):
    with h5py.File(path := tmp_path / "text.mat", "w") as file:
        file["x"] = np.uint32([[0x1F600], [97]])
        file["x"].attrs["MATLAB_class"] = "char"
    assert mds.read_arrays(path, features="x").features[0].tolist() == ["\U0001f600a"]
