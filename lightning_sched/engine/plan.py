"""`Plan`: every value of one optimizer as a pure function of a position in the run. It needs no torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from lightning_sched.engine.edits import Edit
from lightning_sched.engine.transition import Transition
from lightning_sched.engine.values import Values
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.clocks import UPDATES, Amount, Clock, Position
from lightning_sched.schedules.planned import PlannedSchedule, RunLength


@dataclass(frozen=True)
class GroupPlan:
    """One parameter group. Its learning rate is `ratio` times its own `schedule`, or else the main one."""

    name: str
    parameters: Sequence[str]
    settings: Mapping[str, Any]  # as the group was constructed, in built-in types
    ratio: float = 1.0
    schedule: LrSchedulerConfig | None = None
    added: bool = False  # it joined the optimizer mid-run
    constructed_ratio: float | None = None  # kept once an `lr_scale` that was set mid-run has replaced it
    hyperparameters: Mapping[str, LrSchedulerConfig] = field(default_factory=dict)  # these win over the plan's


@dataclass(frozen=True)
class Plan:
    schedule: LrSchedulerConfig
    groups: Sequence[GroupPlan]
    total_steps: int | None = None
    steps_per_epoch: int | None = None
    base_rate: float = 1.0  # what the main schedule multiplies: the optimizer's own rate under `relative`
    hyperparameters: Mapping[str, LrSchedulerConfig] = field(default_factory=dict)
    transition: Transition | None = None
    key: str = "schedule"  # the main schedule's name in messages
    budget: str | None = None  # in the place of `total_steps`
    values: Mapping[str, LrSchedulerConfig] = field(default_factory=dict)  # by the path of the module's attribute
    # By a schedule's key: where its opening warmup has ended, if that has a clock of its own.
    warmup_ends: Mapping[str, Position] = field(default_factory=dict)
    edits: Sequence[Edit] = ()  # the latest cooldown among them is also the `transition`

    @cached_property
    def run(self) -> RunLength:
        return RunLength(self.total_steps, self.steps_per_epoch, self.budget)

    @cached_property
    def main(self) -> PlannedSchedule:
        return self._planned(self.schedule, self.key)

    @cached_property
    def group_schedules(self) -> dict[int, PlannedSchedule]:
        """The schedule of each group that has its own, by the group's index."""
        return {
            index: self._planned(group.schedule, f"groups.{group.name}.schedule")
            for index, group in enumerate(self.groups)
            if group.schedule
        }

    @cached_property
    def hyperparameter_schedules(self) -> dict[tuple[str, int | None], PlannedSchedule]:
        """The schedules of settings, by the setting's name and the group's index. `None` means all groups."""
        schedules: dict[tuple[str, int | None], PlannedSchedule] = {}
        for name, schedule in self.hyperparameters.items():
            schedules[name, None] = self._planned(schedule, f"hyperparameters.{name}")
        for index, group in enumerate(self.groups):
            for name, schedule in group.hyperparameters.items():
                schedules[name, index] = self._planned(schedule, f"groups.{group.name}.hyperparameters.{name}")
        return schedules

    @cached_property
    def value_schedules(self) -> dict[str, PlannedSchedule]:
        return {path: self._planned(schedule, f"values.{path}") for path, schedule in self.values.items()}

    @cached_property
    def group_names(self) -> tuple[str, ...]:
        return tuple(group.name for group in self.groups)

    @property
    def rate_schedules(self) -> list[PlannedSchedule]:
        return [self.main, *self.group_schedules.values()]

    @property
    def other_schedules(self) -> list[PlannedSchedule]:
        return [*self.hyperparameter_schedules.values(), *self.value_schedules.values()]

    @property
    def all_schedules(self) -> list[PlannedSchedule]:
        return [*self.rate_schedules, *self.other_schedules]

    @cached_property
    def warming_up(self) -> list[PlannedSchedule]:
        """The schedules that are still in an opening warmup with its own clock."""
        return [each for each in self.all_schedules if each.opening and each.warmup_end is None]

    @cached_property
    def clocks(self) -> set[Clock]:
        """The clocks that must have been counted from the start of the run."""
        clocks = {clock for schedule in self.all_schedules for clock in schedule.clocks}
        return clocks | {self.run.clock or UPDATES, UPDATES}

    @cached_property
    def counted_clocks(self) -> set[Clock]:
        """The clocks, other than updates, that the run must count from now on."""
        lines: list[Edit | Transition | None] = [*self.edits, self.transition]
        return (self.clocks | {line.clock for line in lines if line}) - {UPDATES}

    @property
    def lengths_used(self) -> list[str]:
        """Those of `total_steps`, `steps_per_epoch` and `budget` that any value depends on."""
        return sorted({name for schedule in self.all_schedules for name in schedule.lengths_used})

    @property
    def cooldown(self) -> Transition | None:
        return self.transition if self.transition and self.transition.kind == "cooldown" else None

    @cached_property
    def limit(self) -> Amount | None:
        """Where the run is meant to stop, if that is known."""
        return Amount(self.cooldown.end, self.cooldown.clock) if self.cooldown else self.run.total

    @cached_property
    def end(self) -> int | None:
        """The `limit`, if it is a number of updates."""
        return self.limit.size if self.limit and self.limit.clock == UPDATES else None

    def resolve(self) -> "Plan":
        """Raise now for a schedule that cannot be evaluated, such as one that lacks a length."""
        for schedule in self.all_schedules:
            schedule.resolved.rate  # noqa: B018
        return self

    def rates_at(self, position: Position, plateau_scale: float = 1.0) -> Values:
        values = self.unscaled_rates_at(position, plateau_scale)
        if not self.edits:
            return values
        multiplier = self.multiplier_at(position)
        return Values(values.main * multiplier, [rate * multiplier for rate in values.groups])

    def multiplier_at(self, position: Position) -> float:
        """The product of the multipliers of all edits."""
        return math.prod(edit.multiplier(position) for edit in self.edits)

    def unscaled_rates_at(self, position: Position, plateau_scale: float = 1.0) -> Values:
        line = self.transition
        if line and line.kind == "cooldown":
            return line.rates_at(position, Values(0.0, [0.0] * len(self.groups)))
        if line and not line.is_over(position):
            # A schedule on another clock has no known value at the ramp's end, so the ramp heads for its present one.
            target = self.unscaled_rates_at({**position, line.clock: line.end}, plateau_scale)
            return line.rates_at(position, target, plateau_scale)
        main = self.main.at(position) * self.base_rate * plateau_scale
        rates = []
        for group in self.groups:  # faster than a comprehension for the usual few groups
            rates.append(main * group.ratio)
        for index in self.group_schedules:
            rates[index] = self.group_schedules[index].at(position) * plateau_scale * self.groups[index].ratio
        return Values(main, rates)

    def with_group(self, index: int, group: GroupPlan, position: Position) -> "Plan":
        """Replace a group at `position`. The index after the last group adds one."""
        plan = replace(self, groups=(*self.groups[:index], group, *self.groups[index + 1 :]))
        if self.transition is None:
            return plan
        if index < len(self.groups) and self.groups[index].ratio:
            rate = self.transition.first_group_rates[index] / self.groups[index].ratio
        else:
            rate = plan.group_schedules[index].at(position) if group.schedule else self.transition.first_rate
        return replace(plan, transition=self.transition.with_group_rate(index, rate * group.ratio))

    def function_values(self, step: int) -> list[float]:
        """Return what each function schedule gave for the update before `step`.

        Nothing else of a function can be saved.
        """
        schedules = [each.opening.rest if each.opening else each.resolved for each in self.all_schedules]
        return sorted({each.rate.at(max(step - 1, 0)) for each in schedules if each.holds_callable})

    def _planned(self, schedule: LrSchedulerConfig, key: str) -> PlannedSchedule:
        return PlannedSchedule(schedule, self.run, key, self.warmup_ends.get(key))
