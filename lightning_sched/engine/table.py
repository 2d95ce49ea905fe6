"""The table of parameter groups with which a run starts."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_sched.config.errors import as_table
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.optimizers import with_the_models_parameters
from lightning_sched.engine.values import numbered
from lightning_sched.optim.flat import real_shapes
from lightning_sched.optim.state_matching import ANY_ADAM, rule_of


def group_table(controllers: Mapping[int, Controller]) -> str:
    """`controllers` are keyed by their optimizer's index."""
    rows = [("group", "optimizer", "parameters", "follows", "first rate", "decay")]
    for index, controller in controllers.items():
        optimizer = controller.optimizer
        groups = with_the_models_parameters(optimizer, optimizer.param_groups)
        for group, plan, rate in zip(groups, controller.plan.groups, controller.values.groups):
            schedule = "own schedule" if plan.schedule else "schedule"
            rows.append(
                (
                    plan.name,
                    numbered(_kind_of(optimizer, group), index),
                    f"{sum(map(_size, group['params'], real_shapes(group['params']))):,}",
                    schedule if plan.ratio == 1 else f"{schedule} x {plan.ratio:.4g}",
                    f"{rate:.4g}",
                    f"{float(group.get('weight_decay') or 0):g}",
                )
            )
    return f"Parameter groups:\n{as_table(rows)}"  # the title takes a logger's prefix, so the columns stay aligned


def _kind_of(optimizer: Optimizer, group: Mapping[str, Any]) -> str:
    rule, name = rule_of(group), type(optimizer).__name__
    return name.lower() if rule == ANY_ADAM else rule or name


def _size(tensor: Tensor, real_shape: tuple[int, ...] | None) -> int:
    return tensor.numel() if real_shape is None else math.prod(real_shape)
