"""Without one of our schedulers, an early update must show that something applies the groups' ratios, and only once."""

import gc
import math
import sys
import traceback
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.integrations import Group
from lightning_sched.optim import keys
from lightning_sched.optim.lookout import Lookout
from lightning_sched.optim.state_matching import has_torchs_scheduler, updates_made

_CHECKED_UPDATE = 5  # a program may try its loop out before it constructs a scheduler
_SCHEDULES = {keys.SCHEDULE, keys.HYPERPARAMETERS}
_USE_OURS = "Use ScheduleCallback, or construct Scheduler before the first update"


class Watch:
    """Waits for the optimizers of the groups that our rules have made. They are not known until they step."""

    def __init__(self) -> None:
        self.waiting: set[int] = set()  # ids, since a weak reference would keep torch from swapping a tensor
        self.scheduled: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()  # by us. True if it may wrap others
        self._updates: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # of those that are yet to be checked
        self._lookout: Lookout | None = None

    def add(self, groups: Sequence[Group]) -> None:
        self.waiting |= {id(group["params"][0]) for group in filter(_is_ruled, groups)}
        if self.waiting and not self._lookout:
            self._lookout = Lookout(self._note)

    def drop(self, groups: Sequence[Group]) -> None:
        self.waiting -= keys.ids_in(groups)
        if self._lookout and not self.waiting:
            self._lookout.stop()
            self._lookout = None

    def _note(self, optimizer: Optimizer) -> list[Any]:
        if self.waiting & keys.ids_in(group for group in optimizer.param_groups if _is_ruled(group)):
            # A resumed run was checked at its start, and its rates may all have reached one floor since.
            self._updates[optimizer] = _CHECKED_UPDATE if updates_made(optimizer) else 0
            optimizer.register_step_post_hook(self._after_step)
        return []

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if is_dynamo_compiling() or optimizer not in self._updates:
            return
        groups = optimizer.param_groups
        if self._updates[optimizer] < _CHECKED_UPDATE and not self._is_ours(optimizer):
            self._updates[optimizer] += _moves_weights(groups)
            if self._updates[optimizer] < _CHECKED_UPDATE:
                return
            if (problem := _problem_with(optimizer)) and not _is_a_finders_trial():
                self._updates[optimizer] -= 1  # so that a loop cannot catch the error and go on
                raise ConfigError(printable(problem))
        del self._updates[optimizer]
        self.drop(groups)

    def _is_ours(self, optimizer: Optimizer) -> bool:
        """It may be hidden inside a scheduled wrapper, which then has its parameters."""
        wrappers = (keys.ids_in(each.param_groups) for each, may_wrap in self.scheduled.items() if may_wrap)
        return optimizer in self.scheduled or any(keys.ids_in(optimizer.param_groups) <= each for each in wrappers)


watch = Watch()


def _is_ruled(group: Group) -> bool:
    return keys.NAME in group and (keys.LR_SCALE in group or not _SCHEDULES.isdisjoint(group))


def _moves_weights(groups: Sequence[Group]) -> bool:
    """A warmup may start at 0, and a step without gradients only previews the rates, or creates the state."""
    gradients = (each.grad for group in groups if group["lr"] for each in group["params"] if each.grad is not None)
    return any(each.is_sparse or integrations.local_part(each).any() for each in gradients)


def _problem_with(optimizer: Optimizer) -> str | None:
    groups, default = optimizer.param_groups, optimizer.defaults.get("lr")
    scaled = []  # the groups whose scheduler starts from a rate that holds their scale
    for group in filter(_is_ruled, groups):
        name, scale, base = group[keys.NAME], group.get(keys.LR_SCALE, 1), group.get("initial_lr", group["lr"])
        if not _SCHEDULES.isdisjoint(group):
            return f"group {name} has a schedule of its own, and nothing follows it. {_USE_OURS}"
        if scale == 1:
            continue
        others = [each for each in groups if each.get(keys.LR_SCALE, 1) != scale and keys.PEAK not in each]
        is_level = all(each.get(key) == group.get(key) for each in others for key in ("lr", "initial_lr"))
        # A group that was given no rate has the very object that is its optimizer's default.
        is_inherited = (base if has_torchs_scheduler(optimizer) else group["lr"]) is default
        if (is_level if others else is_inherited) and keys.PEAK not in group:
            problem = f"group {name} is to get {scale:.4g} times the rate, and nothing applies that lr_scale"
            return f"{problem}. {_USE_OURS}. If your own code applies it, remove that key from the groups"
        is_scaled = scale and math.isclose(base, group.get(keys.PEAK, default or 0) * scale)
        if is_scaled and "initial_lr" in group:
            scaled.append(group)
    if scaled and _is_under_timm(scaled[0]):
        problem = f"the rate of group {scaled[0][keys.NAME]} holds its lr_scale"
        fix = "Use one of our schedulers, or remove that key from the groups"
        return f"{problem}, and timm's scheduler applies that again. {fix}"
    return None


def _is_under_timm(group: Group) -> bool:
    """Its schedulers leave no sign of their own on the optimizer, so only a search finds one."""
    kind = getattr(sys.modules.get("timm.scheduler.scheduler"), "Scheduler", None)
    schedulers = [each for each in gc.get_objects() if issubclass(type(each), kind)] if kind else []
    return any(other is group for each in schedulers for other in each.optimizer.param_groups)


def _is_a_finders_trial() -> bool:
    """The finders of a rate and of a batch size undo their updates."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any("lr_finder" in name or "batch_size_scaling" in name for name in names)
