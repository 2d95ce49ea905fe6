"""Resumes a `Scheduler`, whether its optimizer's state is loaded before its own or after."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from lightning_sched.config.errors import ConfigError, within
from lightning_sched.config.readers import read_count
from lightning_sched.engine import loading
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.groups import Snapshot, parameter_names
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizers import is_wrapper, live_rates, takes_hooks
from lightning_sched.engine.options import Options
from lightning_sched.engine.plateau import PlateauProgress
from lightning_sched.engine.resume import ResumePoint
from lightning_sched.engine.state import FORMAT, OptimizerState, State, read_state, write_state
from lightning_sched.optim import keys
from lightning_sched.optim.optimizer import BurnOptimizer
from lightning_sched.optim.state_matching import match_state


def saved_form(controller: Controller) -> dict[str, Any]:
    """The keys are fixed, since `torch.distributed.checkpoint` loads only those that a fresh state has too."""
    state = write_state(State([controller.state()], controller.plateau))
    return {"format": FORMAT, "last_epoch": controller.step, "state": json.dumps(state)}


class Loader:
    """Remembers what has been loaded since the last update."""

    def __init__(self, controller: Controller, snapshot: Snapshot, options: Options, messages: Messages) -> None:
        self._controller, self._snapshot, self._options, self._messages = controller, snapshot, options, messages
        self.is_pending = True  # `finish` is due
        self._has_resumed = False
        self._point: ResumePoint | None = None
        self._loaded_rates: Sequence[float] | None = None  # the optimizer's, before we wrote over them
        self._announced: list[str] = []

    def attach(self) -> None:
        optimizer = self._controller.optimizer
        if takes_hooks(optimizer):
            optimizer.register_load_state_dict_post_hook(self._after_optimizer_load)
            if not isinstance(optimizer, BurnOptimizer):  # which does this itself
                optimizer.register_load_state_dict_pre_hook(_match_by_name)

    def load(self, state_dict: Mapping[str, Any], step: int | None) -> None:
        if step is None and "last_epoch" not in state_dict:
            raise ConfigError("this scheduler's state has no last_epoch; pass the number of updates made as step=")
        with within("last_epoch" if step is None else "step"):
            position = read_count(state_dict["last_epoch"] if step is None else step)
        rates = self._loaded_rates or live_rates(self._controller.optimizer)
        if "format" in state_dict and "state" in state_dict:
            saved, plateau = _read(state_dict)
            point = ResumePoint(position, self._fitted(saved), plateau, rates)
        else:
            last_rates = [float(rate) for rate in state_dict.get("_last_lr", ())]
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
        self._controller.write()
        self._point, self._has_resumed, self.is_pending = point, True, True
        if not set(lines) <= set(self._announced):
            self._messages.announce("\n  ".join([f"Scheduler resumes at step {point.step}:", *lines]))
            self._announced = lines

    def _after_optimizer_load(self, optimizer: Optimizer) -> None:
        controller, point = self._controller, self._point
        if controller.use.is_superseded:
            return
        # Accelerate's `prepare` loads the optimizer's own state back into it, which is no checkpoint.
        if not controller.is_intact():
            self._loaded_rates, self.is_pending = live_rates(optimizer), True
        if point and not point.saved:  # only now can the settings of that run be compared
            self._resume(replace(point, loaded_rates=self._loaded_rates or point.loaded_rates))
        elif point:
            controller.restore_settings()
        controller.write()

    def _fitted(self, saved: OptimizerState) -> OptimizerState:
        """The saved state, once it is known that the optimizer's own state reaches the right parameters."""
        optimizer = self._controller.optimizer
        loading.refuse_another_type(optimizer, saved)
        saved = _renamed_by_position(saved, parameter_names(self._snapshot.module, optimizer.param_groups))
        if self._options.on_resume == "checkpoint":
            loading.refuse_other_groups(self._snapshot, saved, 'on_resume="checkpoint"')
        if is_wrapper(optimizer) or not all(map(keys.stored_names, self._snapshot.groups)):
            loading.refuse_other_groups(self._snapshot, saved, "an optimizer whose groups do not name them")
        return saved


def _read(state_dict: Mapping[str, Any]) -> tuple[OptimizerState, PlateauProgress | None]:
    read_state({"format": state_dict["format"]})  # a newer format need not be JSON
    try:
        state = read_state(json.loads(state_dict["state"]))
        (saved,) = filter(None, state.optimizers)
    except (AttributeError, TypeError, ValueError):
        raise ConfigError("the saved Scheduler is damaged, or needs a newer release of lightning_sched") from None
    return saved, state.plateau


def _match_by_name(optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
    return match_state(loaded, optimizer.param_groups)


def _renamed_by_position(saved: OptimizerState, names: Sequence[Sequence[str]]) -> OptimizerState:
    """Names change with a wrapper such as DDP, or with `module=`. torch then pairs by position, and so do we."""
    groups = saved.plan.groups
    old, new = set().union(*(group.parameters for group in groups)), set().union(*names)
    if old == new or [len(group.parameters) for group in groups] != list(map(len, names)):
        return saved
    renamed = [replace(group, parameters=parameters) for group, parameters in zip(groups, names)]
    return replace(saved, plan=replace(saved.plan, groups=renamed))
