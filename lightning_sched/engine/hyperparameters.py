"""Schedules for a group's other keys: `momentum`, `weight_decay`, or any number."""

import sys
from collections.abc import Sequence
from typing import Any

from lightning_sched.config.errors import ConfigError, suggest
from lightning_sched.engine.plan import Plan
from lightning_sched.schedules.outline import sample_steps


def scheduled_keys(plan: Plan) -> set[str]:
    """The keys of a parameter group that the plan's hyperparameters write."""
    return {*plan.hyperparameters, "betas"} if "momentum" in plan.hyperparameters else set(plan.hyperparameters)


def check_hyperparameter_names(plan: Plan) -> None:
    numeric = {key for group in plan.groups for key, value in group.settings.items() if type(value) in (int, float)}
    numeric |= {"momentum" for group in plan.groups if "betas" in group.settings}
    for key in plan.hyperparameters:
        if key not in numeric:
            raise ConfigError(
                f"the optimizer has no such number; {suggest(key, sorted(numeric))}", "hyperparameters", key
            )
        if key == "weight_decay" and not _top_decay(plan):
            problem = "every group was constructed with a decay of 0, which stays 0; give the optimizer a weight_decay"
            raise ConfigError(problem, "hyperparameters", key)


def check_hyperparameter_values(plan: Plan) -> None:
    momentum = plan.hyperparameter_schedules.get("momentum")
    if momentum and plan.total_steps and not momentum.holds_callable:
        for step in sample_steps(momentum):
            _value(plan, "momentum", step)


def write_hyperparameters(plan: Plan, groups: Sequence[dict[str, Any]], step: int) -> list[tuple[str, float]]:
    """Return the schedules' values. Weight decays keep their ratios between the groups."""
    values = [(key, _value(plan, key, step)) for key in plan.hyperparameters]
    for key, value in values:
        top_decay = _top_decay(plan) if key == "weight_decay" else None
        for group, group_plan in zip(groups, plan.groups):
            if key in group:
                group_value = value * (group_plan.settings[key] / top_decay) if top_decay else value
                if key == "momentum" and "centered" in group and value == 0:
                    group_value = sys.float_info.min  # at exactly 0, RMSprop would keep no buffer for later
                group[key] = _like(group[key], group_value)
            if key == "momentum" and "betas" in group:
                group["betas"] = (_like(group["betas"][0], value), *group["betas"][1:])
    return values


def _like(old: Any, value: float) -> Any:
    """A tensor stays a tensor. It is replaced and not filled, since the groups may share it."""
    return old.new_full(old.shape, value) if hasattr(old, "new_full") else value


def _value(plan: Plan, key: str, step: int) -> float:
    value = plan.hyperparameter_schedules[key].rate.at(step)
    if key == "momentum" and value >= 1:
        raise ConfigError(f"is {value:g} at step {step}, and must stay below 1", "hyperparameters", key)
    return value


def _top_decay(plan: Plan) -> float:
    return float(max(group.settings.get("weight_decay") or 0 for group in plan.groups if not group.added))
