"""A set as a plain list of examples: slow, obvious, and sharing no code with the package."""

import numpy as np

import mds


def _row(values, number):
    if not isinstance(values, mds.Ragged):
        return np.asarray(values[number : number + 1])[0, ...]
    start, stop = values.offsets[number], values.offsets[number + 1]
    return [_row(values.values, item) for item in range(start, stop)]


def _weights(field, number):
    """The weight of every element or ragged step of a row, whatever the mask's shape."""
    if isinstance(field.values, mds.Ragged):
        steps = field.values.lengths[number]
        return np.ones(steps) * (1 if field.mask is None else field.mask[number].astype(float))
    shape = field.values.shape[1:]
    if field.mask is None:
        return np.ones(shape)
    mask = field.mask[number : number + 1][0, ...].astype(float)
    if mask.size == 1 and mask.ndim <= 1:
        return np.full(shape, mask.item())
    if mask.ndim < len(shape):
        mask = mask.reshape(
            [len(mask) if a + 1 == field.time_axis else 1 for a in range(len(shape))]
        )
    return np.broadcast_to(mask, shape)


def examples(dataset):
    """For each row, a dict of `(values, weights)` by field name, and its metadata under None."""
    rows = []
    for number in range(len(dataset)):
        row = {None: None if dataset.metadata is None else dataset.metadata[number]}
        for name, field in dataset.fields.items():
            row[name] = _row(field.values, number), _weights(field, number)
        rows.append(row)
    return rows


def _map(function, values):
    return (
        [_map(function, item) for item in values] if isinstance(values, list) else function(values)
    )


def merged(datasets):
    datasets = [dataset for dataset in datasets if len(dataset)]
    rows = [(dataset, row) for dataset in datasets for row in examples(dataset)]
    for name in datasets[0].fields if datasets else ():
        fields = [dataset.fields[name] for dataset in datasets]
        dtype = max(
            (field.values.dtype for field in fields),
            key=lambda each: (each.hasobject, each.itemsize),
        )
        classes = list(dict.fromkeys(each for field in fields for each in field.classes or ()))
        pad = fields[0].pad_value
        if pad is None:
            pad = -1 if classes else b"" if dtype.kind == "O" else np.zeros((), dtype)
        for dataset, row in rows:
            values, weights = row[name]
            values = _map(lambda array, dtype=dtype: array.astype(dtype), values)
            if classes:
                table = [classes.index(each) for each in dataset.fields[name].classes]
                recode = np.vectorize(lambda c, t=table: t[c] if c >= 0 else c, otypes=[dtype])
                values = _map(recode, values)
            if not isinstance(values, list):
                shape = max(field.values.shape[1:] for field in fields)
                own = (*map(slice, values.shape), ...)
                wide, wide_weights = np.full(shape, pad, dtype), np.zeros(shape)
                wide[own], wide_weights[own] = values, weights
                values, weights = wide, wide_weights
            row[name] = values, weights
    return [row for _, row in rows]


def _exact(array):
    content = array.tolist() if array.dtype.hasobject else array.tobytes()
    return str(array.dtype), array.shape, content


def comparable(rows):
    return [
        {
            name: repr(entry) if name is None else (_map(_exact, entry[0]), _exact(entry[1]))
            for name, entry in row.items()
        }
        for row in rows
    ]


def assert_holds(dataset, rows):
    assert comparable(examples(dataset)) == comparable(rows)
