"""Breaking into a job at each of its lines in turn, as Ctrl-C or a signal handler may."""

import functools
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import mds

PACKAGE = os.path.dirname(mds.__file__)


def ctrl_c():
    raise KeyboardInterrupt


class Breaker:
    """While it is entered, calls `action` before the package's line number `at` in this thread."""

    def __init__(self, at=None, action=ctrl_c):
        self._at, self._action, self.lines = at, action, []

    def __enter__(self):
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *exception):
        sys.settrace(None)

    def _on_call(self, frame, event, argument):
        # Python swallows an exception in a finalizer, so it would interrupt nothing.
        code = frame.f_code
        return self._on_line if PACKAGE in code.co_filename and code.co_name != "__del__" else None

    def _on_line(self, frame, event, argument):
        if event == "line":
            self.lines.append(f"{frame.f_code.co_filename.removeprefix(PACKAGE)}:{frame.f_lineno}")
            if len(self.lines) - 1 == self._at:
                sys.settrace(None)
                self._action()
        return self._on_line


def moments(trial, delicate=()):
    """The numbers of the lines to break in at. `trial(breaker)` runs the job under the breaker.

    By default they are the first and last run of each line that touches files, threads or locks,
    and of each line whose path holds a text in `delicate`.
    With MDS_EVERY_LINE set, they are all.
    """
    trial(Breaker())  # Modules are imported and caches filled at first use.
    trial(counting := Breaker())
    seen, runs, chosen = Counter(), Counter(counting.lines), []
    for number, line in enumerate(counting.lines):
        seen[line] += 1
        is_delicate = any(part in line for part in (*_DELICATE, *delicate))
        if (is_delicate and seen[line] in (1, runs[line])) or os.environ.get("MDS_EVERY_LINE"):
            chosen.append(number)
    assert chosen
    return chosen


def in_own_thread(test):
    """An exception from a trace function can garble a thread's `sys.exc_info` for good."""

    @functools.wraps(test)
    def run(**arguments):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(test, **arguments).result()

    return run


_DELICATE = (
    *("iterators.py", "tracker.py"),
    *("writer.py", "growing.py", "appender.py", "atomic.py", "syscalls.py", "claims.py"),
    *("locks.py", "threads.py", "readers.py", "context.py"),
)


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))
