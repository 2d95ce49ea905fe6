"""Saves a `Scheduler`, and resumes it whether its optimizer's state is loaded before its own or after."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, shown, within
from lightning_sched.config.readers import read_count
from lightning_sched.engine import loading
from lightning_sched.engine.engine import Engine
from lightning_sched.engine.groups import parameter_names
from lightning_sched.engine.optimizers import has_torch_scheduler, live_rates, loads_in_its_own_way, takes_load_hooks
from lightning_sched.optim import keys
from lightning_sched.optim.optimizer import BurnOptimizer
from lightning_sched.optim.state_matching import match_state
from lightning_sched.plan.plan import Plan
from lightning_sched.plan.planner import Lengths
from lightning_sched.plan.resume import ResumePoint
from lightning_sched.plan.state import (
    FORMAT,
    OptimizerState,
    Release,
    State,
    check_format,
    position_at,
    read_state,
    scale_of,
    write_state,
)
from lightning_sched.schedules.durations import TIME


def saved_form(engine: Engine) -> dict[str, Any]:
    """The keys are fixed, since `torch.distributed.checkpoint` loads only those that a fresh state has too."""
    return {"format": FORMAT, "last_epoch": engine.first.step, "state": json.dumps(write_state(engine.state()))}


def no_lengths(step: int, saved: OptimizerState | None) -> Lengths:
    """A loop tells us only those that the user passes."""
    return {}


class Loader:
    """Remembers what has been loaded since the last update."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._snapshot = engine, engine.first.snapshot
        self.is_pending = True  # `finish` is due
        self._state, self._point = State(), cast(ResumePoint | None, None)
        self._loaded: list[dict[str, Any]] = []  # the optimizer's groups, before we wrote over them
        self._has_resumed = self._has_seen_a_load = False
        self._is_skipping = False  # whether `_point` is this run's own state at another step, and not a checkpoint
        self._was_trained = _has_made_updates(self._snapshot.reached[-1])
        self._announced: set[str] = set()
        # Of the optimizer's load that is under way.
        self._gains_state = self._has_a_scheduler = False

    def attach(self) -> list[RemovableHandle]:
        optimizer = self._snapshot.optimizer
        if not takes_load_hooks(optimizer):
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
        self._snapshot.reconnect()
        rates, state = self._loaded_rates or live_rates(self._snapshot.optimizer), State()
        is_skipping = not state_dict and not self._point and not self._loaded
        if is_skipping:
            point = ResumePoint(position, self._engine.first.state(), self._engine.plateau, rates)
        elif not state_dict and self._point:
            point, is_skipping = replace(self._point, step=position), self._is_skipping
        elif "format" in state_dict and "state" in state_dict:
            saved, state = _read_saved_form(state_dict)
            point = ResumePoint(position, self._fitted(saved), state.plateau, rates)
        else:
            last_rates = [float(rate) for rate in state_dict.get("_last_lr") or ()]
            counted = "whose last_epoch is read as updates (pass step= if it counted epochs)"
            origin = f"another scheduler, {counted}" if step is None else "another scheduler"
            point = ResumePoint(position, None, None, last_rates if len(last_rates) == len(rates) else rates, origin)
        # The counts say nothing of another step than the one at which they were saved.
        point = replace(point, consumed=point.saved.consumed if point.saved and point.saved.step == position else {})
        self._announced = set()
        self._resume(state, point)
        self._is_skipping = is_skipping

    def finish(self) -> None:
        """Call it before the first update after a load, or after construction."""
        engine, point = self._engine, self._point
        if engine.options.cooldown_from_checkpoint and not self._has_resumed:
            problem = "there is no checkpoint to cool down from; call load_state_dict before the first update"
            raise ConfigError(problem, "cooldown_from_checkpoint")
        if point and (self._snapshot.wraps_others or loads_in_its_own_way(self._snapshot.optimizer)):
            self._restore()  # it may load without our hook, or after it
        elif self._snapshot.wrapper:
            self._snapshot.wrapper.refuse_a_hidden_optimizer()
        if point and self._was_loaded_before_construction(point):
            engine.messages.warn(
                "The optimizer's state was loaded before Scheduler was constructed, so the checkpoint's rates and "
                "settings are taken for the configured ones. Construct Scheduler first, and then load both."
            )
        if self._loaded and not point:
            engine.messages.announce(
                "The optimizer's state was loaded and the Scheduler's was not, so the schedule is at step "
                f"{engine.first.step}. To resume it, save and load scheduler.state_dict() too."
            )
        self.is_pending, self._point, self._loaded = False, None, []

    @property
    def _loaded_rates(self) -> list[float]:
        return [group["lr"] for group in self._loaded]

    def _fitted(self, saved: OptimizerState) -> OptimizerState:
        snapshot, optimizer = self._snapshot, self._snapshot.optimizer
        names = [*snapshot.names, *parameter_names(snapshot.module, optimizer.param_groups)[len(snapshot.names) :]]
        if _are_renamed([group.parameters for group in saved.plan.groups], names):
            saved = loading.with_names(saved, names)
        if integrations.steps_copies(optimizer):
            return self._engine.fitted(0, saved, integrations.OwnLoop.name)
        is_named = all(map(keys.stored_names, snapshot.groups))
        return self._engine.fitted(0, saved, None if is_named else "an optimizer whose groups do not name them")

    def _resume(self, state: State, point: ResumePoint) -> None:
        if point.saved and self._had_changed_over(point):
            point = replace(point, saved=replace(point.saved, release=Release(point.saved.step)))
        news = self._engine.resume(state, {0: point}, no_lengths, point.consumed.keys() - {TIME})
        self._state, self._point, self._has_resumed, self.is_pending = state, point, True, True
        if point.saved and point.saved.release and not self._loaded:  # the optimizer's state may never be loaded
            self._loaded = [{"lr": rate} for rate in point.saved.release.rates]
        self._restore()
        for message in news:
            if not set(message.splitlines()) <= self._announced:
                self._engine.messages.announce(message)
                self._announced = set(message.splitlines())

    def _restore(self) -> None:
        """Undo what a load, or our own writing since then, has done to the groups."""
        optimizer = self._snapshot.optimizer
        if self._engine.is_released:
            for group, loaded in zip(optimizer.param_groups, self._loaded):
                rate = group["lr"].fill_(loaded["lr"]) if isinstance(group["lr"], Tensor) else loaded["lr"]
                group.update(loaded, lr=rate)
            self._loaded = []  # from here on the groups are not ours
        elif not takes_load_hooks(optimizer):  # or else the hook has done that
            loading.forget_saved_scheduler(optimizer)
        if self._point:
            self._engine.first.restore_settings()
        self._engine.write()

    def _before_optimizer_load(self, optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any] | None:
        self._gains_state = bool(loaded.get("state")) and not optimizer.state
        self._has_a_scheduler = has_torch_scheduler(optimizer)
        if isinstance(optimizer, BurnOptimizer):  # which matches its state by itself
            return None
        old, new = (list(map(keys.stored_names, groups)) for groups in (loaded["param_groups"], optimizer.param_groups))
        return match_state(loaded, optimizer.param_groups, (new, new) if _are_renamed(old, new) else None)

    def _after_optimizer_load(self, optimizer: Optimizer) -> None:
        point, self._has_seen_a_load = self._point, True
        self._snapshot.reconnect()
        if self._engine.is_released:
            self._loaded = []
            return
        # Accelerate's `prepare` loads the optimizer's own state back into it, which is no checkpoint.
        if self._gains_state or not self._engine.first.is_intact():
            self._loaded = [{**group, "lr": float(group["lr"])} for group in optimizer.param_groups]
            self.is_pending = True
            if not self._has_a_scheduler:
                loading.forget_saved_scheduler(optimizer)
            if point and self._is_skipping:  # there is a checkpoint after all
                point, self._is_skipping = ResumePoint(point.step, None, None, (), "another scheduler"), False
        if point and (not point.saved or self._had_changed_over(point)):  # only now can that run be compared
            self._resume(self._state, replace(point, loaded_rates=self._loaded_rates or point.loaded_rates))
        else:
            self._restore()

    def _had_changed_over(self, point: ResumePoint) -> bool:
        """A torch scheduler's mark, and rates that were not ours, show a hand-over that had no `release`.

        Format 2 had none at all, and a schedule that has finished needs none.
        """
        if not point.saved or point.saved.release or not any("initial_lr" in group for group in self._loaded):
            return False
        return _are_saved(self._loaded_rates, point, self._engine.first.plan) is False

    def _was_loaded_before_construction(self, point: ResumePoint) -> bool:
        """Whether the optimizer was loaded before the Scheduler was constructed.

        For an optimizer without state, the only sign is that it has the checkpoint's rates and not its default.
        """
        if self._has_seen_a_load:
            return False
        rates = self._snapshot.rates
        has_saved_rates = self._snapshot.default_rate not in rates and bool(_are_saved(rates, point))
        return self._was_trained or (has_saved_rates and not self._is_skipping)


def _read_saved_form(state_dict: Mapping[str, Any]) -> tuple[OptimizerState, State]:
    check_format(state_dict["format"])
    try:
        state = read_state(json.loads(state_dict["state"]))
        (saved,) = filter(None, state.optimizers)
    except (AttributeError, TypeError, ValueError):
        raise ConfigError("the saved Scheduler is damaged, or needs a newer release of lightning_sched") from None
    return saved, state


def _are_renamed(old: Sequence[Sequence[str]], new: Sequence[Sequence[str]]) -> bool:
    """Whether only the names differ, as with a wrapper such as DDP or with `module=`.

    State is then paired by position.
    """
    return list(map(len, old)) == list(map(len, new)) and set().union(*old) != set().union(*new)


def _are_saved(rates: Sequence[float], point: ResumePoint, *stand_ins: Plan) -> bool | None:
    """Whether the saved plan had written these rates, if that can be known. A saved plan has lost its functions."""
    if point.saved:
        position = position_at(point.saved.step, point.saved.consumed)
        for plan in (point.saved.plan, *stand_ins):
            with suppress(ConfigError, LookupError):
                written = plan.rates_at(position, scale_of(point.plateau)).groups
                return all(math.isclose(ours, theirs, rel_tol=1e-6) for ours, theirs in zip(rates, written))
    return None


def _has_made_updates(optimizer: Optimizer) -> bool:
    """Whether the optimizer's state shows an update. Adagrad has state from the start, with a step count of 0."""
    states = getattr(optimizer, "state", {}).values()
    return any(isinstance(state, Mapping) and state and state.get("step", 1) != 0 for state in states)
