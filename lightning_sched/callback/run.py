"""`Run`: the callback's work from the first update to the last."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import LBFGS, Optimizer

from lightning_sched.callback import budget, deepspeed, finetuning, internals, repairs, swa
from lightning_sched.callback.counting import BatchMeter
from lightning_sched.callback.drift import DriftWatch
from lightning_sched.callback.length import remaining_run
from lightning_sched.callback.logs import RateLog, show_groups
from lightning_sched.callback.manual import UpdateCounter
from lightning_sched.callback.plateau import PlateauFeed
from lightning_sched.callback.schedule_free import ModeSwitch
from lightning_sched.callback.steering import Steering
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.counts import added_up
from lightning_sched.engine.edits import Request
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.options import Options
from lightning_sched.engine.state import State
from lightning_sched.engine.watch import Control
from lightning_sched.optim.assignment import members_of
from lightning_sched.optim.frozen import FrozenWatch
from lightning_sched.optim.optimizer import BurnOptimizer
from lightning_sched.schedules.clocks import Clock


class Run:
    def __init__(
        self,
        trainer: Trainer,
        controllers: dict[int, Controller],
        meter: BatchMeter | None,
        options: Options,
        saved: State,
        messages: Messages,
    ) -> None:
        module, self._first = trainer.lightning_module, next(iter(controllers.values()))
        self._trainer, self._controllers, self._messages = trainer, controllers, messages
        self._meter = meter
        self._first_global_step = saved.first_global_step
        self._deepspeed = deepspeed.engine_of(trainer)
        self._updates_before = self._updates_made() - self._first.step  # those made before the schedule began
        self._plateau: PlateauFeed | None = None
        if plateau := self._first.plateau:
            self._plateau = PlateauFeed(trainer, [*controllers.values()], plateau.config.monitor, saved, messages)
        self._is_manual = not module.automatic_optimization
        self._follows_added_groups = finetuning.sets_rates_of_added_groups(trainer)
        self._log = RateLog(trainer, options.log_name, messages)
        self._modes = ModeSwitch(trainer.optimizers, module)
        self._frozen = FrozenWatch(members_of(module) if trainer.is_global_zero else ())
        self._last_batch_idx: int | None = None
        self._global_step = trainer.global_step  # at the start of the batch
        self._is_in_batch, self._is_after_batch = False, internals.resumes_in_validation(trainer)
        self._batches_seen: int | None = None  # in the last epoch that ran whole
        self._began_mid_epoch = bool(internals.first_batch(trainer))
        self._drifts: dict[int, DriftWatch] = {}
        self._update_counters: dict[int, UpdateCounter] = {}
        remaining = remaining_run(trainer, internals.first_batch(trainer))
        is_a_stream = internals.trains_on_a_stream(trainer)
        self._set_attributes()
        for index, controller in controllers.items():
            controller.write()
            given = options.given_lengths(index, len(trainer.optimizers))
            self._drifts[index] = DriftWatch(controller, given, self._is_manual, remaining, is_a_stream, messages)
            if self._is_manual:
                write = partial(controller.before_update, self._follows_added_groups)
                log = partial(self._log.after_updates, {index: controller})
                self._update_counters[index] = UpdateCounter(trainer, controller, write, log)
            if isinstance(controller.optimizer, BurnOptimizer):
                controller.optimizer.frozen.hand_over()
        show_groups(controllers)
        budget.announce_if_spent(self._first, messages)
        self._next_batch = internals.first_batch(trainer)
        self._steering = Steering(trainer, [*controllers.values()], self._first_batch_without_update, messages)

    def begin(self, control: Control | None) -> None:
        self._steering.begin(control)

    @property
    def cooldown_progress(self) -> int | None:
        """How far the run is into a cooldown from a checkpoint or an edit, on its clock. `None` if it is in none."""
        cooldown = self._first.plan.cooldown
        return None if cooldown is None else self._first.position[cooldown.clock] - cooldown.start

    def edit(self, request: Request) -> None:
        """Apply an edit from the first update that has not read its rate yet."""
        is_under_way = self._is_in_batch and not self._is_manual
        reads_early = isinstance(self._first.optimizer, LBFGS)  # before it calls `training_step`
        is_too_late = is_under_way and (reads_early or self._has_updated_in_this_batch())
        self._steering.edit(request, is_too_late)
        if is_under_way and not is_too_late:
            self._write()

    def before_epoch(self) -> None:
        """Write the rates, since callbacks that add a group at the start of an epoch read them."""
        self._next_batch = 0
        if self._plateau:
            self._plateau.before_epoch()
        self._write()

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        self._is_in_batch, self._is_after_batch, self._global_step = True, False, self._trainer.global_step
        if self._last_batch_idx is None:
            repairs.restore_accumulation(self._trainer)
        if self._plateau:
            self._plateau.before_batch(batch_idx)
        if self._meter:
            self._meter.start_batch(batch)
        self._set_attributes()
        self._write()
        if batch_idx == 0 or self._last_batch_idx is None:
            remaining = remaining_run(self._trainer, batch_idx, self._batches_seen)
            for drift in self._drifts.values():
                drift.at_epoch_start(remaining)
        self._last_batch_idx = self._next_batch = batch_idx
        self._modes.start_batch()
        for counter in self._update_counters.values():
            counter.start_batch()

    def during_update(self, optimizer: Optimizer) -> None:
        for index, controller in self._controllers.items():
            if not self._is_manual:
                controller.verify()
            elif optimizer is controller.optimizer:
                self._update_counters[index].before_optimizer_step()

    def after_batch(self, batch_idx: int) -> None:
        self._is_in_batch, self._is_after_batch = False, True
        self._modes.end_batch()
        self._frozen.check(self._trainer.optimizers)
        updated = self._count_manual_updates() if self._is_manual else self._count_automatic_update()
        if self._meter:
            self._meter.end_batch()
            if updated:
                self._consume(self._meter.take())
        for index in updated:
            self._drifts[index].after_update()
        self._next_batch = None if internals.is_last_batch(self._trainer) else batch_idx + 1
        if updated:
            self._steering.after_update()
        self._log.after_updates(updated)
        if self._plateau and self._first.is_in_charge:
            self._plateau.after_batch(batch_idx)

    def pause(self) -> None:
        """Call it before a validation, and at the end of an epoch."""
        self._log.catch_up()
        self._modes.evaluate()

    def after_validation(self) -> None:
        if self._plateau and self._first.is_in_charge:
            self._plateau.after_validation()

    def before_another_evaluation(self) -> None:
        """Call it before a `validate`, `test` or `predict` that runs in the middle of a fit."""
        self._modes.evaluate_between_batches()

    def after_epoch(self) -> None:
        trainer = self._trainer
        self.pause()
        self._next_batch = 0
        self._is_in_batch = False  # a module can end the epoch in on_train_batch_start
        is_stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        is_cut_short = is_stopping and not internals.is_last_batch(trainer)
        if self._last_batch_idx is not None and not self._began_mid_epoch:
            self._batches_seen = self._last_batch_idx + 1
        self._began_mid_epoch = False
        for drift in [] if is_stopping else self._drifts.values():
            drift.at_epoch_end()
        if self._plateau and self._first.is_in_charge:
            self._plateau.at_epoch_end(is_cut_short)

    def finish(self) -> None:
        self._modes.evaluate()
        if self._plateau:
            self._plateau.at_end()
        for drift in self._drifts.values():
            drift.at_end(budget.is_out_of_time(self._trainer))
        uncounted = self._meter.uncounted(with_this_batch=False) if self._meter else {}
        for controller in self._controllers.values():
            budget.warn_if_unspent(self._trainer, controller, uncounted, self._messages)
            if controller.is_finished:
                controller.check_in_hindsight()

    def detach(self) -> None:
        self._modes.detach()
        self._steering.close()
        for controller in self._controllers.values():
            controller.claim.release(controller.optimizer)

    def state(self) -> State:
        controllers = [self._controllers.get(index) for index in range(max(self._controllers) + 1)]
        optimizers = [controller.state() if controller else None for controller in controllers]
        has_updated = self._has_updated_in_this_batch()
        uncounted = self._meter.uncounted(has_updated) if self._meter else {}
        if has_updated and uncounted:  # the run was interrupted before that update was counted
            optimizers = [each and replace(each, consumed=added_up(each.consumed, uncounted, 0)) for each in optimizers]
            uncounted = {}
        return State(
            optimizers,
            self._first.plateau,
            last_validated_batch=self._plateau.last_validated_batch if self._plateau else None,
            swa_has_started=not self._first.is_in_charge,
            epoch_value=self._plateau.epoch_value() if self._plateau else None,
            first_global_step=self._first_global_step,
            uncounted=uncounted,
        )

    def interruption(self) -> repairs.Interruption:
        trainer, has_updated = self._trainer, self._has_updated_in_this_batch()
        awaits_validation = (
            (self._is_after_batch or has_updated)
            and self._plateau is not None
            and not self._plateau.has_validated_this_batch
            and internals.validation_is_due(trainer)
        )
        return repairs.Interruption(has_updated, awaits_validation)

    def _has_updated_in_this_batch(self) -> bool:
        if self._is_manual:
            return all(counter.has_updated_in_this_batch for counter in self._update_counters.values())
        return self._is_in_batch and self._trainer.global_step > self._global_step

    def _first_batch_without_update(self) -> int | None:
        if self._next_batch is not None and self._has_updated_in_this_batch():
            return None if internals.is_last_batch(self._trainer) else self._next_batch + 1
        return self._next_batch

    def _set_attributes(self) -> None:
        if self._first.plan.values:
            self._first.set_attributes()

    def _consume(self, amounts: Mapping[Clock, int]) -> None:
        for controller in self._controllers.values():
            controller.consume(amounts)

    def _write(self) -> None:
        self._log.forget()
        optimizers = self._trainer.optimizers
        for index, controller in self._controllers.items():
            if index >= len(optimizers) or optimizers[index] is not controller.optimizer:
                raise ConfigError(
                    "the optimizer was replaced mid-run, and the new one has no schedule; keep one optimizer and "
                    "add groups to it, or start a new fit"
                )
            if self._trainer.lr_scheduler_configs:
                swa.hand_over_if_started(self._trainer, controller, self._messages)
            if not self._is_manual:
                controller.move_to(self._updates_made() - self._updates_before)
            controller.before_update(self._follows_added_groups)

    def _count_automatic_update(self) -> dict[int, Controller]:
        step = self._first.step
        self._first.after_update()
        self._first.move_to(self._updates_made() - self._updates_before)
        if self._deepspeed is not None:
            return self._controllers if self._first.step > step else {}
        return {} if internals.is_accumulating(self._trainer) else self._controllers

    def _updates_made(self) -> int:
        return self._trainer.global_step if self._deepspeed is None else int(self._deepspeed.global_steps)

    def _count_manual_updates(self) -> dict[int, Controller]:
        trainer, updated = self._trainer, {}
        is_uneven = trainer.max_steps != -1 and trainer.global_step - self._global_step != len(trainer.optimizers)
        for index, counter in self._update_counters.items():
            updates = counter.end_batch()
            self._drifts[index].after_manual_batch(trainer.fit_loop.total_batch_idx, updates, is_uneven)
            if updates:
                updated[index] = self._controllers[index]
        return updated
