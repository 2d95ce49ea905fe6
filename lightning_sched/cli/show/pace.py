"""Where a run has two clocks, drawing it takes the amount that an update consumes."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from lightning_sched.config.errors import ConfigError, within
from lightning_sched.config.readers import is_list, read_list
from lightning_sched.engine.counts import Counts
from lightning_sched.engine.plan import Plan
from lightning_sched.schedules.clocks import TIME, UPDATES, Amount, Clock, Position, name_of
from lightning_sched.schedules.durations import amount_of, read_budget

_EXAMPLES = {"tokens": "4Mtok", "samples": "256samples", TIME: "0.5s"}


@dataclass(frozen=True)
class Pace:
    """A run that goes on from `start` with updates of equal size."""

    start: Position
    per_update: Mapping[Clock, Fraction]

    @classmethod
    def of(cls, given: Any, step: int = 0, consumed: Counts | None = None) -> "Pace":
        """Make the pace from `per_update`, or else from the mean update of a checkpoint's run."""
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


def with_warmup_end(plan: Plan, pace: Pace) -> Plan:
    """Add the place at which the main schedule's opening warmup will end, if that has its own clock."""
    opening = plan.main.opening
    if opening is None or plan.main.warmup_end is not None:
        return plan

    def at_step(step: int) -> Position:
        return pace.at(Amount(step, UPDATES), *plan.main.clocks)

    step = bisect_left(range(2**62), True, lo=pace.start[UPDATES], key=lambda step: opening.is_over(at_step(step)))
    return replace(plan, warmup_ends={**plan.warmup_ends, plan.key: at_step(step)})
