"""The keyword arguments of calls with overloads, so that no overload has to list them again."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from mds.base.arguments import Names
from mds.base.progress import Progress
from mds.core.field import TimeAxis
from mds.core.merge.attrs import DropAttrs
from mds.distributed.workers import ExecutorChoice
from mds.loader.planning import Shuffle
from mds.ops.mapping import Resume
from mds.sampling.plans.plan import Last
from mds.storage.layout.limits import Limits
from mds.storage.save import SaveOptions


class _Reporting(SaveOptions, total=False):
    progress: Progress | None


class MergeOptions(_Reporting, total=False):
    fields: Names | None
    time_axis: TimeAxis
    promote: bool
    drop_attrs: DropAttrs
    limits: Limits | None


class MapOptions(_Reporting, total=False):
    fields: Names | None
    batch_size: int
    workers: int
    executor: ExecutorChoice
    resume: Resume


class BatchOptions(TypedDict, total=False):
    shuffle: Shuffle
    seed: int | None
    epochs: int | None
    last: Last
    bucket_by: Any
    rank: int
    world_size: int
    window_bytes: int


class FeedOptions(TypedDict, total=False):
    max_tokens: Mapping[str, int] | None
    shuffle: Shuffle
    seed: int
    weights: Mapping[str, float] | None
    weigh_by: str | None
    with_rows: bool
    balance: Any
    bucket_by: Any
    crop: Mapping[str, int] | None
    pad_multiple: int
    last: Literal["repeat", "drop", "fill", "keep"]
    on_damage: Literal["error", "mask"]
    rank: int | None
    world_size: int | None
    window_bytes: int
