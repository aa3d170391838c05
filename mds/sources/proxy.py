"""A source that stands in for another, which is made only when it is read."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Any

from mds.base.cached import cached
from mds.core.dtypes import Array, Ints
from mds.core.ragged import Ragged
from mds.core.rows import Rows, Steps
from mds.core.schema import Key
from mds.sources.base import Source, Table


class Proxy(Source):
    @abstractmethod
    def _make_target(self) -> Source:
        """A source with this one's rows and columns."""

    @cached
    def _target(self) -> Source:
        return self._make_target()

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        return self._target.take(rows, keys)

    def lengths(self, rows: Rows, key: Key) -> Ints:
        return self._target.lengths(rows, key)

    def take_decoded(self, rows: Rows, key: Key) -> Any:
        return self._target.take_decoded(rows, key)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        return self._target.take_padded(rows, key, fill)

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        return self._target.take_steps(steps, key)

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        return self._target.sizes(rows, key)
