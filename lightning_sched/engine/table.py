"""The table of parameter groups with which a run starts."""

from collections.abc import Mapping

from lightning_sched.config.errors import as_table
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.values import numbered
from lightning_sched.optim.state_matching import rule_of


def group_table(controllers: Mapping[int, Controller]) -> str:
    """`controllers` are keyed by their optimizer's index."""
    rows = [("group", "optimizer", "parameters", "follows", "first rate", "decay")]
    for index, controller in controllers.items():
        optimizer = controller.optimizer
        for group, plan, rate in zip(optimizer.param_groups, controller.plan.groups, controller.values.groups):
            schedule = "own schedule" if plan.schedule else "schedule"
            rows.append(
                (
                    plan.name,
                    numbered(rule_of(group) or type(optimizer).__name__, index),
                    f"{sum(tensor.numel() for tensor in group['params']):,}",
                    schedule if plan.ratio == 1 else f"{schedule} x {plan.ratio:.4g}",
                    f"{rate:.4g}",
                    f"{float(group.get('weight_decay') or 0):g}",
                )
            )
    return as_table(rows)
