"""Resumes a `Scheduler`, whether its optimizer's state is loaded before its own or after."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_sched.config.errors import ConfigError, shown, within
from lightning_sched.config.readers import read_count
from lightning_sched.engine import loading
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.groups import Snapshot, parameter_names, plain_settings
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizers import is_wrapper, live_rates, takes_hooks
from lightning_sched.engine.options import Options
from lightning_sched.engine.plateau import PlateauProgress, scale_of
from lightning_sched.engine.resume import ResumePoint
from lightning_sched.engine.state import FORMAT, OptimizerState, State, check_format, read_state, write_state
from lightning_sched.optim import keys
from lightning_sched.optim.optimizer import BurnOptimizer
from lightning_sched.optim.state_matching import match_state


def saved_form(controller: Controller) -> dict[str, Any]:
    """The keys are fixed, since `torch.distributed.checkpoint` loads only those that a fresh state has too."""
    state = write_state(State([controller.state()], controller.plateau))
    return {"format": FORMAT, "last_epoch": controller.step, "state": json.dumps(state)}


def write_ahead(controller: Controller) -> None:
    """Write the coming update's values. A function need not have any once the run is finished."""
    try:
        controller.write()
    except (ConfigError, IndexError):
        if not controller.is_finished:
            raise


class Loader:
    """Remembers what has been loaded since the last update."""

    def __init__(self, controller: Controller, snapshot: Snapshot, options: Options, messages: Messages) -> None:
        self._controller, self._snapshot, self._options, self._messages = controller, snapshot, options, messages
        self.is_pending = True  # `finish` is due
        self._has_resumed = False
        self._point: ResumePoint | None = None
        self._loaded_rates: Sequence[float] | None = None  # the optimizer's, before we wrote over them
        self._gains_state = False  # the optimizer's load that is under way gives it its first state
        self._announced: list[str] = []

    def attach(self) -> list[RemovableHandle]:
        optimizer = self._controller.optimizer
        if not takes_hooks(optimizer):
            return []
        before = optimizer.register_load_state_dict_pre_hook(self._before_optimizer_load)
        return [before, optimizer.register_load_state_dict_post_hook(self._after_optimizer_load)]

    def load(self, state_dict: Mapping[str, Any], step: int | None) -> None:
        if not isinstance(state_dict, Mapping) or (step is None and "last_epoch" not in state_dict):
            raise ConfigError(
                f"expected a scheduler's state, and {shown(state_dict)} has no last_epoch. For a scheduler that saves "
                "none, such as timm's, pass the number of updates made as step="
            )
        with within("last_epoch" if step is None else "step"):
            position = read_count(state_dict["last_epoch"] if step is None else step)
        controller = self._controller
        rates = self._loaded_rates or live_rates(controller.optimizer)
        if not state_dict:  # this very run skips ahead
            point = ResumePoint(position, controller.state(), controller.plateau, rates)
        elif "format" in state_dict and "state" in state_dict:
            saved, plateau = _read(state_dict)
            point = ResumePoint(position, self._fitted(saved), plateau, rates)
            if _was_loaded_before_construction(self._snapshot, saved, plateau):
                raise ConfigError(
                    "the optimizer's state was loaded before Scheduler was constructed, which hides the rates and "
                    "settings that it was configured with; construct Scheduler first, and then load both"
                )
        else:
            last_rates = [float(rate) for rate in state_dict.get("_last_lr") or ()]
            counted = "whose last_epoch is read as updates (pass step= if it counted epochs)"
            origin = f"another scheduler, {counted}" if step is None else "another scheduler"
            point = ResumePoint(position, None, None, last_rates if len(last_rates) == len(rates) else rates, origin)
        self._announced = []
        self._resume(point)

    def finish(self) -> None:
        """Call it before the first update after a load, or after construction."""
        if self._options.cooldown_from_checkpoint and not self._has_resumed:
            problem = "there is no checkpoint to cool down from; call load_state_dict before the first update"
            raise ConfigError(problem, "cooldown_from_checkpoint")
        if self._point and is_wrapper(self._controller.optimizer):  # it may load without our hook, or after it
            self._controller.restore_settings()
            self._controller.write()
        if self._loaded_rates and not self._point:
            self._messages.announce(
                "The optimizer's state was loaded and the Scheduler's was not, so the schedule is at step "
                f"{self._controller.step}. To resume it, save and load scheduler.state_dict() too."
            )
        self.is_pending, self._point, self._loaded_rates = False, None, None

    def _resume(self, point: ResumePoint) -> None:
        lines = self._controller.resume(point)
        write_ahead(self._controller)
        self._point, self._has_resumed, self.is_pending = point, True, True
        if not set(lines) <= set(self._announced):
            self._messages.announce("\n  ".join([f"Scheduler resumes at step {point.step}:", *lines]))
            self._announced = lines

    def _before_optimizer_load(self, optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any] | None:
        self._gains_state = bool(loaded.get("state")) and not optimizer.state
        if isinstance(optimizer, BurnOptimizer):  # which matches its state by itself
            return None
        old, new = (list(map(keys.stored_names, groups)) for groups in (loaded["param_groups"], optimizer.param_groups))
        return match_state(loaded, optimizer.param_groups, (new, new) if _are_renamed(old, new) else None)

    def _after_optimizer_load(self, optimizer: Optimizer) -> None:
        controller, point = self._controller, self._point
        # Accelerate's `prepare` loads the optimizer's own state back into it, which is no checkpoint.
        if self._gains_state or not controller.is_intact():
            self._loaded_rates, self.is_pending = live_rates(optimizer), True
        if point and not point.saved:  # only now can the settings of that run be compared
            self._resume(replace(point, loaded_rates=self._loaded_rates or point.loaded_rates))
        elif point:
            controller.restore_settings()
        write_ahead(controller)

    def _fitted(self, saved: OptimizerState) -> OptimizerState:
        """The saved state, once it is known that the optimizer's own state reaches the right parameters."""
        optimizer, groups = self._controller.optimizer, saved.plan.groups
        loading.refuse_another_type(optimizer, saved)
        added = parameter_names(self._snapshot.module, optimizer.param_groups)[len(self._snapshot.names) :]
        names = [*self._snapshot.names, *added]
        if _are_renamed([group.parameters for group in groups], names):
            renamed = [replace(group, parameters=parameters) for group, parameters in zip(groups, names)]
            saved = replace(saved, plan=replace(saved.plan, groups=renamed))
        if self._options.on_resume == "checkpoint":
            loading.refuse_other_groups(self._snapshot, saved, 'on_resume="checkpoint"')
        if is_wrapper(optimizer) or not all(map(keys.stored_names, self._snapshot.groups)):
            loading.refuse_other_groups(self._snapshot, saved, "an optimizer whose groups do not name them")
        return saved


def _read(state_dict: Mapping[str, Any]) -> tuple[OptimizerState, PlateauProgress | None]:
    check_format(state_dict["format"])
    try:
        state = read_state(json.loads(state_dict["state"]))
        (saved,) = filter(None, state.optimizers)
    except (AttributeError, TypeError, ValueError):
        raise ConfigError("the saved Scheduler is damaged, or needs a newer release of lightning_sched") from None
    return saved, state.plateau


def _are_renamed(old: Sequence[Sequence[str]], new: Sequence[Sequence[str]]) -> bool:
    """Names change with a wrapper such as DDP, or with `module=`. torch then pairs by position, and so do we."""
    return list(map(len, old)) == list(map(len, new)) and set().union(*old) != set().union(*new)


def _was_loaded_before_construction(snapshot: Snapshot, saved: OptimizerState, plateau: PlateauProgress | None) -> bool:
    """Whether the snapshot holds the checkpoint's rates, and that would change the run."""
    try:
        rates = saved.plan.rates_at(saved.step, scale_of(plateau)).groups
    except ConfigError:
        return False
    if not all(math.isclose(ours, theirs, rel_tol=1e-6) for ours, theirs in zip(snapshot.rates, rates)):
        return False
    # A load leaves the optimizer's defaults alone, so they still show what was configured.
    configured = [plain_settings(group) for group in snapshot.groups]
    for key, value in plain_settings(snapshot.defaults).items():
        if saved.defaults.get(key, value) != value and all(group.get(key) != value for group in configured):
            return True
    loses_base_rate = saved.plan.base_rate not in (1.0, snapshot.own_rate)
    loses_ratios = len(rates) > 1 and not any(rates)
    return snapshot.default_rate not in snapshot.rates and (loses_base_rate or loses_ratios)
