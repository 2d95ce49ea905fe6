"""Reads an optimizer's parameter groups: their names, their settings and the ratios of their rates."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_sched.config.errors import within
from lightning_sched.config.phrases import printable
from lightning_sched.config.readers import is_list, read_non_negative
from lightning_sched.engine.inner import InnerOptimizers
from lightning_sched.engine.optimizers import with_the_models_parameters
from lightning_sched.engine.plan import GroupPlan
from lightning_sched.engine.reuse import Claim, constructed_groups, constructed_rates
from lightning_sched.optim import keys
from lightning_sched.optim.assignment import unique_name

Group = dict[str, Any]


@dataclass(frozen=True)
class Snapshot:
    """An optimizer's groups as they were constructed, before a checkpoint or a schedule wrote to them."""

    optimizer: Optimizer
    module: Module | None
    groups: Sequence[Group]
    names: Sequence[tuple[str, ...]]
    defaults: Mapping[str, Any]
    default_rate: float
    rates: Sequence[float]
    inner: InnerOptimizers
    found_rate: float | None = None  # what a learning-rate finder has picked
    unfreezing_ratio: float | None = None  # to the first group's rate, at which a finetuning callback adds groups

    @classmethod
    def take(cls, optimizer: Optimizer, module: Module | None) -> "Snapshot":
        groups, inner = constructed_groups(optimizer), InnerOptimizers(optimizer)
        holders = [*inner.with_the_same_groups, optimizer]
        defaults = {key: value for each in holders for key, value in getattr(each, "defaults", {}).items()}
        default_rate = math.nan if defaults.get("lr") is None else float(defaults["lr"])
        names = parameter_names(module, with_the_models_parameters(optimizer, groups))
        return cls(optimizer, module, groups, names, defaults, default_rate, constructed_rates(optimizer), inner)

    @property
    def top_rate(self) -> float:
        """The rate that has the ratio 1: a group that was constructed with it follows the schedule unscaled."""
        rates = [rate for group, rate in zip(self.groups, self.rates) if rate_sets_ratio(group)]
        return max(rates, default=self.default_rate)

    @property
    def own_rate(self) -> float:
        """The rate that a schedule multiplies under `relative=True`."""
        return self.top_rate if self.found_rate is None else self.found_rate

    def with_live_scales(self) -> "Snapshot":
        """Return a snapshot that includes each `lr_scale` that was set after construction."""
        scales = [
            {keys.LR_SCALE: live[keys.LR_SCALE]} if keys.LR_SCALE in live else {}
            for live in self.optimizer.param_groups
        ]
        return replace(self, groups=[group | scale for group, scale in zip(self.groups, scales)])

    def new_claim(self) -> Claim:
        return Claim(
            [{k: v for k, v in group.items() if k not in ("params", "lr")} for group in self.groups], self.rates
        )

    def plan_groups(self) -> list[GroupPlan]:
        plans: list[GroupPlan] = []
        top_rate = self.top_rate
        for group, names, rate in zip(self.groups, self.names, self.rates):
            plans.append(plan_group(group, names, rate / top_rate if top_rate > 0 else 1.0, plans))
        return plans


def rate_sets_ratio(group: Group) -> bool:
    """Whether the group's rate decides its ratio. It does not if the group has an `lr_scale` or its own schedule."""
    return keys.LR_SCALE not in group and keys.SCHEDULE not in group


def plan_group(group: Group, names: Sequence[str], ratio: float, earlier: Sequence[GroupPlan]) -> GroupPlan:
    """Make the plan for one group. `ratio` is the ratio that the group's rate implies."""
    name = unique_name(printable(str(group.get(keys.NAME, f"group{len(earlier)}"))), [each.name for each in earlier])
    schedule = keys.schedule_of(group)
    with within(f"group {name}", keys.LR_SCALE):
        ratio = read_non_negative(group.get(keys.LR_SCALE, 1.0 if schedule else ratio))
    scheduled = keys.hyperparameters_of(group)
    return GroupPlan(name, tuple(names), plain_settings(group), ratio, schedule, hyperparameters=scheduled)


def parameter_names(module: Module | None, groups: Sequence[Group]) -> list[tuple[str, ...]]:
    """The module's names, or without one those that the groups store. Other tensors are numbered in order."""
    if module is None:
        named = [pair for group in groups for pair in zip(keys.stored_names(group), group["params"])]
    else:
        named = list(module.named_parameters())
    names = {id(tensor): keys.readable_name(name) for name, tensor in named}
    known = len(names)
    return [tuple(names.setdefault(id(p), f"<tensor {len(names) - known}>") for p in each["params"]) for each in groups]


def plain_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _plain(value) for key, value in group.items() if key not in ("params", "lr", *keys.IDENTITY)}


def _plain(value: Any) -> Any:
    """Convert a setting to built-in types. A value that cannot be converted is represented by its type."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    if isinstance(value, bool | None):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if is_list(value):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, str) else f"<{type(value).__name__}>"
