"""Running tasks, with results in order: on threads, in new processes, on an executor or on Ray."""

import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from contextlib import AbstractContextManager, closing
from itertools import islice
from types import ModuleType
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar

from mds.base.errors import TransferError, WorkerDiedError, import_extra
from mds.base.threads import CPU_THREADS, ordered_map
from mds.distributed.shipping import Shipped, installer_of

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
    shipped: Sequence[Shipped] = (),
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
    tasks: Tasks[R], workers: int, shipped: Sequence[Shipped], window: int | None
) -> Generator[R, None, None]:
    """loky starts new interpreters. A fork could hang on a lock that a thread of torch holds."""
    import loky

    threads = str(max(1, loky.cpu_count() // workers))
    pool = loky.ProcessPoolExecutor(
        workers,
        initializer=_start_worker,
        initargs=(os.getpid(), installer_of(shipped)),
        env={name: threads for name in _THREAD_SETTINGS if name not in os.environ},
    )
    window = window or _TASKS_PER_WORKER * workers
    try:
        # Nothing needs cancelling, since the workers are killed.
        yield from _in_order(tasks, window, pool.submit, stop=lambda futures: None)
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(parent: int, install: Callable[[], None]) -> None:
    install()
    if os.name == "posix":
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """End this worker once its parent is gone, since a parent that is killed cannot stop it."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
