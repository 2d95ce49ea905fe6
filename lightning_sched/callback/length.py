"""Reads from a Trainer how many updates are left, and tells the engine whenever that may have changed."""

import math
import sys
from dataclasses import replace

from lightning.pytorch import Trainer

from lightning_sched import integrations
from lightning_sched.callback import internals
from lightning_sched.config.errors import ConfigError, Phrase
from lightning_sched.engine.engine import Engine
from lightning_sched.plan.planner import DRIFT, Epochs, RemainingRun
from lightning_sched.plan.state import RealEpoch
from lightning_sched.schedules.resolved import LENGTHS

_TRIAL_BATCHES = 10


def _stated_batches(trainer: Trainer) -> int | None:
    if trainer.num_training_batches != math.inf:
        return int(trainer.num_training_batches)
    return trainer.limit_train_batches if isinstance(trainer.limit_train_batches, int) else None


def remaining_run(trainer: Trainer, batch: int | None, epochs: Epochs, first_epoch: int) -> RemainingRun:
    """The schedule began in `first_epoch`."""
    max_epochs = trainer.max_epochs
    if max_epochs in (None, -1) or internals.has_default_epoch_limit(trainer):
        max_epochs = None
    elif swa := internals.find_callback(trainer, "StochasticWeightAveraging"):
        max_epochs = swa.swa_end + 1  # it has added an epoch that only refreshes batch norms

    # In manual optimization `global_step` sums over the optimizers, each of which is taken to step once a batch.
    steps_left = math.ceil((trainer.max_steps - trainer.global_step) / len(trainer.optimizers))
    scheduler = internals.find_callback(trainer, "GradientAccumulationScheduler")
    accumulation = scheduler.get_accumulate_grad_batches if scheduler else lambda epoch: trainer.accumulate_grad_batches
    batches = epochs.length(stated := _stated_batches(trainer))
    ends_at = internals.batches_of_this_epoch(trainer)
    if batches and epochs.resumed_at and internals.starts_its_stream_over(trainer, (batch or 0) >= batches):
        ends_at = min(epochs.resumed_at + batches, stated or sys.maxsize)
    remaining = RemainingRun(
        batches=batches,
        ends_at=ends_at,
        accumulation=accumulation,
        settled_from=max(scheduler.scheduling) if scheduler else 0,
        epoch=trainer.current_epoch,
        epochs_done=trainer.current_epoch - first_epoch,
        is_a_stream=internals.trains_on_a_stream(trainer),
        may_vary=internals.epochs_may_vary(trainer),
        batch=batch,
        epochs_left=None if max_epochs is None else max_epochs - internals.epochs_done(trainer),
        steps_left=None if trainer.max_steps == -1 else steps_left,
    )
    own_loop = integrations.own_loop(trainer)
    return _carrying(remaining, own_loop.batches_carried()) if own_loop else remaining


def _carrying(remaining: RemainingRun, carried: int) -> RemainingRun:
    """Adjust the run for a loop that carries an unfinished accumulation into the next epoch.

    `max_steps` counts only whole accumulations within an epoch, so it allows more updates.
    """
    accumulation, batches, steps = remaining.accumulation(remaining.epoch), remaining.batches, remaining.steps_left
    if steps is not None and steps > 0 and batches is not None:
        done = batches if remaining.batch is None else remaining.batch
        if batches < accumulation:  # Lightning never counts a step
            return replace(remaining, carried=carried, steps_left=None)
        epochs, last = divmod(steps + done // accumulation - 1, batches // accumulation)
        steps = (carried + epochs * batches + (last + 1) * accumulation - done) // accumulation
    return replace(remaining, carried=carried, steps_left=steps)


class LengthTracker:
    def __init__(self, trainer: Trainer, engine: Engine, first_epoch: int) -> None:
        self._trainer, self._engine, self.first_epoch = trainer, engine, first_epoch
        self._is_exact = trainer.lightning_module.automatic_optimization and not internals.is_dev_run(trainer)
        self.expected_end = 0.0  # of this epoch, in batches

    def remaining(self, batch: int | None) -> RemainingRun:
        return remaining_run(self._trainer, batch, self._engine.epochs, self.first_epoch)

    def look_ahead(self, batch: int) -> None:
        """Call it before an epoch's first batch, from its `expected_end` on, and when the Trainer's limits change."""
        self._engine.epochs.reach(batch)
        self._engine.look_ahead(remaining := self.remaining(batch), self._is_exact)
        updates, real = remaining.updates_in(1), self._engine.epochs.real
        end = batch + updates * self._trainer.accumulate_grad_batches if updates else math.inf
        self.expected_end = max(end, real.begun) if real and real.batches == remaining.batches else end

    def after_uneven_batch(self, index: int, updates: int) -> None:
        """The derived lengths assume that, in manual optimization, every optimizer makes one update in each batch."""
        trainer, controller = self._trainer, self._engine.controllers[index]
        plan, batch = controller.plan, trainer.fit_loop.total_batch_idx
        derived = [name for name in reversed(plan.lengths_used) if name in LENGTHS]
        derived = [name for name in derived if name not in self._engine.given_lengths(index)]
        if plan.cooldown or not derived or (updates == 1 and "total_steps" not in derived):
            return
        if batch < _TRIAL_BATCHES:
            seen = f"an optimizer made {updates} updates" if updates != 1 else "another optimizer did not make one"
            raise ConfigError(
                f"The run's length assumes one update for each optimizer and batch, but in batch {batch} {seen}. Pass "
                f"{derived[0]} to ScheduleCallback, as a list with one for each optimizer."
            )
        remaining = self.remaining(None if internals.is_last_batch(trainer) else trainer.fit_loop.batch_idx + 1)
        lengths, left = remaining.lengths(controller.step), remaining.updates_left
        drift = max(abs((lengths[name] or 0) - (getattr(plan, name) or 0)) for name in ("total_steps", "shift"))
        # Each new plan stays in the checkpoints, so a small drift waits.
        if left != 0 and drift >= DRIFT * (left or remaining.batches or 0):
            self._engine.set_lengths(index, lengths)

    def after_epoch(self, begun: int, done: int | None, is_stopping: bool) -> None:
        """These count the epoch's batches. `done` is `None` if Lightning has known the last of them to be the last."""
        trainer, batches, stated = self._trainer, begun if done is None else done, _stated_batches(self._trainer)
        if done is not None and not integrations.own_loop(trainer):  # Lightning has dropped the last accumulation
            batches -= batches % trainer.accumulate_grad_batches
        if self._engine.epochs.end(RealEpoch(batches, begun, stated), is_stopping):
            remaining = self.remaining(0)  # `max_epochs` has counted this epoch by now, and `current_epoch` has not
            epoch = remaining.epoch + 1
            remaining = replace(remaining, epoch=epoch, epochs_done=epoch - self.first_epoch, ends_at=None)
            self._refuse_if_ranks_may_differ(remaining)
            if batches != stated:  # so that the epoch's checkpoint has it
                self._engine.look_ahead(remaining, self._is_exact)

    def _refuse_if_ranks_may_differ(self, remaining: RemainingRun) -> None:
        """Without `max_epochs`, the ranks' epochs may end at different steps, so they cannot ask each other."""
        engine = self._engine
        for index, controller in engine.controllers.items():
            is_derived = "steps_per_epoch" in set(controller.plan.lengths_used) - {*engine.given_lengths(index)}
            if is_derived and engine.epochs.real and engine.ranks.size > 1 and remaining.epochs_left is None:
                problem = "the data has another length than it states, so the ranks may count their epochs differently"
                raise ConfigError(Phrase(f"{problem}; ", engine.messages.pass_argument("steps_per_epoch")))
