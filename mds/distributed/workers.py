"""Running a user's function on tasks in order: here, in processes of our own, or on an executor."""

import os
import pickle
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NoReturn, TypeVar

from mds.base.cached import cached
from mds.base.errors import SchemaError, WorkerDiedError
from mds.distributed import executors
from mds.distributed.executors import ExecutorChoice, cancel_or_await, connected_ray, run_task

R = TypeVar("R")

_THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
# In a worker: what its latest job shipped, by token.
_arrived: dict[str, "Shipped"] = {}
_MOST_ARRIVED = 2  # A job ships at most its function and its set.
_SMALL_BYTES = 1 << 20


class Shipped:
    """A value, such as a lambda that holds a tokenizer, which each worker unpickles only once."""

    def __init__(self, value: Any, what: str) -> None:
        vars(self)["value"] = value
        self._what, self._token = what, os.urandom(16).hex()
        self.is_installed = False
        """Whether every worker has it already."""

    @cached
    def value(self) -> Any:
        return pickle.loads(self.pickled)

    @cached
    def pickled(self) -> bytes:
        import cloudpickle

        try:
            return bytes(cloudpickle.dumps(self.value))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise SchemaError(
                f"{self._what} cannot be sent to another process ({error})",
                "open files and connections inside fn, or use neither workers nor an executor",
            ) from error

    def is_small(self) -> bool:
        """Whether it may go to an executor with every task."""
        with suppress(SchemaError):
            return len(self.pickled) < _SMALL_BYTES
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._token, None if self.is_installed else self.pickled)


def _arrive(token: str, pickled: bytes | None) -> Shipped:
    if (shipped := _arrived.get(token)) is None:
        shipped = _arrived[token] = object.__new__(Shipped)
        vars(shipped)["pickled"] = pickled
        for old in list(_arrived)[:-_MOST_ARRIVED]:
            _arrived.pop(old, None)
    return shipped


class Failure:
    """An error on its way to the caller, with its traceback, whether or not it pickles."""

    def __init__(self, error: Exception | bytes | None, trace: str = "") -> None:
        self._error, self._trace = error, trace

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        assert isinstance(self._error, Exception)
        trace, pickled = "".join(traceback.format_exception(self._error)), None
        with suppress(Exception):
            pickled = cloudpickle.dumps(self._error)
        return Failure, (pickled, trace)

    def raise_here(self) -> NoReturn:
        if isinstance(self._error, Exception):
            raise self._error
        error: Exception = RuntimeError(self._trace)
        with suppress(Exception):  # As when its class needs two arguments.
            error = pickle.loads(self._error or b"")
        raise error from _WorkerTracebackError(f"\n{self._trace}")


class _WorkerTracebackError(Exception):
    pass


def results_in_order(
    tasks: Iterable[Callable[[], R]],
    workers: int,
    executor: ExecutorChoice,
    shipped: Sequence[Shipped],
) -> Generator[R, None, None]:
    """Only a few tasks run ahead of the consumer. Closing this stops them."""
    if workers:
        yield from _on_processes(tasks, workers, shipped)
    elif isinstance(executor, Executor):
        ahead = 2 * getattr(executor, "_max_workers", os.cpu_count() or 1)
        yield from _in_order(tasks, partial(executors.submit, executor), ahead, cancel_or_await)
    elif executor == "ray":
        yield from _on_ray(tasks)
    else:
        yield from (task() for task in tasks)


def _in_order(
    tasks: Iterable[Callable[[], R]],
    submit: Callable[[Callable[[], R]], Any],
    ahead: int,
    stop: Callable[[list[Any]], object],
    result: Callable[[Any], R] = Future.result,
) -> Generator[R, None, None]:
    """Keep `ahead` tasks submitted. At any end, `stop` gets those whose results were not taken."""
    tasks, running = iter(tasks), deque[Any]()
    try:
        while True:
            running += map(submit, islice(tasks, ahead - len(running)))
            if not running:
                return
            yield result(running.popleft())
    except BrokenExecutor as error:
        raise WorkerDiedError(
            "a worker ended while these rows or the next few were under way",
            "if it ran out of memory, use fewer workers or a smaller batch_size",
        ) from error
    finally:
        stop(list(running))


def _on_processes(
    tasks: Iterable[Callable[[], R]], workers: int, shipped: Sequence[Shipped]
) -> Generator[R, None, None]:
    """loky starts new interpreters, so no thread of torch or of a tokenizer is left half copied."""
    import loky

    threads = str(max(1, loky.cpu_count() // workers))
    pickles = {each._token: each.pickled for each in shipped}
    pool = loky.ProcessPoolExecutor(
        workers,
        initializer=_start_worker,
        initargs=(os.getpid(), pickles),
        env={name: threads for name in _THREAD_SETTINGS if name not in os.environ},
    )
    for each in shipped:
        each.is_installed = True
    try:
        # Nothing needs cancelling, since the workers are killed.
        yield from _in_order(tasks, pool.submit, 2 * workers, stop=lambda running: None)
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(parent: int, pickles: dict[str, bytes]) -> None:
    for token, pickled in pickles.items():
        _arrive(token, pickled)
    if os.name == "posix":
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """A parent that is killed cannot stop its workers."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _on_ray(tasks: Iterable[Callable[[], R]]) -> Generator[R, None, None]:
    ray = connected_ray()
    submit = ray.remote(run_task).remote
    ahead = 2 * max(1, int(ray.cluster_resources().get("CPU", 1)))
    try:
        yield from _in_order(
            tasks, submit, ahead, lambda running: list(map(ray.cancel, running)), ray.get
        )
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
