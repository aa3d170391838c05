"""The one public type of the loaders of a feed and of a set."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from mds.torch.batches import Batch

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    B = TypeVar("B", covariant=True, default=Batch)  # See `core/generics.py`.
else:
    from mds.core.generics import B


class Loader(DataLoader[B], ABC):
    """What `loader` returns: a `DataLoader` that resumes."""

    def __iter__(self) -> Iterator[B]:  # type: ignore[override, unused-ignore]
        batches: Iterator[B] = super().__iter__()  # Torch's own annotation gives `Any`.
        return batches

    @property
    @abstractmethod
    def epochs_completed(self) -> int:
        """It rises with each epoch's last batch."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch consumed, as plain JSON."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a state."""
