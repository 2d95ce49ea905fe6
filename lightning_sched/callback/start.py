"""`FitStart`: everything from `on_fit_start` to the first update. By then the run is checked, or refused."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_sched.callback import budget, deepspeed, finetuning, internals, repairs, sharded, swa, tuner
from lightning_sched.callback.counting import BatchMeter, Counters, find_counters
from lightning_sched.callback.length import RemainingRun, remaining_run
from lightning_sched.callback.limits import refuse_hindered_cooldown
from lightning_sched.callback.manual import updates_in_checkpoint
from lightning_sched.callback.ranks import start_in_agreement
from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import with_details
from lightning_sched.engine import loading
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.groups import Snapshot
from lightning_sched.engine.measuring import Stopwatch
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizer_checks import check_optimizer
from lightning_sched.engine.optimizers import live_rates, loads_in_its_own_way, takes_load_hooks
from lightning_sched.engine.options import Options, PerOptimizer, for_each_optimizer
from lightning_sched.engine.planner import make_plan, run_lengths
from lightning_sched.engine.resume import ResumePoint
from lightning_sched.engine.reuse import Claim
from lightning_sched.engine.state import OptimizerState, State
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.clocks import TIME
from lightning_sched.schedules.phase import MissingLength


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


class FitStart:
    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        schedules: PerOptimizer[LrSchedulerConfig],
        options: Options,
        counters: Counters,
        state: Callable[[], State],
    ) -> None:
        """`state` gives the saved state. Sharded strategies load it only after `on_fit_start`."""
        self.messages = Messages("ScheduleCallback", trainer.is_global_zero)
        self._trainer, self._module, self._options, self._state = trainer, module, options, state
        self._schedules = for_each_optimizer(schedules, len(trainer.optimizers), "schedule")
        self._is_listed = isinstance(schedules, tuple)
        self._given_counters = counters
        self._runs_on_the_timer = False  # `max_time` serves as the budget
        self._has_resumed = False
        _refuse_unused_hyperparameters(self._schedules, options)
        self._warnings: list[str] = []
        self._announcements: list[str] = []
        self._snapshots: dict[int, Snapshot] = {}
        self._early_rates: dict[int, list[float]] = {}
        self._matched: dict[int, Optimizer] = {}  # the outermost optimizer whose load hook has fired
        self._claims: dict[int, Claim] = {}  # they hold our load hooks, until the controllers' claims supersede them
        for index, optimizer in enumerate(trainer.optimizers):
            if self._schedules[index] is not None:
                self._prepare_for_loading(index, optimizer)

    def make_controllers(self, origin: Origin) -> dict[int, Controller]:
        """A controller for each scheduled optimizer, by its index."""
        controllers = start_in_agreement(self._trainer, partial(self._start_all, origin))
        if not internals.is_dev_run(self._trainer):
            for warning in self._warnings:
                self.messages.warn(warning)
        for announcement in self._announcements:
            self.messages.announce(announcement)
        return controllers

    def make_meter(self, controllers: Mapping[int, Controller]) -> BatchMeter | None:
        """Return the meter for tokens, samples and time, or `None` if the run counts only updates."""
        counts = next(iter(controllers.values())).consumed
        uncounted = self._state().uncounted if self._has_resumed else {}
        stopwatch = Stopwatch(uncounted.get(TIME, 0)) if TIME in counts else None
        if self._runs_on_the_timer:
            stopwatch = budget.stopwatch_on_timer(self._trainer, counts[TIME].amount, uncounted.get(TIME, 0))
        counters = find_counters(self._trainer, counts, self._given_counters)
        return BatchMeter(self._trainer, counters, stopwatch, uncounted) if counts else None

    def abandon(self) -> None:
        """Release the optimizers of a fit that ended before its first update. They may hold a checkpoint's rates."""
        for index, claim in self._claims.items():
            claim.release(self._snapshots[index].optimizer)

    def _prepare_for_loading(self, index: int, optimizer: Optimizer) -> None:
        swa.refuse_other_schedulers(self._trainer, optimizer, self.messages)
        deepspeed.refuse_schedule_free(optimizer)
        check_optimizer(optimizer, self.messages, swa.SCHEDULER_FIX)
        snapshot = Snapshot.take(optimizer, self._module)
        self._snapshots[index] = replace(snapshot, unfreezing_ratio=finetuning.unfreezing_ratio(self._trainer))
        claim = self._claims[index] = self._snapshots[index].new_claim()
        claim.take(optimizer)
        self._early_rates[index] = tuner.allow_trial_steps(optimizer)
        self._refuse_what_cannot_load(index)
        for each in filter(takes_load_hooks, [optimizer, *self._snapshots[index].inner.with_the_same_groups]):
            claim.hooks.append(each.register_load_state_dict_pre_hook(partial(self._match, index), prepend=True))
        if takes_load_hooks(optimizer) and sharded.loads_shards(self._trainer):
            hook = partial(sharded.ask_only_for_saved_keys, self._trainer, index)
            claim.hooks.append(optimizer.register_state_dict_post_hook(hook))

    def _match(self, index: int, optimizer: Optimizer, loaded: Mapping[str, Any]) -> dict[str, Any] | None:
        """Pair the loaded state with the parameters, once.

        A wrapper may pass the state on to the optimizer inside it.
        """
        if self._matched.setdefault(index, optimizer) is not optimizer:
            return None
        if not finetuning.restores_groups(self._trainer):  # or else the groups are the checkpoint's already
            self._snapshots[index] = self._snapshots[index].with_live_scales()
        return loading.match_to_module(optimizer, loaded, self._module, self._state().of_optimizer(index))

    def _saved(self, index: int) -> OptimizerState | None:
        saved = self._state().of_optimizer(index)
        return saved and loading.with_names(saved, self._snapshots[index])

    def _refuse_what_cannot_load(self, index: int, was_loaded_unseen: bool = False) -> None:
        saved, optimizer = self._saved(index), self._trainer.optimizers[index]
        if saved is None:
            return
        loading.refuse_another_type(optimizer, saved)
        keeps_saved_groups = self._options.on_resume == "checkpoint" or finetuning.restores_groups(self._trainer)
        if keeps_saved_groups or was_loaded_unseen or loads_in_its_own_way(optimizer):
            obstacle = 'on_resume="checkpoint", a finetuning callback, DeepSpeed or a wrapped optimizer'
            loading.refuse_other_groups(self._snapshots[index], saved, obstacle)

    def _start_all(self, origin: Origin) -> dict[int, Controller]:
        trainer, key = self._trainer, "cooldown_from_checkpoint"
        has_checkpoint, resumes = origin is Origin.CHECKPOINT, has_trained(trainer) and origin is not Origin.RESET
        resumes_swa = resumes and has_checkpoint and swa.is_resumed(trainer, self._state())
        if self._options.cooldown_from_checkpoint and not (resumes and has_checkpoint):
            raise ConfigError("there is no checkpoint to cool down from; pass ckpt_path", key)
        if self._options.cooldown_from_checkpoint and resumes_swa:
            raise ConfigError("SWA sets the rate from this checkpoint on; remove it", key)
        self._has_resumed = resumes
        if resumes:
            repairs.reset_validation_count(trainer)
            repairs.start_next_epoch(trainer)
        if origin is Origin.RESET:
            self._announcements.append("The Trainer's progress was reset, so the schedule starts over.")
        remaining = remaining_run(trainer, internals.first_batch(trainer))
        controllers = {}
        for index, snapshot in self._snapshots.items():
            snapshot.inner.reconnect()
            try:
                if resumes:
                    controller = self._resume(index, remaining, origin)
                else:
                    controller = self._start_fresh(index, remaining, has_checkpoint)
            except MissingLength as error:
                reason = remaining.why_unknown(error.argument)
                error._extend(f", but {reason}; ", self.messages.pass_argument(error.argument))
                raise
            if cooldown := controller.plan.cooldown:
                refuse_hindered_cooldown(
                    trainer, controller, cooldown, remaining, "cooldown" if cooldown.is_an_edit else key
                )
            budget.prepare_limits(trainer, controller, self._options.budget, remaining)
            self._warnings += controller.check()
            if resumes_swa:
                controller.hand_over()
            controller.take_charge()
            controllers[index] = controller
        clocks = set(self._given_counters).union(*(each.plan.counted_clocks for each in controllers.values()))
        for controller in controllers.values():
            controller.count(clocks)
        return controllers

    def _start_fresh(self, index: int, remaining: RemainingRun, has_checkpoint: bool) -> Controller:
        constructed = self._snapshots[index]
        snapshot = tuner.with_early_rates(self._trainer, constructed, self._early_rates[index], has_checkpoint)
        if (
            snapshot.rates != constructed.rates
            and snapshot.top_rate != constructed.top_rate
            and not self._options.relative
        ):
            self._warnings.append(
                f"Something set the optimizer's rate to {max(snapshot.rates):g} before training, and the schedule "
                "overwrites it. With relative=True the schedule multiplies that rate."
            )
        if has_checkpoint:  # from before the first batch, so there is nothing to resume
            loading.overwrite_settings(snapshot.optimizer, snapshot.groups, loading.settings_unlike_loaded(snapshot))
        controller = self._controller(index, snapshot, remaining, 0, None)
        controller.adopt_changes()
        return controller

    def _resume(self, index: int, remaining: RemainingRun, origin: Origin) -> Controller:
        trainer, snapshot, state = self._trainer, self._snapshots[index], self._state()
        was_loaded_unseen = origin is Origin.CHECKPOINT and bool(snapshot.inner.all) and index not in self._matched
        was_loaded_unseen |= origin is Origin.CHECKPOINT and deepspeed.engine_of(trainer) is not None
        self._refuse_what_cannot_load(index, was_loaded_unseen)  # again, since a sharded strategy loads late
        saved, step = self._saved(index), trainer.global_step - state.first_global_step
        if (engine := deepspeed.engine_of(trainer)) is not None:
            step = saved.step if saved else engine.global_steps
        elif not self._module.automatic_optimization:
            step = updates_in_checkpoint(snapshot.optimizer, saved, step // len(trainer.optimizers))
        controller = self._controller(index, snapshot, remaining, step, saved)
        consumed = budget.with_the_timers_count(saved.consumed if saved else {}, trainer)
        point = ResumePoint(step, saved, state.plateau, live_rates(snapshot.optimizer), consumed=consumed)
        if origin is Origin.ANOTHER_MODULE:
            point = replace(point, origin="this Trainer's fit of another module")
        if lines := controller.resume(point):
            which = f" optimizer {index}" if len(trainer.optimizers) > 1 else ""
            self._announcements.append(with_details(f"ScheduleCallback resumes{which} at step {step}:", lines))
        if saved:
            finetuning.unfreeze_as_saved(self._module, saved)
        return controller

    def _controller(
        self, index: int, snapshot: Snapshot, remaining: RemainingRun, step: int, saved: OptimizerState | None
    ) -> Controller:
        schedule, key = self._schedules[index], f"schedule.{index}" if self._is_listed else "schedule"
        assert schedule is not None
        count = len(self._schedules)
        options = self._options.for_optimizer(index, count, sets_values=index == min(self._snapshots))
        lengths = run_lengths(remaining.lengths(step, saved), options.given_lengths(index, count), saved, options)
        plan_over = partial(
            make_plan, schedule, options, groups=snapshot.plan_groups(), optimizer_rate=snapshot.own_rate, key=key
        )
        max_time = budget.max_time_as_budget(self._trainer, remaining)
        if options.on_resume == "checkpoint" and max_time and lengths.get("budget") not in (None, max_time):
            self._announcements.append(f"The run keeps its saved budget of {lengths['budget']}, whatever its max_time.")
        try:
            plan = plan_over(lengths)
        except MissingLength as error:
            if max_time is None or error.argument == "steps_per_epoch":
                raise
            plan, self._runs_on_the_timer = plan_over({**lengths, "budget": max_time}), True
        return Controller(snapshot, plan, options, self.messages)


def _refuse_unused_hyperparameters(schedules: Sequence[LrSchedulerConfig | None], options: Options) -> None:
    if isinstance(options.hyperparameters, tuple):
        for index, entry in enumerate(for_each_optimizer(options.hyperparameters, len(schedules), "hyperparameters")):
            if entry and schedules[index] is None:
                problem = "has no effect, since that optimizer's schedule is None; give it one, such as its rate"
                raise ConfigError(problem, "hyperparameters", index)
