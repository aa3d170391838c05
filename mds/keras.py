"""Feeding Keras: named inputs and outputs, with label masks as sample weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from mds.core.arguments import Count, Names, Positive, checked
from mds.core.dtypes import Array, is_string, kind
from mds.core.errors import SchemaError, concerning, import_extra
from mds.core.schema import FieldSchema, Key, Schema
from mds.core.sources.base import Source
from mds.core.sources.memory import Memory, read_batch
from mds.dataset.sets import DataSet, source_of
from mds.sampling.cursor import cursor_of
from mds.sampling.schedule import Schedule

__all__ = ["dataset"]

_keras = import_extra("keras", "keras")
_PyDataset: Any = _keras.utils.PyDataset


@checked
def dataset(
    ds: DataSet,
    batch_size: Positive,
    *,
    inputs: Names | None = None,
    outputs: Names | None = None,
    workers: Count = 1,
    use_multiprocessing: bool = False,
    max_queue_size: Count = 10,
    **options: Any,
) -> Any:
    """A `PyDataset` of `(inputs, targets)`, dicts by name, and sample weights if labels have masks.

    Ragged fields are padded, and time comes second, as Keras expects.

    Args:
        inputs: By default every feature. `"<field>_mask"` names a field's mask.
        outputs: By default every label.
        workers, use_multiprocessing, max_queue_size: As for any `PyDataset`.
        options: Those of `batches`, except `epochs` and `pad`.
    """
    if refused := sorted({"epochs", "pad"} & options.keys()):
        raise SchemaError(f"leave out {refused[0]}: fit counts the epochs, and Keras needs padding")
    source = source_of(ds)
    schema = source.schema
    outputs = _names(outputs, schema.by_role["label"])
    with concerning("outputs"):
        schema.require(outputs)
    for name in outputs:
        _check_weights(schema[name])
    return _KerasBatches(
        source,
        cursor_of(ds.batches(batch_size, **options)).schedule,
        {name: _input(schema, name) for name in _names(inputs, schema.by_role["feature"])},
        outputs,
        workers=workers,
        use_multiprocessing=use_multiprocessing,
        max_queue_size=max_queue_size,
    )


class _KerasBatches(_PyDataset):  # type: ignore[misc]
    def __init__(
        self,
        source: Source,
        schedule: Schedule,
        inputs: dict[str, Key],
        outputs: list[str],
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._source, self._schedule, self._inputs, self._outputs = (
            source,
            schedule,
            inputs,
            outputs,
        )
        self._epoch_number, self._epoch = 0, schedule.epoch(0)
        self._may_be_reset = True
        self._has_begun = self._has_read_last = False

    def __len__(self) -> int:
        return self._schedule.per_epoch

    def __getitem__(self, index: int) -> tuple[dict[str, Array], ...]:
        if not -len(self) <= index < len(self):
            raise IndexError(f"batch {index} is out of range for {len(self)} batches")
        self._has_read_last |= index % len(self) == len(self) - 1
        batch = read_batch(self._source, self._epoch.batch(index % len(self)), pad=True)
        inputs = {name: _as_input(_time_second(batch, key)) for name, key in self._inputs.items()}
        if not self._outputs:
            return (inputs,)
        targets, weights = {}, {}
        for name in self._outputs:
            targets[name], weights[name] = _weighted(batch, batch.schema[name])
        if all(batch.schema[name].mask is None for name in self._outputs):
            return inputs, targets  # Keras refuses class_weight beside sample weights.
        return inputs, targets, weights

    def on_epoch_begin(self) -> None:
        self._has_begun = True

    def on_epoch_end(self) -> None:
        # `fit` calls this once before it trains. A loop of the user's own does not: it reads a
        # whole epoch, and never calls `on_epoch_begin`.
        is_reset = self._may_be_reset and (self._has_begun or not self._has_read_last)
        self._may_be_reset = False
        if is_reset:
            return
        number = self._epoch_number + 1
        self._epoch_number, self._epoch = number, self._schedule.epoch(number)


def _names(given: str | Iterable[str] | None, default: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(default if given is None else given)


def _input(schema: Schema, name: str) -> Key:
    choices = {f"{f.name}_mask": f.mask_key for f in schema.fields if f.mask or f.depth}
    choices |= {field.name: field.values_key for field in schema.fields}
    if name not in choices:
        raise SchemaError(f"inputs: there is no input {name!r}", f"choose among {list(choices)}")
    key = choices[name]
    if key in schema.string_columns and _keras.backend.backend() != "tensorflow":
        raise SchemaError(
            f"inputs: {name!r} is {schema.column(key)}, which Keras takes only on TensorFlow",
            "name the other inputs",
        )
    return key


def _check_weights(field: FieldSchema) -> None:
    """Keras averages a loss over the last axis before it weighs it, unless the labels are codes."""
    axes = [size for axis, size in enumerate(field.mask_axes(), 1) if axis != field.time_axis]
    is_codes = kind(field.dtype) in "iu" and (field.classes is not None or len(field.shape) > 1)
    if axes and axes[-1] > 1 and not is_codes:
        raise SchemaError(
            f"the mask of label {field.name!r}, {field.mask}, varies along the last axis, which a "
            "sample weight cannot",
            "if that axis is time declare time_axis, or else add an axis of size 1 after it to "
            "the label, its mask and the model's output",
        )


def _time_second(batch: Memory, key: Key) -> Array:
    field, array = batch.schema[key.field], batch.arrays[key]
    if field.time_axis is None or array.ndim <= len(field.shape):
        return np.asarray(array)
    return np.ascontiguousarray(np.moveaxis(array, field.time_axis, 1))


def _as_input(array: Array) -> Any:
    """Keras knows neither of NumPy's types for strings, and only TensorFlow has tensors of them."""
    if not is_string(array.dtype):
        return array
    return _keras.ops.convert_to_tensor(array.astype(object), "string")


def _weighted(batch: Memory, field: FieldSchema) -> tuple[Array, Array]:
    """A label, and weights of its rank, so that Keras cannot take examples for steps."""
    values = _time_second(batch, field.values_key)
    weights = field.aligned_mask(batch.table.get(field.mask_key), batch.length).astype(np.float32)
    if field.time_axis is not None:
        weights = np.ascontiguousarray(np.moveaxis(weights, field.time_axis, 1))
    if field.mask is not None:
        # Even at weight 0, a pad of -1 or NaN would break the loss.
        values = np.where(weights != 0, values, np.zeros((), values.dtype))
    if field.time_axis is not None and values.ndim == 2 and kind(values.dtype) not in "iu":
        values = values[..., None]  # Or the loss would average over time before it is weighted.
    return values, weights
