"""`Run`: the callback's work from the first update to the last. It tells the engine when things happen."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch.optim import LBFGS, Optimizer

from lightning_sched import integrations
from lightning_sched.callback import budget, internals
from lightning_sched.callback.length import LengthTracker
from lightning_sched.callback.logs import as_file_names, keeps_keys_as_files
from lightning_sched.callback.manual import UpdateCounter
from lightning_sched.callback.plateau import PlateauFeed
from lightning_sched.callback.start import FitStart, refuse_if_trained, refuse_other_schedulers
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.control import Control
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.engine import Engine
from lightning_sched.engine.monitor import Monitor
from lightning_sched.engine.optimizers import inner_optimizers
from lightning_sched.plan.edits import Request
from lightning_sched.plan.plan import Transition, numbered
from lightning_sched.plan.state import State

_ADDS_GROUPS = ("on_train_epoch_start", "on_train_epoch_end", "unfreeze_and_add_param_group")


class Run:
    def __init__(self, trainer: Trainer, start: FitStart, saved: State) -> None:
        module, first_batch, engine = trainer.lightning_module, internals.first_batch(trainer), start.engine
        self._trainer, self.engine, self._counters, self._left_out = trainer, engine, start.counters, start.left_out
        self._first_global_step = saved.first_global_step
        self._own_loop = integrations.own_loop(trainer)
        self._updates_before = self._updates_made() - engine.first.step  # those made before the schedule began
        self._is_manual = not module.automatic_optimization
        self._modes = integrations.mode_switch([[each, *inner_optimizers(each)] for each in trainer.optimizers], module)
        self._plateau = PlateauFeed(trainer, engine, engine.plateau.config.monitor, saved) if engine.plateau else None
        self._log = _RateLog(trainer, engine)
        # Where the Trainer is.
        self._global_step = trainer.global_step  # at the start of the batch
        self._is_in_batch, self._is_after_batch = False, internals.resumes_in_validation(trainer)
        self._has_begun, self._batches_begun = False, 0  # in this fit, and in this epoch
        self._next_batch = first_batch  # or `None` if this epoch has none left
        self._limits: tuple[int | None, ...] = ()
        self._length = LengthTracker(trainer, engine, saved.first_epoch)

        engine.take_charge()
        engine.check_cooldown = self._check_cooldown
        hooks = engine.first.attachment.hooks
        for each in internals.finetuning_callbacks(trainer):
            hooks += [_Patch(each, name, self._at_the_peaks) for name in _ADDS_GROUPS]
        if engine.monitors:
            hooks.append(_Patch(trainer.precision_plugin, "clip_gradients", self._clip))
        if engine.first.plan.values:
            hooks.append(_Patch(trainer.strategy, "on_train_batch_start", self._put_back_values))
        self._manual: dict[int, UpdateCounter] = {}
        for index in engine.controllers if self._is_manual else ():
            self._manual[index] = UpdateCounter(trainer, engine, index, self._log.after_updates)

    def begin(self, control: Control | None) -> None:
        rank_zero_info(self.engine.group_table())
        self.engine.announce_a_spent_budget()
        self.engine.watch(control)
        self._stop_if_over()

    # One update

    def before_batch(self, batch: Any, batch_idx: int) -> None:
        self._is_in_batch, self._is_after_batch, self._global_step = True, False, self._trainer.global_step
        if not self._has_begun:
            internals.restore_accumulation(self._trainer)
        if self._plateau and self.engine.is_in_charge:
            self._plateau.before_batch(batch_idx)
        if self.engine.meter:  # before `training_step`, which may change the batch
            self.engine.meter.start_batch({clock: count(batch) for clock, count in self._counters.items()})
        self._check_optimizers()  # first, since a schedule that SWA takes over may be spent
        limits = self._trainer.max_steps, self._trainer.max_epochs, self._trainer.accumulate_grad_batches
        if batch_idx == 0 or batch_idx >= self._length.expected_end or limits != self._limits:
            self._limits = limits
            self._length.look_ahead(batch_idx)
        self._write(with_the_values=True)
        self._has_begun, self._next_batch, self._batches_begun = True, batch_idx, batch_idx + 1
        if self._modes:
            self._modes.start_batch()
        for counter in self._manual.values():
            counter.start_batch()

    def _put_back_values(self, own: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Only the strategy has a hook between the module's `on_train_batch_start` and its `training_step`."""
        self.engine.first.put_back_attributes()
        own(*args, **kwargs)

    def after_backward(self) -> None:
        if self._left_out:
            self._left_out.average()

    def during_update(self, optimizer: Optimizer) -> None:
        for index, controller in self.engine.controllers.items():
            if not self._is_manual:
                controller.verify()
            elif optimizer is controller.optimizer:
                self._manual[index].before_optimizer_step()
        scaler = getattr(self._trainer.precision_plugin, "scaler", None) if self.engine.monitors else None
        monitor = self._monitor_of(optimizer) if scaler else None
        if scaler and monitor and any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
            monitor.expect_step(scaler.get_scale)

    def _clip(
        self, own: Callable[..., None], optimizer: Optimizer, clip_val: float = 0, *args: Any, **more: Any
    ) -> None:
        """The guard comes after the module's own hooks and before Lightning's clipping, where there is no hook."""
        is_still_scaled = self._is_manual and getattr(self._trainer.precision_plugin, "scaler", None)
        if clip_val and not is_still_scaled and (monitor := self._monitor_of(optimizer)):
            monitor.look()
        own(optimizer, clip_val, *args, **more)

    def _monitor_of(self, optimizer: Optimizer) -> Monitor | None:
        pairs = self.engine.monitors.items()
        candidates = optimizer, getattr(optimizer, "optimizer", None)  # it may be Lightning's wrapper
        return next((each for index, each in pairs if self.engine.controllers[index].optimizer in candidates), None)

    def after_batch(self, batch_idx: int) -> None:
        trainer, engine = self._trainer, self.engine
        engine.first.check_attributes()
        self._is_in_batch, self._is_after_batch = False, True
        self._next_batch = None if internals.is_last_batch(trainer) else batch_idx + 1
        if self._modes:
            self._modes.end_batch()
        for monitor in engine.monitors.values():
            monitor.end_batch()
        updated = self._count_manual_updates() if self._is_manual else self._count_automatic_update()
        if engine.meter:
            engine.meter.end_batch()
        if updated:
            engine.after_update(is_the_last=0 <= trainer.max_steps <= trainer.global_step)
            self._stop_if_over()
            self._log.after_updates(updated)
        for index in updated:
            engine.notice_an_overrun(index)
        if self._plateau and engine.is_in_charge:
            self._plateau.after_batch(batch_idx)

    # Between updates

    def before_epoch(self) -> None:
        """Write the rates and the values, since the hooks at the start of an epoch may read them."""
        self._next_batch = 0
        if self._plateau and self.engine.is_in_charge:
            self._plateau.before_epoch()
        for controller in self.engine.controllers.values():  # this is where a module is most often changed
            controller.next_audit = 0
        self._check_optimizers()
        self._write(with_the_values=True)

    def _at_the_peaks(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Show a finetuning callback each group at the peak that is still to come.

        An added group's rate is its peak. That is then right for a given rate, and for a fraction of another group's.
        """
        with ExitStack() as stack:
            for controller in self.engine.controllers.values():
                stack.enter_context(controller.showing_peaks())
            return own(*args, **kwargs)

    def pause(self) -> None:
        """Call it before a validation, and at the end of an epoch."""
        self._log.catch_up()
        if self._modes:
            self._modes.evaluate()

    def after_validation(self) -> None:
        if self._plateau and self.engine.is_in_charge:
            self._plateau.after_validation()

    def before_another_evaluation(self) -> None:
        """Call it before a `validate`, `test` or `predict` that runs in the middle of a fit."""
        if self._modes:
            self._modes.evaluate_between_batches()

    def after_epoch(self) -> None:
        trainer = self._trainer
        self.pause()
        begun, done, self._batches_begun, self._next_batch = self._batches_begun, self._next_batch, 0, 0
        self._is_in_batch = False  # a module can end the epoch in on_train_batch_start
        is_stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        is_cut_short = is_stopping and not internals.is_last_batch(trainer)
        self._length.after_epoch(begun, done, is_stopping)
        if self._plateau and self.engine.is_in_charge:
            self._plateau.at_epoch_end(is_cut_short)

    def edit(self, request: Request) -> None:
        """Apply an edit from the first update that has not read its rate yet."""
        is_under_way = self._is_in_batch and not self._is_manual
        reads_early = isinstance(self.engine.first.optimizer, LBFGS)  # before it calls `training_step`
        is_too_late = is_under_way and (reads_early or self._has_updated_in_this_batch())
        self.engine.edit(request, is_too_late)
        self._stop_if_over()
        if is_under_way and not is_too_late:
            self._write()

    # Saving and ending

    def state(self) -> State:
        is_counted = self._is_manual or self._own_loop is not None
        state = self.engine.state_after_update(is_counted) if self._has_updated_in_this_batch() else self.engine.state()
        return replace(
            state,
            last_validated_batch=self._plateau.last_validated_batch if self._plateau else None,
            swa_has_started=not (self.engine.is_in_charge or self.engine.is_released),
            epoch_value=self._plateau.epoch_value() if self._plateau else None,
            first_global_step=self._first_global_step,
            first_epoch=self._length.first_epoch,
        )

    def interruption(self) -> internals.Interruption:
        trainer, has_updated = self._trainer, self._has_updated_in_this_batch()
        awaits_validation = (
            (self._is_after_batch or has_updated)
            and self._plateau is not None
            and not self._plateau.has_validated_this_batch
            and internals.validation_is_due(trainer)
        )
        return internals.Interruption(has_updated, awaits_validation)

    def finish(self) -> None:
        if self._modes:
            self._modes.evaluate()
        if self._plateau and self.engine.is_in_charge:
            self._plateau.at_end()
        if not internals.is_dev_run(self._trainer):
            self.engine.finish(internals.limit_reached(self._trainer))

    def detach(self) -> None:
        if self._modes:
            self._modes.detach()

    def _write(self, with_the_values: bool = False) -> None:
        self._log.forget()
        if not self._is_manual:  # so there is one optimizer
            self.engine.count_update(0, self._updates_made() - self._updates_before)
        if with_the_values:
            self.engine.set_attributes()
        self.engine.before_update()

    def _check_optimizers(self) -> None:
        trainer, engine = self._trainer, self.engine
        for index, controller in engine.controllers.items():
            is_replaced = index >= len(trainer.optimizers) or trainer.optimizers[index] is not controller.optimizer
            if is_replaced and not engine.is_released:
                raise ConfigError(
                    "the optimizer was replaced mid-run, and the new one has no schedule; keep one optimizer and "
                    "add groups to it, or start a new fit"
                )
            if trainer.lr_scheduler_configs and controller.is_in_charge:
                self._hand_over_to_swa(controller)
            if not (self._has_begun or controller.step) and controller.is_in_charge and controller.overwritten():
                refuse_if_trained(controller.snapshot)

    def _hand_over_to_swa(self, controller: Controller) -> None:
        """`StochasticWeightAveraging` adds a scheduler of its own mid-run. Any other is refused."""
        refuse_other_schedulers(self._trainer, controller.optimizer, self.engine.messages)
        if any(config.scheduler.optimizer is controller.optimizer for config in self._trainer.lr_scheduler_configs):
            controller.hand_over()
            others = " The scheduled hyperparameters stay as they are." if controller.plan.scheduled_keys else ""
            self.engine.messages.announce(
                f"StochasticWeightAveraging sets the learning rate from step {controller.step}. "
                f"ScheduleCallback now only logs it.{others}"
            )

    def _updates_made(self) -> int:
        return self._own_loop.updates_made() if self._own_loop else self._trainer.global_step

    def _count_automatic_update(self) -> Sequence[int]:
        """Return the index of the one optimizer, if it has updated in this batch."""
        controller = self.engine.first
        step = controller.step
        controller.after_update()
        self.engine.count_update(0, self._updates_made() - self._updates_before)
        has_updated = controller.step > step if self._own_loop else not internals.is_accumulating(self._trainer)
        return (0,) if has_updated else ()

    def _count_manual_updates(self) -> Sequence[int]:
        trainer, updated = self._trainer, []
        is_uneven = trainer.max_steps != -1 and trainer.global_step - self._global_step != len(trainer.optimizers)
        for index, counter in self._manual.items():
            updates = counter.end_batch()
            if updates != 1 or is_uneven:
                self._length.after_uneven_batch(index, updates)
            updated += [index] if updates else []
        for counter in self._manual.values() if len(self._manual) == len(trainer.optimizers) else ():
            counter.refuse_a_stand_in(has_any_stepped=bool(updated))
        return updated

    def _has_updated_in_this_batch(self) -> bool:
        if self._is_manual:
            return all(counter.has_updated_in_this_batch for counter in self._manual.values())
        return self._is_in_batch and self._trainer.global_step > self._global_step

    def _stop_if_over(self) -> None:
        self._trainer.should_stop = self.engine.should_stop(self._trainer.should_stop)
        if self.engine.first.plan.cooldown:
            budget.lift_default_epoch_limit(self._trainer)

    def _check_cooldown(self, controller: Controller, cooldown: Transition) -> None:
        trainer, batch = self._trainer, self._next_batch  # the first that has yet to make its update
        if trainer.should_stop and not self.engine.has_stopped and cooldown is not controller.plan.cooldown:
            raise ConfigError("the Trainer has been told to stop, so no update is left for a cooldown", "cooldown")
        if batch is not None and self._has_updated_in_this_batch():
            batch = None if internals.is_last_batch(trainer) else batch + 1
        budget.refuse_hindered_cooldown(trainer, controller, cooldown, self._length.remaining(batch))


class _Patch:
    """Stands in for a method where Lightning has no hook. `around` gets that method, and then its arguments."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around, self._own = owner, name, around, getattr(owner, name)
        setattr(owner, name, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._own,)  # a copy of the owner has no part in the run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._own, *args, **kwargs)

    def remove(self) -> None:
        vars(self._owner).pop(self._name, None)


class _RateLog:
    """Sends the rates straight to the loggers. `self.log` is slow, rounds to float32 and waits for the device."""

    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self._trainer, self._engine = trainer, engine
        self._name = engine.options.log_name if trainer.is_global_zero else None
        self._unlogged: tuple[int, Sequence[int]] | None = None
        self._has_logged = False
        self._file_stores = list(filter(keeps_keys_as_files, trainer.loggers)) if self._name else []

    def after_updates(self, updated: Sequence[int]) -> None:
        """`updated` holds the indices of the optimizers that have updated in this batch."""
        if self._name is None:
            return
        bar = internals.progress_bar_metrics(self._trainer)
        if self._engine.is_released:  # the program may go on with optimizers whose rates we do not know
            known = dict(enumerate(self._trainer.optimizers))
            updated = [index for index in updated if known.get(index) is self._engine.controllers[index].optimizer]
            for index in self._engine.controllers:
                bar.pop(numbered(self._name, index), None)
        for index in updated:  # as text, since the number 1e-5 would show as 0.000
            bar[numbered(self._name, index)] = f"{self._engine.controllers[index].values.main:.3g}"
        self._unlogged = (internals.logging_step(self._trainer), updated)
        monitors = self._engine.monitors
        if internals.logs_this_batch(self._trainer) or (monitors and any(monitors[i].is_notable for i in updated)):
            self._log(self._name, *self._unlogged)

    def catch_up(self) -> None:
        """Log the last batch's rates if a later callback stopped the run, since Lightning logs that batch too."""
        if self._unlogged and self._name and self._trainer.should_stop:
            self._log(self._name, *self._unlogged)

    def forget(self) -> None:
        self._unlogged = None

    def _log(self, name: str, step: int, updated: Sequence[int]) -> None:
        if not self._has_logged and internals.training_logs(self._trainer, name):
            self._engine.messages.warn(
                f"The module logs {name} too, so its values will mix with the rates. "
                "Remove its self.log, or set log_name."
            )
        self._unlogged, self._has_logged, metrics = None, True, dict[str, float]()
        for index in updated:
            metrics |= self._engine.metrics(index)
        for key in ("grad_norm", "skipped") if self._engine.monitors else ():
            if internals.training_logs(self._trainer, key):  # the module's own metric of such a name wins
                metrics.pop(key, None)
        for logger in self._trainer.loggers:
            logger.log_metrics(as_file_names(metrics) if logger in self._file_stores else metrics, step=step)
