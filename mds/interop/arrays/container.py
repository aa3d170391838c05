"""What the three kinds of container have in common."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from mds.core.display import printable
from mds.core.dtypes import TEXT, Array
from mds.core.errors import CorruptFileError, FormatError, MdsError
from mds.interop.streams import FETCH_AGAIN, claimed_bytes


class Found(NamedTuple):
    """An array as it is stored, before any convention is applied."""

    values: Any
    absent: str | None = None
    """Which of its parts the file lacks."""
    attributes: Mapping[str, Any] = {}


class Container(Protocol):
    def names(self) -> Iterable[str]: ...

    def read(self, name: str) -> Found | None: ...

    def close(self) -> None: ...


@contextmanager
def decoding() -> Iterator[None]:
    """Libraries and their codecs answer bad bytes with errors of every kind."""
    try:
        yield
    except (MdsError, MemoryError, PermissionError, BlockingIOError, ImportError):
        raise
    except NotImplementedError as error:
        raise unsupported(error) from error
    except Exception as error:
        raise CorruptFileError(
            f"it cannot be decoded ({_words_of(error)})",
            f"if it is damaged or cut short, {FETCH_AGAIN}",
        ) from error


def unsupported(error: Exception) -> FormatError:
    return FormatError(
        f"it uses something that cannot be read here ({_words_of(error)})",
        "write it again as plain numbers or text, with a standard compression",
    )


def _words_of(error: Exception) -> str:
    return f"{printable(str(error) or type(error).__name__):.300}"


def fixed_width(texts: Array) -> Array:
    """Text of variable length at a fixed width, as release 1.0 read it, unless that drops a NUL."""
    if any(text.endswith("\0") for text in texts.flat):
        return texts.astype(TEXT)
    dtype = np.dtype(f"U{max(map(len, texts.flat), default=0) or 1}")
    claimed_bytes(dtype, texts.shape)
    return texts.astype(dtype)
