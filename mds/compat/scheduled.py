"""Going on from the state of a torch loader from before 2.0, which had the order of `batches`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from mds.base.errors import SchemaError
from mds.compat.schedule import Last, Schedule
from mds.core.dtypes import Ints
from mds.loader.state import Setup, require_equal
from mds.sampling.partial_orders import Buckets, WindowShuffle
from mds.sampling.plans.mixture import Mixture
from mds.sampling.plans.plan import InOrder, Place, Plan, Stint
from mds.sampling.plans.pools import Pooled
from mds.sampling.row_records import StoredCount

_Positive = Annotated[int, msgspec.Meta(ge=1, lt=1 << 62)]


class _State(msgspec.Struct):
    version: Literal[1]
    length: StoredCount
    batch_size: _Positive
    last: Last
    seed: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] | None
    window: tuple[_Positive, _Positive] | None
    pool: _Positive | None
    rank: StoredCount
    world_size: _Positive
    schema: str
    position: StoredCount


def is_scheduled(state: Any) -> bool:
    return isinstance(state, Mapping) and "position" in state


@dataclass(frozen=True, eq=False)
class Scheduled(Plan):
    """The rest of such a run. The offset of a place counts its rank's batches."""

    schedule: Schedule
    saved: Mapping[str, Any]

    def steps(self, mixture: Mixture, world_size: int) -> int:
        return self.schedule.per_epoch

    def stints(self, mixture: Mixture, world_size: int, place: Place) -> Iterator[Stint]:
        epoch, first, own = self.schedule.epoch(place.epoch), place.offset, self.schedule

        def batch(step: int, rank: int) -> Ints:
            if (rank, world_size) != (own.rank, own.world_size):
                raise SchemaError(
                    f"the loaded state is that of rank {own.rank} of {own.world_size} alone, but "
                    f"this is rank {rank} of {world_size}",
                    "load each rank's own, or start at an epoch with set_epoch in its place",
                )
            return epoch.batch(first + step).copy()

        def after(done: int) -> Place:
            is_last = first + done == len(epoch)
            return Place(place.epoch + 1) if is_last else Place(place.epoch, first + done)

        if steps := len(epoch) - first:
            yield Stint(
                steps, batch, lambda step, rank: (place.epoch, first + step, rank, 0), after
            )

    def state(self, place: Place) -> dict[str, Any]:
        return {**self.saved, "position": place.epoch * self.schedule.per_epoch + place.offset}


def decode(state: Mapping[str, Any], setup: Setup, plan: Plan) -> tuple[Scheduled, Place]:
    """`plan` is the feed's own. The state brings its seed, windows and `last`."""
    try:
        saved = msgspec.convert(state, _State)
    except msgspec.ValidationError as error:
        raise SchemaError(f"state must be what state_dict() returned ({error})") from None
    facts = setup.sources.get("", {})
    own = facts | setup.settings
    if isinstance(plan, InOrder):
        own["batch_size"] = plan.batch_size
    names = ["length", "schema", "shuffle", "batch_size", "bucket_by"]
    theirs = {**state, "schema": saved.schema[:16]}
    require_equal(theirs, own, names, "", "use the same set and settings")
    adopted = Schedule(
        saved.length,
        saved.batch_size,
        saved.last,
        saved.seed,
        WindowShuffle(*saved.window) if saved.window else None,
        Buckets(plan.lengths, saved.pool) if saved.pool and isinstance(plan, Pooled) else None,
        saved.rank,
        saved.world_size,
    )
    place = Place(*divmod(saved.position, max(1, adopted.per_epoch)))
    return Scheduled("repeat", adopted, dict(state)), place
