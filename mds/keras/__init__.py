"""Feeding Keras."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from mds.base.arguments import Count, Names, Positive, checked, listed
from mds.base.errors import SchemaError
from mds.base.threads import ordered_map
from mds.dataset.feed import Feed, to_feed
from mds.dataset.sets import DataSet, in_memory, source_of
from mds.distributed.workers import Shipped, results_in_order
from mds.keras.arrays import Roles, keras
from mds.keras.progress import FitProgress, Offer
from mds.loader.bookmark import Task
from mds.loader.reading import DamageWatch, read_shipped
from mds.loader.shapes import widened
from mds.sources.memory import Memory, holding, read_batch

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
    feed = to_feed(ds, batch_size, options)
    reader = feed._reader
    roles = Roles(*(None if names is None else listed(names) for names in (inputs, outputs)))
    if not reader.transform:
        if not all(reader.shapes.pad.values()):
            raise SchemaError("Keras needs every ragged field padded", "leave pad out of the Feed")
        roles.resolved(reader.schema)
    ahead = min(workers, max(1, max_queue_size))
    return _KerasBatches(
        feed, roles, ahead * (use_multiprocessing or ahead > 1), use_multiprocessing
    )


class _KerasBatches(keras.utils.PyDataset):
    """It has its own workers, as Keras's hand out again what they read to build the model."""

    def __init__(self, feed: Feed, roles: Roles, helpers: int, are_processes: bool) -> None:
        super().__init__()
        self._reader, self._roles, self._progress = feed._reader, roles, FitProgress(feed)
        self._helpers, self._are_processes, self._watch = helpers, are_processes, DamageWatch()
        self._ahead: dict[tuple[Offer, int], Iterator[Any]] = {}
        """What the workers are reading, under the index of its next batch."""
        self._last_index = -1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ahead": {}}

    @property
    def num_batches(self) -> int | None:
        offer = self._progress.offer(self)
        return None if offer.is_endless else offer.length

    def __len__(self) -> int:
        return self._progress.offer(self).length

    def __getitem__(self, index: int) -> tuple[dict[str, Any], ...]:
        if not (offer := self._progress.offer(self)).is_endless:
            if not -offer.length <= index < offer.length:
                raise IndexError(f"batch {index} is out of range for {offer.length} batches")
            index %= offer.length
        result, damage = self._read(offer, index)
        self._watch.note(damage)
        if isinstance(result, Mapping):
            return self._roles.of_dict(result, list(self._reader.schema.by_role["label"]))
        return self._roles.of_batch(read_batch(source_of(result), range(len(result)), pad=True))

    def _read(self, offer: Offer, index: int) -> Any:
        """Workers start once an epoch's batches are seen to be asked for in turn."""
        indices = offer.indices
        follows, self._last_index = index == self._last_index + indices.step, index
        if index == 1 and not indices and keras.backend.backend() == "tensorflow":
            return self._second_unlike_the_first(offer)
        may_start = index in (indices if offer.is_endless else indices[1:2])
        if self._helpers and follows and may_start and (offer, index) not in self._ahead:
            tasks = map(offer.task, indices[indices.index(index) :])
            self._ahead = {(offer, index): self._read_ahead(tasks)}
        if (ahead := self._ahead.pop((offer, index), None)) is None or index not in indices:
            return self._reader.result(offer.task(index))
        result = next(ahead)
        self._ahead = {(offer, index + indices.step): ahead}
        return result

    def _read_ahead(self, tasks: Iterator[Task]) -> Iterator[Any]:
        if not self._are_processes:
            return ordered_map(self._reader.result, tasks, self._helpers, patience=0)
        reader = Shipped(self._reader, "transform")
        calls = (partial(read_shipped, reader, task) for task in tasks)
        return results_in_order(calls, self._helpers, None, [reader])

    def _second_unlike_the_first(self, offer: Offer) -> Any:
        """Before it begins, TensorFlow fixes every axis on which batches 0 and 1 agree."""
        reader, task = self._reader, offer.task(1)
        if not reader.transform or isinstance((read := reader.result(task))[0], Mapping):
            # A dict does not say which of its axes vary, so the transform gets the wider batch.
            (first, _), (second, damage) = map(reader.read, (offer.task(0), task))
            return reader.transformed(self._unlike(first, second), task.spot), damage
        first, second = (
            read_batch(source_of(each), range(len(each)), pad=True)
            for each in (reader.result(offer.task(0))[0], read[0])
        )
        return in_memory(self._unlike(first, second)), read[1]

    def _unlike(self, first: Memory, batch: Memory) -> Memory:
        """The batch, a step wider on each varying axis where it agrees with the first."""
        fields, arrays = [], dict(batch.arrays)
        for field in self._reader.varying_fields():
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
        self._progress.begin_epoch(self)

    def on_epoch_end(self) -> None:
        self._ahead = {}
        self._progress.end_epoch(self)
