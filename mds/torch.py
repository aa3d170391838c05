"""Feeding PyTorch: a resumable loader, and a dataset for the stock `DataLoader`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mds.core import messagepack
from mds.core.arguments import Count, Positive, check, checked
from mds.core.dtypes import DType, dtype_name, is_string, to_array
from mds.core.errors import ArgumentError, SchemaError, concerning, import_extra
from mds.core.field import Field
from mds.core.ragged import Ragged
from mds.core.rows import Rows, as_array, pick, to_rows
from mds.core.schema import METADATA, FieldSchema
from mds.core.sources.base import Source
from mds.core.sources.memory import Memory, read, read_batch
from mds.dataset.sets import DataSet, MultiDataSet, source_of
from mds.sampling.cursor import Cursor, Pass, Resumable, cursor_of

__all__ = ["Batch", "Dataset", "Loader", "RaggedTensor", "loader"]

torch = import_extra("torch", "torch")
_DataLoader: Any = torch.utils.data.DataLoader
_TorchDataset: Any = torch.utils.data.Dataset

Example: TypeAlias = dict[str, Any]

_GROUPS = ("features", "labels", "features_masks", "labels_masks")
_BATCH_OPTIONS = inspect.signature(DataSet.batches).parameters.keys()
# With these, a count of batches would no longer say which rows were seen.
_ORDER_OPTIONS = {"sampler", "batch_sampler", "drop_last", "in_order"}
_LOADER_FLAGS = {"pin_memory", "persistent_workers"}


class RaggedTensor(NamedTuple):
    """A `Ragged` that was not padded: row `i` is `values[offsets[i]:offsets[i + 1]]`."""

    values: Any
    offsets: Any


class _Tensors(dict[str, Any]):
    """By name or by position."""

    def __missing__(self, key: object) -> Any:
        if isinstance(key, int):
            return list(self.values())[key]
        raise KeyError(f"{key!r} is not among {list(self)}")


@dataclass(eq=False)
class Batch:
    """Tensors by name or by position. Strings and times, which torch lacks, stay NumPy arrays."""

    features: dict[Any, Any]
    labels: dict[Any, Any]
    features_masks: dict[Any, Any]
    labels_masks: dict[Any, Any]
    _length: int = field(repr=False)
    _metadata: Ragged | list[Any] | None = field(repr=False)

    @property
    def metadata(self) -> list[Any] | None:
        """One item for each example, or `None`."""
        if isinstance(self._metadata, Ragged):  # Most steps never look, so it is decoded here.
            self._metadata = messagepack.decode_items(self._metadata)
        return self._metadata

    def __len__(self) -> int:
        return self._length

    @checked
    def to(self, device: Any, non_blocking: bool = False) -> Batch:
        """The batch with every tensor on `device`."""
        try:
            device = torch.device(device)  # Not a dtype, which would convert labels and masks too.
        except (TypeError, RuntimeError) as error:
            raise ArgumentError(f"device must name a device, found {device!r:.40}") from error
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Batch:
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, change: Callable[[Any], Any]) -> Batch:
        def changed(value: Any) -> Any:
            if isinstance(value, RaggedTensor):
                return RaggedTensor(*map(changed, value))
            return change(value) if torch.is_tensor(value) else value

        groups: dict[str, Any] = {
            group: _Tensors({name: changed(value) for name, value in getattr(self, group).items()})
            for group in _GROUPS
        }
        return replace(self, **groups)


def _to_torch(values: Any) -> Any:
    """A tensor on the same memory, where torch has the dtype."""
    if isinstance(values, Ragged):
        return RaggedTensor(_to_torch(values.values), _to_torch(values.offsets))
    if values is None or values.dtype.kind in "USTOMm":
        return values
    if dtype_name(values.dtype) == "bfloat16":
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def _to_numpy(values: Any) -> Any:
    if isinstance(values, RaggedTensor):
        return Ragged(_to_numpy(values.values), values.offsets)
    return to_array(values)


def _columns(rows: Memory) -> dict[str, dict[str, Any]]:
    """For each of `_GROUPS`, its columns by name."""
    groups: dict[str, dict[str, Any]] = {group: {} for group in _GROUPS}
    arrays = rows.arrays
    for spec in rows.schema.fields:
        groups[f"{spec.role}s"][spec.name] = arrays[spec.values_key]
        groups[f"{spec.role}s_masks"][spec.name] = arrays.get(spec.mask_key)
    return groups


@dataclass(frozen=True)
class _Reader:
    """What a worker holds: it is sent the rows of one batch at a time."""

    source: Source
    pad: bool

    def __getitem__(self, rows: Any) -> Batch:
        batch = read_batch(self.source, rows, self.pad)
        tensors: dict[str, Any] = {
            group: _Tensors({name: _to_torch(values) for name, values in columns.items()})
            for group, columns in _columns(batch).items()
        }
        return Batch(**tensors, _length=batch.length, _metadata=batch.table.get(METADATA))


@dataclass(frozen=True)
class _Sampler:
    """The rows of each batch from the cursor to the end of its pass. It moves no cursor."""

    cursor: Cursor
    selected: Rows

    def __len__(self) -> int:
        return len(self.cursor)

    def __iter__(self) -> Iterator[Any]:
        cursor = self.cursor
        batches = cursor.schedule.batches(cursor.position, cursor.end_of_pass)
        return (pick(self.selected, rows) for rows in batches)


class Loader(Resumable, _DataLoader):  # type: ignore[misc]
    """The `DataLoader` that `loader` returns.

    Each iteration goes on after the last batch consumed, so one after the end starts a new epoch.
    """

    def __init__(self, source: Source, cursor: Cursor, pad: bool, **options: Any) -> None:
        # A view's rows stay here, so that a worker holds nothing that grows with the set.
        whole, selected = source.as_selection()
        sampler = _Sampler(cursor, selected)
        super().__init__(_Reader(whole, pad), batch_size=None, sampler=sampler, **options)
        self._cursor = cursor

    def __iter__(self) -> Iterator[Any]:
        cursor = self._cursor
        cursor.begin_turn()
        return Pass(cursor, cursor.end_of_pass, super().__iter__, super().__iter__())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a state, whatever `num_workers` it was saved with."""
        self._cursor.restore(state)
        self._cursor.begin_turn()


@checked
def loader(ds: DataSet, batch_size: Positive, *, num_workers: Count = 0, **options: Any) -> Loader:
    """A `DataLoader` of `Batch`es, each read in one call.

    It takes the options of `batches`, and those of `DataLoader` that do not decide the order.
    A `collate_fn` is called, in the worker, with each `Batch`.
    """
    if refused := sorted(_ORDER_OPTIONS & options.keys()):
        raise SchemaError(
            f"the loader chooses its own rows, so it takes no {refused[0]}",
            "use shuffle, last, rank and world_size, or give d = mds.torch.Dataset(ds) and "
            "collate_fn=d.collate to a stock DataLoader",
        )
    for flag in _LOADER_FLAGS & options.keys():
        options[flag] = check(flag, options[flag], bool)
    source = source_of(ds)
    ours = {name: options.pop(name) for name in _BATCH_OPTIONS & options.keys()}
    cursor = cursor_of(ds.batches(batch_size, **ours))
    return Loader(source, cursor, ours.get("pad", True), num_workers=num_workers, **options)


class Dataset(_TorchDataset):  # type: ignore[misc]
    """A set as single examples, for a stock `DataLoader` and its samplers.

    An example is a dict of "features", "labels", "features_masks" and "labels_masks", each a dict
    by name, without absent masks. With `metadata=True` it also has "metadata". The default collate
    serves dense fields; for ragged ones pass `collate_fn=dataset.collate`.
    """

    @checked
    def __init__(self, ds: DataSet, *, metadata: bool = False) -> None:
        self._source = source_of(ds)
        self._metadata = metadata and self._source.schema.has_metadata

    def __len__(self) -> int:
        return self._source.length

    def __getitem__(self, row: int) -> Example:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Example]:
        """Examples that are read in one call."""
        batch = read(self._source, as_array(to_rows(list(rows), len(self))))
        examples: list[Example] = [{group: {} for group in _GROUPS} for _ in range(batch.length)]
        for group, columns in _columns(batch).items():
            for name, values in columns.items():
                if values is not None:
                    each = (
                        map(_to_torch, values) if isinstance(values, Ragged) else _to_torch(values)
                    )
                    for example, value in zip(examples, each, strict=True):
                        example[group][name] = value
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
        schema, first = self._source.schema, examples[0]
        groups: dict[str, Any] = {group: _Tensors() for group in _GROUPS}
        for group in ("features", "labels"):
            masks = f"{group}_masks"
            for name in first[group]:
                rows = [example[group][name] for example in examples]
                own = [example[masks][name] for example in examples if name in first[masks]]
                if name in schema and schema[name].depth:
                    with concerning(f"field {name!r}"):
                        values, mask = map(_to_torch, _padded(schema[name], rows, own))
                else:
                    values = _stack(rows, schema[name].dtype if name in schema else None)
                    mask = _stack(own) if own else None
                groups[group][name], groups[masks][name] = values, mask
        metadata = [example["metadata"] for example in examples] if "metadata" in first else None
        return Batch(**groups, _length=len(examples), _metadata=metadata)


def _stack(rows: list[Any], stored: DType | None = None) -> Any:
    if torch.is_tensor(rows[0]):
        return torch.stack(rows)
    if stored is not None and is_string(stored) and isinstance(rows[0], str | bytes):
        return to_array(np.array(rows, object))  # `stack` would make them fixed-width.
    return _to_torch(np.stack(rows))


def _padded(spec: FieldSchema, rows: list[Any], masks: list[Any]) -> tuple[Any, Any]:
    """A transform may have changed the rows' lengths and dtype."""
    values, mask = Ragged.from_rows(map(_to_numpy, rows)), None
    if spec.mask and masks:
        mask = Ragged.from_rows(map(_to_numpy, masks)) if spec.mask.depth else _stack(masks)
    fill = spec.fill().astype(values.dtype)[()]
    given = MultiDataSet(Field(values, mask=mask, pad_value=fill)).padded()
    return given.features[0], given.features_masks[0]
