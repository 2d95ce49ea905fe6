"""Schedules for a group's other keys: `momentum`, `beta_2`, `weight_decay`, or any number."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_sched.config.errors import ConfigError, suggest
from lightning_sched.engine.plan import Plan
from lightning_sched.schedules.clocks import Amount, Position
from lightning_sched.schedules.outline import sample_steps
from lightning_sched.schedules.planned import PlannedSchedule

_BETAS = {"momentum": 0, "beta_2": 1}  # the names for the entries of a group's `betas`


def scheduled_keys(plan: Plan) -> set[str]:
    """The keys of a parameter group that the plan's hyperparameters write."""
    names = {name for name, _ in plan.hyperparameter_schedules}
    return names | {"betas"} if names & _BETAS.keys() else names


def check_hyperparameter_names(plan: Plan) -> None:
    for (name, index), schedule in plan.hyperparameter_schedules.items():
        groups = plan.groups if index is None else [plan.groups[index]]
        numeric = {key for group in groups for key in _numeric_keys(group.settings)}
        if name not in numeric:
            owner = "the optimizer" if index is None else "this group"
            raise ConfigError(f"{owner} has no such number; {suggest(name, sorted(numeric))}", *schedule.path)
        if name == "weight_decay" and index is None and not _top_decay(plan):
            problem = "every group that would follow it was constructed with a decay of 0, which stays 0"
            raise ConfigError(f"{problem}; give the optimizer a weight_decay", *schedule.path)


def check_hyperparameter_values(plan: Plan) -> None:
    for (name, _), schedule in plan.hyperparameter_schedules.items():
        resolved = schedule.resolved
        if name in _BETAS and resolved.total_steps and not resolved.holds_callable:
            for t in sample_steps(resolved):
                _check_beta(resolved.rate.at(t), schedule, t)


def write_hyperparameters(plan: Plan, groups: Sequence[dict[str, Any]], position: Position) -> list[tuple[str, float]]:
    """Return the schedules' values, by their keys in a log. A decay for all groups keeps the ratios between them."""
    values = {place: schedule.at(position) for place, schedule in plan.hyperparameter_schedules.items()}
    logged = []
    for (name, index), value in values.items():  # those of single groups come last, and so win
        if name in _BETAS:
            schedule = plan.hyperparameter_schedules[name, index]
            _check_beta(value, schedule, position[schedule.clock])
        if index is not None:
            _write(groups[index], name, value)
        elif name == "weight_decay":
            top_decay = _top_decay(plan)
            for group, group_plan in zip(groups, plan.groups):
                _write(group, name, value * ((group_plan.settings.get(name) or 0) / top_decay))
        else:
            for group in groups:
                _write(group, name, value)
        logged.append((name if index is None else f"{name}/{plan.groups[index].name}", value))
    return logged


def _write(group: dict[str, Any], name: str, value: float) -> None:
    if name in group:
        is_without_buffer = name == "momentum" and "centered" in group and value == 0
        # At a momentum of exactly 0, RMSprop would keep no buffer for later.
        group[name] = _like(group[name], sys.float_info.min if is_without_buffer else value)
    if name in _BETAS and len(group.get("betas", ())) > _BETAS[name]:
        group["betas"] = tuple(_like(old, value) if i == _BETAS[name] else old for i, old in enumerate(group["betas"]))


def _like(old: Any, value: float) -> Any:
    """Give the new value the type of the old one. A tensor is replaced and not filled, since groups may share it."""
    return old.new_full(old.shape, value) if hasattr(old, "new_full") else value


def _numeric_keys(settings: Mapping[str, Any]) -> list[str]:
    betas = list(_BETAS)[: len(settings.get("betas") or ())]
    return [*betas, *(key for key, value in settings.items() if type(value) in (int, float))]


def _check_beta(value: float, schedule: PlannedSchedule, t: int) -> None:
    if value >= 1:
        place = Amount(t, schedule.clock).as_place()
        raise ConfigError(f"is {value:g} at {place}, and must stay below 1", *schedule.path)


def _top_decay(plan: Plan) -> float:
    """The highest constructed decay among the groups that follow the shared decay schedule."""
    following = [group for group in plan.groups if not group.added and "weight_decay" not in group.hyperparameters]
    return float(max((group.settings.get("weight_decay") or 0 for group in following), default=0))
