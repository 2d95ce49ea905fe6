"""Lays a schedule out for drawing. Where a run has two clocks, that takes the amount that an update consumes."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from lightning_sched.config.errors import ConfigError, within
from lightning_sched.config.readers import is_list, read_list
from lightning_sched.engine.counts import Counts
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.clocks import TIME, UPDATES, Amount, Clock, Position, name_of
from lightning_sched.schedules.durations import amount_of, read_budget
from lightning_sched.schedules.planned import PlannedSchedule
from lightning_sched.schedules.rate import LearningRate
from lightning_sched.schedules.resolved import ResolvedSchedule

_EXAMPLES = {"tokens": "4Mtok", "samples": "256samples", TIME: "0.5s"}


@dataclass(frozen=True)
class Preview(ResolvedSchedule):
    """It has the phases of `schedule`, and the rates that `values` gives."""

    values: Callable[[int], float] | None = None
    configured: LrSchedulerConfig | None = None  # what a file is to hold, unless a ramp or a cooldown replaces it

    @cached_property
    def rate(self) -> LearningRate:
        assert self.values is not None
        return LearningRate(self.values)


@dataclass(frozen=True)
class Pace:
    """A run that goes on from `start` with updates of equal size."""

    start: Position
    per_update: Mapping[Clock, Fraction]

    @classmethod
    def of(cls, given: Any, step: int = 0, consumed: Counts | None = None) -> "Pace":
        """What is `given` as `per_update` wins over the mean of a checkpoint's run."""
        counts = consumed or {}
        sizes = {
            clock: Fraction(n.amount, step - n.since) for clock, n in counts.items() if n.amount and step > n.since
        }
        with within("per_update"):
            texts = () if given is None else read_list(read_budget, given) if is_list(given) else [read_budget(given)]
        sizes |= {amount.clock: Fraction(amount.size) for amount in map(amount_of, filter(None, texts))}
        return cls({UPDATES: step, **{clock: n.amount for clock, n in counts.items()}}, {**sizes, UPDATES: Fraction(1)})

    def at(self, place: Amount, *clocks: Clock) -> Position:
        """The position on `clocks` when the run gets to `place`."""
        position = {place.clock: place.size}
        for clock in set(clocks) - {place.clock}:
            updates = (place.size - self.start.get(place.clock, 0)) / self._size(place.clock)
            position[clock] = max(self.start.get(clock, 0) + int(updates * self._size(clock)), 0)
        return position

    def _size(self, clock: Clock) -> Fraction:
        if clock not in self.per_update:
            problem = f"this run has {name_of(clock)} beside another unit, so show needs the amount of one update"
            raise ConfigError(f"{problem}, like per_update={_EXAMPLES[clock]}", "per_update")
        return self.per_update[clock]


def with_warmup_end(planned: PlannedSchedule, pace: Pace) -> PlannedSchedule:
    """With the place at which its opening warmup will end, if that has a clock of its own."""
    opening = planned.opening
    if opening is None or planned.warmup_end is not None:
        return planned

    def at_step(step: int) -> Position:
        return pace.at(Amount(step, UPDATES), *planned.clocks)

    step = bisect_left(range(2**62), True, lo=pace.start[UPDATES], key=lambda step: opening.is_over(at_step(step)))
    return replace(planned, warmup_end=at_step(step))


def preview_of(planned: PlannedSchedule, end: Amount, pace: Pace) -> Preview:
    """On the schedule's clock, for a run that stops at `end`."""
    planned = with_warmup_end(planned, pace)
    resolved, clock, opening, warmup_end = planned.resolved, planned.clock, planned.opening, planned.warmup_end

    def rate(t: int) -> float:
        if opening and warmup_end and t < warmup_end[clock]:
            return opening.rate.at(warmup_end[opening.length.clock] * t // warmup_end[clock])
        return resolved.rate.at(t)

    total = max(pace.at(end, clock)[clock], 1)
    return Preview(resolved.schedule, total, resolved.steps_per_epoch, resolved.key, clock, rate, planned.schedule)
