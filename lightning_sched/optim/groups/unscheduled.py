"""Without one of our schedulers, the first updates must show that something applies the groups' ratios, and once."""

import functools
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.integrations import Group
from lightning_sched.optim import keys

_MOST_TRIALS = 4  # a program may try its loop out before it constructs a scheduler
_USE_OURS = "Use ScheduleCallback, or construct Scheduler before the first update"

scheduled: WeakSet[Optimizer] = WeakSet()  # by one of ours
_settled: WeakSet[Optimizer] = WeakSet()
_wrong_updates: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()


def watch(groups: Iterable[Mapping[str, Any]]) -> None:
    """Call it for new groups. Their optimizer is not known until it steps, so all share one hook."""
    if any(group.keys() & {keys.LR_SCALE, keys.SCHEDULE, keys.HYPERPARAMETERS} for group in groups):
        _register()


@functools.cache
def _register() -> None:
    register_optimizer_step_post_hook(_after_any_step)


def _after_any_step(optimizer: Optimizer, *_: Any) -> None:
    if is_dynamo_compiling() or optimizer in _settled:
        return
    groups = [group for group in optimizer.param_groups if keys.PARAMETER_NAMES in group]
    if not groups or _is_ours(optimizer):
        _settled.add(optimizer)
    elif any(group["lr"] for group in groups):  # a warmup may start at 0
        if not (problem := _problem_with(groups, optimizer)):
            _settled.add(optimizer)
        elif _has_gradients(groups):  # or else it only previews the rates, or creates its state
            _wrong_updates[optimizer] = _wrong_updates.get(optimizer, 0) + 1
            if _wrong_updates[optimizer] > _MOST_TRIALS:
                raise ConfigError(printable(problem))


def _is_ours(optimizer: Optimizer) -> bool:
    """It may be hidden inside a scheduled wrapper, which then has the same parameters."""
    held = {id(each) for other in scheduled for group in other.param_groups for each in group["params"]}
    return any(id(each) in held for group in optimizer.param_groups for each in group["params"])


def _has_gradients(groups: Sequence[Group]) -> bool:
    gradients = (each.grad for group in groups for each in group["params"] if each.grad is not None)
    return any(each.is_sparse or integrations.local_part(each).any() for each in gradients)


def _problem_with(groups: Sequence[Group], optimizer: Optimizer) -> str | None:
    default, following = optimizer.defaults.get("lr"), [group for group in groups if keys.PEAK not in group]
    # timm's schedulers multiply by `lr_scale`. They mark the groups as torch's do, but do not patch `step`.
    is_marked = "initial_lr" in groups[0] and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    is_under_timm = is_marked and "timm.scheduler" in sys.modules
    for group in groups:
        name, scale = group.get(keys.NAME), _scale(group)
        if group.keys() & {keys.SCHEDULE, keys.HYPERPARAMETERS}:
            return f"group {name} has a schedule of its own, and nothing follows it. {_USE_OURS}"
        if scale == 1:
            continue
        others = [each for each in following if _scale(each) != scale]
        bases = [float(default or 0), *(float(_base(each)) / _scale(each) for each in others if _scale(each))]
        is_in_its_base = keys.PEAK in group or any(math.isclose(_base(group), each * scale) for each in bases)
        if is_in_its_base and is_under_timm and scale:
            problem = f"the rate of group {name} holds its lr_scale, and timm's scheduler applies that again"
            return f"{problem}. Use one of our schedulers, or remove the key lr_scale from the groups"
        is_unscaled = any(each["lr"] == group["lr"] for each in others) if others else _base(group) is default
        if is_unscaled and not (is_in_its_base or is_under_timm):
            problem = f"group {name} is to get {scale:.4g} times the rate, and nothing applies that lr_scale"
            return f"{problem}. {_USE_OURS}. Or pass lr= to param_groups, and keep the groups' rates in that ratio"
    return None


def _scale(group: Group) -> float:
    return float(group.get(keys.LR_SCALE, 1))


def _base(group: Group) -> Any:
    """The rate that another library's scheduler starts from, or else the group's own."""
    return group.get("initial_lr", group["lr"])
