"""`Plan`: every value of one optimizer as a pure function of the step. It is immutable, and needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from lightning_sched.engine.transition import Transition
from lightning_sched.engine.values import Values
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.resolved import ResolvedSchedule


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

    @cached_property
    def main(self) -> ResolvedSchedule:
        return ResolvedSchedule(self.schedule, self.total_steps, self.steps_per_epoch, self.key)

    @cached_property
    def group_schedules(self) -> dict[int, ResolvedSchedule]:
        """By the index of each group that has its own."""
        return {
            index: replace(self.main, schedule=group.schedule, key=f"groups.{group.name}.schedule")
            for index, group in enumerate(self.groups)
            if group.schedule
        }

    @cached_property
    def hyperparameter_schedules(self) -> dict[str, ResolvedSchedule]:
        return {
            name: replace(self.main, schedule=schedule, key=f"hyperparameters.{name}")
            for name, schedule in self.hyperparameters.items()
        }

    @cached_property
    def group_names(self) -> tuple[str, ...]:
        return tuple(group.name for group in self.groups)

    @property
    def all_schedules(self) -> list[ResolvedSchedule]:
        return [self.main, *self.group_schedules.values(), *self.hyperparameter_schedules.values()]

    @property
    def lengths_used(self) -> list[str]:
        """Those of `total_steps` and `steps_per_epoch` that any value depends on."""
        return sorted({name for schedule in self.all_schedules for name in schedule.lengths_used})

    @property
    def cooldown(self) -> Transition | None:
        return self.transition if self.transition and self.transition.kind == "cooldown" else None

    @cached_property
    def end(self) -> int | None:
        """The number of updates after which the run is meant to stop, if it is known."""
        return self.cooldown.end if self.cooldown else self.total_steps

    def resolve(self) -> "Plan":
        """Raise now for a schedule that cannot be evaluated, such as one that lacks a length."""
        for schedule in self.all_schedules:
            schedule.rate  # noqa: B018
        return self

    def rates_at(self, step: int, plateau_scale: float = 1.0) -> Values:
        line = self.transition
        if line and line.kind == "cooldown":
            return line.rates_at(step, Values(0.0, [0.0] * len(self.groups)))
        if line and step < line.end:
            return line.rates_at(step, self.rates_at(line.end, plateau_scale), plateau_scale)
        main = self.main.rate.at(step) * self.base_rate * plateau_scale
        rates = []
        for group in self.groups:  # faster than a comprehension for the usual few groups
            rates.append(main * group.ratio)
        for index in self.group_schedules:
            rates[index] = self.group_schedules[index].rate.at(step) * plateau_scale * self.groups[index].ratio
        return Values(main, rates)

    def with_group(self, index: int, group: GroupPlan, step: int) -> "Plan":
        """Replace a group at `step`. The index after the last group adds one."""
        plan = replace(self, groups=(*self.groups[:index], group, *self.groups[index + 1 :]))
        if self.transition is None:
            return plan
        if index < len(self.groups) and self.groups[index].ratio:
            rate = self.transition.first_group_rates[index] / self.groups[index].ratio
        else:
            rate = plan.group_schedules[index].rate.at(step) if group.schedule else self.transition.first_rate
        return replace(plan, transition=self.transition.with_group_rate(index, rate * group.ratio))

    def function_values(self, step: int) -> list[float]:
        """What the schedules that are functions gave for the update before `step`: all that can be saved of them."""
        return sorted({each.rate.at(max(step - 1, 0)) for each in self.all_schedules if each.holds_callable})
