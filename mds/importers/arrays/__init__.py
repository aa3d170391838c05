"""Named arrays in npz files, HDF5 files and plain Zarr stores."""

from mds.importers.arrays.reader import read_arrays

__all__ = ["read_arrays"]
