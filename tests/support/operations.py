"""Each operation, drawn at random, beside what it does to the model's list of examples.

A step takes hypothesis's `draw`, a set, and the same set in memory. It returns the new set and the
examples that it must hold, or None if the set has no field for it.
"""

import math

import numpy as np
from hypothesis import strategies as st

import mds
from mds.core.dtypes import canonical_bytes
from tests.support import model, strategies


def _pick(draw, data, suits=lambda field: True):
    fields = [field for field in data.schema.fields if suits(field)]
    return draw(st.sampled_from(fields)) if fields else None


def _is_single(field):
    return not field.depth and not field.shape and field.dtype.kind != "c"


def _value(field, row):
    """None for no value, and a name for a code."""
    values, weight = row[field.name]
    if not weight or (field.classes is not None and values < 0):
        return None
    if field.classes is not None:
        return field.classes[values]
    if field.dtype.kind in "Mm":
        return math.nan if np.isnat(values) else int(values.astype(np.int64))
    return float(values) if field.dtype.kind in "fV" else values.item()


def _pad(field):
    if field.pad_value is not None:
        return field.pad_value
    return -1 if field.classes else b"" if field.dtype.kind == "O" else np.zeros((), field.dtype)


def _stacked(items, field):
    """Ragged items as one array."""
    array = np.empty((len(items), *field.shape), field.dtype)
    for step, item in enumerate(items):
        array[step : step + 1] = item[None]
    return array


def _spread(weights, field):
    return np.broadcast_to(
        weights.reshape(-1, *[1] * len(field.shape)), (len(weights), *field.shape)
    )


def select(draw, data, plain):
    index = draw(strategies.indices(len(data)))
    return data.select(index), strategies.chosen(model.examples(plain), index)


def filter_(draw, data, plain):
    keeps = draw(st.lists(st.booleans(), min_size=len(data), max_size=len(data)))
    rest = iter(keeps)
    kept = data.filter(
        lambda batch: [next(rest) for _ in range(len(batch))], fields=list(data.schema)[:1]
    )
    return kept, [row for row, keep in zip(model.examples(plain), keeps, strict=True) if keep]


def sort(draw, data, plain):
    if not (field := _pick(draw, data, lambda f: _is_single(f) or (f.depth and not f.mask))):
        return None
    descending, tiers = draw(st.booleans()), ([], [], [])
    for row in model.examples(plain):
        value = len(row[field.name][0]) if field.depth else _value(field, row)
        tiers[2 if value is None else value != value].append((isinstance(value, str), value, row))
    tiers[0].sort(key=lambda entry: entry[:2], reverse=descending)
    return data.sort(field.name, descending=descending), [e[2] for tier in tiers for e in tier]


def unique(draw, data, plain):
    if not (field := _pick(draw, data, _is_single)):
        return None
    seen, rows = set(), []
    for row in model.examples(plain):
        value = _value(field, row)
        value = math.nan if value != value else value
        if value is None or value not in seen:
            rows.append(row)
        seen.add(value)
    return data.unique(field.name), rows


def unique_examples(draw, data, plain):
    rows = model.examples(plain)
    seen = model.comparable(
        {
            f.name: _visible(f, *row[f.name], plain.fields[f.name].mask, n)
            for f in plain.schema.fields
        }
        for n, row in enumerate(rows)
    )
    return data.unique(), [row for n, row in enumerate(rows) if seen[n] not in seen[:n]]


def _visible(field, values, weights, mask, number):
    """Blanks where a mask hides values, and one NaN for all."""

    def shown(array, weight):
        blank = b"" if array.dtype.kind == "O" else np.zeros((), array.dtype)
        kept = np.where(weight, array, blank).astype(array.dtype)
        return kept if array.dtype.hasobject else canonical_bytes(kept)

    own = np.zeros(0) if mask is None else canonical_bytes(np.asarray(mask[number]))
    if not field.depth:
        return shown(values, weights), own
    is_hidden = mask is not None and not field.mask.depth and not mask[number].any()
    steps = [] if is_hidden else zip(values, weights, strict=True)
    return [model._map(lambda a, w=w: shown(a, w), v) for v, w in steps], own


def rename(draw, data, plain):
    names = dict(zip(data.schema, draw(st.permutations(list(data.schema))), strict=True))
    return data.rename(names), [
        {names.get(k): v for k, v in row.items()} for row in model.examples(plain)
    ]


def replace(draw, data, plain):
    """Take a field from the set in reverse, which may be lazy, and add one from memory."""
    if not (field := _pick(draw, data)):
        return None
    rows, other = (
        model.examples(plain),
        draw(st.sampled_from([data, plain])).select(slice(None, None, -1)),
    )
    arrays = {"feature": {}, "label": {}}
    arrays[field.role][field.name] = other.fields[field.name]
    new = f"new{len(data.schema)}"
    arrays["label"][new] = np.arange(len(data))
    return data.replace(features=arrays["feature"], labels=arrays["label"]), [
        row | {field.name: rows[~n][field.name], new: (np.array(n), np.ones(()))}
        for n, row in enumerate(rows)
    ]


def join(draw, data, plain):
    if not (field := _pick(draw, data)):
        return None
    rows, missing, new = (
        model.examples(plain),
        draw(st.sampled_from(["mask", "drop"])),
        f"joined{len(data.schema)}",
    )
    keys = draw(
        st.lists(st.sampled_from(range(len(data) + 1)), min_size=len(data), max_size=len(data))
    )
    other = (
        mds.open(data, fields=field.name)
        .rename({field.name: new})
        .replace(labels={"key": np.arange(len(data))})
    )
    result = data.replace(features={"key": np.array(keys, int)}).join(
        other.shuffle(0), on="key", missing=missing
    )
    blank = (
        ([], np.zeros(0))
        if field.depth
        else (np.full(field.shape, _pad(field), field.dtype), np.zeros(field.shape))
    )
    return result.replace(features={"key": None}), [
        row | {new: rows[key][field.name] if key < len(rows) else blank}
        for row, key in zip(rows, keys, strict=True)
        if key < len(rows) or missing == "mask"
    ]


def conform(draw, data, plain):
    if not (field := _pick(draw, data, lambda f: f.classes or f.dtype in ("i2", "U3", "S2"))):
        return None
    classes = field.classes and draw(st.permutations([*field.classes, f"more{len(field.classes)}"]))
    dtype = np.dtype({"U": "T", "S": "O"}.get(field.dtype.kind, "i4"))
    like = mds.MultiDataSet({field.name: mds.Field(np.empty(0, dtype), classes=classes)})
    recode = np.vectorize(lambda c: classes.index(field.classes[c]) if c >= 0 else c, otypes=["i4"])
    rows = model.examples(plain)
    for row in rows:
        values, weights = row[field.name]
        row[field.name] = (
            model._map(recode if classes else lambda a: a.astype(dtype), values),
            weights,
        )
    return data.conform(like), rows


def map_(draw, data, plain):
    if not len(data):
        return None
    size, rows = draw(st.integers(1, 4)), model.examples(plain)
    result = data.map(lambda batch: batch[1:] if len(batch) > 1 else batch[[0, 0]], batch_size=size)
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    return result, [row for batch in batches for row in batch[1:] or batch * 2]


def windows(draw, data, plain):
    if not (field := _pick(draw, data, lambda f: f.depth == 1 or f.time_axis)):
        return None
    size, stride, rows = draw(st.integers(1, 3)), draw(st.integers(1, 3)), []
    for row in model.examples(plain):
        (values, weights), axis = row[field.name], (field.time_axis or 1) - 1
        if field.depth:
            values, weights = _stacked(values, field), _spread(weights, field)
        steps = values.shape[axis]
        if not field.depth and field.mask and field.mask.shape:
            mask = plain.fields[field.name].mask[len(rows)]
            mask = np.moveaxis(mask, axis if mask.ndim == values.ndim else 0, 0)
            if len(mask) == steps:  # The row ends at its last valid step.
                steps = max((n + 1 for n in range(steps) if mask[n].any()), default=0)
        cuts = [range(start, start + size) for start in range(0, steps - size + 1, stride)]
        rows.append(
            [row | {field.name: (values.take(c, axis), weights.take(c, axis))} for c in cuts]
        )
    return data.windows(field.name, size, stride=stride), [each for some in rows for each in some]


def packed(draw, data, plain):
    """Which bin a piece goes to is read from a field that numbers the steps."""
    if not (field := _pick(draw, data, lambda f: f.depth == 1)):
        return None
    width, overlong = draw(st.integers(1, 5)), draw(st.sampled_from(["split", "truncate"]))
    offsets, examples = plain.fields[field.name].values.offsets, model.examples(plain)
    items = [item for row in examples for item in row[field.name][0]]
    weights = [weight for row in examples for weight in row[field.name][1]]
    steps = mds.Field(mds.Ragged(np.arange(len(items)), offsets), pad_value=-1)
    result = data.replace(labels={"steps": steps}).packed(
        [field.name, "steps"], width, overlong=overlong
    )
    pieces = {
        start: range(start, min(start + width, stop))
        for first, stop in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)
        for start in range(first, stop, width)[: None if overlong == "split" else 1]
    }
    rows = []
    for numbers in np.asarray(result.labels["steps"]).tolist():
        own = [pieces.pop(number) for number in numbers if number in pieces]
        used, blank = (
            [n for piece in own for n in piece],
            np.full(field.shape, _pad(field), field.dtype),
        )
        padding = [0] * (width - len(used))
        rows.append(
            {
                None: None,
                field.name: (
                    _stacked([items[n] for n in used] + [blank] * len(padding), field),
                    _spread(np.array([weights[n] for n in used] + padding, float), field),
                ),
                "position_ids": (
                    np.array([n for piece in own for n in range(len(piece))] + padding),
                    np.ones(width),
                ),
                "segment_ids": (
                    np.array([n + 1 for n, piece in enumerate(own) for _ in piece] + padding),
                    np.ones(width),
                ),
            }
        )
    assert not pieces
    return result.replace(labels={"steps": None}), rows


def normalize(draw, data, plain):
    if not (
        field := _pick(
            draw, data, lambda f: f.dtype in ("i2", "u1") and not f.classes and f.pad_value is None
        )
    ):
        return None
    state = {
        "shape": [None] * (1 + field.depth + len(field.shape)),
        "time_axis": None,
        "offset": [3],
        "scale": [2],
    }
    normalizer = mds.Normalizer.from_state(
        {"mds_normalizer": 1, "kind": "standard", "fields": {field.name: state}}
    )

    def scaled(values, weights):
        return np.where(weights, (values.astype(float) - 3) / 2, 0).astype(np.float32)

    rows = model.examples(plain)
    for row in rows:
        values, weights = row[field.name]
        if field.depth:
            values = [
                model._map(lambda a, w=w: scaled(a, w), v)
                for v, w in zip(values, weights, strict=True)
            ]
        row[field.name] = values if field.depth else scaled(values, weights), weights
    return normalizer(data), rows


def split_and_merge(draw, data, plain):
    """One part loses its metadata, so that the merge has to convert it."""
    rows, order = model.examples(plain), draw(st.permutations(range(len(data))))
    cut = draw(st.integers(0, len(data)))
    parts = [data.select(order[:cut]), data.select(order[cut:]).replace(metadata=None)]
    merge = mds.open if isinstance(data, mds.LazyDataSet) else mds.merge
    return merge(parts), [rows[n] for n in order[:cut]] + [
        rows[n] | {None: None} for n in order[cut:]
    ]


STEPS = [
    select,
    filter_,
    sort,
    unique,
    unique_examples,
    rename,
    replace,
    join,
    conform,
    map_,
    windows,
    packed,
    normalize,
    split_and_merge,
]
