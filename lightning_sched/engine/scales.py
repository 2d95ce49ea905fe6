"""A group's `lr_scale` that is set, changed or removed mid-run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_sched.config.errors import within
from lightning_sched.config.readers import read_non_negative
from lightning_sched.engine.changes import group_origins
from lightning_sched.engine.plan import GroupPlan, Plan
from lightning_sched.optim import keys
from lightning_sched.schedules.clocks import Position


def with_new_scales(plan: Plan, planned: Sequence[Any], live: Sequence[Any], position: Position) -> Plan:
    """`planned` and `live` hold each group's `lr_scale`, or `None`: as the plan knows it, and as it is now."""
    for index, (group, before, now) in enumerate(zip(plan.groups, planned, live)):
        if now != before:
            with within(f"group {group.name}", keys.LR_SCALE):
                ratio = _ratio_without_a_scale(group) if now is None else read_non_negative(now)
            plan = plan.with_group(index, _rescaled(group, ratio), position)
    return plan


def with_saved_scales(plan: Plan, saved: Plan) -> Plan:
    """Keep a scale that was set mid-run after a resume, unless its group is now constructed with another ratio."""
    groups = []
    for group, origins in zip(plan.groups, group_origins(saved, plan)):
        olds = {(saved.groups[index].constructed_ratio, saved.groups[index].ratio) for index in origins}
        constructed, ratio = olds.pop() if len(olds) == 1 else (None, 1.0)  # its parameters must agree
        groups.append(_rescaled(group, ratio) if constructed == group.ratio else group)
    return replace(plan, groups=tuple(groups))


def _rescaled(group: GroupPlan, ratio: float) -> GroupPlan:
    constructed = group.ratio if group.constructed_ratio is None else group.constructed_ratio
    return replace(group, ratio=ratio, constructed_ratio=constructed)


def _ratio_without_a_scale(group: GroupPlan) -> float:
    return 1.0 if group.constructed_ratio is None else group.constructed_ratio
