"""What a loader needs of Lightning. It is never imported: its objects are found when it calls."""

from collections.abc import Callable
from typing import Any

from mds.base.callers import callers

_COUNTS = ("ready", "started", "processed", "completed")


def unwrapped(sampler: Any) -> tuple[Any, tuple[int, int] | None]:
    """The sampler inside Lightning's wrapper, and its rank and size of the data-parallel group."""
    inner = getattr(getattr(sampler, "dataset", None), "_sampler", None)
    return (sampler, None) if inner is None else (inner, (sampler.rank, sampler.num_replicas))


def is_fabric_counting() -> bool:
    """Fabric passes off the number of iterations in this process as the epoch."""
    return any(module.endswith("fabric.wrappers") for module, _ in callers())


def _fit_loop(method: str) -> Any:
    """The Trainer's loop, if this method of it is under way."""
    for module, frame in callers():
        if module.endswith("loops.fit_loop") and frame.f_code.co_name == method:
            return frame.f_locals["self"]
    return None


def load_pending_states() -> None:
    """The Trainer skips them if `estimated_stepping_batches` has set its loaders up early."""
    if loop := _fit_loop("on_advance_start"):
        loop._load_combined_loader_states()


def is_finishing_an_epoch() -> bool:
    """After a stop by `max_steps`, the Trainer does so under the number of the next one."""
    if not (loop := _fit_loop("on_advance_start")) or not loop.restarting:
        return False
    progress = loop.epoch_loop.batch_progress
    return not progress.is_last_batch and 0 < progress.current.processed < loop.max_batches


def align_progress(steps_done: Callable[[], int]) -> None:
    """The Trainer ends an epoch by its own count of steps, which it saved on other devices.

    `steps_done` gives an epoch's steps on these devices, less those that are left.
    """
    loop = _fit_loop("_load_combined_loader_states")
    if not loop or len(loop._combined_loader.flattened) > 1:
        return
    counts = loop.epoch_loop.batch_progress.current
    if shift := counts.processed and steps_done() - counts.processed:
        for name in _COUNTS:
            setattr(counts, name, getattr(counts, name) + shift)
