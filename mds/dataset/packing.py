"""`mds.pack`: time-major batches for recurrent layers. For language models, see `ds.packed`."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from mds.base.arguments import Count, checked
from mds.base.errors import SchemaError, concerning
from mds.core.dtypes import INT64, Array, cast_exactly, kind
from mds.core.schema import FieldSchema, Role
from mds.dataset.sets import DataSet, source_of
from mds.ops.row_lengths import ends
from mds.sources.base import Source, take_arrays
from mds.sources.memory import read_padded


@dataclass(frozen=True, eq=False)
class Packed:
    """What `pack` returns: new arrays, `[T, N, ...]` or with `order="batch"` `[N, T, ...]`.

    Attributes:
        clip: 0 at a sequence's first step and in padding, else 1.
        mask: True at the valid steps.
        labels: One for each step or, if the label has no time axis, one for each example.
    """

    data: Array
    clip: Array
    mask: Array
    labels: Array | None


class _Dense(NamedTuple):
    """A field with its time axis, if it has one, second."""

    field: FieldSchema
    values: Array
    valid: Array
    """Booleans that broadcast to the values, and have the full size on axis 0 and the time axis."""

    @property
    def steps(self) -> Array:
        """`[N, T]`: where a sequence has anything valid."""
        return np.asarray(self.valid.any(axis=tuple(range(2, self.valid.ndim))))


@checked
def pack(
    batch: DataSet,
    feature: str | int,
    *,
    label: str | int | None = None,
    clip: str | int | None = None,
    order: Literal["time", "batch"] = "time",
    steps: Count | None = None,
    ignore_label: float | bool | str = -1,
) -> Packed:
    """Lay a batch out for a recurrent layer such as Caffe's LSTM.

    To pack documents into full rows for a language model, use `ds.packed` instead.

    Args:
        feature: A field that is ragged or has a `time_axis`.
        label: A field with a label for each step if it is ragged or has a `time_axis`, and
            otherwise for each sequence.
        clip: A field with one value for each step, to use in place of the computed clip.
        order: Whether time or the batch comes first.
        steps: A fixed number of steps. Shorter sequences are padded, and a longer one is refused.
        ignore_label: The label in padding, and wherever the label's own mask is 0.
    """
    source = source_of(batch)
    data = _sequence(source, _find(source, feature, "feature", "feature"))
    steps = data.values.shape[1] if steps is None else _checked_steps(steps, data)

    def laid_out(array: Array) -> Array:
        return (array.swapaxes(0, 1) if order == "time" else array).copy()

    mask = _resized(data.steps, steps)
    if clip is None:
        clips = (mask & (mask.cumsum(axis=1) > 1)).astype(np.float32)
    else:
        clips = _given_clips(source, _find(source, clip, "feature", "clip"), data, mask)
    labels = None
    if label is not None:
        field = _find(source, label, "label", "label")
        if _is_sequence(field):
            labels = laid_out(_ignoring(_aligned(_dense(source, field), data, mask), ignore_label))
        else:
            labels = _ignoring(_dense(source, field), ignore_label)
    values = _resized(data.values, steps)
    if steps > data.values.shape[1]:
        values[:, data.values.shape[1] :] = data.field.fill()
    return Packed(laid_out(values), laid_out(clips), laid_out(mask), labels)


def _find(source: Source, key: Any, role: Role, argument: str) -> FieldSchema:
    """Any field by its name, or one of this role by its position."""
    fields = list(source.schema.by_role[role].values())
    if isinstance(key, int) and -len(fields) <= key < len(fields):
        return fields[key]
    with concerning(argument):
        source.schema.require([key if isinstance(key, str) else repr(key)])
    return source.schema[key]


def _is_sequence(field: FieldSchema) -> bool:
    return bool(field.depth) or field.time_axis is not None


def _sequence(source: Source, field: FieldSchema) -> _Dense:
    if not _is_sequence(field):
        raise SchemaError(
            f"field {field.name!r}, {field.column}, is not a sequence",
            "make it a Ragged, or a Field with time_axis=1 for [N, T, ...] or 2 for [N, C, T]",
        )
    return _dense(source, field)


def _dense(source: Source, field: FieldSchema) -> _Dense:
    rows, spec = range(source.length), field
    mask: Array | None
    if field.depth:
        values, mask = read_padded(source, rows, field)
        spec = field.padded(values, mask)
    else:
        keys = source.schema.columns.keys() & {field.values_key, field.mask_key}
        table = take_arrays(source, rows, keys)
        values, mask = table[field.values_key], table.get(field.mask_key)
    valid = spec.aligned_mask(mask, len(rows)).astype(bool)
    if spec.time_axis is not None:
        values, valid = (np.moveaxis(array, spec.time_axis, 1) for array in (values, valid))
        valid = np.broadcast_to(valid, values.shape[:2] + valid.shape[2:])
    return _Dense(field, values, valid)


def _checked_steps(steps: int, data: _Dense) -> int:
    lengths = ends(data.steps)
    if (lengths > steps).any():
        raise SchemaError(
            f"row {lengths.argmax()} of field {data.field.name!r} has {lengths.max()} steps, more "
            f"than steps={steps}",
            "raise it, or cut the sequence",
        )
    return steps


def _resized(array: Array, steps: int) -> Array:
    """Cut to this many steps, or followed by zeros."""
    if steps <= array.shape[1]:
        return array[:, :steps]
    out = np.zeros((len(array), steps, *array.shape[2:]), array.dtype)
    out[:, : array.shape[1]] = array
    return out


def _aligned(other: _Dense, data: _Dense, mask: Array) -> _Dense:
    """Another sequence over the data's steps, valid only where both are."""
    ours, theirs = ends(data.steps), ends(other.steps)
    if data.field.depth and other.field.depth:
        wrong = ours != theirs
    elif other.field.depth:
        wrong = (theirs > ours) | (ours > other.values.shape[1])
    else:  # A mask may leave out steps on purpose, or cover padding, so compare widths instead.
        wrong = (theirs > data.values.shape[1]) | (ours > other.values.shape[1])
    if wrong.any():
        row = wrong.argmax()
        raise SchemaError(
            f"row {row} has {ours[row]} steps in field {data.field.name!r}, but {theirs[row]} in "
            f"field {other.field.name!r}",
            "give both fields the same steps",
        )
    values, valid = (_resized(array, mask.shape[1]) for array in (other.values, other.valid))
    return _Dense(other.field, values, valid & mask.reshape(mask.shape + (1,) * (valid.ndim - 2)))


def _given_clips(source: Source, field: FieldSchema, data: _Dense, mask: Array) -> Array:
    if len(field.shape) == 1 and not _is_sequence(field):
        field = replace(field, time_axis=1)
    _, values, valid = _aligned(_sequence(source, field), data, mask)
    if values.size != mask.size:
        raise SchemaError(
            f"clip needs one value for each step, but {field.name!r} is {field.column}"
        )
    return np.where(valid, values, np.zeros((), values.dtype)).reshape(mask.shape)


def _ignoring(labels: _Dense, ignore_label: Any) -> Array:
    field, values, valid = labels
    if field.mask is None and not _is_sequence(field):
        return values.copy()
    with concerning(f"ignore_label for field {field.name!r}"):
        if kind(field.dtype) in "bu" and not isinstance(ignore_label, str) and ignore_label < 0:
            values = cast_exactly(values, INT64)
        return np.where(valid, values, cast_exactly(np.array([ignore_label]), values.dtype)[0])
