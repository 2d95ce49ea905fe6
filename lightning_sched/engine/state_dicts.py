"""The engine as a torch scheduler's state dict, which may be loaded before its optimizer's or after it."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, shown, with_details, within
from lightning_sched.config.readers import read_count
from lightning_sched.engine import loading
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.engine import DeriveLengths, Engine
from lightning_sched.engine.groups import parameter_names, plain_settings
from lightning_sched.engine.optimizers import live_rates, loads_in_its_own_way, takes_load_hooks
from lightning_sched.optim import keys
from lightning_sched.optim.optimizer import BurnOptimizer
from lightning_sched.optim.state_matching import match_state, updates_made
from lightning_sched.plan.edits import Request
from lightning_sched.plan.plan import Edit, Plan
from lightning_sched.plan.planner import Lengths
from lightning_sched.plan.resume import ResumePoint, main_rate_of, ratio_changes
from lightning_sched.plan.state import (
    FORMAT,
    OptimizerState,
    Release,
    State,
    added_up,
    check_format,
    position_at,
    read_state,
    scale_of,
    write_state,
)
from lightning_sched.schedules.durations import TIME, UPDATES, Amount, Clock, MissingLength


def saved_form(engine: Engine, has_updated: bool) -> dict[str, Any]:
    """The keys are fixed, since `torch.distributed.checkpoint` loads only those that a fresh state has too."""
    first, state = engine.first, engine.state()
    if has_updated:  # its tokens and samples are not known yet, so it is taken to be like the others
        state = replace(engine.state_after_update(is_counted=False, totals=_mean_counts(first)), awaits_step=True)
    return {"format": FORMAT, "last_epoch": first.step + has_updated, "state": json.dumps(write_state(state))}


def _mean_counts(controller: Controller) -> dict[Clock, int]:
    """Of one update. They are the same once an update has been counted with them."""
    return {clock: int(each.mean(controller.step)) for clock, each in controller.consumed.items() if clock != TIME}


def no_lengths(step: int) -> Lengths:
    """A loop tells us only those that the user passes."""
    return {}


@contextmanager
def naming_the_argument(owner: str) -> Iterator[None]:
    try:
        yield
    except MissingLength as error:
        error._extend(f"; pass {error.argument} to {owner}")
        raise


class Loader:
    """Remembers what has been loaded since the last update."""

    def __init__(self, engine: Engine, derive: DeriveLengths = no_lengths) -> None:
        self._engine, self._snapshot, self._derive = engine, engine.first.snapshot, derive
        self.is_pending = True  # `finish` is due
        self._state, self._point = State(), cast(ResumePoint | None, None)
        self._loaded: list[dict[str, Any]] = []  # the optimizer's groups, before we wrote over them
        self.loads = 0  # of the optimizer's state
        self._has_resumed = self._has_lost_settings = False
        self._is_skipping = False  # whether `_point` is this run's own state at another step, and not a checkpoint
        self._may_count_epochs = False  # whether its step is another scheduler's `last_epoch`
        self._was_trained = updates_made(self._snapshot.reached[-1]) > 0
        self._announced: set[str] = set()
        self._warnings: list[str] = []  # they wait for the first update, since transformers swallows those of a load
        self._new_scales: dict[int, Any] = {}  # the `lr_scale`s that no update has used yet, by their group's index
        self._guessed: Mapping[Clock, int] = {}  # the counts of an update that was saved before its call of `step`
        # Of the optimizer's load that is under way.
        self._gains_state = self._has_a_scheduler = False

    def attach(self) -> list[RemovableHandle]:
        optimizer = self._snapshot.optimizer
        if not takes_load_hooks(optimizer):
            return []
        before = optimizer.register_load_state_dict_pre_hook(self._before_optimizer_load)
        return [before, optimizer.register_load_state_dict_post_hook(self._after_optimizer_load)]

    def load(self, state_dict: Mapping[str, Any], step: int | None, has_updated: bool) -> bool:
        """Return whether the state has counted an update before its loop has called `step` for it."""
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
            rates = last_rates if len(last_rates) == len(rates) else rates
            point = ResumePoint(position, None, None, rates, origin, other_scheduler=state_dict)
        # The counts say nothing of another step than the one at which they were saved.
        point = replace(point, consumed=point.saved.consumed if point.saved and point.saved.step == position else {})
        engine, before = self._engine, self._engine.first.state()
        unused = engine.unused_edits(has_updated)
        self._note_new_scales()
        self._undo_an_early_load(point, is_skipping)
        self._announced = set()
        self._resume(state, point)
        self._is_skipping, self._warnings = is_skipping, engine.check()
        self._may_count_epochs = step is None and "format" not in state_dict
        self._keep_or_announce(before.plan, unused)
        awaits_step = state.awaits_step and step is None
        self._guessed = _mean_counts(engine.first) if awaits_step else {}
        return awaits_step

    def take_the_real_counts(self, counts: Mapping[Clock, int | None]) -> None:
        """The loop has now made the call of `step` that the saved state was waiting for."""
        engine, point, guessed, self._guessed = self._engine, self._point, self._guessed, {}
        errors = {clock: count - guessed[clock] for clock in guessed if (count := counts.get(clock)) is not None}
        if point and any(errors.values()):  # a ramp or a cooldown starts from there too
            before, unused = engine.first.plan, engine.unused_edits(has_updated=False)
            consumed = {**point.consumed, **added_up(point.consumed, errors, point.step)}
            self._resume(self._state, replace(point, consumed=consumed))
            self._keep_or_announce(before, unused)

    def finish(self, how_to_resume: str = "call load_state_dict before the first update") -> None:
        """Call it before the first update after a load, or after construction."""
        engine, point = self._engine, self._point
        if engine.options.cooldown_from_checkpoint and not self._has_resumed:
            raise ConfigError(f"there is no checkpoint to cool down from; {how_to_resume}", "cooldown_from_checkpoint")
        if point and (self._snapshot.wraps_others or loads_in_its_own_way(self._snapshot.optimizer)):
            self._restore()  # it may load without our hook, or after it
        elif self._snapshot.wrapper:
            self._snapshot.wrapper.refuse_a_hidden_optimizer()
        if self._has_lost_settings and not self.loads:
            raise ConfigError(
                "the optimizer's state was loaded before Scheduler was constructed, and has overwritten the rates or "
                "the settings that you gave it. Construct Scheduler first, and then load both"
            )
        was_loaded_early = self._was_trained and self._snapshot.seems_loaded and not self._has_resumed
        if not point and (self._loaded or (was_loaded_early and not engine.first.step)):
            self._check_a_lone_load()
        if point and self._may_count_epochs:
            self._refuse_a_count_of_epochs(point)
        for clock in sorted(self._guessed.keys() & engine.first.plan.counted_clocks):
            engine.messages.announce(
                f"The state was saved before step() had given the {clock} of its last update, so that counts as the "
                f"run's mean, {Amount(self._guessed[clock], clock)}. Save after step() to keep the real count."
            )
        self.is_pending, self._point, self._loaded, self._new_scales, self._guessed = False, None, [], {}, {}
        while self._warnings:
            engine.messages.warn(self._warnings.pop(0))

    def _refuse_a_count_of_epochs(self, point: ResumePoint) -> None:
        """The optimizer's own count shows it. SGD keeps none, and there the saved rate may."""
        made, plan = updates_made(self._snapshot.reached[-1]), self._engine.first.plan
        saved_rate, as_epochs = main_rate_of(point.loaded_rates, plan), point.step * (plan.steps_per_epoch or 1)

        def fits(step: int) -> bool:
            rate = plan.main.at({**point.position, UPDATES: step}) * plan.base_rate
            return math.isclose(rate, saved_rate, rel_tol=0.01)

        if made <= 1 and point.step < as_epochs < (plan.end or math.inf) and not fits(point.step) and fits(as_epochs):
            made = as_epochs
        if made >= 2 * max(point.step, 2):
            raise ConfigError(
                f"the other scheduler's last_epoch is {point.step}, and the optimizer seems to have made {made} "
                f"updates, so it may have counted epochs. Say where to go on: load_state_dict(state, step={made})"
            )

    def _check_a_lone_load(self) -> None:
        step, problem = self._engine.first.step, "the optimizer's state was loaded and the Scheduler's was not"
        has_new_rates = self._loaded_rates not in ([], self._snapshot.rates, list(self._engine.first.values.groups))
        if step == 0 and (has_new_rates or updates_made(self._snapshot.reached[-1])):
            cause = problem if self._loaded else "the optimizer was loaded or stepped before it had this Scheduler"
            raise ConfigError(
                f"{cause}, so a trained optimizer would start the schedule over. Load scheduler.state_dict() too, or "
                "call scheduler.load_state_dict({}, step=N) to go on at update N, which may be 0"
            )
        self._engine.messages.announce(f"The schedule stays at step {step}, since {problem}.")

    def _note_new_scales(self) -> None:
        self._new_scales |= self._engine.first.new_scales()

    def _keep_or_announce(self, before: Plan, unused: Sequence[tuple[Edit | None, Request]]) -> None:
        """A rollback after `scale` means to go on at the lower rate. What updates have used is rolled back too."""
        engine, plan = self._engine, self._engine.first.plan
        kept = [edit for edit, _ in unused]
        undone = [str(edit) for edit in before.edits if edit not in plan.edits and edit not in kept]
        if any(group.constructed_ratio is not None for group in before.groups) and not self._new_scales:
            undone += ratio_changes(before, plan)
        if undone:
            engine.messages.announce(with_details("The load undoes these changes:", undone))
        for edit, request in unused:
            if edit not in plan.edits and engine.is_in_charge:
                engine.edit(request)
                engine.write()

    def _undo_an_early_load(self, point: ResumePoint, is_skipping: bool) -> None:
        """If the optimizer was loaded before we were constructed, the snapshot holds the checkpoint's groups."""
        snapshot, saved = self._snapshot, None if is_skipping else point.saved
        is_untouched = snapshot.default_rate == snapshot.top_rate
        if self.loads or self._has_resumed or (is_untouched and not self._was_trained):
            return
        has_saved_rates = _are_saved(snapshot.rates, point) if saved else None
        if not (self._was_trained if has_saved_rates is None else has_saved_rates):
            return
        is_base_lost = self._engine.options.relative and snapshot.top_rate != (
            saved.plan.base_rate if saved else snapshot.default_rate
        )
        if is_base_lost or (saved and saved.defaults != plain_settings(snapshot.defaults)):
            self._has_lost_settings = True  # unless that load is yet to come, and the rates only happen to agree
        elif saved and len(saved.plan.groups) == len(snapshot.groups):
            snapshot.take_as_constructed(saved.plan)

    @property
    def _loaded_rates(self) -> list[float]:
        return [group["lr"] for group in self._loaded]

    def _fitted(self, saved: OptimizerState) -> OptimizerState:
        snapshot, optimizer = self._snapshot, self._snapshot.optimizer
        if loading.join_as_saved(snapshot, saved):
            snapshot.reconnect()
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
        news = self._engine.resume(state, {0: point}, self._derive, point.consumed.keys() - {TIME})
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
            self._snapshot.forget_saved_scheduler()
        if self._point:
            self._engine.first.restore_settings()
        self._engine.write()
        for index, scale in self._new_scales.items():
            optimizer.param_groups[index][keys.LR_SCALE] = scale

    def _before_optimizer_load(self, optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any] | None:
        self._gains_state = bool(loaded.get("state")) and not optimizer.state
        self._note_new_scales()
        self._has_a_scheduler = self._snapshot.has_a_scheduler
        if isinstance(optimizer, BurnOptimizer):  # which matches its state by itself
            return None
        old, new = (list(map(keys.stored_names, groups)) for groups in (loaded["param_groups"], optimizer.param_groups))
        return match_state(loaded, optimizer.param_groups, (new, new) if _are_renamed(old, new) else None)

    def _after_optimizer_load(self, optimizer: Optimizer) -> None:
        point, self.loads = self._point, self.loads + 1
        self._snapshot.reconnect()
        if self._engine.is_released:
            self._loaded = []
            return
        # Accelerate's `prepare` loads the optimizer's own state back into it, which is no checkpoint.
        if self._gains_state or not self._engine.first.is_intact():
            self._loaded = [{**group, "lr": float(group["lr"])} for group in optimizer.param_groups]
            self.is_pending = True
            if not self._has_a_scheduler:
                self._snapshot.forget_saved_scheduler()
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
        is_marked = any("initial_lr" in group for group in self._loaded) and not self._snapshot.has_own_mark
        if not point.saved or point.saved.release or not is_marked:
            return False
        return _are_saved(self._loaded_rates, point, self._engine.first.plan) is False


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
