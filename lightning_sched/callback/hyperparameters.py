"""Schedules for a group's other keys: `momentum`, `weight_decay`, or any number."""

import sys
from collections.abc import Sequence

from torch import Tensor

from lightning_sched.callback.groups import Group
from lightning_sched.callback.rates import RatePlan
from lightning_sched.config.errors import ConfigError, suggest
from lightning_sched.schedules.outline import sample_steps


def group_keys(key: str) -> Sequence[str]:
    """The keys of a group that a scheduled hyperparameter writes."""
    return ("momentum", "betas") if key == "momentum" else (key,)


def check_hyperparameters(plan: RatePlan) -> None:
    numeric = {key for group in plan.groups for key, value in group.settings.items() if type(value) in (int, float)}
    numeric |= {"momentum" for group in plan.groups if "betas" in group.settings}
    for key, schedule in plan.hyperparameters.items():
        if key not in numeric:
            raise ConfigError(f"the optimizer has no such number; {suggest(key, sorted(numeric))}", schedule.key)
        if key == "weight_decay" and not _top_decay(plan):
            raise ConfigError(
                "every group was constructed with a decay of 0, which stays 0; give the optimizer a weight_decay",
                schedule.key,
            )
        if key == "momentum" and schedule.total_steps and not schedule.holds_callable:
            for step in sample_steps(schedule):
                _value(plan, key, step)


def write_hyperparameters(plan: RatePlan, groups: Sequence[Group], step: int) -> dict[str, float]:
    """Return the values that were written."""
    values = {key: _value(plan, key, step) for key in plan.hyperparameters}
    for key, value in values.items():
        top_decay = _top_decay(plan) if key == "weight_decay" else None
        for group, group_plan in zip(groups, plan.groups):
            if key in group:
                own = value * (group_plan.settings[key] / top_decay) if top_decay else value
                if key == "momentum" and "centered" in group:
                    own = own or sys.float_info.min  # at exactly 0, RMSprop would keep no buffer for later
                # A tensor can be shared by the groups, so it is replaced and not filled.
                group[key] = group[key].new_full(group[key].shape, own) if isinstance(group[key], Tensor) else own
            if key == "momentum" and "betas" in group:
                first, *rest = group["betas"]
                group["betas"] = (first.new_full(first.shape, value) if isinstance(first, Tensor) else value, *rest)
    return values


def _value(plan: RatePlan, key: str, step: int) -> float:
    value = plan.hyperparameters[key].rate.at(step)
    if key == "momentum" and value >= 1:
        raise ConfigError(f"is {value:g} at step {step}, and must stay below 1", "hyperparameters", key)
    return value


def _top_decay(plan: RatePlan) -> float:
    return float(max(group.settings.get("weight_decay") or 0 for group in plan.groups if not group.added))
