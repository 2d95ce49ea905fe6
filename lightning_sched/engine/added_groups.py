"""Parameter groups that join an optimizer mid-run, as an unfrozen backbone does."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.groups import Group, Snapshot, parameter_names, plain_settings, plan_group, rate_sets_ratio
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizer_checks import check_group_keys
from lightning_sched.engine.plan import Plan
from lightning_sched.engine.planner import peak_rates
from lightning_sched.engine.state import OptimizerState, State
from lightning_sched.optim import keys
from lightning_sched.schedules.clocks import UPDATES, Position

_TOLERANCE = 0.01


def with_added_groups(
    plan: Plan, snapshot: Snapshot, position: Position, main_rate: float, saved: OptimizerState | None = None
) -> Plan:
    """Add the optimizer's groups that the plan lacks: as they were `saved`, or at their ratio to `main_rate`."""
    groups = snapshot.optimizer.param_groups
    if len(groups) < len(plan.groups):
        raise ConfigError("a parameter group was removed from the optimizer mid-run; freeze its parameters instead")
    names = parameter_names(snapshot.module, groups)
    known = {group.parameters: group for group in saved.plan.groups if group.added} if saved else {}
    if missing := set().union(*known).difference(*names):
        raise ConfigError(
            f"the checkpoint's optimizer gained a group mid-run, with {min(missing)!r}, which this one lacks; add "
            "that group before the checkpoint is loaded"
        )
    for index in range(len(plan.groups), len(groups)):
        old = known.get(names[index])
        ratio = old.ratio if old else _ratio(groups[index], snapshot, position[UPDATES], main_rate)
        group = replace(plan_group(groups[index], names[index], ratio, plan.groups), added=True)
        if old and saved:
            # What the group had inherited from the optimizer follows the defaults as they are now.
            defaults = plain_settings(snapshot.defaults)
            inherited = {key: defaults[key] for key in defaults if old.settings.get(key) == saved.defaults.get(key)}
            group = replace(group, settings={**old.settings, **inherited})
        plan = plan.with_group(index, group, position)
    return plan


def _ratio(group: Group, snapshot: Snapshot, step: int, main_rate: float) -> float:
    if not rate_sets_ratio(group) or _inherits_its_rate(group, snapshot):
        return 1.0
    if not main_rate > 0:
        problem = f"a group was added at step {step}, while the rate is 0, so its ratio is unknown"
        raise ConfigError(f"{problem}; give the group an lr_scale key")
    return float(group["lr"]) / main_rate


def _inherits_its_rate(group: Group, snapshot: Snapshot) -> bool:
    """Whether the group's rate equals the optimizer's default. We then assume that it was given none."""
    inner_defaults = [getattr(each, "defaults", {}).get("lr") for each in snapshot.inner.reached]
    defaults = [snapshot.default_rate, snapshot.defaults.get("lr"), *inner_defaults]  # a tensor has changed since
    rate, first_rate = float(group["lr"]), float(snapshot.optimizer.param_groups[0]["lr"])
    if snapshot.unfreezing_ratio and math.isclose(rate, first_rate * snapshot.unfreezing_ratio):
        return False
    return math.isnan(rate) or any(default is not None and float(default) == rate for default in defaults)


def report_added_group(
    plan: Plan, index: int, live: Group, position: Position, plateau_scale: float, messages: Messages
) -> None:
    """Announce the new group's rates. Warn if its rate looks meant as a peak, and not as a ratio."""
    check_group_keys(live, messages)
    group, rates = plan.groups[index], plan.rates_at(position, plateau_scale)
    rate, peak = rates.groups[index], peak_rates(plan, position, plateau_scale)[index]
    follows = "its own schedule" if group.schedule else "the schedule"
    is_inherited = rate_sets_ratio(live) and group.ratio == 1 and float(live["lr"]) != rates.main
    why = ", since its rate is the optimizer's default" if is_inherited else ""
    messages.announce(
        f"Group {group.name} was added at step {position[UPDATES]}, and follows {follows} at a ratio of "
        f"{group.ratio:.4g}{why}. Its rate is {rate:.4g} now, and peaks at {peak:.4g}."
    )
    if rate_sets_ratio(live) and group.ratio > 1 + _TOLERANCE and peak > rate * (1 + _TOLERANCE):
        messages.warn(
            f"Group {group.name} was added with a rate of {rate:.4g} while the schedule's is {rates.main:.4g}. It "
            f"keeps that ratio, {group.ratio:.4g}, and so will reach {peak:.4g}. To peak at {rate:.4g}, set "
            f'optimizer.param_groups[{index}]["lr_scale"] = {group.ratio * rate / peak:.4g}.'
        )


def add_saved_groups(optimizer: Optimizer, module: Module, saved: OptimizerState, loaded: Mapping[str, Any]) -> None:
    """Give the optimizer the groups that the checkpoint's run had added, so that their state can be loaded."""
    tensors = {keys.readable_name(name): tensor for name, tensor in module.named_parameters()}
    held = set().union(*parameter_names(module, optimizer.param_groups))
    for group, settings in zip(saved.plan.groups, loaded["param_groups"]):
        if group.added and held.isdisjoint(group.parameters) and tensors.keys() >= set(group.parameters):
            optimizer.add_param_group({**settings, "params": [tensors[name] for name in group.parameters]})


def unfrozen_parameters(plan: Plan, optimizer: Optimizer) -> list[str]:
    added = [(group, live) for group, live in zip(plan.groups, optimizer.param_groups) if group.added]
    return [name for group, live in added for name, p in zip(group.parameters, live["params"]) if p.requires_grad]


def without_added_groups(state: State) -> State:
    def constructed(saved: OptimizerState) -> OptimizerState:
        return replace(saved, plan=replace(saved.plan, groups=[each for each in saved.plan.groups if not each.added]))

    return replace(state, optimizers=[saved and constructed(saved) for saved in state.optimizers])
