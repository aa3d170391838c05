"""Where a run stands in its plan, and where its next iteration starts."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mds.base.errors import MisuseError, SchemaError, concerning
from mds.base.pickling import picklable
from mds.compat.schedule import Schedule, is_old_state
from mds.core.dtypes import Ints
from mds.loader import state
from mds.loader.state import Description, Pace
from mds.sampling.plans.mixture import Mixture
from mds.sampling.plans.plan import Plan, Position, Ranking, RoundGroup, SequentialPlan
from mds.sampling.plans.pools import PooledPlan

LazyPosition: TypeAlias = Position | tuple[RoundGroup, int]
"""A position; or a group and how many of its rounds are done, which is cheaper to note."""

_START, _NO_PACE = Position(0), Pace()


def resolved(position: LazyPosition) -> Position:
    return position if isinstance(position, Position) else position[0].after(position[1])


def _later(position: Position, start: Position, rounds: int) -> Position:
    """The position with its step, given that it is so many rounds after `start`."""
    if not position.is_mid_epoch:
        return position
    if start.is_mid_epoch and not start.step:  # Release 1.1 began this epoch, and kept no count.
        return position
    return position._replace(step=start.step + rounds)


def _counted(groups: Iterator[RoundGroup], start: Position) -> Iterator[RoundGroup]:
    """The groups from `start` on, changed so that their positions have their steps."""

    def after(group: RoundGroup, before: int, done: int) -> Position:
        return _later(group.after(done), start, before + done)

    before = 0
    for group in groups:
        yield group._replace(after=partial(after, group, before))
        before += group.rounds


class _Peeks(NamedTuple):
    """Consecutive iterations that took only one batch each, as `next(iter(feed))` does."""

    ranking: Ranking
    times: int
    after: Position
    """The position after the furthest batch that they took."""
    call_sites: frozenset[int] = frozenset()


@picklable
class Tracker:
    """Counts the rounds that were consumed, however far ahead anything has read.

    Args:
        next_start: Where the next iteration begins.
        loaded: The position of a loaded state, until an iteration goes on from it.
        is_delegated: Whether another library's loader has taken an unknown number of batches.
        version_1_epoch: The epoch that a loaded state of version 1 is in the middle of.
        schedule: Replaces the plan, if a loaded state is one that `batches` gave before 2.0.
        resumed_at: The position of the last state that was loaded.
        pace: The size of the run's steps, and since when they have had it.
    """

    def __init__(
        self,
        plan: Plan,
        mixture: Mixture,
        description: Description,
        position: Position = _START,
        next_start: Position = _START,
        loaded: Position | None = None,
        is_delegated: bool = False,
        version_1_epoch: int | None = None,
        schedule: Schedule | None = None,
        resumed_at: Position = _START,
        pace: Pace = _NO_PACE,
    ) -> None:
        self.plan, self.mixture, self.description = plan, mixture, description
        self.latest: LazyPosition = position
        self.next_start, self.loaded, self.is_delegated = next_start, loaded, is_delegated
        self._version_1_epoch, self._schedule = version_1_epoch, schedule
        self._resumed_at, self._pace = resumed_at, pace
        self.generation = 0
        """Rises with each iteration and each loaded state, which outdate all earlier iterators."""
        self.skipped_in: int | None = None
        """The generation whose iterator may go on, since only skips have come after it."""
        self._peeks: _Peeks | None = None

    @property
    def position(self) -> Position:
        """The position after the last batch that was consumed."""
        return resolved(self.latest)

    # The plan.

    def rounds(self, world_size: int) -> int:
        return (self._schedule or self.plan).rounds(self.mixture, world_size)

    def rounds_of_rank(self, ranking: Ranking) -> int:
        return (self._schedule or self.plan).rounds_of_rank(self.mixture, ranking)

    def rounds_left(self, world_size: int, start: Position) -> int:
        start, rounds = self._leap(world_size, start, sys.maxsize)
        return rounds + sum(group.rounds for group in self.groups(world_size, start))

    def advanced(self, world_size: int, at: Position, rounds: int) -> Position:
        """The position so many rounds later, in whichever epoch."""
        self._note_pace(world_size)
        while rounds and (per_epoch := self.rounds(world_size)):
            if not at.is_mid_epoch:
                epochs, rounds = divmod(rounds, per_epoch)
                at = Position(at.epoch + epochs)
            at, leapt = self._leap(world_size, at, rounds)
            if not (rounds := rounds - leapt):
                break
            for group in self.groups(world_size, at):
                if rounds <= group.rounds:
                    return group.after(rounds)
                rounds -= group.rounds
            at = Position(at.epoch + 1)
        return at

    def rows_at(self, world_size: int, epoch: int, step: int) -> dict[str, Ints]:
        """For each source, the rows of a round. A step past the epoch's end is in a later one."""
        if not self.rounds(world_size):
            raise SchemaError("the feed has no batches", "give it more rows, or smaller batches")
        at = self._before(world_size, epoch, step)
        if (group := next(self.groups(world_size, at), None)) is None:
            # After a resume with larger rounds, `last="drop"` may drop all the rest of an epoch.
            group = next(self.groups(world_size, Position(at.epoch + 1)))
        rows = np.concatenate([group.batch(0, rank) for rank in range(world_size)])
        sources = zip(self.description.plan_facts, self.mixture.sources, strict=True)
        return {
            name: rows[(first <= rows) & (rows < first + order.length)] - first
            for name, (order, first, _) in sources
        }

    def _before(self, world_size: int, epoch: int, step: int) -> Position:
        """The position before a step, as this run has counted its steps.

        After a resume with other ranks or weights, an epoch is not that of an unbroken run.
        """
        self._note_pace(world_size)
        start, resumed = Position(epoch), self._resumed_at
        is_known = self._pace.since <= epoch and self.mixture.since <= (epoch, 0)
        if resumed.epoch == epoch and resumed.is_mid_epoch:
            # A state of 1.1 has no count, so take the one that these ranks would have.
            done = resumed.step or self.rounds(world_size) - self.rounds_left(world_size, resumed)
            if step >= done:
                return self.advanced(world_size, resumed, step - done)
            replayed = self.advanced(world_size, start, done)._replace(step=resumed.step)
            is_known = is_known and replayed == resumed
        if not is_known:
            raise SchemaError(
                f"step {step} of epoch {epoch} came before a resume with other ranks, batches or "
                "sets, or is counted from there",
                "for a later step, count from the start of its own epoch, with epoch=; for an "
                f"earlier one, ask a feed as it was before epoch {resumed.epoch}, step "
                f"{resumed.step}",
            )
        return self.advanced(world_size, start, step)

    def _note_pace(self, world_size: int) -> None:
        if isinstance(self.plan, SequentialPlan):
            sizes = [world_size * self.plan.batch_size, int(self.plan.last == "drop")]
        else:
            assert isinstance(self.plan, PooledPlan)
            budgets = self.description.settings.get("max_tokens", {})
            sizes = [world_size, self.plan.batch_size, *sorted(budgets.values())]
        self._pace = self._pace.with_sizes(sizes, self._resumed_at)

    def _leap(self, world_size: int, start: Position, most: int) -> tuple[Position, int]:
        at, rounds = self._plan_of(start.epoch).leap(self.mixture, world_size, start, most)
        return _later(at, start, rounds), rounds

    def groups(self, world_size: int, start: Position) -> Iterator[RoundGroup]:
        self._note_pace(world_size)
        plan, place = self._plan_of(start.epoch), start._replace(step=0)
        return _counted(plan.groups(self.mixture, world_size, place), start)

    def groups_of_rank(self, ranking: Ranking, start: Position) -> Iterator[RoundGroup]:
        self._note_pace(ranking[1])
        plan, place = self._plan_of(start.epoch), start._replace(step=0)
        return _counted(plan.groups_of_rank(self.mixture, ranking, place), start)

    def _plan_of(self, epoch: int) -> Plan:
        if self._schedule:
            return self._schedule
        return self.plan.in_version_1() if self._version_of(epoch) == 1 else self.plan

    def _version_of(self, epoch: int) -> int:
        return 1 if epoch == self._version_1_epoch else self.description.version

    # Iterations. Until it asks for a second batch, each is a peek and leaves `next_start` alone.

    def begin(self, ranking: Ranking, call_site: int = 0) -> tuple[Position, Position]:
        """Start an iteration. Returns where it starts, and where the batch that it gives first is.

        The two differ only in a loop of peeks, which must get new rows. That is taken to be the
        case after two peeks, if one of them came from the same call site.
        """
        peeks, start = self._peeks, self.next_start
        if not peeks or peeks.ranking != ranking:
            peeks = _Peeks(ranking, 0, start)
        first = peeks.after if peeks.times > 1 and call_site in peeks.call_sites else start
        if first.epoch != start.epoch:  # The peeks have used the epoch up.
            start = first
        self._peeks = peeks._replace(call_sites=peeks.call_sites | {call_site})
        self.latest, self.next_start = first, start
        self.is_delegated, self.generation, self.skipped_in = False, self.generation + 1, None
        return start, first

    def note_first_batch(self, first: Position) -> None:
        if peeks := self._peeks:
            after = self.position if first == peeks.after else peeks.after
            self._peeks = peeks._replace(times=peeks.times + 1, after=after)

    def note_more_than_a_peek(self) -> None:
        """From now on the iteration counts, so the next one is the next epoch."""
        if self._peeks:
            self.next_start, self._peeks = Position(self.next_start.epoch + 1), None
        self.loaded = None

    def move_to(self, position: Position) -> None:
        self.latest, self.next_start, self._peeks = position, position, None

    def skip(self, world_size: int, rounds: int) -> None:
        self._require_position()
        self.move_to(position := self.advanced(world_size, self.position, rounds))
        self.skipped_in = self.generation if self.skipped_in is None else self.skipped_in
        self.loaded, self.generation = position, self.generation + 1

    def set_epoch(self, epoch: int) -> None:
        """Whatever is already in this epoch, the position or the next start, stays where it is."""
        start, latest = self.next_start, self.latest
        self.move_to(start if start.epoch == epoch else Position(epoch))
        if resolved(latest).epoch == epoch:
            self.latest = latest

    # States.

    def _require_position(self) -> None:
        if self.is_delegated:
            raise MisuseError(
                "another library rebuilt this loader, as Accelerate's prepare does, and only the "
                "rebuilt loader knows how many batches were taken",
                "to resume or skip, leave the loader out of prepare",
            )

    def state(self) -> dict[str, Any]:
        self._require_position()
        if self._schedule:
            return self._schedule.state_at(self.position)
        at, pace, old = self.position, self._pace, self._version_1_epoch
        if old is not None and old < at.epoch:  # The state no longer tells that epoch's order.
            pace = pace._replace(since=max(pace.since, old + 1))
        return state.encode(self.description, self.mixture, at, pace, self._version_of(at.epoch))

    def restore(self, saved: Any, strict: bool) -> None:
        """Go to a state's position. A refusal changes nothing."""
        with concerning("cannot resume"):
            position = (self._adopt_old if is_old_state(saved) else self._adopt)(saved, strict)
        self.move_to(position)
        self._resumed_at, self.skipped_in = position, None
        self.loaded, self.generation, self.is_delegated = position, self.generation + 1, False

    def _adopt(self, saved: Any, strict: bool) -> Position:
        mixture, position, pace, version = state.decode(
            saved, self.description, self.mixture, strict
        )
        if position.is_mid_epoch and version > self.description.version:
            raise SchemaError(
                "this feed was pickled by an older release than the one that saved the state",
                "make a new Feed, and load the state into that",
            )
        if self.plan.last in ("fill", "keep") and not mixture.draws_each_row_once:
            raise SchemaError(
                "the state has other weights or sources, so an epoch would no longer be one whole "
                f'pass over each set, and last="{self.plan.last}" could not give each row '
                "exactly once",
                "to evaluate, use a feed that has loaded no state",
            )
        if version == 1:  # Its earlier epochs may have had another order.
            pace = Pace(since=position.epoch)
        self.mixture, self._schedule, self._pace = mixture, None, pace
        self._version_1_epoch = position.epoch if position.is_mid_epoch and version == 1 else None
        return position

    def _adopt_old(self, saved: Any, strict: bool) -> Position:
        """Such a state brings its own seed, windows and `last`."""
        plan, description = self.plan.in_version_1(), self.description
        if strict:
            state.require_old_packing(description)
        schedule = Schedule.of(saved, plan.lengths if isinstance(plan, PooledPlan) else None)
        own = description.source_facts.get("", {}) | description.settings
        if isinstance(plan, SequentialPlan):
            own["batch_size"] = plan.batch_size
        names = ["length", "shuffle", "batch_size", "bucket_by", "balance", "max_tokens"]
        names += ["schema"] * strict
        own["max_tokens"] = own.get("max_tokens") or None  # The old order knows neither of these.
        state.require_equal({**saved, "schema": saved["schema"][: state.SCHEMA_DIGITS]}, own, names)
        self._schedule = schedule
        return schedule.start
