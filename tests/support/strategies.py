"""Random sets, and random shards that merge."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import mds

DTYPES = [
    *("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"),
    *("M8[ns]", "m8[s]", "U3", "S2", ml_dtypes.bfloat16),
    *"TOTOTO",
]
WIDER = {"i1": "i4", "u1": "u2", "f4": "f8", "U3": "U5", "T": "U3", "O": "S2"}
STRINGS = [
    "",
    "a\0b",
    "a\0c",
    "end\0",
    "é猫🙂",
    "a long text, past what NumPy keeps in the array itself",
]
PADS = {"i1": -7, "i8": -7, "f4": -7, "T": "é", "O": b"-"}
MASKS = [None, None, "example", "column", "step", "full", "broadcast"]

plain_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=4)
    | st.binary(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)
compressions = st.sampled_from([None, None, "zstd", "lz4"])


def _array(random, dtype, shape, classes=None):
    dtype, count = np.dtype(dtype), int(np.prod(shape))
    if classes:
        return random.randint(-1, len(classes), shape).astype(dtype)
    if dtype.kind == "b":
        return random.randint(0, 2, shape).astype(bool)
    if dtype.kind in "TO":
        choices = np.array([s if dtype.kind == "T" else s.encode() for s in STRINGS], object)
        return choices[random.randint(len(STRINGS), size=shape)].astype(dtype)
    if dtype.kind in "US":
        return random.choice(["", "a", "bc"], shape).astype(dtype)
    if random.rand() < 0.5:
        return random.randint(0, 2, shape).astype(dtype)  # Compressible.
    array = np.frombuffer(random.bytes(count * dtype.itemsize), dtype).reshape(shape)
    return np.asfortranarray(array) if random.rand() < 0.3 else array.copy()


@st.composite
def _plans(draw):
    depth = draw(st.sampled_from([0, 0, 0, 1, 1, 2]))
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 2, 3, 0]), max_size=1 if depth else 3))
    has_classes = draw(st.integers(0, 3)) == 0
    dtype = draw(st.sampled_from(["i1", "i8"] if has_classes else DTYPES))
    return {
        "depth": depth,
        "shape": shape,
        "dtype": dtype,
        "has_classes": has_classes,
        "time_axis": None if depth else draw(st.sampled_from([*range(1, len(shape) + 1), None])),
        "mask_dtype": draw(st.sampled_from(["?", "f4", "u1"])),
        "pad_value": draw(st.sampled_from([None, PADS.get(dtype)])),
    }


def _mask(draw, random, plan, rows, shape):
    kind = draw(st.sampled_from(MASKS))
    if kind is None or (kind == "step" and plan["time_axis"] is None):
        return None
    own = {
        "example": [],
        "column": [1],
        "step": [shape[plan["time_axis"] - 1]] if plan["time_axis"] else None,
        "full": shape,
        "broadcast": [draw(st.sampled_from([1, size])) for size in shape],
    }[kind]
    return random.randint(0, 3, (rows, *own)).astype(
        draw(st.sampled_from(["?", plan["mask_dtype"]]))
    )


def _field(draw, random, plan, rows, promote):
    classes = None
    if plan["has_classes"]:
        classes = draw(st.lists(st.sampled_from(["a", "b", "c", 4]), min_size=1, unique=True))
    dtype = plan["dtype"]
    if promote and draw(st.booleans()):
        dtype = WIDER.get(dtype, dtype)
    options = {"classes": classes, "pad_value": plan["pad_value"]}
    shape = list(plan["shape"])
    if plan["depth"]:
        levels, count = [], rows
        for _ in range(plan["depth"]):
            levels.append(
                np.cumsum(
                    [0, *random.choice([0, 1, 2, 3, 30], count, p=[0.2, 0.3, 0.25, 0.2, 0.05])]
                )
            )
            count = levels[-1][-1]
        values = _array(random, dtype, (count, *shape), classes)
        for offsets in reversed(levels):
            values = mds.Ragged(values, offsets)
        form, mask_dtype = (
            draw(st.sampled_from(MASKS[:5])),
            draw(st.sampled_from(["?", plan["mask_dtype"]])),
        )
        mask = random.randint(0, 3, rows if form == "example" else levels[0][-1]).astype(mask_dtype)
        mask = form and (mask if form == "example" else mds.Ragged(mask, levels[0]))
        return mds.Field(values, mask=mask, **options)
    if plan["time_axis"]:
        shape[plan["time_axis"] - 1] = draw(st.sampled_from([3, 1, 2, 4, 0]))
    mask = _mask(draw, random, plan, rows, shape)
    values = _array(random, dtype, (rows, *shape), classes)
    return mds.Field(values, mask=mask, time_axis=plan["time_axis"], **options)


@st.composite
def shards(draw, least=1, most=4, promote=False):
    names = st.sampled_from(["x", "y", "z", "Big Name", "a/b", "", "é"])
    plans = draw(st.dictionaries(names, _plans(), min_size=1, max_size=3))
    labels = {name for name in plans if draw(st.booleans())}
    random = np.random.RandomState(draw(st.integers(0, 1000)))
    attrs = draw(st.dictionaries(st.text(max_size=2), plain_values, max_size=1))
    sets = []
    for _ in range(draw(st.integers(least, most))):
        rows = draw(st.sampled_from([3, 1, 2, 7, 0]))
        order = draw(st.permutations(list(plans)))
        fields = {name: _field(draw, random, plans[name], rows, promote) for name in order}
        sets.append(
            mds.MultiDataSet(
                {name: field for name, field in fields.items() if name not in labels},
                {name: field for name, field in fields.items() if name in labels},
                metadata=draw(st.none() | st.lists(plain_values, min_size=rows, max_size=rows)),
                attrs=attrs,
            )
        )
    return sets


def datasets():
    return shards(most=1).map(lambda sets: sets[0])


def indices(length):
    bound = st.none() | st.integers(-length - 1, length + 1)
    choices = [
        st.builds(slice, bound, bound, st.sampled_from([None, None, 2, -1])),
        st.lists(st.booleans(), min_size=length, max_size=length),
    ]
    if length:
        row = st.integers(-length, length - 1)
        choices += [st.lists(row, max_size=12), st.lists(row, min_size=4, max_size=12), row]
    return st.one_of(choices[::-1])


def chosen(rows, index):
    """`index` applied to a plain list."""
    if isinstance(index, int):
        return [rows[index]]
    if isinstance(index, slice):
        return rows[index]
    if index and isinstance(index[0], bool):
        return [row for row, keep in zip(rows, index, strict=True) if keep]
    return [rows[number] for number in index]
