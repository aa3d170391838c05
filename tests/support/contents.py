"""A set as the JSON that lies beside each fixture. fixtures/v1/README.md describes it."""

import math

import numpy as np

import mds


def _plain(value):
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, complex):
        return [_plain(value.real), _plain(value.imag)]
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value


def _elements(array):
    wide = {"m": np.int64, "M": np.int64, "V": np.float32}.get(array.dtype.kind, array.dtype)
    return _plain(array.astype(wide).ravel().tolist())


def _array(array):
    if isinstance(array, mds.Ragged):
        return _array(array.values) | {"offsets": array.offsets.tolist()}
    name = array.dtype.str[1:] if array.dtype.kind in "US" else array.dtype.name
    name = {"T": "text", "O": "bytes"}.get(array.dtype.kind, name)
    return {"dtype": name, "shape": list(array.shape), "elements": _elements(array)}


def _field(field, name, role):
    values, offsets = field.values, []
    while isinstance(values, mds.Ragged):
        offsets.append(values.offsets.tolist())
        values = values.values
    return {
        "name": name,
        "role": role,
        "values": _array(values),
        "offsets": offsets,
        "mask": None if field.mask is None else _array(field.mask),
        "time_axis": field.time_axis,
        "pad_value": None
        if field.pad_value is None
        else _elements(np.array(field.pad_value, values.dtype))[0],
        "classes": _plain(field.classes),
    }


def contents(dataset):
    return {
        "examples": len(dataset),
        "fields": [
            _field(field, name, "feature" if name in dataset.features else "label")
            for name, field in dataset.fields.items()
        ],
        "metadata": None if dataset.metadata is None else _plain(list(dataset.metadata)),
        "attrs": _plain(dict(dataset.attrs)),
    }
