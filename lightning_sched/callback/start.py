"""`FitStart`: everything from `on_fit_start` to the first update, at which the run is right or refused."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_sched.callback import finetuning, internals, repairs, sharded, swa, tuner
from lightning_sched.callback.length import RemainingRun, remaining_run
from lightning_sched.callback.limits import refuse_hindered_cooldown
from lightning_sched.callback.manual import updates_in_checkpoint
from lightning_sched.callback.ranks import start_in_agreement
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine import loading
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.groups import Snapshot
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizers import check_optimizer, is_wrapper, live_rates, takes_hooks
from lightning_sched.engine.options import Options, PerOptimizer, for_each_optimizer
from lightning_sched.engine.planner import Lengths, make_plan, run_lengths
from lightning_sched.engine.resume import ResumePoint
from lightning_sched.engine.reuse import Claim
from lightning_sched.engine.state import OptimizerState, State
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.phase import MissingLength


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
        state: Callable[[], State],
    ) -> None:
        """`state` gives the saved state. Sharded strategies load it only after `on_fit_start`."""
        self.messages = Messages("ScheduleCallback", trainer.is_global_zero)
        self._trainer, self._module, self._options, self._state = trainer, module, options, state
        self._schedules = for_each_optimizer(schedules, len(trainer.optimizers), "schedule")
        self._is_listed = isinstance(schedules, tuple)
        self._warnings: list[str] = []
        self._announcements: list[str] = []
        self._snapshots: dict[int, Snapshot] = {}
        self._early_rates: dict[int, list[float]] = {}
        self._claims: dict[int, Claim] = {}  # they hold our load hooks, until the controllers' claims supersede them
        for index, optimizer in enumerate(trainer.optimizers):
            if self._schedules[index] is not None:
                self._prepare_for_loading(index, optimizer)

    def make_controllers(self, has_checkpoint: bool) -> dict[int, Controller]:
        """A controller for each scheduled optimizer, by its index."""
        controllers = start_in_agreement(self._trainer, partial(self._start_all, has_checkpoint))
        for warning in [] if internals.is_dev_run(self._trainer) else self._warnings:
            self.messages.warn(warning)
        if self._announcements:
            self.messages.announce("\n".join(self._announcements))
        return controllers

    def abandon(self) -> None:
        """The fit has ended before its first update, perhaps with a checkpoint's rates in the optimizers."""
        for index, claim in self._claims.items():
            claim.release(self._snapshots[index].optimizer)

    def _prepare_for_loading(self, index: int, optimizer: Optimizer) -> None:
        swa.refuse_other_schedulers(self._trainer, optimizer, self.messages)
        check_optimizer(optimizer, self.messages, swa.SCHEDULER_FIX)
        self._snapshots[index] = Snapshot.take(optimizer, self._module)
        claim = self._claims[index] = self._snapshots[index].new_claim()
        claim.take(optimizer)
        self._early_rates[index] = tuner.allow_trial_steps(optimizer)
        self._refuse_what_cannot_load(index)
        if takes_hooks(optimizer):
            claim.hooks.append(optimizer.register_load_state_dict_pre_hook(partial(self._match, index), prepend=True))
        if takes_hooks(optimizer) and sharded.loads_shards(self._trainer):
            hook = partial(sharded.ask_only_for_saved_keys, self._trainer, index)
            claim.hooks.append(optimizer.register_state_dict_post_hook(hook))

    def _match(self, index: int, optimizer: Optimizer, loaded: Mapping[str, Any]) -> dict[str, Any]:
        return loading.match_to_module(optimizer, loaded, self._module, self._state().of_optimizer(index))

    def _refuse_what_cannot_load(self, index: int) -> None:
        saved, optimizer = self._state().of_optimizer(index), self._trainer.optimizers[index]
        if saved is None:
            return
        loading.refuse_another_type(optimizer, saved)
        keeps_saved_groups = self._options.on_resume == "checkpoint" or finetuning.restores_groups(self._trainer)
        if keeps_saved_groups or is_wrapper(optimizer):
            obstacle = 'on_resume="checkpoint", a finetuning callback or a wrapped optimizer'
            loading.refuse_other_groups(self._snapshots[index], saved, obstacle)

    def _start_all(self, has_checkpoint: bool) -> dict[int, Controller]:
        trainer, key = self._trainer, "cooldown_from_checkpoint"
        resumes = has_trained(trainer)
        resumes_swa = resumes and has_checkpoint and swa.is_resumed(trainer, self._state())
        if self._options.cooldown_from_checkpoint and not (resumes and has_checkpoint):
            raise ConfigError("there is no checkpoint to cool down from; pass ckpt_path", key)
        if self._options.cooldown_from_checkpoint and resumes_swa:
            raise ConfigError("SWA sets the rate from this checkpoint on; remove it", key)
        if resumes:
            repairs.reset_validation_count(trainer)
            repairs.start_next_epoch(trainer)
        remaining = remaining_run(trainer, internals.first_batch(trainer))
        controllers = {}
        for index in self._snapshots:
            try:
                if resumes:
                    controller = self._resume(index, remaining)
                else:
                    controller = self._start_fresh(index, remaining, has_checkpoint)
            except MissingLength as error:
                reason = remaining.why_unknown(error.argument)
                error.problem += f", but {reason}; pass {error.argument} to ScheduleCallback"
                raise
            refuse_hindered_cooldown(trainer, controller, remaining)
            self._warnings += controller.check()
            if resumes_swa:
                controller.hand_over()
            controller.claim.take(controller.optimizer)
            controllers[index] = controller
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
        controller = self._controller(index, snapshot, remaining.lengths(0, None), None)
        controller.adopt_new_groups()
        return controller

    def _resume(self, index: int, remaining: RemainingRun) -> Controller:
        self._refuse_what_cannot_load(index)  # again, for a sharded strategy
        trainer, snapshot, saved = self._trainer, self._snapshots[index], self._state().of_optimizer(index)
        is_automatic = self._module.automatic_optimization
        step = trainer.global_step if is_automatic else updates_in_checkpoint(trainer, snapshot.optimizer, saved)
        controller = self._controller(index, snapshot, remaining.lengths(step, saved), saved)
        if lines := controller.resume(ResumePoint(step, saved, self._state().plateau, live_rates(snapshot.optimizer))):
            which = f" optimizer {index}" if len(trainer.optimizers) > 1 else ""
            self._announcements.append("\n  ".join([f"ScheduleCallback resumes{which} at step {step}:", *lines]))
        if saved:
            finetuning.unfreeze_as_saved(self._module, saved)
        return controller

    def _controller(self, index: int, snapshot: Snapshot, derived: Lengths, saved: OptimizerState | None) -> Controller:
        schedule, key = self._schedules[index], f"schedule.{index}" if self._is_listed else "schedule"
        assert schedule is not None
        lengths = run_lengths(derived, self._options.given_lengths(index, len(self._schedules)), saved, self._options)
        plan = make_plan(schedule, self._options, lengths, snapshot.plan_groups(), snapshot.own_rate, key)
        return Controller(snapshot, plan, self._options, self.messages)
