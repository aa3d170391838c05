"""Evaluating each row once, in a loop that needs all processes to take every step together."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate.utils import find_batch_size, recursively_apply
from torch import Tensor

from mds.dataset.feed import feed_of
from mds.loader.engine import Engine
from mds.loader.reading import BatchTask
from mds.loader.tracker import Tracker
from mds.ops.token_fields import LABELS
from mds.torch.data_loader import Loader
from mds.transformers.inputs import IGNORED


class Evaluation:
    """The batches of a feed's first epoch. A rank that has one fewer gets one that is not counted.

    Args:
        counts_rows: False in a process whose batches another has too, as in tensor parallelism.
    """

    def __init__(
        self,
        engine: Engine,
        to_loader: Callable[[Any], Loader[Any]],
        accelerator: Any,
        counts_rows: bool,
    ) -> None:
        old, self._accelerator, self._counts_rows = engine.tracker, accelerator, counts_rows
        tracker = Tracker(replace(old.plan, last="keep"), old.mixture, old.description)
        self._engine = Engine(tracker, replace(engine.reader, fills=False), engine.ranking)
        self._loader = to_loader(feed_of(self._engine))
        self.dataset = self._loader.dataset
        self._own_rows, self._rows = 0, [0]
        self._totals = torch.zeros(2, dtype=torch.float64)

    def __len__(self) -> int:
        return self._engine.tracker.rounds(self._engine.checked_ranking()[1])

    def __iter__(self) -> Iterator[Any]:
        done = 0
        for inputs in self._loader:
            yield self._begin_step(inputs, find_batch_size(inputs) * self._counts_rows)
            done += 1
        for _ in range(done, len(self)):
            task = self._engine.reader.beneath_view(BatchTask(np.zeros(1, np.int64), (0,)))
            yield self._begin_step(self._loader.collate_fn([self.dataset[task]]), 0)

    def _begin_step(self, inputs: Any, rows: int) -> Any:
        own = torch.tensor([rows], device=self._accelerator.device)
        self._own_rows, self._rows = rows, self._accelerator.gather(own).tolist()
        return inputs

    def add_loss(self, loss: Tensor, inputs: Mapping[str, Any], shifts_labels: bool) -> None:
        """A batch's mean loss weighs as many targets as it has, or else as many rows."""
        weight, labels = self._own_rows, inputs.get(LABELS)
        if weight and isinstance(labels, Tensor) and not labels.is_floating_point():
            weight = int(((labels[..., 1:] if shifts_labels else labels) != IGNORED).sum())
        if weight:
            self._totals += torch.tensor([float(loss) * weight, weight], dtype=torch.float64)

    def mean_loss(self) -> float:
        own = self._totals.to(self._accelerator.device, torch.float32)
        total, weight = self._accelerator.reduce(own, "sum")
        return float(total / weight)

    def gather(self, data: Any) -> Any:
        """The rows of this step's batches, rank after rank, however many each has."""

        def counted(joined: Tensor) -> Tensor:
            shares = zip(joined.chunk(len(self._rows)), self._rows, strict=True)
            return torch.cat([share[:rows] for share, rows in shares])

        padded = self._accelerator.pad_across_processes(data, dim=0)
        return recursively_apply(counted, self._accelerator.gather(padded))
