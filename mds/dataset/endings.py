"""Telling how the work ended that left a `Writer` open. Python does not say, so this infers it."""

import dis
import sys
import threading
from enum import Enum, auto
from types import FrameType

from mds.base.callers import callers


class Ending(Enum):
    CLEAN = auto()
    UNCLEAR = auto()
    """Perhaps with an error that something caught, or with `sys.exit`."""
    FAILED = auto()


class LastUse:
    """Where the program stood at an object's latest call."""

    def __init__(self) -> None:
        self._uncaught = getattr(sys, "last_value", None)  # A notebook goes on after one.
        self._thread, frames = threading.current_thread(), _outside_frames()
        self._instructions = {_name(frame): frame.f_lasti for frame in frames}
        is_program = frames and frames[-1].f_code.co_name in ("<module>", "_run_module_as_main")
        self._program = frames[-1] if is_program else None

    def may_go_on(self) -> bool:
        """Whether it was on another thread, which the process will wait for."""
        thread = self._thread
        return thread is not threading.current_thread() and thread.is_alive() and not thread.daemon

    def _has_failed(self) -> bool:
        return getattr(sys, "last_value", None) is not self._uncaught

    def ending_at_exit(self) -> Ending:
        if self._has_failed() or child_exit_code():
            return Ending.FAILED
        if self._program and not _instruction(self._program).startswith("RETURN"):
            return Ending.UNCLEAR  # By `sys.exit`, whose code is not known here.
        # A pool's worker catches the errors of its tasks.
        library = sys.modules.get("multiprocessing")
        return Ending.UNCLEAR if library and library.parent_process() else Ending.CLEAN

    def ending_at_drop(self) -> Ending:
        """An error keeps the frames that it left, and so drops their objects somewhere else."""
        if self._has_failed():
            return Ending.FAILED
        if not (frames := _outside_frames()):
            return Ending.UNCLEAR
        frame, user = frames[0], next(iter(self._instructions), None)
        instruction = _instruction(frame)
        has_returned = self._instructions.get(_name(frame)) == frame.f_lasti
        if _name(frame) == user or has_returned or instruction == "POP_TOP":  # An unused result.
            return Ending.CLEAN
        is_top = frame.f_globals.get("__name__") in ("threading", "multiprocessing.process")
        return Ending.FAILED if is_top and instruction == "POP_EXCEPT" else Ending.UNCLEAR


def child_exit_code() -> int | None:
    """That of a child of `multiprocessing`, while it ends."""
    for module, frame in callers():
        if (module, frame.f_code.co_name) == ("multiprocessing.process", "_bootstrap"):
            return frame.f_locals.get("exitcode")
    return None


def _outside_frames() -> list[FrameType]:
    return [frame for module, frame in callers() if not module.startswith("mds.")]


def _instruction(frame: FrameType) -> str:
    """The one that the frame is at, or ended at."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _name(frame: FrameType) -> tuple[int, int]:
    """A reference to the frame itself would keep its variables alive."""
    return id(frame), id(frame.f_code)
