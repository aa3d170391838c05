"""A batch as Keras takes it: named inputs and outputs, with label masks as sample weights."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mds.base.errors import SchemaError, concerning, import_extra
from mds.core.dtypes import Array, is_string, kind
from mds.core.schema import FieldSchema, Key, Schema
from mds.sources.memory import Memory

if TYPE_CHECKING:
    import keras as keras
else:
    keras = import_extra("keras", "keras")


class Roles(NamedTuple):
    """What a model takes and gives. By default, the features and the labels."""

    inputs: list[str] | None
    outputs: list[str] | None

    def resolved(self, schema: Schema) -> tuple[dict[str, Key], list[str]]:
        outputs = list(schema.by_role["label"]) if self.outputs is None else self.outputs
        with concerning("outputs"):
            schema.require(outputs)
        for name in outputs:
            _check_weights(schema[name])
        inputs = schema.by_role["feature"] if self.inputs is None else self.inputs
        return {name: _input(schema, name) for name in inputs}, outputs

    def of_batch(self, batch: Memory) -> tuple[dict[str, Any], ...]:
        keys, outputs = self.resolved(batch.schema)
        inputs = {name: _as_input(_time_second(batch, key)) for name, key in keys.items()}
        if not outputs:
            return (inputs,)
        targets, weights = {}, {}
        for name in outputs:
            targets[name], weights[name] = _weighted(batch, batch.schema[name])
        if all(batch.schema[name].mask is None for name in outputs):
            return inputs, targets  # Keras refuses class_weight beside sample weights.
        return inputs, targets, weights

    def of_dict(self, arrays: Mapping[str, Any], labels: list[str]) -> tuple[dict[str, Any], ...]:
        """What a transform returned, as it is. All that is no output or its mask is an input."""
        outputs = (
            [name for name in labels if name in arrays] if self.outputs is None else self.outputs
        )
        masks = {name: f"{name}_mask" for name in outputs if f"{name}_mask" in arrays}
        rest = [name for name in arrays if name not in [*outputs, *masks.values()]]
        for name in [*(self.inputs or ()), *outputs]:
            if name not in arrays:
                raise SchemaError(f"transform returned no {name!r}", f"choose among {list(arrays)}")
        groups = [
            {name: arrays[name] for name in names} for names in (self.inputs or rest, outputs)
        ]
        weights = {
            name: np.asarray(
                arrays[masks[name]] if name in masks else np.ones(len(arrays[name])), np.float32
            )
            for name in (outputs if masks else ())
        }
        return tuple(filter(None, [*groups, weights]))


def _input(schema: Schema, name: str) -> Key:
    choices = {f"{f.name}_mask": f.mask_key for f in schema.fields if f.mask or f.depth}
    choices |= {field.name: field.values_key for field in schema.fields}
    if name not in choices:
        raise SchemaError(f"inputs: there is no input {name!r}", f"choose among {list(choices)}")
    key = choices[name]
    if key in schema.string_columns and keras.backend.backend() != "tensorflow":
        raise SchemaError(
            f"inputs: {name!r} is {schema.column(key)}, which Keras takes only on TensorFlow",
            "name the other inputs",
        )
    return key


def _check_weights(field: FieldSchema) -> None:
    """Refuse a mask along the last axis, which Keras averages first unless the labels are codes."""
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
    """Strings become TensorFlow's tensors, since Keras takes neither of NumPy's string types."""
    if not is_string(array.dtype):
        return array
    return keras.ops.convert_to_tensor(array.astype(object), "string")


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
