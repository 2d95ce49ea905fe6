"""`PlannedSchedule`: a schedule in a run that may count tokens, samples or time beside its updates."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

from lightning_sched.config.errors import ConfigError, within
from lightning_sched.config.phrases import Key
from lightning_sched.schedules.base import Constant, LrSchedulerConfig
from lightning_sched.schedules.clocks import UPDATES, Amount, Clock, Position, name_of
from lightning_sched.schedules.durations import amount_of, clock_of, read_budget
from lightning_sched.schedules.opening import Opening, find_opening, without_opening
from lightning_sched.schedules.resolved import ResolvedSchedule
from lightning_sched.schedules.units import one_clock, uses_in

BUDGET_AND_STEPS = "is the run's length, and so is total_steps; keep one of the two"


@dataclass(frozen=True)
class RunLength:
    """A run has `total_steps` or a `budget`, or its length is unknown."""

    total_steps: int | None = None
    steps_per_epoch: int | None = None
    budget: str | None = None

    @cached_property
    def total(self) -> Amount | None:
        if self.budget:
            return amount_of(self.budget)
        return None if self.total_steps is None else Amount(self.total_steps, UPDATES)

    @property
    def clock(self) -> Clock | None:
        return self.total.clock if self.total else None

    def resolve(self, schedule: LrSchedulerConfig, key: str, clock: Clock) -> ResolvedSchedule:
        total = self.total.size if self.total and self.total.clock == clock else None
        return ResolvedSchedule(schedule, total, self.steps_per_epoch if clock == UPDATES else None, key, clock)

    def measure(self, duration: float | str, key: Key) -> Amount:
        """A duration on its own clock, which for a share is the run's."""
        clock = clock_of(duration) or self.clock or UPDATES
        phase = replace(self.resolve(Constant(0), "", clock).phase, _key=key.path[:-1])
        return Amount(phase.steps(duration, str(key.path[-1])), clock)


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

    @cached_property
    def clock(self) -> Clock:
        return self._clocks[0]

    @property
    def clocks(self) -> set[Clock]:
        return set(self._clocks)

    @cached_property
    def opening(self) -> Opening | None:
        """The opening warmup, if it has another clock than the rest."""
        found = find_opening(self.schedule, Key(self.path))
        if found is None or len(self.clocks) == 1:
            return None
        warmup, key = found
        rest = self.run.resolve(without_opening(self.schedule), self.key, self.clock)
        return Opening(warmup, key, self.run.measure(warmup.num_iters, key / "num_iters"), rest)

    @cached_property
    def resolved(self) -> ResolvedSchedule:
        """The schedule on its own clock. That leaves out an `opening` which has yet to end."""
        if self.opening is None:
            return self.run.resolve(self.schedule, self.key, self.clock)
        return self.opening.rest if self.warmup_end is None else self.opening.ended_at(self.warmup_end)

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
        """The schedule's, and its opening warmup's. One that has no duration, like a constant, takes the run's."""
        found, uses = find_opening(self.schedule, Key(self.path)), list(uses_in(self.schedule, Key(self.path)))
        of_the_warmup = [use for use in uses if found and use.key == found[1] / "num_iters"]
        of_the_rest = [use for use in uses if use not in of_the_warmup]
        own = one_clock(of_the_warmup, self.run.clock)
        # In a run of unknown length, the rest may fill it and so have no clock. It then lacks a length on the warmup's.
        clock = one_clock(of_the_rest, self.run.clock) or own or self.run.clock or UPDATES
        return clock, own or clock


def _read_run_length(total_steps: int | None, steps_per_epoch: int | None, budget: str | None) -> RunLength:
    with within("budget"):
        if budget is not None and total_steps is not None:
            raise ConfigError(BUDGET_AND_STEPS)
        return RunLength(total_steps, steps_per_epoch, read_budget(budget))


def on_one_clock(
    schedule: LrSchedulerConfig, total_steps: int | None, steps_per_epoch: int | None, budget: str | None
) -> ResolvedSchedule:
    """Resolve a schedule outside a run. Two clocks are refused, since only a run tells where the warmup ends."""
    planned = PlannedSchedule(schedule, _read_run_length(total_steps, steps_per_epoch, budget))
    if opening := planned.opening:
        raise ConfigError(
            f"is in {name_of(opening.length.clock)}, and the rest of the schedule in {name_of(planned.clock)}. Only a "
            "run has a position on both; use one unit here, or draw it with lightning-sched show and per_update=",
            *opening.key.path,
            "num_iters",
        )
    return planned.resolved
