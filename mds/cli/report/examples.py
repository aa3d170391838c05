"""Single examples, and their values in a line of text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mds.cli.report import blobs, words
from mds.cli.report.survey import step_axis
from mds.cli.report.tallies import Numbers, only_valid
from mds.core import messagepack
from mds.core.display import counted
from mds.core.dtypes import Array, is_string, kind, to_python
from mds.core.ragged import Ragged
from mds.core.schema import METADATA, FieldSchema
from mds.sources.base import Source, take_arrays

_ITEMS_SHOWN = 12
_LONGEST_LINE = 300
_MASKED = "--"


@dataclass(frozen=True)
class Entry:
    """One field of one example. `valid` has the shape of `values`, or the length of nested ones."""

    field: FieldSchema
    values: Any
    valid: Array | None

    def __str__(self) -> str:
        if isinstance(self.values, Ragged) or self.values.ndim < 2 or is_string(self.field.dtype):
            return words.clipped(self._spelled(self.values, self.valid), _LONGEST_LINE)
        numbers = Numbers(self.field.dtype)
        numbers.add(only_valid(self.values, self.valid))
        details = [self.shape]
        if numbers.count and self.field.classes is None and kind(numbers.dtype) not in "US":
            details.append(
                f"{'magnitudes' if kind(numbers.dtype) == 'c' else 'values'} {words.span(numbers)}"
            )
        elif self.values.size:
            details.append(self._spelled(only_valid(self.values, self.valid), None))
        details += [f"{numbers.nans:,} NaN"] if numbers.nans else []
        details += [f"{numbers.infinities:,} infinite"] if numbers.infinities else []
        return ", ".join(details)

    @property
    def shape(self) -> str:
        """Such as "98 x 40, 75 steps valid"."""
        shape = " \N{MULTIPLICATION SIGN} ".join(f"{size:,}" for size in self.values.shape)
        if self.values.ndim == 1:
            shape = counted(self.values.size, "value")
        if self.valid is None or self.valid.all():
            return shape
        if axis := step_axis(self.field) or self.field.depth:
            steps = np.moveaxis(self.valid, axis - 1, 0).reshape(self.valid.shape[axis - 1], -1)
            return f"{shape}, {int(steps.any(axis=1).sum()):,} of {len(steps):,} steps valid"
        return f"{shape}, {words.percent(1 - float(self.valid.mean()))} masked out"

    def _spelled(self, values: Any, valid: Any, most: int = _ITEMS_SHOWN) -> str:
        if valid is not None and not valid.ndim and not valid:
            return _MASKED
        if not getattr(values, "shape", ()):
            return self._item(values[()] if isinstance(values, np.ndarray) else values)
        valid = valid if valid is not None and valid.ndim else None
        inner = most if len(values.shape) == 1 else max(1, most // 2)
        items = [
            self._spelled(values[at], None if valid is None else valid[at], inner)
            for at in range(min(len(values), inner))
        ]
        more = [f"… {len(values) - inner:,} more"] if len(values) > inner else []
        return f"[{' '.join(items + more)}]"

    def _item(self, item: Any) -> str:
        classes, family = self.field.classes, kind(self.field.dtype)
        if classes is not None:
            return words.class_name(classes[item]) if 0 <= item < len(classes) else "(none)"
        if family == "T":
            return repr(words.clipped(item, _LONGEST_LINE))
        if family == "O":
            return blobs.described(item)
        if family in "US":
            return words.plain_value(to_python(item))
        return f"{item.item():.4g}" if family in "fc" else str(item)


def entries(source: Source, row: int, fields: tuple[FieldSchema, ...]) -> Iterator[Entry]:
    """They are read one by one, so only one is in memory at a time."""
    for field in fields:
        keys = [field.values_key, *[field.mask_key] * bool(field.mask)]
        table = take_arrays(source, range(row, row + 1), keys)
        column, mask = table[field.values_key], table.get(field.mask_key)
        values, valid = column[0] if field.depth else column[0, ...], None
        if mask is not None and field.depth:
            steps = np.broadcast_to(mask[0] != 0, len(values))
            shape = (len(values),) if field.depth > 1 else values.shape
            valid = np.broadcast_to(steps.reshape(-1, *[1] * (len(shape) - 1)), shape)
        elif mask is not None:
            valid = np.broadcast_to(field.aligned_mask(mask != 0, 1)[0], values.shape)
        yield Entry(field, values, valid)


def metadata_text(source: Source, row: int) -> str:
    (item,) = messagepack.decode_items(source.take(range(row, row + 1), [METADATA])[METADATA])
    return words.plain_value(item)
