"""The alternatives, each used as its own docs advise.

`load` gives arrays in the process's own memory. `reader` gives a function from rows to a batch.
"""

import datasets
import h5py
import lance
import numpy as np
import pyarrow as pa
import safetensors.numpy
import torch
import zarr
from tensordict import TensorDict

datasets.disable_progress_bars()


class Npy:
    name = "npy"

    def save(self, arrays, path):
        path.mkdir()
        for name, array in arrays.items():
            np.save(path / name, array)

    def load(self, path):
        return {file.stem: np.load(file) for file in path.iterdir()}

    def reader(self, path):
        # Plain arrays over the maps: the np.memmap class only adds overhead.
        maps = {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in path.iterdir()}
        return lambda rows: {name: array.take(rows, 0) for name, array in maps.items()}


class Npz:
    name = "npz"
    reader = None

    def save(self, arrays, path, write=np.savez):
        with open(path, "wb") as file:
            write(file, **arrays)

    def load(self, path):
        with np.load(path) as file:
            return dict(file)


class Safetensors:
    name = "safetensors"

    def save(self, arrays, path):
        safetensors.numpy.save_file(arrays, path)

    def load(self, path):
        return safetensors.numpy.load_file(path)

    def reader(self, path):
        file = safetensors.safe_open(path, "np")
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return lambda rows: {
            name: np.concatenate([each[row : row + 1] for row in rows.tolist()])
            for name, each in slices.items()
        }


def _in_sorted_order(read):
    def batch(rows):
        order = np.argsort(rows)
        back = np.argsort(order)
        return {name: array[back] for name, array in read(rows[order]).items()}

    return batch


class Hdf5:
    name = "h5py"

    def save(self, arrays, path):
        with h5py.File(path, "w") as file:
            file.update(arrays)

    def load(self, path):
        with h5py.File(path) as file:
            return {name: array[:] for name, array in file.items()}

    def reader(self, path):
        arrays = dict(h5py.File(path))
        return _in_sorted_order(lambda rows: {name: array[rows] for name, array in arrays.items()})


class Zarr:
    name = "zarr"

    def save(self, arrays, path):
        group = zarr.create_group(path)
        for name, array in arrays.items():
            group.create_array(name, data=array, compressors=None)

    def load(self, path):
        return {name: array[:] for name, array in zarr.open_group(path, mode="r").arrays()}

    def reader(self, path):
        arrays = dict(zarr.open_group(path, mode="r").arrays())
        return lambda rows: {name: array.oindex[rows] for name, array in arrays.items()}


def _to_arrow(arrays):
    def column(array):
        flat = pa.array(array.reshape(-1))
        return flat if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, array[0].size)

    return pa.table({name: column(array) for name, array in arrays.items()})


def _from_arrow(table):
    def array(column):
        column = column.combine_chunks()
        is_list = pa.types.is_fixed_size_list(column.type)
        values = (column.flatten() if is_list else column).to_numpy(zero_copy_only=False)
        return values.reshape(len(column), -1) if is_list else values

    return {name: array(table[name]) for name in table.column_names}


class HuggingFace:
    """With its Arrow format, which is faster here than its NumPy format."""

    name = "datasets"

    def save(self, arrays, path):
        datasets.Dataset(_to_arrow(arrays), fingerprint="benchmark").save_to_disk(path)

    def load(self, path):
        return _from_arrow(datasets.load_from_disk(path).with_format("arrow")[:])

    def reader(self, path):
        dataset = datasets.load_from_disk(path).with_format("arrow")
        return lambda rows: _from_arrow(dataset[rows])


class Lance:
    name = "Lance"

    def save(self, arrays, path):
        lance.write_dataset(_to_arrow(arrays), path)

    def load(self, path):
        return _from_arrow(lance.dataset(path).to_table())

    def reader(self, path):
        dataset = lance.dataset(path)
        return lambda rows: _from_arrow(dataset.take(rows))


class TensorDicts:
    name = "TensorDict"

    def save(self, arrays, path):
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        TensorDict(tensors, [len(arrays["label"])]).memmap(path)

    def load(self, path):
        return TensorDict.load_memmap(path).to_tensordict()

    def reader(self, path):
        tensors = TensorDict.load_memmap(path)
        return lambda rows: tensors[torch.from_numpy(rows)]


OTHERS = [Npz(), Safetensors(), Hdf5(), Zarr(), HuggingFace(), Lance(), TensorDicts()]
