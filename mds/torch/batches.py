"""Batches of tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Self

import numpy as np
import torch
from typing_extensions import TypeVar

from mds.base.arguments import checked
from mds.base.errors import ArgumentError
from mds.core import messagepack
from mds.core.dtypes import dtype_name
from mds.core.ragged import Ragged
from mds.core.schema import METADATA
from mds.ops.reading import with_masks_by_name
from mds.sources.memory import Memory

T = TypeVar("T", default=torch.Tensor)

GROUPS = ("features", "labels", "features_masks", "labels_masks")


class RaggedTensor(NamedTuple):
    """A `Ragged` that was not padded: row `i` is `values[offsets[i]:offsets[i + 1]]`."""

    values: torch.Tensor
    offsets: torch.Tensor


class _Tensors(dict[str, Any]):
    """By name or by position."""

    def __missing__(self, key: object) -> Any:
        if isinstance(key, int):
            return list(self.values())[key]
        raise KeyError(f"{key!r} is not among {list(self)}")


@dataclass(eq=False)
class Batch(Generic[T]):
    """Tensors by name or by position.

    Strings and times, which torch lacks, stay NumPy arrays, though type checkers are not told.
    """

    features: dict[str | int, T]
    labels: dict[str | int, T]
    features_masks: dict[str | int, T | None]
    labels_masks: dict[str | int, T | None]
    _length: int = field(repr=False)
    _metadata: Ragged | list[Any] | None = field(repr=False)

    @property
    def metadata(self) -> list[Any] | None:
        """One item for each example, or `None`."""
        if isinstance(self._metadata, Ragged):  # Decoded only now, as few loops need it.
            self._metadata = messagepack.decode_items(self._metadata)
        return self._metadata

    def __len__(self) -> int:
        return self._length

    @checked
    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """The batch with every tensor on `device`."""
        try:
            device = torch.device(device)  # Not a dtype, which would convert labels and masks too.
        except (TypeError, RuntimeError) as error:
            raise ArgumentError(f"device must name a device, found {device!r:.40}") from error
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def to_dict(self) -> dict[str, T]:
        """Each field's values by its name, and each mask as `<name>_mask`."""
        return with_masks_by_name(
            self.features | self.labels, self.features_masks | self.labels_masks
        )

    def pin_memory(self) -> Self:
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, change: Callable[[Any], Any]) -> Self:
        def changed(value: Any) -> Any:
            if isinstance(value, RaggedTensor):
                return RaggedTensor(*map(changed, value))
            return change(value) if torch.is_tensor(value) else value

        groups: dict[str, Any] = {
            group: _Tensors({name: changed(value) for name, value in getattr(self, group).items()})
            for group in GROUPS
        }
        return replace(self, **groups)


def to_torch(values: Any) -> Any:
    """A tensor on the same memory, where torch has the dtype."""
    if isinstance(values, Ragged):
        return RaggedTensor(to_torch(values.values), to_torch(values.offsets))
    if values is None or values.dtype.kind in "USTOMm":
        return values
    if dtype_name(values.dtype) == "bfloat16":
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def as_tensor(value: Any) -> Any:
    """As `to_torch`, for whatever a user's function returned. What is no array stays as it is."""
    if isinstance(value, np.ndarray):  # Torch takes no reversed view, such as a flipped image.
        return to_torch(np.require(value, requirements=["C", "W"]))
    return to_torch(value) if isinstance(value, Ragged) else value


def columns_of(rows: Memory) -> dict[str, dict[str, Any]]:
    """For each of `GROUPS`, its columns by name."""
    groups: dict[str, dict[str, Any]] = {group: {} for group in GROUPS}
    arrays = rows.arrays
    for spec in rows.schema.fields:
        groups[f"{spec.role}s"][spec.name] = arrays[spec.values_key]
        groups[f"{spec.role}s_masks"][spec.name] = arrays.get(spec.mask_key)
    return groups


def to_batch(rows: Memory) -> Batch:
    tensors: dict[str, Any] = {
        group: _Tensors({name: to_torch(values) for name, values in columns.items()})
        for group, columns in columns_of(rows).items()
    }
    return Batch(**tensors, _length=rows.length, _metadata=rows.table.get(METADATA))
