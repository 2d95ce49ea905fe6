"""How many updates a run will make. If that turns out otherwise, the engine is told."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from lightning.pytorch import Trainer

from lightning_sched import integrations
from lightning_sched.callback import internals
from lightning_sched.config.errors import ConfigError, Phrase
from lightning_sched.engine.engine import Engine
from lightning_sched.plan.planner import Lengths
from lightning_sched.plan.state import RealEpoch, State
from lightning_sched.schedules.resolved import LENGTHS

_TRIAL_BATCHES = 10
_LEEWAY = 1.1  # by which epochs of one kind differ
_DRIFT = 0.01  # of the rest of the run. Each new plan stays in the checkpoints, so a smaller one waits


@dataclass(frozen=True)
class RemainingRun:
    """The rest of a run, from a place in it. `None` stands for unknown or unlimited."""

    batches: int | None  # the batches in an epoch
    accumulation: Callable[[int], int]  # the accumulation in a given epoch
    settled_from: int  # the epoch from which the accumulation no longer changes
    epoch: int
    batch: int | None  # the index of the next batch, or `None` if this epoch has none left
    epochs_left: int | None  # this one included
    steps_left: int | None  # by `max_steps`
    epochs_done: int  # since the schedule began
    carried: int | None = None  # the batches of an unfinished accumulation, if that goes on into the next epoch

    @property
    def updates_left(self) -> int | None:
        by_epochs = None if self.epochs_left is None else self.updates_in(self.epochs_left)
        return min((limit for limit in (by_epochs, self.steps_left) if limit is not None), default=None)

    def updates_in(self, epochs: int) -> int | None:
        """The updates of the next `epochs` epochs, of which the first may be under way."""
        if self.batches is None:
            return None
        if epochs < 1:
            return 0
        if self.carried is not None:
            batches = epochs * self.batches - (self.batches if self.batch is None else self.batch)
            return (self.carried + batches) // self.accumulation(self.epoch)
        if self.batch is None:
            first = 0
        elif self.batch >= self.batches:  # this epoch is longer than expected, so look ahead by a little at a time
            first = 1 + (self.batch - self.batches) // (8 * self.accumulation(self.epoch))
        else:
            first = self._per_epoch(self.epoch) - self.batch // self.accumulation(self.epoch)
        end = self.epoch + epochs
        settled = min(max(self.settled_from, self.epoch + 1), end)
        changing = sum(self._per_epoch(epoch) for epoch in range(self.epoch + 1, settled))
        return first + changing + (end - settled) * self._per_epoch(settled)

    @property
    def steps_per_epoch(self) -> int | None:
        """The updates in an epoch, or `None` if the epochs of the run differ."""
        if self.batches is None or (self.carried is not None and self.batches % self.accumulation(self.epoch)):
            return None
        last = self.settled_from if self.epochs_left is None else self.epoch + self.epochs_left - 1
        counts = {self._per_epoch(epoch) for epoch in range(max(min(last, self.settled_from), 0) + 1)}
        return counts.pop() if len(counts) == 1 else None

    def lengths(self, step: int) -> Lengths:
        """Return the lengths of the whole run, of which `step` updates are done."""
        left, per_epoch, shift = self.updates_left, self.steps_per_epoch, 0
        if per_epoch is not None:
            shift = (self.epochs_done + 1) * per_epoch - cast(int, self.updates_in(1)) - step
        return {
            "total_steps": None if left is None else max(step + left, 1),
            "steps_per_epoch": per_epoch,
            "shift": shift,
        }

    def why_unknown(self, argument: str) -> str:
        if argument == "budget":
            return "the run has none"
        if self.batches is None and (argument == "steps_per_epoch" or self.epochs_left is not None):
            return "the training data has no length"
        if argument == "steps_per_epoch":
            return "the epochs of this run differ in their number of updates"
        return "the Trainer has neither max_steps nor max_epochs"

    def _per_epoch(self, epoch: int) -> int:
        assert self.batches is not None
        return math.ceil(self.batches / self.accumulation(epoch))


def _stated_batches(trainer: Trainer) -> int | None:
    if trainer.num_training_batches != math.inf:
        return int(trainer.num_training_batches)
    return trainer.limit_train_batches if isinstance(trainer.limit_train_batches, int) else None


def remaining_run(trainer: Trainer, batch: int | None, known: State) -> RemainingRun:
    """Epochs are taken to be as long as the last whole one was, for as long as the data states the same length."""
    batches, real = _stated_batches(trainer), known.real_epoch
    batches = real.batches if real and real.stated == batches else batches

    max_epochs = trainer.max_epochs
    if max_epochs in (None, -1) or internals.has_default_epoch_limit(trainer):
        max_epochs = None
    elif swa := internals.find_callback(trainer, "StochasticWeightAveraging"):
        max_epochs = swa.swa_end + 1  # it has added an epoch that only refreshes batch norms

    # In manual optimization `global_step` sums over the optimizers, each of which is taken to step once a batch.
    steps_left = math.ceil((trainer.max_steps - trainer.global_step) / len(trainer.optimizers))
    scheduler = internals.find_callback(trainer, "GradientAccumulationScheduler")
    accumulation = scheduler.get_accumulate_grad_batches if scheduler else lambda epoch: trainer.accumulate_grad_batches
    remaining = RemainingRun(
        batches=batches,
        accumulation=accumulation,
        settled_from=max(scheduler.scheduling) if scheduler else 0,
        epoch=trainer.current_epoch,
        epochs_done=trainer.current_epoch - known.first_epoch,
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
    """Keeps the derived lengths up to date, and gives one notice if the run departs from a length that stays."""

    def __init__(self, trainer: Trainer, engine: Engine, saved: State, first_batch: int | None) -> None:
        self._trainer, self._engine = trainer, engine
        self.known = State(first_epoch=saved.first_epoch, real_epoch=saved.real_epoch)
        self._is_manual = not trainer.lightning_module.automatic_optimization
        self._is_whole = not first_batch  # whether this epoch has run from its start
        self._last_epoch: RealEpoch | None = None  # that has run whole in this fit
        self.expected_end = 0.0  # of this epoch, in batches

    def remaining(self, batch: int | None) -> RemainingRun:
        return remaining_run(self._trainer, batch, self.known)

    def look_ahead(self, batch: int) -> None:
        """Call it before an epoch's first batch, from its `expected_end` on, and when the Trainer's limits change."""
        real = self.known.real_epoch
        if real and real.stated and self._is_whole and batch > real.begun * _LEEWAY + 1:  # that epoch was an exception
            self.known, real = replace(self.known, real_epoch=None), None
        self._update(remaining := self.remaining(batch))
        updates = remaining.updates_in(1)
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
        if left != 0 and drift >= _DRIFT * (left or remaining.batches or 0):
            self._engine.set_lengths(index, lengths)

    def after_epoch(self, begun: int, done: int | None, is_stopping: bool) -> None:
        """These count the epoch's batches. `done` is `None` if Lightning has known the last of them to be the last."""
        trainer, batches, stated = self._trainer, begun if done is None else done, _stated_batches(self._trainer)
        if done is not None and not integrations.own_loop(trainer):  # Lightning has dropped the last accumulation
            batches -= batches % trainer.accumulate_grad_batches
        is_whole, self._is_whole = self._is_whole, True
        if is_whole and batches and not is_stopping:
            # One short epoch after a longer one may be an exception, so the longer of the last two counts.
            earlier, self._last_epoch = self._last_epoch, RealEpoch(batches, begun, stated)
            longer = earlier if earlier and earlier.stated == stated and earlier.batches > batches else self._last_epoch
            real = None if longer.batches == stated else longer
            self.known = replace(self.known, real_epoch=real)
            remaining = self.remaining(0)  # `max_epochs` has counted this epoch by now, and `current_epoch` has not
            remaining = replace(remaining, epoch=remaining.epoch + 1, epochs_done=remaining.epochs_done + 1)
            self._refuse_if_ranks_may_differ(remaining)
            if batches != stated and remaining.updates_left != 0:  # so that the epoch's checkpoint has it
                self._update(remaining)

    @property
    def leeway(self) -> float:
        """The share by which the run may fall short. Data that misstates its length may vary a little."""
        return _DRIFT if self.known.real_epoch else 0.0

    def _update(self, remaining: RemainingRun) -> None:
        engine, left = self._engine, remaining.updates_left
        for index, controller in engine.controllers.items():
            engine.set_lengths(index, remaining.lengths(controller.step))
            if left is not None and not (self._is_manual or internals.is_dev_run(self._trainer)):
                # Until a whole epoch has run, trust a user who gives a shorter length than the data reports.
                has_a_given_epoch = "steps_per_epoch" in engine.given_lengths(index)
                is_doubtful = has_a_given_epoch or internals.trains_on_a_stream(self._trainer)
                may_end_sooner = is_doubtful and not self._last_epoch and remaining.epochs_left is not None
                engine.expect_end(index, controller.step + left, may_end_sooner)

    def _refuse_if_ranks_may_differ(self, remaining: RemainingRun) -> None:
        """Without `max_epochs`, the ranks' epochs may end at different steps, so they cannot ask each other."""
        for index, controller in self._engine.controllers.items():
            is_derived = "steps_per_epoch" in set(controller.plan.lengths_used) - {*self._engine.given_lengths(index)}
            if is_derived and self.known.real_epoch and self._engine.ranks.size > 1 and remaining.epochs_left is None:
                problem = "the data has another length than it states, so the ranks may count their epochs differently"
                raise ConfigError(Phrase(f"{problem}; ", self._engine.messages.pass_argument("steps_per_epoch")))
