"""Feeding Keras."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from mds.base.arguments import Count, Names, Positive, checked, listed
from mds.base.errors import SchemaError
from mds.base.threads import ordered_map
from mds.dataset.feed import Feed, as_memory, engine_for
from mds.dataset.sets import DataSet
from mds.distributed.shipping import Shipped
from mds.distributed.workers import results_in_order
from mds.keras.arrays import Roles, keras
from mds.keras.fitting import BatchIndex, FitTracker
from mds.loader.engine import Engine
from mds.loader.reading import BatchTask, DamageWatch, read_shipped
from mds.loader.shapes import widened
from mds.sources.memory import Memory, holding

__all__ = ["dataset"]


@checked
def dataset(
    ds: Feed | DataSet,
    batch_size: Positive | None = None,
    *,
    inputs: Names | None = None,
    outputs: Names | None = None,
    workers: Count = 1,
    use_multiprocessing: bool = False,
    max_queue_size: Count = 10,
    **options: Any,
) -> keras.utils.PyDataset:
    """A `PyDataset` of `(inputs, targets)`, dicts by name, and sample weights if labels have masks.

    It takes a `Feed`, or a set with a batch size. Ragged fields are padded, and time comes second.

    Args:
        inputs: By default every feature. `"<field>_mask"` names a field's mask.
        outputs: By default every label.
        workers, use_multiprocessing, max_queue_size: The threads or processes that read ahead, and
            the most batches that they may.
        options: For a set, those of a `Feed`. It is unshuffled unless asked.
    """
    engine = engine_for(ds, batch_size, options)
    reader = engine.reader
    roles = Roles(*(None if names is None else listed(names) for names in (inputs, outputs)))
    if not reader.transform:
        if not all(reader.shapes.pad.values()):
            raise SchemaError("Keras needs every ragged field padded", "leave pad out of the Feed")
        roles.resolved(reader.schema)
    ahead = min(workers, max(1, max_queue_size))
    return _KerasBatches(
        engine, roles, ahead * (use_multiprocessing or ahead > 1), use_multiprocessing
    )


class _KerasBatches(keras.utils.PyDataset):
    """It has its own workers, since Keras's would repeat the batches read to build the model."""

    def __init__(self, engine: Engine, roles: Roles, workers: int, are_processes: bool) -> None:
        super().__init__()
        self._reader, self._roles, self._fit = engine.reader, roles, FitTracker(engine)
        # Not `_workers`, which would start those of Keras.
        self._own_workers, self._are_processes, self._watch = workers, are_processes, DamageWatch()
        self._ahead: dict[tuple[BatchIndex, int], Iterator[Any]] = {}
        """What the workers are reading, under the index of its next batch."""
        self._last_index = -1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ahead": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if old := state.get("_epochs"):  # Release 1.1 pickled it, and `mds.old_names` made this.
            workers = state["_helpers"], state["_are_processes"]
            _KerasBatches.__init__(self, old.engine(state["_reader"]), state["_roles"], *workers)
        else:
            self.__dict__.update(state)

    @property
    def num_batches(self) -> int | None:
        batches = self._fit.batch_index(self)
        return None if batches.is_endless else batches.length

    def __len__(self) -> int:
        return self._fit.batch_index(self).length

    def __getitem__(self, index: int) -> tuple[dict[str, Any], ...]:
        if not (batches := self._fit.batch_index(self)).is_endless:
            if not -batches.length <= index < batches.length:
                raise IndexError(f"batch {index} is out of range for {batches.length} batches")
            index %= batches.length
        result, damage = self._read(batches, index)
        self._watch.note(damage)
        if isinstance(result, Mapping):
            return self._roles.of_dict(result, list(self._reader.schema.by_role["label"]))
        return self._roles.of_batch(as_memory(result, pad=True))

    def _read(self, batches: BatchIndex, index: int) -> Any:
        """Workers start once an epoch's batches are seen to be asked for in turn."""
        indices = batches.indices
        follows, self._last_index = index == self._last_index + indices.step, index
        if index == 1 and not indices and keras.backend.backend() == "tensorflow":
            return self._second_unlike_the_first(batches)
        may_start = index in (indices if batches.is_endless else indices[1:2])
        if self._own_workers and follows and may_start and (batches, index) not in self._ahead:
            tasks = map(batches.task, indices[indices.index(index) :])
            self._ahead = {(batches, index): self._read_ahead(tasks)}
        if (ahead := self._ahead.pop((batches, index), None)) is None or index not in indices:
            return self._reader.result(batches.task(index))
        result = next(ahead)
        self._ahead = {(batches, index + indices.step): ahead}
        return result

    def _read_ahead(self, tasks: Iterator[BatchTask]) -> Iterator[Any]:
        if not self._are_processes:
            return ordered_map(self._reader.result, tasks, self._own_workers, patience=0)
        reader = Shipped(self._reader, "transform")
        calls = (
            partial(read_shipped, reader, self._fit.engine.for_workers(task)) for task in tasks
        )
        return results_in_order(calls, self._own_workers, None, [reader])

    def _second_unlike_the_first(self, batches: BatchIndex) -> Any:
        """Batch 1, widened so that TensorFlow, which compares it with batch 0, fixes no width."""
        reader, task = self._reader, batches.task(1)
        if not reader.transform or isinstance((read := reader.result(task))[0], Mapping):
            # A dict does not say which of its axes vary, so the transform gets the wider batch.
            (first, _), (second, damage) = map(reader.read, (batches.task(0), task))
            return reader.transformed(self._unlike(first, second), task.key), damage
        first, second = (
            as_memory(each, pad=True) for each in (reader.result(batches.task(0))[0], read[0])
        )
        return self._unlike(first, second), read[1]

    def _unlike(self, first: Memory, batch: Memory) -> Memory:
        """The batch, a step wider on each varying axis where it agrees with the first."""
        fields, arrays = [], dict(batch.arrays)
        for field in self._reader.varying_fields:
            if field.name in batch.schema and field.name in first.schema:
                own, other = (each.schema[field.name] for each in (batch, first))
                sizes = [
                    size + (size == same)
                    for size, same in zip(own.shape[: field.depth], other.shape, strict=False)
                ]
                values = widened(arrays[field.values_key], sizes, own.fill())
                mask = widened(arrays[field.mask_key], sizes, np.array(0))
                arrays |= {field.values_key: values, field.mask_key: mask}
                fields.append(own.padded(values, mask))
        return holding(batch.schema.with_fields(fields), batch.length, arrays)

    def on_epoch_begin(self) -> None:
        self._fit.begin_epoch(self)

    def on_epoch_end(self) -> None:
        self._ahead = {}
        self._fit.end_epoch(self)
