"""Reads an optimizer's groups: their names, their settings and the ratios of their rates."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_sched.callback.rates import GroupPlan
from lightning_sched.config.errors import ConfigError, printable, within
from lightning_sched.config.readers import is_list, read_non_negative
from lightning_sched.optim import keys
from lightning_sched.optim.assignment import unique_name
from lightning_sched.schedules.plan import Plan

Group = dict[str, Any]

_RATES_LEFT = "_lightning_sched_rates"


def parameter_names(module: Module, groups: Sequence[Group]) -> list[list[str]]:
    """A tensor outside the module is named by its order among such tensors."""
    names = {id(tensor): keys.readable_name(name) for name, tensor in module.named_parameters()}
    known = len(names)
    return [[names.setdefault(id(p), f"<tensor {len(names) - known}>") for p in group["params"]] for group in groups]


def plain(value: Any) -> Any:
    """A setting in built-in types. What has no such form is known only by its type."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    if isinstance(value, bool | None):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if is_list(value):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, str) else f"<{type(value).__name__}>"


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "lr", *keys.IDENTITY)}


def plain_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: plain(value) for key, value in settings_of(group).items()}


def describe(group: Group, names: list[str], main: Plan, before: Sequence[GroupPlan], ratio: float) -> GroupPlan:
    """`ratio` is the one that the group's rate implies. An `lr_scale` or a schedule of its own overrules it."""
    name = unique_name(printable(str(group.get(keys.NAME, f"group{len(before)}"))), [each.name for each in before])
    schedule = keys.schedule_of(group)
    with within(f"group {name}", keys.LR_SCALE):
        ratio = read_non_negative(group.get(keys.LR_SCALE, 1.0 if schedule else ratio))
    own = replace(main, schedule=schedule, key=f"groups.{name}.schedule") if schedule else None
    return GroupPlan(name, names, plain_settings(group), ratio, own)


def follows_its_rate(group: Group) -> bool:
    return keys.LR_SCALE not in group and keys.SCHEDULE not in group


class Blueprint:
    """An optimizer's groups as they were constructed, before a checkpoint or a schedule wrote to them."""

    def __init__(self, optimizer: Optimizer, module: Module) -> None:
        if not optimizer.param_groups or any(group.get("lr") is None for group in optimizer.param_groups):
            raise ConfigError("configure_optimizers must return an optimizer that has a rate, lr, in each group")
        self.groups = [dict(group) for group in optimizer.param_groups]
        self.names = parameter_names(module, self.groups)
        self.rates = [float(group["lr"]) for group in self.groups]
        left, constructed = vars(optimizer).get(_RATES_LEFT, (None, None))
        if left == self.rates and len(constructed) == len(left):
            self.rates = constructed
        self.defaults = dict(getattr(optimizer, "defaults", {}))
        self._default_rate = float(self.defaults.get("lr", math.nan))

    @property
    def top_rate(self) -> float:
        """The optimizer's own rate, at which a group would run at the schedule."""
        own = [rate for group, rate in zip(self.groups, self.rates) if follows_its_rate(group)]
        return max(own, default=self._default_rate)

    def leave_note(self, optimizer: Optimizer) -> None:
        """A module may use one optimizer for several fits. The next must not take our last rates for its own."""
        vars(optimizer)[_RATES_LEFT] = ([float(group["lr"]) for group in optimizer.param_groups], self.rates)

    def plan_groups(self, main: Plan) -> list[GroupPlan]:
        plans: list[GroupPlan] = []
        top = self.top_rate
        for group, names, rate in zip(self.groups, self.names, self.rates):
            plans.append(describe(group, names, main, plans, rate / top if top > 0 else 1.0))
        return plans
