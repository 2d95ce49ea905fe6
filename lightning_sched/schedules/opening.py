"""A warmup that opens a schedule, in a unit of its own: 2,000 updates, say, before a cosine in tokens."""

from dataclasses import dataclass, replace
from functools import cached_property

from lightning_sched.config.phrases import Key
from lightning_sched.schedules.base import LrSchedulerConfig, as_schedule
from lightning_sched.schedules.clocks import Amount, Position
from lightning_sched.schedules.combinators import Cooldown, Warmup
from lightning_sched.schedules.rate import LearningRate
from lightning_sched.schedules.resolved import ResolvedSchedule


def find_opening(schedule: LrSchedulerConfig, key: Key) -> tuple[Warmup, Key] | None:
    """The warmup that is the root, or is reached through cooldowns only."""
    while isinstance(schedule, Cooldown):
        schedule, key = as_schedule(schedule.scheduler), key / "scheduler"
    return (schedule, key) if isinstance(schedule, Warmup) else None


def without_opening(schedule: LrSchedulerConfig) -> LrSchedulerConfig:
    if isinstance(schedule, Cooldown):
        return replace(schedule, scheduler=without_opening(as_schedule(schedule.scheduler)))
    assert isinstance(schedule, Warmup)
    return replace(schedule, num_iters=0)


@dataclass(frozen=True)
class Opening:
    """An opening warmup with its own clock.

    Where it ends on the schedule's clock is known only during the run. From there on, the schedule has one clock.
    """

    warmup: Warmup
    key: Key
    length: Amount
    rest: ResolvedSchedule  # the whole schedule, with a warmup of length 0

    def __reduce__(self) -> tuple[object, ...]:
        return Opening, (self.warmup, self.key, self.length, self.rest)  # without the curve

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
