"""`Run`: the callback's work from the first update to the last."""

from functools import partial
from typing import Any

from lightning_sched.callback import internals
from lightning_sched.callback.drift import DriftWatch
from lightning_sched.callback.length import look_ahead
from lightning_sched.callback.logs import RateLog, show_groups
from lightning_sched.callback.manual import ManualClock
from lightning_sched.callback.messages import announce
from lightning_sched.callback.neighbours import find_callback, swa_has_taken_over
from lightning_sched.callback.schedule_free import ModeSwitch
from lightning_sched.callback.start import Start
from lightning_sched.callback.state import FORMAT, State
from lightning_sched.config.errors import ConfigError
from lightning_sched.optim.assignment import members_of
from lightning_sched.optim.frozen import FrozenWatch
from lightning_sched.optim.optimizer import BurnOptimizer


class Run:
    def __init__(self, start: Start) -> None:
        trainer, module = start.trainer, start.module
        self._trainer, self._lanes, self._plateau = trainer, start.lanes, start.plateau
        self._drivers = {index: lane.driver for index, lane in start.lanes.items()}
        self._is_manual = not module.automatic_optimization
        self._log = RateLog(trainer, start.options.log_name)
        self._modes = ModeSwitch(trainer.optimizers, module)
        warned: list[bool] = []
        self._drifts = {
            index: DriftWatch(lane.driver.plan, set(lane.given), self._is_manual, warned)
            for index, lane in start.lanes.items()
        }
        self._clocks: dict[int, ManualClock] = {}
        if self._is_manual:
            wrappers = module.optimizers()
            listed: list[Any] = wrappers if isinstance(wrappers, list) else [wrappers]
            self._clocks = {
                index: ManualClock(driver, listed[index], partial(self._log.after_updates, {index: driver}))
                for index, driver in self._drivers.items()
            }
        self._frozen = FrozenWatch(members_of(module) if trainer.is_global_zero else ())
        self._last_batch_idx: int | None = None
        self._global_step = trainer.global_step
        self._is_between_batches = False

        for driver in self._drivers.values():
            if isinstance(driver.optimizer, BurnOptimizer):
                driver.optimizer.frozen.hand_over()
            driver.follows_added_groups = find_callback(trainer, "BackboneFinetuning") is not None
            driver.has_stood_down = start.swa_is_in_charge
            driver.write()
        show_groups(self._drivers)
        self._stop_after_cooldown()

    @property
    def _has_stood_down(self) -> bool:
        return any(driver.has_stood_down for driver in self._drivers.values())

    def before_epoch(self) -> None:
        """Callbacks that add a group read the live rate here."""
        self._log.forget()
        self._write()

    def before_batch(self, batch_idx: int) -> None:
        trainer = self._trainer
        self._log.forget()
        self._is_between_batches, self._global_step = False, trainer.global_step
        for driver in () if self._is_manual else self._drivers.values():
            driver.step = self._global_step
        if self._last_batch_idx is None and (scheduler := find_callback(trainer, "GradientAccumulationScheduler")):
            # A mid-epoch resume skips the hook in which it sets this.
            trainer.accumulate_grad_batches = scheduler.get_accumulate_grad_batches(trainer.current_epoch)
        self._write()
        if (batch_idx == 0 or self._last_batch_idx is None) and not self._has_stood_down:
            seen = None if self._last_batch_idx is None else self._last_batch_idx + 1
            outlook = look_ahead(trainer, batch_idx, seen)
            for index, driver in self._drivers.items():
                self._drifts[index].at_epoch_start(driver.step, outlook)
        self._last_batch_idx = batch_idx
        self._modes.start_batch()
        for clock in self._clocks.values():
            clock.start_batch()

    def verify(self) -> None:
        """In manual optimization the clocks do this, around each update."""
        if not self._is_manual:
            for driver in self._drivers.values():
                driver.verify()

    def after_batch(self) -> None:
        trainer = self._trainer
        self._is_between_batches = True
        self._modes.end_batch()
        self._frozen.check(trainer.optimizers)
        self.verify()
        if self._is_manual:
            updates = {index: clock.end_batch() for index, clock in self._clocks.items()}
            is_uneven = trainer.max_steps != -1 and trainer.global_step - self._global_step != len(trainer.optimizers)
            for index, count in updates.items():
                self._drifts[index].after_manual_batch(trainer.fit_loop.total_batch_idx, count, is_uneven)
            updated = {index: driver for index, driver in self._drivers.items() if updates[index]}
        else:
            updated = {} if internals.is_accumulating(trainer) else self._drivers
            for driver in updated.values():
                driver.step = trainer.global_step
        for index, driver in updated.items():
            if not driver.has_stood_down:
                self._drifts[index].after_batch(driver.step)
        self._stop_after_cooldown()
        self._log.after_updates(updated)

    def pause(self) -> None:
        """Before a validation, and at the end of an epoch."""
        self._log.catch_up()
        self._modes.evaluate()

    def after_validation(self) -> None:
        if self._plateau and not self._has_stood_down:
            self._plateau.after_validation(next(iter(self._drivers.values())))
            for driver in self._drivers.values():
                driver.scale = self._plateau.progress.scale

    def amend_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A resume must not skip a validation that the plateau has yet to count."""
        if self._plateau and self._is_between_batches and not self._plateau.has_seen_this_batch:
            internals.keep_validation_due(self._trainer, checkpoint)

    def finish(self) -> None:
        self._modes.evaluate()
        if not self._has_stood_down:
            for index, driver in self._drivers.items():
                self._drifts[index].at_end(driver.step)

    def detach(self) -> None:
        self._modes.detach()
        for clock in self._clocks.values():
            clock.detach()

    def to_state(self) -> State:
        for driver in self._drivers.values():
            driver.adopt_new_groups(driver.main)
        count = max(self._lanes) + 1
        return {
            "format": FORMAT,
            "optimizers": [self._lanes[i].to_state() if i in self._lanes else None for i in range(count)],
            "plateau": self._plateau and self._plateau.to_state(),
            "stood_down": self._has_stood_down,
        }

    def _write(self) -> None:
        optimizers = self._trainer.optimizers
        for index, driver in self._drivers.items():
            if index >= len(optimizers) or optimizers[index] is not driver.optimizer:
                raise ConfigError(
                    "the optimizer was replaced mid-run, and the new one has no schedule; keep one optimizer and "
                    "add groups to it, or start a new fit"
                )
            if swa_has_taken_over(self._trainer, driver.optimizer) and not driver.has_stood_down:
                driver.has_stood_down = True
                announce(f"SWA sets the rate from step {driver.step} on, so ScheduleCallback stands down.")
            driver.before_update()

    def _stop_after_cooldown(self) -> None:
        if all((cooldown := each.plan.cooldown) and each.step >= cooldown.end for each in self._drivers.values()):
            self._trainer.should_stop = True
