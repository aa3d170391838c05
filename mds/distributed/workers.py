"""Running tasks, with results in order: on threads, in new processes, on an executor or on Ray."""

import os
import pickle
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any, Generic, Literal, NoReturn, Protocol, TypeAlias, TypeVar

from mds.base.cached import cached
from mds.base.errors import SchemaError, TransferError, WorkerDiedError, import_extra
from mds.base.threads import CPU_THREADS, ordered_map

R = TypeVar("R")
Tasks: TypeAlias = Iterable[Callable[[], R]]
ExecutorChoice: TypeAlias = Executor | Literal["ray"] | None

# By default, each worker has one task that runs and one that waits.
_TASKS_PER_WORKER = 2
# Enough to keep a large cluster busy behind a slow task, without building every task up front.
_WIDE_WINDOW = 4096
_THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "RAYON_NUM_THREADS",
)


def results_in_order(
    tasks: Tasks[R],
    workers: int = 0,
    executor: ExecutorChoice = None,
    shipped: Sequence["Shipped"] = (),
    *,
    threads: int = 0,
    window: int | None = None,
    memory: int = 0,
) -> Generator[R, None, None]:
    """The result of each task. Close the generator to stop the tasks: none runs after that.

    Args:
        workers: Run the tasks in this many new processes, which get `shipped` as they start.
        executor: Or run them on this.
        threads: With neither, run them on this many threads; with 0, on the caller's.
        window: How many tasks workers or an executor may be given beyond the last result that was
            taken. It bounds the results that wait in memory. By default, two for each worker.
        memory: The bytes that Ray reserves for each task.
    """
    if workers:
        return _on_processes(tasks, workers, shipped, window)
    if isinstance(executor, Executor):
        return _on_executor(tasks, executor, window)
    if executor == "ray":
        return _on_ray(tasks, window, memory)
    # Wait for running tasks however long they take, or they would write during the clean-up.
    return ordered_map(_run, tasks, threads, patience=None)


class Runner(Protocol):
    """`with runner(tasks) as results:` gives their results in order, and stops them at its end."""

    def __call__(self, tasks: Tasks[R]) -> AbstractContextManager[Iterator[R]]: ...


def to_runner(executor: ExecutorChoice, memory: int) -> Runner:
    """For tasks that write their rows and return little, so that many may finish early."""
    if executor == "ray":
        connected_ray()  # Fail before the job has written anything.
    return lambda tasks: closing(
        results_in_order(
            tasks, executor=executor, threads=CPU_THREADS, window=_WIDE_WINDOW, memory=memory
        )
    )


def connected_ray() -> ModuleType:
    """Ray, joined to a running cluster. Starting one opens ports, so that is left to the user."""
    ray = import_extra("ray", "ray")
    if not ray.is_initialized():
        try:
            ray.init("auto")
        except ConnectionError as error:
            raise TransferError(
                "no Ray cluster was found", "call ray.init() first, or set RAY_ADDRESS"
            ) from error
    return ray


def _run(task: Callable[[], R]) -> R:
    return task()


def _in_order(
    tasks: Tasks[R],
    window: int,
    submit: Callable[[Callable[[], R]], Any],
    stop: Callable[[list[Any]], object],
    result: Callable[[Any], R] = lambda future: future.result(),
) -> Generator[R, None, None]:
    """Keep `window` tasks submitted. However this ends, `stop` gets the futures that are left."""
    tasks, futures = iter(tasks), deque[Any]()
    try:
        while True:
            futures += map(submit, islice(tasks, window - len(futures)))
            if not futures:
                return
            yield result(futures[0])  # It stays listed, so that Ctrl-C here stops it too.
            futures.popleft()
    except BrokenExecutor as error:
        raise WorkerDiedError(
            "a worker died while this task or a later one was running",
            "if it ran out of memory, use fewer workers, or a smaller batch_size or memory",
        ) from error
    finally:
        stop(list(futures))


def _on_executor(
    tasks: Tasks[R], executor: Executor, window: int | None
) -> Generator[R, None, None]:
    def submit(task: Callable[[], R]) -> Future[R]:
        return executor.submit(_WithCredentials(task))

    def stop(futures: list[Future[R]]) -> None:
        wait([future for future in futures if not future.cancel()])

    workers = getattr(executor, "_max_workers", os.cpu_count() or 1)
    return _in_order(tasks, window or _TASKS_PER_WORKER * workers, submit, stop)


class _WithCredentials(Generic[R]):
    """A task that keeps its storage credentials, whichever pickler the executor uses.

    A remote location drops them unless the pickle is known to go to a worker, as this module's do.
    """

    def __init__(self, task: Callable[[], R]) -> None:
        self._task = task

    def __call__(self) -> R:
        return self._task()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self._task, pickle.HIGHEST_PROTOCOL),)


def _on_ray(tasks: Tasks[R], window: int | None, memory: int) -> Generator[R, None, None]:
    ray = connected_ray()

    def stop(futures: list[Any]) -> None:
        # Not `ray.cancel`, which aborts this process if it meets a task that is just being sent.
        ray.wait(futures, num_returns=len(futures), fetch_local=False)

    # Ray would wait for ever for a node with more memory than any has.
    largest = max(node["Resources"].get("memory", 0) for node in ray.nodes() if node["Alive"])
    submit = ray.remote(memory=min(memory, int(largest)))(_run).remote
    workers = max(1, int(ray.cluster_resources().get("CPU", 1)))
    try:
        yield from _in_order(tasks, window or _TASKS_PER_WORKER * workers, submit, stop, ray.get)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error


def _on_processes(
    tasks: Tasks[R], workers: int, shipped: Sequence["Shipped"], window: int | None
) -> Generator[R, None, None]:
    """loky starts new interpreters. A fork could hang on a lock that a thread of torch holds."""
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
    window = window or _TASKS_PER_WORKER * workers
    try:
        # Nothing needs cancelling, since the workers are killed.
        yield from _in_order(tasks, window, pool.submit, stop=lambda futures: None)
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(parent: int, pickles: dict[str, bytes]) -> None:
    for token, pickled in pickles.items():
        _receive(token, pickled)
    if os.name == "posix":
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """End this worker once its parent is gone, since a parent that is killed cannot stop it."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


# In a worker: the values that its latest job shipped, by token.
_received: dict[str, "Shipped"] = {}
_MOST_RECEIVED = 2  # A job ships at most its function and its set.
_SMALL_BYTES = 1 << 20


class Shipped:
    """A value, such as a lambda that holds a tokenizer, which each worker unpickles only once."""

    def __init__(self, value: Any, what: str) -> None:
        vars(self)["value"] = value
        self._what, self._token = what, os.urandom(16).hex()
        self.is_installed = False
        """Whether every worker has the value already, so that a task need only name it."""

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
        """Whether the value is cheap enough to send with every task."""
        with suppress(SchemaError):
            return len(self.pickled) < _SMALL_BYTES
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._token, None if self.is_installed else self.pickled)


def _receive(token: str, pickled: bytes | None) -> Shipped:
    if (shipped := _received.get(token)) is None:
        shipped = _received[token] = object.__new__(Shipped)
        vars(shipped)["pickled"] = pickled
        for old in list(_received)[:-_MOST_RECEIVED]:
            _received.pop(old, None)
    return shipped


def picklable_call(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    """The function itself, or if `pickle` cannot name it, as a lambda, one that is sent whole."""
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return partial(_call_shipped, Shipped(function, what))
    return function


def _call_shipped(function: Shipped, *arguments: Any) -> Any:
    return function.value(*arguments)


class Failure:
    """Carries a worker's error and its traceback to the caller, even if the error won't pickle."""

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
        with suppress(Exception):  # An error whose class needs two arguments does not unpickle.
            error = pickle.loads(self._error or b"")
        raise error from _WorkerTracebackError(f"\n{self._trace}")


class _WorkerTracebackError(Exception):
    pass
