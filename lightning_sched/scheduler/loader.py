"""Resumes a `Scheduler`, whether its optimizer's state is loaded before its own or after."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_sched.config.errors import ConfigError, shown, within
from lightning_sched.config.readers import read_count
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.counts import position_at
from lightning_sched.engine.groups import Snapshot
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizers import live_rates, loads_in_its_own_way, takes_load_hooks
from lightning_sched.engine.options import Options
from lightning_sched.engine.plateau import scale_of
from lightning_sched.engine.resume import ResumePoint
from lightning_sched.optim import keys
from lightning_sched.optim.optimizer import BurnOptimizer
from lightning_sched.optim.state_matching import match_state
from lightning_sched.scheduler.saved import are_renamed, fit_to_optimizer, read_saved_form
from lightning_sched.schedules.clocks import Clock


def write_ahead(controller: Controller) -> None:
    """Write the next update's values. After the run's end a function may have no value, which is not an error."""
    try:
        if controller.plan.values:
            controller.set_attributes()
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
        self._initial_rates: list[Any] = []  # the `initial_lr` that a torch scheduler had left in the loaded groups
        self._gains_state = False  # the optimizer's load that is under way gives it its first state
        self._is_skipping = False  # whether `_point` is this run's own state at another step, and not a checkpoint
        self._has_seen_a_load = False
        self._was_trained = _has_made_updates([snapshot.optimizer, *snapshot.inner.reached][-1])
        self._announced: list[str] = []

    def attach(self) -> list[RemovableHandle]:
        optimizer = self._controller.optimizer
        if not takes_load_hooks(optimizer):
            return []
        before = optimizer.register_load_state_dict_pre_hook(self._before_optimizer_load)
        return [before, optimizer.register_load_state_dict_post_hook(self._after_optimizer_load)]

    def load(self, state_dict: Mapping[str, Any], step: int | None) -> Mapping[Clock, int]:
        """Return what the saved run had consumed since its last update."""
        if not isinstance(state_dict, Mapping) or (step is None and "last_epoch" not in state_dict):
            raise ConfigError(
                f"expected a scheduler's state, and {shown(state_dict)} has no last_epoch. For a scheduler that saves "
                "none, such as timm's, pass the number of updates made as step="
            )
        with within("last_epoch" if step is None else "step"):
            position = read_count(state_dict["last_epoch"] if step is None else step)
        controller = self._controller
        controller.inner.reconnect()
        rates = self._loaded_rates or live_rates(controller.optimizer)
        uncounted: Mapping[Clock, int] = {}
        is_skipping = not state_dict and not self._point and not self._loaded_rates
        if is_skipping:
            point = ResumePoint(position, controller.state(), controller.plateau, rates)
        elif not state_dict and self._point:
            point, is_skipping = replace(self._point, step=position), self._is_skipping
        elif "format" in state_dict and "state" in state_dict:
            saved, state = read_saved_form(state_dict)
            point = ResumePoint(position, fit_to_optimizer(saved, self._snapshot, self._options), state.plateau, rates)
            uncounted = state.uncounted
        else:
            last_rates = [float(rate) for rate in state_dict.get("_last_lr") or ()]
            counted = "whose last_epoch is read as updates (pass step= if it counted epochs)"
            origin = f"another scheduler, {counted}" if step is None else "another scheduler"
            point = ResumePoint(position, None, None, last_rates if len(last_rates) == len(rates) else rates, origin)
        # The counts say nothing of another step than the one at which they were saved.
        point = replace(point, consumed=point.saved.consumed if point.saved and point.saved.step == position else {})
        self._announced = []
        self._resume(point)
        self._is_skipping = is_skipping
        return uncounted

    def finish(self) -> None:
        """Call it before the first update after a load, or after construction."""
        if self._options.cooldown_from_checkpoint and not self._has_resumed:
            problem = "there is no checkpoint to cool down from; call load_state_dict before the first update"
            raise ConfigError(problem, "cooldown_from_checkpoint")
        is_wrapper = self._controller.inner.all or loads_in_its_own_way(self._controller.optimizer)
        if self._point and is_wrapper:  # it may load without our hook, or after it
            self._controller.restore_settings()
            self._write(self._point)
        if self._point and self._was_loaded_before_construction(self._point):
            self._messages.warn(
                "The optimizer's state was loaded before Scheduler was constructed, so the checkpoint's rates and "
                "settings are taken for the configured ones. Construct Scheduler first, and then load both."
            )
        if self._loaded_rates and not self._point and not (self._initial_rates and self._controller.step):
            self._messages.announce(
                "The optimizer's state was loaded and the Scheduler's was not, so the schedule is at step "
                f"{self._controller.step}. To resume it, save and load scheduler.state_dict() too."
            )
        self.is_pending, self._point, self._loaded_rates, self._initial_rates = False, None, None, []

    def _resume(self, point: ResumePoint) -> None:
        lines = self._controller.resume(point)
        self._write(point)
        self._point, self._has_resumed, self.is_pending = point, True, True
        if not set(lines) <= set(self._announced):
            self._messages.announce("\n  ".join([f"Scheduler resumes at step {point.step}:", *lines]))
            self._announced = lines

    def _before_optimizer_load(self, optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any] | None:
        self._gains_state = bool(loaded.get("state")) and not optimizer.state
        if isinstance(optimizer, BurnOptimizer):  # which matches its state by itself
            return None
        old, new = (list(map(keys.stored_names, groups)) for groups in (loaded["param_groups"], optimizer.param_groups))
        return match_state(loaded, optimizer.param_groups, (new, new) if are_renamed(old, new) else None)

    def _after_optimizer_load(self, optimizer: Optimizer) -> None:
        controller, point = self._controller, self._point
        self._has_seen_a_load = True
        # Accelerate's `prepare` loads the optimizer's own state back into it, which is no checkpoint.
        if self._gains_state or not controller.is_intact():
            self._loaded_rates, self.is_pending = live_rates(optimizer), True
            if point and self._is_skipping:  # there is a checkpoint after all
                point, self._is_skipping = ResumePoint(point.step, None, None, (), "another scheduler"), False
        self._initial_rates = [group["initial_lr"] for group in optimizer.param_groups if "initial_lr" in group]
        if point and not point.saved:  # only now can the settings of that run be compared
            self._resume(replace(point, loaded_rates=self._loaded_rates or point.loaded_rates))
        elif point:
            controller.restore_settings()
            self._write(point)
        elif not (self._initial_rates and controller.step):  # or else the loop may have changed over from us
            write_ahead(controller)

    def _write(self, point: ResumePoint) -> None:
        """Write our rates, unless the saved run had changed over to a torch scheduler, which goes on from its own."""
        write_ahead(self._controller)
        if not (point.saved and self._initial_rates):
            return
        groups = self._controller.optimizer.param_groups
        for group, initial_rate in zip(groups, self._initial_rates):
            group["initial_lr"] = initial_rate
        if self._loaded_rates and _are_saved(self._loaded_rates, point) is False:
            for group, rate in zip(groups, self._loaded_rates):
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def _was_loaded_before_construction(self, point: ResumePoint) -> bool:
        """Whether the optimizer was loaded before the Scheduler was constructed.

        For an optimizer without state, the only sign is that it has the checkpoint's rates and not its default.
        """
        if self._has_seen_a_load:
            return False
        rates = self._snapshot.rates
        has_saved_rates = self._snapshot.default_rate not in rates and bool(_are_saved(rates, point))
        return self._was_trained or (has_saved_rates and not self._is_skipping)


def _are_saved(rates: Sequence[float], point: ResumePoint) -> bool | None:
    """Whether the saved plan had written these rates, if that can be known."""
    if point.saved:
        with suppress(ConfigError):
            position = position_at(point.saved.step, point.saved.consumed)
            written = point.saved.plan.rates_at(position, scale_of(point.plateau)).groups
            return all(math.isclose(ours, theirs, rel_tol=1e-6) for ours, theirs in zip(rates, written))
    return None


def _has_made_updates(optimizer: Optimizer) -> bool:
    """Whether the optimizer's state shows an update. Adagrad has state from the start, with a step count of 0."""
    states = getattr(optimizer, "state", {}).values()
    return any(isinstance(state, Mapping) and state and state.get("step", 1) != 0 for state in states)
