"""Feeding Keras."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from mds.core.arguments import Count, Names, Positive, check, checked, listed
from mds.core.errors import SchemaError
from mds.core.sources.memory import Memory, holding, read_batch
from mds.core.threads import ordered_map
from mds.dataset.feeding.feed import Feed, refuse_beside_feed
from mds.dataset.feeding.reading import DamageWatch, Reader, read_shipped
from mds.dataset.feeding.shapes import Shapes, widened
from mds.dataset.sets import DataSet, in_memory, source_of
from mds.dataset.strips import by_strips
from mds.distributed.workers import Shipped, results_in_order
from mds.keras.arrays import Roles, keras
from mds.keras.epochs import Epochs, Fed, Scheduled
from mds.sampling.cursor import cursor_of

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
        options: For a set, those of `batches`, except `epochs` and `pad`.
    """
    epochs: Epochs
    if isinstance(ds, Feed):
        refuse_beside_feed(batch_size, options)
        ds._warn_if_one_of_several(1)
        reader, epochs = ds._reader, Fed(ds._bookmark, *ds._own_ranking())
    else:
        if refused := sorted({"epochs", "pad"} & options.keys()):
            raise SchemaError(
                f"leave out {refused[0]}: fit counts the epochs, and Keras needs padding"
            )
        batches = ds.batches(check("batch_size", batch_size, Positive), **options)
        schedule = cursor_of(batches).schedule
        source = by_strips(source_of(ds), schedule.windows)
        reader, epochs = Reader(source, Shapes.of(source, {}, True, 1)), Scheduled(schedule)
    roles = Roles(*(None if names is None else listed(names) for names in (inputs, outputs)))
    if not reader.transform:
        if not all(reader.shapes.pad.values()):
            raise SchemaError("Keras needs every ragged field padded", "leave pad out of the Feed")
        roles.resolved(reader.schema)
    ahead = min(workers, max(1, max_queue_size))
    return _KerasBatches(
        reader, epochs, roles, ahead * (use_multiprocessing or ahead > 1), use_multiprocessing
    )


class _KerasBatches(keras.utils.PyDataset):
    """It has its own workers, as Keras's hand out again what they read to build the model."""

    def __init__(
        self, reader: Reader, epochs: Epochs, roles: Roles, helpers: int, are_processes: bool
    ) -> None:
        super().__init__()
        self._reader, self._epochs, self._roles = reader, epochs, roles
        self._helpers, self._are_processes, self._watch = helpers, are_processes, DamageWatch()
        self._ahead: dict[int, Iterator[Any]] = {}
        """What the workers are reading, under the number of its next batch."""
        self._may_be_reset = True
        self._is_in_epoch = self._has_read_last = self._has_just_read_first = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ahead": {}}

    def __len__(self) -> int:
        return len(self._epochs)

    def __getitem__(self, index: int) -> tuple[dict[str, Any], ...]:
        if not -len(self) <= index < len(self):
            raise IndexError(f"batch {index} is out of range for {len(self)} batches")
        self._has_read_last |= index % len(self) == len(self) - 1
        result, damage = self._read(index % len(self))
        self._watch.note(damage)
        if isinstance(result, Mapping):
            return self._roles.of_dict(result, list(self._reader.schema.by_role["label"]))
        return self._roles.of_batch(read_batch(source_of(result), range(len(result)), pad=True))

    def _read(self, number: int) -> Any:
        """Workers start once batches 0 and 1 have been asked for in turn."""
        follows_first, self._has_just_read_first = self._has_just_read_first, number == 0
        if number == 1 and not self._is_in_epoch and keras.backend.backend() == "tensorflow":
            return self._second_unlike_the_first()
        if self._helpers and self._is_in_epoch and follows_first and number == 1:
            self._ahead = {number: self._read_ahead(number)}
        if (ahead := self._ahead.pop(number, None)) is None:
            return self._reader.result(self._epochs.task(number))
        result = next(ahead)
        self._ahead = {number + 1: ahead}
        return result

    def _read_ahead(self, first: int) -> Iterator[Any]:
        tasks = map(self._epochs.task, range(first, len(self)))
        if not self._are_processes:
            return ordered_map(self._reader.result, tasks, self._helpers, patience=0)
        reader = Shipped(self._reader, "transform")
        calls = (partial(read_shipped, reader, task) for task in tasks)
        return results_in_order(calls, self._helpers, None, [reader])

    def _second_unlike_the_first(self) -> Any:
        """Before it begins, TensorFlow fixes every axis on which batches 0 and 1 agree."""
        reader, task = self._reader, self._epochs.task(1)
        if not reader.transform or isinstance((read := reader.result(task))[0], Mapping):
            # A dict does not say which of its axes vary, so the transform gets the wider batch.
            (first, _), (second, damage) = map(reader.read, (self._epochs.task(0), task))
            return reader.transformed(self._unlike(first, second), task.spot), damage
        first, second = (
            read_batch(source_of(each), range(len(each)), pad=True)
            for each in (reader.result(self._epochs.task(0))[0], read[0])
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
        self._is_in_epoch = True

    def on_epoch_end(self) -> None:
        # `fit` calls this once before it trains. A loop of the user's own does not: it reads a
        # whole epoch, and never calls `on_epoch_begin`.
        is_reset = self._may_be_reset and (self._is_in_epoch or not self._has_read_last)
        self._may_be_reset = self._is_in_epoch = False
        self._ahead = {}
        if not is_reset:
            self._epochs.advance()
