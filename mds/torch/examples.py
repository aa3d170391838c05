"""Single examples, for a stock `DataLoader`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from mds.base.arguments import checked
from mds.base.errors import ArgumentError, SchemaError, concerning
from mds.core import messagepack
from mds.core.convert.arrays import to_array
from mds.core.dtypes import DType, is_string
from mds.core.field import Field
from mds.core.ragged import Ragged
from mds.core.rows import as_array, to_rows
from mds.core.schema import METADATA, FieldSchema
from mds.dataset.sets import DataSet, MultiDataSet, source_of
from mds.ops.reading import with_masks_by_name
from mds.sources.memory import read
from mds.storage.layout.narrowing import POSITIONS, SEGMENTS
from mds.torch.batches import GROUPS, Batch, RaggedTensor, _Tensors, columns_of, to_torch

Example: TypeAlias = dict[str, Any]


class Dataset(torch.utils.data.Dataset[Example]):
    """A set as single examples, for a stock `DataLoader` and its samplers.

    An example is a dict of "features", "labels", "features_masks" and "labels_masks", each a dict
    by name, without absent masks. With `metadata=True` it also has "metadata". The default collate
    serves dense fields; for ragged ones pass `collate_fn=dataset.collate`.

    With `flat=True` an example is one dict, as `to_dict` gives it, for Hugging Face's collators.
    """

    @checked
    def __init__(self, ds: DataSet, *, metadata: bool = False, flat: bool = False) -> None:
        self._source, self._flat = source_of(ds), flat
        self._metadata = metadata and self._source.schema.has_metadata
        if flat and POSITIONS in ds.schema and SEGMENTS in ds.schema:
            raise SchemaError(
                "the rows are packed, and a stock collator would let their documents attend to "
                "each other, and train on their padding",
                "give the set to mds.transformers.Trainer",
            )
        if flat and self._metadata and "metadata" in self._source.schema:
            raise SchemaError(
                "a flat example cannot hold both the metadata and a field of that name",
                "rename the field",
            )

    def __len__(self) -> int:
        return self._source.length

    def __getitem__(self, row: int) -> Example:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Example]:
        """Examples that are read in one call."""
        batch = read(self._source, as_array(to_rows(list(rows), len(self))))
        examples: list[Example] = [{group: {} for group in GROUPS} for _ in range(batch.length)]
        for group, columns in columns_of(batch).items():
            for name, values in columns.items():
                if values is not None:
                    each = map(to_torch, values) if isinstance(values, Ragged) else to_torch(values)
                    for example, value in zip(examples, each, strict=True):
                        example[group][name] = value
        if self._flat:
            examples = [
                with_masks_by_name(
                    e["features"] | e["labels"], e["features_masks"] | e["labels_masks"]
                )
                for e in examples
            ]
        if self._metadata:
            for example, item in zip(
                examples, messagepack.decode_items(batch.table[METADATA]), strict=True
            ):
                example["metadata"] = item
        return examples

    @checked
    def collate(self, examples: Sequence[Example]) -> Batch:
        """Examples as a `Batch`, with each ragged field padded with its pad value and masked."""
        if not examples:
            raise ArgumentError("examples is empty", "give at least one")
        examples = list(map(self._grouped, examples)) if self._flat else examples
        schema, first = self._source.schema, examples[0]
        groups: dict[str, Any] = {group: _Tensors() for group in GROUPS}
        for group in ("features", "labels"):
            masks = f"{group}_masks"
            for name in first[group]:
                rows = [example[group][name] for example in examples]
                own = [example[masks][name] for example in examples if name in first[masks]]
                if name in schema and schema[name].depth:
                    with concerning(f"field {name!r}"):
                        values, mask = map(to_torch, _padded(schema[name], rows, own))
                else:
                    values = _stack(rows, schema[name].dtype if name in schema else None)
                    mask = _stack(own) if own else None
                groups[group][name], groups[masks][name] = values, mask
        metadata = [example["metadata"] for example in examples] if "metadata" in first else None
        return Batch(**groups, _length=len(examples), _metadata=metadata)

    def _grouped(self, flat: Example) -> Example:
        schema, example = self._source.schema, {group: dict[str, Any]() for group in GROUPS}
        for name, value in flat.items():
            owner = (
                name
                if name in schema or name.removesuffix("_mask") not in flat
                else name.removesuffix("_mask")
            )
            group = f"{schema[owner].role}s" if owner in schema else "features"
            if self._metadata and name == "metadata":
                example[name] = value
            else:
                example[group if owner == name else f"{group}_masks"][owner] = value
        return example


def _stack(rows: list[Any], stored: DType | None = None) -> Any:
    if torch.is_tensor(rows[0]):
        return torch.stack(rows)
    if stored is not None and is_string(stored) and isinstance(rows[0], str | bytes):
        return to_array(np.array(rows, object))  # `stack` would make them fixed-width.
    return to_torch(np.stack(rows))


def _padded(spec: FieldSchema, rows: list[Any], masks: list[Any]) -> tuple[Any, Any]:
    """A transform may have changed the rows' lengths and dtype."""
    values, mask = Ragged.from_rows(map(_to_numpy, rows)), None
    if spec.mask and masks:
        mask = Ragged.from_rows(map(_to_numpy, masks)) if spec.mask.depth else _stack(masks)
    fill = spec.fill().astype(values.dtype)[()]
    given = MultiDataSet(Field(values, mask=mask, pad_value=fill)).padded()
    return given.features[0], given.features_masks[0]


def _to_numpy(values: Any) -> Any:
    if isinstance(values, RaggedTensor):
        return Ragged(_to_numpy(values.values), values.offsets)
    return to_array(values)
