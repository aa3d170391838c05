"""Moving one input's rows into the merged schema."""

import numpy as np

from mds.base.cached import cached
from mds.base.errors import concerning
from mds.core import ragged
from mds.core.dtypes import Array, Ints, cast_exactly, is_string
from mds.core.field import check_codes
from mds.core.masks import names_a_class
from mds.core.rows import offsets_of
from mds.core.schema import METADATA, FieldSchema, Key, Schema


def needs_recoding(source: FieldSchema, target: FieldSchema) -> bool:
    """Whether the source's codes mean other classes in the target."""
    own, united = source.classes, target.classes
    return (
        own is not None and united is not None and own is not united and own != united[: len(own)]
    )


def becomes_text(source: FieldSchema, target: FieldSchema) -> bool:
    """Whether fixed-width text is widened. That alone can fail, as it may hold invalid Unicode."""
    return (source.dtype.kind, target.dtype.kind) == ("U", "T")


class Conversion:
    """Casts, recodes and pads the rows of one field."""

    def __init__(self, source: FieldSchema, target: FieldSchema) -> None:
        self._source, self._target = source, target
        self._recodes = needs_recoding(source, target)
        self.keeps_values = not self._recodes and source.column == target.column
        self.keeps_mask = source.mask == target.mask and source.shape == target.shape
        self._own: tuple[slice, ...] = ()
        self._padding: tuple[slice, ...] | None = None
        if source.shape != target.shape and target.time_axis is not None:
            before = (slice(None),) * (target.time_axis - 1)
            steps = source.shape[target.time_axis - 1]
            self._own, self._padding = (*before, slice(steps)), (*before, slice(steps, None))

    @cached
    def _new_codes(self) -> Array:
        """The target lacks a class only if no row that is read has it."""
        codes = [self._target.codes.get(name, -1) for name in self._source.classes or ()]
        return np.array(codes, np.int64).astype(self._target.dtype)

    def recoded(self, values: Array) -> Array:
        if not self._recodes:
            return values
        with concerning(f"field {self._source.name!r}"):
            check_codes(values, self._source.classes or (), self._source.pad_value)
        codes = values.astype(self._target.dtype)
        named = names_a_class(values, self._source.classes or ())
        codes[named] = self._new_codes[values[named]]
        return codes

    def converted(self, values: ragged.Values) -> ragged.Values:
        """Ragged rows or strings in the target's type. For dense numbers, see `put_values`."""
        dtype, shape, depth = self._target.column
        levels, items = ragged.unnest(values)
        if depth and not len(items):  # With no items, a ragged field may be of any type.
            items = np.empty((0, *shape), dtype)
        elif is_string(dtype):
            with concerning(f"field {self._source.name!r}"):
                own, items = cast_exactly(items, dtype), np.empty((len(items), *shape), dtype)
            self.put_values(own, items, slice(None))
        else:
            items = self.recoded(items).astype(dtype, copy=False)
        result: ragged.Values = ragged.nest(levels, items)
        return result

    def step_mask(self, mask: ragged.Values | None, lengths: Ints) -> ragged.Ragged:
        """A ragged field's mask, of whatever form, with a value for each step."""
        assert self._target.mask is not None
        if isinstance(mask, ragged.Ragged):
            steps = ragged.unnest(mask)[1]
        else:
            steps = np.repeat(np.ones(len(lengths), np.bool_) if mask is None else mask, lengths)
        return ragged.wrap(steps.astype(self._target.mask.dtype), offsets_of(lengths))

    def put_values(self, values: Array, out: Array, where: slice | Ints) -> None:
        out[(where, *self._own)] = self.recoded(values)
        if self._padding:
            out[(where, *self._padding)] = self._target.fill()

    def put_mask(self, mask: Array | None, out: Array, where: slice | Ints) -> None:
        if mask is not None and self.keeps_mask:
            out[where] = mask
            return
        out = self._target.aligned_mask(out, len(out))
        own = 1 if mask is None else self._source.aligned_mask(mask, len(mask))
        out[(where, *self._own)] = own
        if self._padding:
            out[(where, *self._padding)] = 0


class Conversions(dict[str, Conversion]):
    """The `Conversion` of each field from `source` to `target`."""

    def __init__(self, source: Schema, target: Schema) -> None:
        super().__init__({f.name: Conversion(source[f.name], f) for f in target.fields})
        self.unchanged = {key for key in target.columns if self._keeps(key, source)}
        self.changes_nothing = self.unchanged == source.columns.keys() == target.columns.keys()

    def _keeps(self, key: Key, source: Schema) -> bool:
        if key == METADATA:
            return source.has_metadata
        return self[key.field].keeps_mask if key.kind == "mask" else self[key.field].keeps_values
