"""The calls under way on this thread, for facts that another library does not pass on."""

import inspect
from collections.abc import Iterator
from types import FrameType


def callers() -> Iterator[tuple[str, FrameType]]:
    """Each frame with the name of its module, innermost first."""
    return _outward(inspect.currentframe())


def _outward(frame: FrameType | None) -> Iterator[tuple[str, FrameType]]:
    while frame := frame and frame.f_back:
        yield frame.f_globals.get("__name__", ""), frame
