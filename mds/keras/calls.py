"""What Keras is doing with a dataset. Keras does not say, so we look at the call stack."""

from typing import Any, NamedTuple

from mds.base.callers import callers
from mds.base.errors import MisuseError
from mds.core.rows import ceil_divide
from mds.keras.arrays import keras
from mds.loader.engine import Engine
from mds.loader.launchers import torch_ranking


class Call(NamedTuple):
    """A call of `fit`, `evaluate` or `predict`.

    Attributes:
        steps_per_epoch: The batches that `fit` takes in each of its epochs, if it was told.
        epoch: The epoch that `fit` is in. None while it builds the model.
    """

    is_fit: bool = False
    steps_per_epoch: int | None = None
    epoch: int | None = None


def call_on(dataset: object) -> Call | None:
    """The innermost call on this thread that was given the dataset."""
    for module, frame in callers():
        name = frame.f_code.co_name
        if name not in ("fit", "evaluate", "predict") or not module.startswith("keras.src."):
            continue
        own: dict[str, Any] = frame.f_locals
        if own.get("x") is dataset and name == "fit":
            steps, at_once = own["steps_per_epoch"], own["self"].steps_per_execution
            return Call(True, steps and ceil_divide(steps, at_once) * at_once, own.get("epoch"))
        if own.get("x") is dataset or own.get("val_x") is dataset:
            return Call()
    return None


def is_read_endlessly() -> bool:
    """Whether the stream of a `fit` with `steps_per_epoch` is asking, on whichever thread."""
    return any(frame.f_code.co_name == "_infinite_generator" for _, frame in callers())


class Sharding(NamedTuple):
    rank: int
    world_size: int
    is_by_keras: bool
    """Whether Keras hands the batches to the ranks, and so must get those of all ranks."""


def sharding_of(engine: Engine) -> Sharding:
    distribution = keras.distribution.distribution()
    if (shards := getattr(distribution, "num_data_shards", None)) is None:
        is_torch = keras.backend.backend() == "torch"
        return Sharding(*engine.checked_ranking(torch_ranking() if is_torch else None), False)
    theirs = distribution.data_shard_id, shards
    ranking = engine.checked_ranking(theirs)
    is_by_keras = shards > 1 and distribution.auto_shard_dataset
    if is_by_keras and ranking != theirs:
        raise MisuseError(
            f"the feed is rank {ranking[0]} of {ranking[1]}, but Keras would shard it again, as "
            f"{theirs[0]} of {theirs[1]}",
            "leave rank and world_size out, or give the distribution auto_shard_dataset=False",
        )
    return Sharding(*ranking, is_by_keras)
