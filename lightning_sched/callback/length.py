"""How many updates a run will make."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from lightning.pytorch import Trainer

from lightning_sched.callback import deepspeed, internals, swa
from lightning_sched.engine.planner import Lengths
from lightning_sched.engine.state import OptimizerState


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
    carried: int | None = None  # the batches of an unfinished accumulation, if that goes on into the next epoch

    @property
    def updates_left(self) -> int | None:
        by_epochs = None if self.epochs_left is None else self.updates_in(self.epochs_left)
        return min((limit for limit in (by_epochs, self.steps_left) if limit is not None), default=None)

    def updates_left_with(self, surplus: int) -> int:
        """Like `updates_left`, if the epochs together make `surplus` more updates than planned. It is 0 if unknown."""
        by_epochs = None if self.epochs_left is None else self.updates_in(self.epochs_left)
        limits = [None if by_epochs is None else by_epochs + surplus, self.steps_left]
        return min((limit for limit in limits if limit is not None), default=0)

    def updates_in(self, epochs: int) -> int | None:
        """The updates of the next `epochs` epochs, of which the first may be under way."""
        if self.batches is None:
            return None
        if epochs < 1:
            return 0
        if self.carried is not None:
            batches = epochs * self.batches - (self.batches if self.batch is None else self.batch)
            return (self.carried + batches) // self.accumulation(self.epoch)
        if self.batch is None or self.batch >= self.batches:
            first = int(self.batch is not None)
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

    def lengths(self, step: int, saved: OptimizerState | None) -> Lengths:
        """Return the lengths of the whole run, of which `step` updates are done.

        `steps_per_epoch` is unknown if the past epochs had another number of updates.
        """
        left, per_epoch = self.updates_left, self.steps_per_epoch
        if saved:
            past_differs = per_epoch != saved.plan.steps_per_epoch
        else:  # a resume can shift Lightning's count of epochs by one
            past_differs = per_epoch is not None and abs(step - self.epoch * per_epoch) > per_epoch
        total = None if left is None else max(step + left, 1)
        return {"total_steps": total, "steps_per_epoch": None if past_differs else per_epoch}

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


def remaining_run(trainer: Trainer, batch: int | None, batches_seen: int | None = None) -> RemainingRun:
    """`batches_seen` is the length that data without a length turned out to have."""
    batches: float | None = trainer.num_training_batches
    if batches == math.inf:
        limit = trainer.limit_train_batches
        batches = batches_seen or (limit if isinstance(limit, int) else None)

    max_epochs = trainer.max_epochs
    if max_epochs in (None, -1) or internals.has_default_epoch_limit(trainer):
        max_epochs = None
    else:
        max_epochs = swa.training_epochs(trainer) or max_epochs

    # In manual optimization `global_step` sums over the optimizers, each of which is taken to step once a batch.
    steps_left = math.ceil((trainer.max_steps - trainer.global_step) / len(trainer.optimizers))
    scheduler = internals.find_callback(trainer, "GradientAccumulationScheduler")
    remaining = RemainingRun(
        batches=None if batches is None else int(batches),
        accumulation=scheduler.get_accumulate_grad_batches
        if scheduler
        else lambda epoch: trainer.accumulate_grad_batches,
        settled_from=max(scheduler.scheduling) if scheduler else 0,
        epoch=trainer.current_epoch,
        batch=batch,
        epochs_left=None if max_epochs is None else max_epochs - internals.epochs_done(trainer),
        steps_left=None if trainer.max_steps == -1 else steps_left,
    )
    engine = deepspeed.engine_of(trainer)
    return remaining if engine is None else _carrying(remaining, deepspeed.batches_carried(engine))


def _carrying(remaining: RemainingRun, carried: int) -> RemainingRun:
    """Adjust the run for DeepSpeed.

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
