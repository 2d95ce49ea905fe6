"""`FitStart`: everything from `on_fit_start` to the first update. By then the run is checked, or refused."""

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.swa_utils import SWALR

from lightning_sched import integrations
from lightning_sched.callback import budget, internals
from lightning_sched.callback.budget import Counters
from lightning_sched.callback.length import remaining_run
from lightning_sched.config.errors import ConfigError, Messages
from lightning_sched.engine import loading
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.engine import DeriveLengths, Engine
from lightning_sched.engine.groups import Snapshot
from lightning_sched.engine.optimizers import frozen_of, live_rates, second_scheduler_error, takes_load_hooks
from lightning_sched.engine.ranks import GroupRanks, Ranks
from lightning_sched.optim.keys import COMPENSATION
from lightning_sched.optim.state_matching import updates_made
from lightning_sched.plan.options import Options
from lightning_sched.plan.planner import Lengths, RemainingRun, for_each_optimizer
from lightning_sched.plan.resume import ResumePoint
from lightning_sched.plan.state import CALLBACK_KEY, OptimizerState, State, read_state
from lightning_sched.schedules.checks import MisplacedMilestone
from lightning_sched.schedules.durations import TIME, MissingLength

_SWA = "StochasticWeightAveraging"
_COOLDOWN = "cooldown_from_checkpoint"


class Origin(Enum):
    """Where a fit continues from."""

    NOTHING = auto()
    CHECKPOINT = auto()
    EARLIER_FIT = auto()  # of the same Trainer
    ANOTHER_MODULE = auto()  # likewise, but only its count of steps carries over
    RESET = auto()  # a Trainer whose counts were set back, so the schedule starts over


def has_trained(trainer: Trainer) -> bool:
    """Whether the Trainer's loops go on from a checkpoint, or from an earlier fit."""
    return trainer.fit_loop.total_batch_idx >= 0


def refuse_other_schedulers(trainer: Trainer, optimizer: Optimizer, messages: Messages) -> None:
    for scheduler in (config.scheduler for config in trainer.lr_scheduler_configs):
        drives_it = scheduler.optimizer is optimizer or scheduler.optimizer is getattr(optimizer, "optimizer", None)
        if drives_it and not (isinstance(scheduler, SWALR) and internals.find_callback(trainer, _SWA)):
            raise second_scheduler_error(messages, type(scheduler).__name__)


def refuse_if_trained(snapshot: Snapshot) -> None:
    """Call it for an optimizer that has unexpected rates before its schedule's first update."""
    if not snapshot.has_been_scheduled and updates_made(snapshot.reached[-1]):
        raise ConfigError(
            "the optimizer has been loaded by hand or stepped already, and its schedule would start over. To resume, "
            "pass ckpt_path. To keep only the moments, build a new optimizer, and load them in on_train_start, with "
            "its own param_groups"
        )


class _TrainerRanks(Ranks):
    """The strategy's ranks. Not every strategy has torch's process groups, so only exact counts use those."""

    def __init__(self, trainer: Trainer) -> None:
        self._strategy, self.is_first, self.size = trainer.strategy, trainer.is_global_zero, trainer.world_size
        self.replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", self.size)

    def sum(self, numbers: Sequence[Any]) -> list[Any]:
        if not isinstance(numbers[0], float):
            return GroupRanks().sum(numbers)
        total: Tensor = self._strategy.reduce(torch.tensor(numbers, device=self._strategy.root_device), reduce_op="sum")
        return total.tolist()

    def sum_on_device(self, tensor: Tensor) -> Tensor:
        total: Tensor = self._strategy.reduce(tensor.to(self._strategy.root_device, copy=True), reduce_op="sum")
        return total

    def broadcast(self, value: Any) -> Any:
        return self._strategy.broadcast(value)


class _Peek:
    """A sharding strategy loads the optimizers before any hook sees the checkpoint. This shows it to `peek` first."""

    def __init__(self, strategy: Any, peek: Callable[[Mapping[str, Any]], list[Tensor]]) -> None:
        self._strategy, self._peek, self._load = strategy, peek, strategy.load_checkpoint
        strategy.load_checkpoint = self

    def __call__(self, path: Any, *arguments: Any, **keywords: Any) -> Any:
        shared, needed = Path(self._strategy.broadcast(path)), []
        with suppress(OSError, RuntimeError, pickle.UnpicklingError):  # the strategy's own load reports or allows it
            file = integrations.main_file_of(shared) if shared.is_dir() else shared
            needed = self._peek(torch.load(file, map_location="cpu", weights_only=True, mmap=True))
        thawed = [each.requires_grad_() for each in needed if not each.requires_grad]  # or their moments are left out
        try:
            return self._load(path, *arguments, **keywords)
        finally:
            for each in thawed:
                each.requires_grad_(False)

    def remove(self) -> None:
        self._strategy.load_checkpoint = self._load


class FitStart:
    def __init__(
        self, trainer: Trainer, schedules: Any, options: Options, counters: Counters, state: Callable[[], State]
    ) -> None:
        """`state` gives the saved state. Sharded strategies load it only after `on_fit_start`."""
        self._trainer, self._module, self._options, self._state = trainer, trainer.lightning_module, options, state
        messages, optimizers = Messages(is_rank_zero=trainer.is_global_zero), trainer.optimizers
        for optimizer, schedule in zip(optimizers, for_each_optimizer(schedules, len(optimizers), "schedule")):
            if schedule is not None:
                refuse_other_schedulers(trainer, optimizer, messages)
        ranks = _TrainerRanks(trainer) if trainer.world_size > 1 else Ranks()
        self.engine = Engine(messages, options, schedules, optimizers, self._module, ranks)
        self.counters = counters  # those that are given, and after `begin` all that the run needs
        self.left_out = integrations.left_out_gradients(trainer.strategy.model, messages)
        self._own_loop = integrations.own_loop(trainer)
        # At a resume, a finetuning callback replaces the optimizer's groups with the saved ones.
        self._is_finetuned = internals.find_callback(trainer, "BaseFinetuning") is not None
        self._warnings: list[str] = []
        self._announcements: list[str] = []
        self._their_plateau: Mapping[str, Any] = {}  # the checkpoint's `ReduceLROnPlateau`
        self._early_rates: dict[int, list[float]] = {}
        self._matched: dict[int, Optimizer] = {}  # the outermost optimizer whose load hook has fired

    def prepare_for_loading(self) -> None:
        for index, snapshot in self.engine.snapshots.items():
            optimizer, attachment = snapshot.optimizer, self.engine.attachments[index]
            snapshot.is_finetuned = self._is_finetuned
            snapshot.follows_added_groups = internals.find_callback(self._trainer, "BackboneFinetuning") is not None
            for waiting in filter(None, map(frozen_of, snapshot.reached)):
                waiting.are_left_out = self._is_finetuned
            attachment.take(snapshot)
            for group in optimizer.param_groups:  # a finder steps it without any callback, so it needs some rate
                group["lr"] = 0.0 if math.isnan(group["lr"]) else group["lr"]
            self._early_rates[index] = live_rates(optimizer)
            if (saved := self._saved(index)) and (frozen := frozen_of(snapshot.reached[-1])) and frozen.wrapper:
                loading.join_as_saved(snapshot, saved)  # that wrapper may count the parameters before any hook runs
            for each in filter(takes_load_hooks, snapshot.sharing_its_groups):
                match = partial(self._match, index)
                attachment.hooks.append(each.register_load_state_dict_pre_hook(match, prepend=True))
            if takes_load_hooks(optimizer):
                attachment.hooks += integrations.hooks_for_loading(self._trainer, index, optimizer, [COMPENSATION])
        every = (frozen_of(each.reached[-1]) for each in self.engine.snapshots.values())
        has_frozen = any(each and each.are_waiting for each in every)
        if has_frozen and self._trainer.strategy.restore_checkpoint_after_setup:
            attachment.hooks.append(_Peek(self._trainer.strategy, self._join_as_saved))

    def begin(self, origin: Origin, other_schedulers: Sequence[Mapping[str, Any]]) -> None:
        """Start or resume the engine, now that the Trainer knows its length."""
        if len(self.engine.snapshots) == 1:  # or else it is unknown whose rate it has cut
            self._their_plateau = next((each for each in other_schedulers if "num_bad_epochs" in each), {})
        self.engine.in_agreement(partial(self._begin, origin))
        for warning in [] if internals.is_dev_run(self._trainer) else self._warnings:
            self.engine.messages.warn(warning)
        for announcement in self._announcements:
            self.engine.messages.announce(announcement)

    def _match(self, index: int, optimizer: Optimizer, loaded: Mapping[str, Any]) -> dict[str, Any] | None:
        """Pair the loaded state with the parameters, once. A wrapper may pass it on to the optimizer inside."""
        if self._matched.setdefault(index, optimizer) is not optimizer:
            return None
        if not self._is_finetuned:  # or else the groups are the checkpoint's already
            self.engine.snapshots[index].take_in_live_scales()
        return loading.match_to_module(optimizer, loaded, self._module, self._state().of_optimizer(index))

    def _join_as_saved(self, checkpoint: Mapping[str, Any]) -> list[Tensor]:
        """A sharded load fills only the groups that exist. Return the parameters of those that this has added."""
        data = checkpoint.get("callbacks", {}).get(CALLBACK_KEY)
        state, joined = read_state(data) if data else State(), list[Tensor]()
        for index, snapshot in self.engine.snapshots.items():
            if saved := state.of_optimizer(index):
                joined += loading.join_as_saved(snapshot, saved)
        return joined

    def _saved(self, index: int, obstacle: str | None = None) -> OptimizerState | None:
        """The optimizer's saved state. One that it cannot load is refused."""
        saved = self._state().of_optimizer(index)
        return saved and self.engine.fitted(index, saved, "a finetuning callback" if self._is_finetuned else obstacle)

    def _begin(self, origin: Origin) -> None:
        trainer, engine = self._trainer, self.engine
        has_checkpoint, resumes = origin is Origin.CHECKPOINT, has_trained(trainer) and origin is not Origin.RESET
        has_swa = internals.find_callback(trainer, _SWA) is not None
        resumes_swa = resumes and has_checkpoint and has_swa and self._state().swa_has_started
        if self._options.cooldown_from_checkpoint and not (resumes and has_checkpoint):
            raise ConfigError("there is no checkpoint to cool down from; pass ckpt_path", _COOLDOWN)
        if self._options.cooldown_from_checkpoint and resumes_swa:
            raise ConfigError("SWA sets the rate from this checkpoint on; remove it", _COOLDOWN)
        if resumes:
            internals.reset_validation_count(trainer)
            internals.start_next_epoch(trainer)
        if origin is Origin.RESET:
            self._announcements.append("The Trainer's progress was reset, so the schedule starts over.")
        for snapshot in engine.snapshots.values():
            snapshot.reconnect()
            if has_checkpoint and not self._state().is_released:
                snapshot.forget_saved_scheduler()

        batch = internals.first_batch(trainer)
        engine.epochs.real, engine.epochs.resumed_at = self._state().real_epoch, batch or 0
        remaining = remaining_run(trainer, batch, engine.epochs, self._state().first_epoch)
        time_limit = budget.max_time_as_budget(trainer, remaining) if internals.find_timer(trainer) else None

        def derive(step: int) -> Lengths:
            return {**remaining.lengths(step), "time_limit": time_limit}

        try:
            if resumes:
                self._resume(derive, origin)
            else:
                self._start_fresh(derive, has_checkpoint)
        except MissingLength as error:
            reason = remaining.why_unknown(error.argument)
            error._extend(f", but {reason}; ", engine.messages.pass_argument(error.argument))
            raise
        for monitor in engine.monitors.values() if self._own_loop else ():
            monitor.cannot_watch(integrations.STEPS_BY_ITSELF)
        for controller in engine.controllers.values():
            self._fit_the_limits(controller, remaining, time_limit)
            if resumes_swa:
                controller.hand_over()
        # In a run of a few batches, durations in mixed units may well be out of order.
        with suppress(MisplacedMilestone) if internals.is_dev_run(trainer) else nullcontext():
            self._warnings += engine.check()
        if engine.meter:
            self.counters = budget.find_counters(trainer, engine.first.consumed, self.counters)
        on_the_timer = time_limit and any(each.plan.budget == time_limit for each in engine.controllers.values())
        if engine.meter and on_the_timer and not self._options.budget:
            budget.measure_by_timer(trainer, engine.meter, engine.first.consumed[TIME].amount)

    def _start_fresh(self, derive: DeriveLengths, has_checkpoint: bool) -> None:
        for index, snapshot in self.engine.snapshots.items():
            if not has_checkpoint and snapshot.seems_loaded:
                refuse_if_trained(snapshot)
            self._take_in_early_rates(snapshot, self._early_rates[index], has_checkpoint)
            if has_checkpoint:  # from before the first batch, so there is nothing to resume
                changed = loading.settings_unlike_loaded(snapshot)
                loading.overwrite_settings(snapshot.optimizer, snapshot.groups, changed)
        self.engine.start(derive, self.counters)

    def _take_in_early_rates(self, snapshot: Snapshot, earlier: Sequence[float], was_loaded: bool) -> None:
        """Treat rates that were set before training, other than by a checkpoint, as the constructed ones."""
        rates, top_rate = live_rates(snapshot.optimizer)[: len(earlier)], snapshot.top_rate
        if rates == earlier:
            return
        if internals.find_callback(self._trainer, "LearningRateFinder"):
            snapshot.found_rate = max(rates)  # it gives all groups one rate, which says nothing of their ratios
        elif not was_loaded:
            refuse_if_trained(snapshot)
            snapshot.rates = rates
            if snapshot.top_rate != top_rate and not self._options.relative:
                raise ConfigError(
                    f"something set the optimizer's rate to {max(rates):g} before training, and the schedule would "
                    "overwrite it. Remove that code, or pass relative=True, so that the schedule multiplies that rate"
                )

    def _resume(self, derive: DeriveLengths, origin: Origin) -> None:
        points = {index: self._resume_point(index, origin) for index in self.engine.snapshots}
        self._announcements += self.engine.resume(self._state(), points, derive, self.counters)

    def _resume_point(self, index: int, origin: Origin) -> ResumePoint:
        trainer, snapshot, state = self._trainer, self.engine.snapshots[index], self._state()
        obstacle = None  # to moving moments between groups: a load that our hook has not seen
        if origin is Origin.CHECKPOINT and self._own_loop:
            obstacle = self._own_loop.name
        elif origin is Origin.CHECKPOINT and snapshot.wraps_others and index not in self._matched:
            obstacle = "a wrapped optimizer"
        saved, step = self._saved(index, obstacle), trainer.global_step - state.first_global_step
        if self._own_loop:
            step = saved.step if saved else self._own_loop.updates_made()
        elif not self._module.automatic_optimization:  # where `global_step` sums over the optimizers
            counts = (int(own["step"]) for own in snapshot.optimizer.state.values() if own and "step" in own)
            step = saved.step if saved else max(counts, default=step // len(trainer.optimizers))
        consumed = saved.consumed if saved else {}
        consumed = budget.with_the_timers_count(consumed, trainer) if internals.find_timer(trainer) else consumed
        point = ResumePoint(step, saved, state.plateau, live_rates(snapshot.optimizer), consumed=consumed)
        point = point if saved else replace(point, other_scheduler=self._their_plateau)
        is_of_another = origin is Origin.ANOTHER_MODULE
        return replace(point, origin="this Trainer's fit of another module") if is_of_another else point

    def _fit_the_limits(self, controller: Controller, remaining: RemainingRun, time_limit: str | None) -> None:
        plan, options = controller.plan, self._options
        if plan.cooldown:
            budget.refuse_hindered_cooldown(self._trainer, controller, plan.cooldown, remaining)
        if plan.budget or options.budget:
            budget.prepare_limits(self._trainer, controller, options.budget, remaining)
        if options.on_resume == "checkpoint" and time_limit and plan.budget not in (None, time_limit):
            self._announcements.append(f"The run keeps its saved budget of {plan.budget}, whatever its max_time.")
