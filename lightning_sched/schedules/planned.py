"""`PlannedSchedule`: a schedule in a run that may count tokens, samples or time beside its updates.

Its opening warmup may have a unit of its own: 2,000 updates, say, before a cosine in tokens.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property

from lightning_sched.config.errors import Key
from lightning_sched.schedules.base import LrSchedulerConfig, as_schedule
from lightning_sched.schedules.combinators import Cooldown, Warmup
from lightning_sched.schedules.durations import Amount, Clock, Position, clock_of
from lightning_sched.schedules.resolved import Curve, LearningRate, ResolvedSchedule, RunLength


def _without_opening(schedule: LrSchedulerConfig) -> LrSchedulerConfig:
    if isinstance(schedule, Cooldown):
        return replace(schedule, scheduler=_without_opening(as_schedule(schedule.scheduler)))
    assert isinstance(schedule, Warmup)
    return replace(schedule, num_iters=0)


@dataclass(frozen=True)
class OpeningWarmup:
    """An opening warmup with its own clock.

    Where it ends on the schedule's clock is known only during the run. From there on, the schedule has one clock.
    """

    warmup: Warmup
    key: Key
    length: Amount
    rest: ResolvedSchedule  # the whole schedule, with a warmup of length 0

    def __reduce__(self) -> tuple[object, ...]:
        return OpeningWarmup, (self.warmup, self.key, self.length, self.rest)  # without the curve

    @cached_property
    def rate(self) -> LearningRate:
        """The warmup's curve on its own clock. It rises to the first value that its child would have without it."""
        child = LearningRate(as_schedule(self.warmup.scheduler).curve(self.rest.phase))
        return Warmup(child.at(0), self.length.size, self.warmup.initial_lr).init()

    def is_over(self, position: Position) -> bool:
        """Whether the warmup has run its length, or a cooldown around it has begun."""
        return position[self.length.clock] >= self.length.size or self.is_cut_short(position)

    def is_cut_short(self, position: Position) -> bool:
        """Whether a cooldown takes over, if the warmup ends at this position."""
        return self._cooldown_is_due(position) and position[self.length.clock] < self.length.size

    def ended_at(self, position: Position) -> ResolvedSchedule:
        """The schedule on one clock that has the same values from `position` on."""
        return replace(self.rest, schedule=self._rewritten(self.rest.schedule, position))

    def _cooldown_is_due(self, position: Position) -> bool:
        return any(position[self.rest.clock] >= start for start in self._cooldown_starts)

    @cached_property
    def _cooldown_starts(self) -> list[int]:
        starts, schedule = [], self.rest.schedule
        while isinstance(schedule, Cooldown):
            if span := schedule._span(self.rest.phase):
                starts.append(span[0])
            schedule = as_schedule(schedule.scheduler)
        return starts

    def _rewritten(self, schedule: LrSchedulerConfig, end: Position) -> LrSchedulerConfig:
        clock, t = self.rest.clock, end[self.rest.clock]
        warmup = replace(self.warmup, num_iters=Amount(t, clock).as_duration())
        if not isinstance(schedule, Cooldown):
            return warmup
        span = schedule._span(self.rest.phase)
        if span and t >= span[0] and self.is_cut_short(end):
            rise = replace(warmup, scheduler=self.rate.at(end[self.length.clock]))
            return replace(schedule, scheduler=rise, num_iters=Amount(max(sum(span) - t, 1), clock).as_duration())
        return replace(schedule, scheduler=self._rewritten(as_schedule(schedule.scheduler), end))


@dataclass(frozen=True)
class PlannedSchedule:
    """A pure function of a position in the run. `key` is its name in messages."""

    schedule: LrSchedulerConfig
    run: RunLength
    key: str = "schedule"
    warmup_end: Position | None = None  # of an `opening`, once the run has got there

    def __reduce__(self) -> tuple[object, ...]:
        return PlannedSchedule, tuple(getattr(self, field.name) for field in fields(self))  # without the curves

    def at(self, position: Position) -> float:
        opening = self.opening
        if opening is None or self.warmup_end is not None:
            return self.resolved.rate.at(position[self.clock])
        if opening.is_over(position):
            return opening.ended_at(position).rate.at(position[self.clock])
        return opening.rate.at(position[opening.length.clock])

    @property
    def curve(self) -> Curve | None:
        """The unchecked curve on `clock`, once there is just one."""
        is_opening = self.opening is not None and self.warmup_end is None
        return None if is_opening else self.resolved.curve

    @cached_property
    def clock(self) -> Clock:
        return self._clocks[0]

    @property
    def clocks(self) -> set[Clock]:
        return set(self._clocks)

    @cached_property
    def opening(self) -> OpeningWarmup | None:
        """The opening warmup, if it has another clock than the rest."""
        found = self.schedule._opening(Key(self.path))
        if found is None or len(self.clocks) == 1:
            return None
        warmup, key = found
        rest = self.run.resolve(_without_opening(self.schedule), self.key, self.clock)
        return OpeningWarmup(warmup, key, self.run.measure(warmup.num_iters, key / "num_iters"), rest)

    @cached_property
    def resolved(self) -> ResolvedSchedule:
        """The schedule on its own clock. That leaves out an `opening` which has yet to end."""
        if self.opening is None:
            return self.run.resolve(self.schedule, self.key, self.clock)
        return self.opening.rest if self.warmup_end is None else self.opening.ended_at(self.warmup_end)

    @cached_property
    def cooldown_start(self) -> float:
        """Where on its clock the `Cooldown` begins that this schedule is. Any other never gets there."""
        schedule, phase = self.resolved.schedule, self.resolved.phase
        span = schedule._span(phase) if isinstance(schedule, Cooldown) else None
        return phase._start + span[0] if span else math.inf

    @cached_property
    def lengths_used(self) -> list[str]:
        """Those of `total_steps`, `steps_per_epoch` and `budget` that the values depend on."""
        names = list(self.resolved.lengths_used)
        if self.opening and str(self.opening.warmup.num_iters).endswith(("%", "ep")):
            names.append("total_steps" if clock_of(self.opening.warmup.num_iters) is None else "steps_per_epoch")
        return ["budget" if name == "total_steps" and self.run.budget else name for name in names]

    @property
    def path(self) -> tuple[str, ...]:
        return tuple(self.key.split("."))

    @cached_property
    def _clocks(self) -> tuple[Clock, Clock]:
        return self.schedule._clocks(Key(self.path), self.run.clock)
