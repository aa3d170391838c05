"""What a loader needs of Lightning. We find its objects in callers, and never import it."""

from collections.abc import Callable
from typing import Any

from mds.base.callers import callers
from mds.sampling.plans.plan import Ranking

_COUNTS = ("ready", "started", "processed", "completed")


def unwrapped(sampler: Any) -> tuple[Any, Ranking | None]:
    """The sampler inside Lightning's wrapper, if any, and that wrapper's ranking."""
    inner = getattr(getattr(sampler, "dataset", None), "_sampler", None)
    return (sampler, None) if inner is None else (inner, (sampler.rank, sampler.num_replicas))


def is_fabric_counting() -> bool:
    """Whether Fabric is calling, whose "epoch" only counts the iterations in this process."""
    return any(module.endswith("fabric.wrappers") for module, _ in callers())


def _fit_loop(method: str) -> Any:
    """The Trainer's loop, if this method of it is under way."""
    for module, frame in callers():
        if module.endswith("loops.fit_loop") and frame.f_code.co_name == method:
            return frame.f_locals["self"]
    return None


def load_pending_states() -> None:
    """Load the loaders' states, which the Trainer skips after `estimated_stepping_batches`."""
    if loop := _fit_loop("on_advance_start"):
        loop._load_combined_loader_states()


def is_finishing_an_epoch() -> bool:
    """Whether the Trainer resumes in mid-epoch. After `max_steps`, it names the next epoch."""
    if not (loop := _fit_loop("on_advance_start")) or not loop.restarting:
        return False
    progress = loop.epoch_loop.batch_progress
    return not progress.is_last_batch and 0 < progress.current.processed < loop.max_batches


def align_progress(batches_done: Callable[[], int]) -> None:
    """Correct the Trainer's count of batches, which may be that of another number of devices.

    It ends an epoch by that count. `batches_done` gives the right one for these devices.
    """
    loop = _fit_loop("_load_combined_loader_states")
    if not loop or len(loop._combined_loader.flattened) > 1:
        return
    counts = loop.epoch_loop.batch_progress.current
    if shift := counts.processed and batches_done() - counts.processed:
        for name in _COUNTS:
            setattr(counts, name, getattr(counts, name) + shift)
