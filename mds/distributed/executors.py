"""Running independent tasks on someone else's scheduler."""

import pickle
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, wait
from contextlib import closing
from functools import partial
from itertools import islice
from queue import SimpleQueue
from types import ModuleType
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar

from mds.base.errors import TransferError, import_extra
from mds.base.threads import ordered_map

R = TypeVar("R")
ExecutorChoice: TypeAlias = Executor | Literal["ray"] | None

# Enough to keep a large cluster busy, without building every task before the first has run.
_IN_FLIGHT = 4096


class Runner(Protocol):
    def __call__(self, tasks: Iterable[Callable[[], R]], collect: Callable[[R], object]) -> None:
        """Hand each result to `collect`, in any order. On an error, stop the other tasks."""


def to_runner(executor: ExecutorChoice, memory: int) -> Runner:
    if executor is None:
        return _run_on_threads
    if isinstance(executor, Executor):
        return partial(_run_on_executor, executor)
    return partial(_run_on_ray, connected_ray(), memory)


def _run_on_threads(tasks: Iterable[Callable[[], R]], collect: Callable[[R], object]) -> None:
    # Wait for running tasks however long they take, or they would write during the clean-up.
    with closing(ordered_map(run_task, tasks, patience=None)) as results:
        for result in results:
            collect(result)


def _run_on_executor(
    executor: Executor, tasks: Iterable[Callable[[], R]], collect: Callable[[R], object]
) -> None:
    tasks = iter(tasks)
    running: set[Future[R]] = set()
    finished: SimpleQueue[Future[R]] = SimpleQueue()
    try:
        while True:
            for task in islice(tasks, _IN_FLIGHT - len(running)):
                running.add(future := submit(executor, task))
                future.add_done_callback(finished.put)
            if not running:
                return
            running.remove(future := finished.get())
            collect(future.result())
    finally:
        cancel_or_await(running)


def submit(executor: Executor, task: Callable[[], R]) -> Future[R]:
    return executor.submit(_WithCredentials(task))


class _WithCredentials(Generic[R]):
    """A task that this module pickles, so that it keeps its keys under any executor's pickler."""

    def __init__(self, task: Callable[[], R]) -> None:
        self._task = task

    def __call__(self) -> R:
        return self._task()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self._task, pickle.HIGHEST_PROTOCOL),)


def cancel_or_await(futures: Iterable[Future[Any]]) -> None:
    """Cancel the tasks that have not begun and wait for the rest, so the caller can clean up."""
    wait([future for future in futures if not future.cancel()])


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


def run_task(task: Callable[[], R]) -> R:
    return task()


def _run_on_ray(
    ray: ModuleType, memory: int, tasks: Iterable[Callable[[], R]], collect: Callable[[R], object]
) -> None:
    # Ray would wait for ever for a node with more memory than any has.
    largest = max(node["Resources"].get("memory", 0) for node in ray.nodes() if node["Alive"])
    remote = ray.remote(memory=min(memory, int(largest)))(run_task)
    tasks = iter(tasks)
    running: list[Any] = []
    try:
        while True:
            running += map(remote.remote, islice(tasks, _IN_FLIGHT - len(running)))
            if not running:
                return
            (finished,), running = ray.wait(running)
            collect(ray.get(finished))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    finally:
        for task in running:
            ray.cancel(task)
        ray.wait(running, num_returns=len(running), fetch_local=False)
