"""Inferring whether the code that left a `Writer` open succeeded or failed.

Python tells neither a finalizer nor an exit handler why it runs. So this compares the call stack
with the one at the writer's last call, and looks for an uncaught error.
"""

import dis
import sys
import threading
from enum import Enum, auto
from types import FrameType

from mds.base.callers import callers


class Ending(Enum):
    CLEAN = auto()
    UNCLEAR = auto()
    """The code may have ended with an error that was caught, or with `sys.exit`."""
    FAILED = auto()


class LastUse:
    """The thread and the call stack at a writer's latest call."""

    def __init__(self) -> None:
        # In a notebook, an earlier cell may have failed.
        self._uncaught = getattr(sys, "last_value", None)
        self._thread, frames = threading.current_thread(), _user_frames()
        self._instructions = {_frame_key(frame): frame.f_lasti for frame in frames}
        is_program = frames and frames[-1].f_code.co_name in ("<module>", "_run_module_as_main")
        self._program = frames[-1] if is_program else None

    def is_on_running_thread(self) -> bool:
        """Whether the call was on another thread, which still runs and is no daemon."""
        thread = self._thread
        return thread is not threading.current_thread() and thread.is_alive() and not thread.daemon

    def _has_failed(self) -> bool:
        return getattr(sys, "last_value", None) is not self._uncaught

    def ending_at_exit(self) -> Ending:
        """How the program ended, as seen from an exit handler."""
        if self._has_failed() or child_exit_code():
            return Ending.FAILED
        if self._program and not _opcode_name(self._program).startswith("RETURN"):
            return Ending.UNCLEAR  # It ended by `sys.exit`, whose code is not known here.
        # A worker of a pool catches the errors of its tasks, so it exits cleanly either way.
        library = sys.modules.get("multiprocessing")
        return Ending.UNCLEAR if library and library.parent_process() else Ending.CLEAN

    def ending_at_drop(self) -> Ending:
        """How the code ended, as seen from the writer's finalizer.

        Code that succeeds drops the writer in the frame that used it, or on returning from there.
        An error's traceback keeps that frame alive, so the writer is then dropped elsewhere.
        """
        if self._has_failed():
            return Ending.FAILED
        if not (frames := _user_frames()):
            return Ending.UNCLEAR
        frame, caller = frames[0], next(iter(self._instructions), None)
        instruction = _opcode_name(frame)
        has_returned = self._instructions.get(_frame_key(frame)) == frame.f_lasti
        # POP_TOP drops a writer that was returned, but not used.
        if _frame_key(frame) == caller or has_returned or instruction == "POP_TOP":
            return Ending.CLEAN
        # These modules run a thread or a child, and catch its uncaught error.
        is_top = frame.f_globals.get("__name__") in ("threading", "multiprocessing.process")
        return Ending.FAILED if is_top and instruction == "POP_EXCEPT" else Ending.UNCLEAR


def child_exit_code() -> int | None:
    """The exit code of this process, if it is a child of `multiprocessing` that is ending."""
    for module, frame in callers():
        if (module, frame.f_code.co_name) == ("multiprocessing.process", "_bootstrap"):
            return frame.f_locals.get("exitcode")
    return None


def _user_frames() -> list[FrameType]:
    return [frame for module, frame in callers() if not module.startswith("mds.")]


def _opcode_name(frame: FrameType) -> str:
    """The instruction that a frame is running, or at which it ended."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _frame_key(frame: FrameType) -> tuple[int, int]:
    """Identifies a frame. A reference to the frame itself would keep its variables alive."""
    return id(frame), id(frame.f_code)
