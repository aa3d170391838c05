"""What the three kinds of container have in common."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from mds.core.display import printable
from mds.core.dtypes import Array
from mds.core.errors import CorruptFileError, MdsError
from mds.interop.streams import FETCH_AGAIN, claimed_bytes


class Container(Protocol):
    def names(self) -> Iterable[str]: ...

    def read(self, name: str) -> tuple[Array, str | None] | None:
        """The array, if there is one, and which of its parts were absent, if any."""

    def close(self) -> None: ...


@contextmanager
def decoding() -> Iterator[None]:
    """Libraries and their codecs answer bad bytes with errors of every kind."""
    try:
        yield
    except (MdsError, MemoryError, PermissionError, ImportError):
        raise
    except Exception as error:
        raise CorruptFileError(
            f"it cannot be decoded ({printable(str(error) or type(error).__name__):.300})",
            f"if it is damaged or cut short, {FETCH_AGAIN}",
        ) from error


def fixed_width(texts: Array) -> Array:
    """Text of variable length, as the fixed-width text that a set can hold."""
    dtype = np.dtype(f"U{max(map(len, texts.flat), default=0) or 1}")
    claimed_bytes(dtype, texts.shape)
    return texts.astype(dtype)
