"""What a state keeps of a set's rows, so that it is not resumed on others."""

from abc import ABC, abstractmethod
from typing import Annotated, TypeAlias

import msgspec

from mds.base.errors import SchemaError

StoredCount: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_MOST_PLACES = 10**7

OVERRULE = "to go on all the same, pass strict=False"


class RowRecord(msgspec.Struct):
    length: StoredCount
    base: str | None
    """A digest of the files or arrays that the rows are chosen from."""
    order: str
    """A digest of which of their rows are chosen."""
    is_content: bool
    """Whether `base` is a digest of the rows' values, and so equal for all equal sets."""
    gaps: list[tuple[StoredCount, StoredCount]]
    """The distances between the sampled places, from row 0, each with how often it repeats."""
    run: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    """The rows that are sampled at each place."""
    sample: str | None
    """Their fingerprint, unless they could not be read."""

    def __post_init__(self) -> None:
        if sum(times for _, times in self.gaps) > _MOST_PLACES:
            raise ValueError("it samples too many places")


class RowCheck(ABC):
    """The rows of one source. Nothing is computed until a state is saved or loaded."""

    @abstractmethod
    def record(self) -> RowRecord: ...

    @abstractmethod
    def starts_with(self, saved: RowRecord) -> bool:
        """Whether the source has the recorded rows, in that order, and perhaps more after them."""

    @abstractmethod
    def view(self) -> str | None:
        """The digest of a lazy view's row numbers that release 1.1 put in a feed's state."""


def other_rows(owner: str = "") -> SchemaError:
    return SchemaError(
        f"the rows{owner} are not those that the state was saved with, or are in another order",
        f"use the same set, and give shuffle and sample a seed; or {OVERRULE}",
    )
