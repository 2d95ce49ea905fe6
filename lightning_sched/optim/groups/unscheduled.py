"""Without one of our schedulers, the first updates must show that something applies the groups' ratios, and once."""

import math
import sys
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.integrations import Group
from lightning_sched.optim import keys
from lightning_sched.optim.lookout import Lookout

_MOST_TRIALS = 4  # a program may try its loop out before it constructs a scheduler
_USE_OURS = "Use ScheduleCallback, or construct Scheduler before the first update"
_RULED = {keys.LR_SCALE, keys.SCHEDULE, keys.HYPERPARAMETERS}

scheduled: WeakSet[Optimizer] = WeakSet()  # by one of ours
# By the id of one of their parameters. A weak reference would keep torch from swapping that tensor.
watches: dict[int, "_Watch"] = {}


def watch(groups: Sequence[Group]) -> None:
    """Call it for new groups."""
    if ruled := next(filter(_RULED.intersection, groups), None):
        watches[id(ruled["params"][0])] = _Watch(id(ruled["params"][0]))


class _Watch:
    """The optimizer of some groups is not known until it steps."""

    def __init__(self, key: int) -> None:
        self.lookout, self._key, self._wrong_updates = Lookout(self._note), key, 0

    def _note(self, optimizer: Optimizer) -> list[Any]:
        ruled = filter(_RULED.intersection, optimizer.param_groups)
        holds_them = any(id(each) == self._key for group in ruled for each in group["params"])
        return [optimizer.register_step_post_hook(self._after_step)] if holds_them else []

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if is_dynamo_compiling() or watches.get(self._key) is not self:
            return
        groups = [each for each in optimizer.param_groups if keys.PARAMETER_NAMES in each]
        is_unscheduled = groups and not _is_ours(optimizer)
        if is_unscheduled and not any(group["lr"] for group in groups):  # a warmup may start at 0
            return
        if not (problem := is_unscheduled and _problem_with(groups, optimizer)):
            watches.pop(self._key).lookout.stop()
        elif _has_gradients(groups):  # or else it only previews the rates, or creates its state
            self._wrong_updates += 1
            if self._wrong_updates > _MOST_TRIALS:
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
