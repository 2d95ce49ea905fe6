"""How many updates a run will make, and whether it keeps to that."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from lightning.pytorch import Trainer

from lightning_sched import integrations
from lightning_sched.callback import internals
from lightning_sched.config.errors import ConfigError, Messages, Phrase
from lightning_sched.engine.controller import Controller
from lightning_sched.plan.planner import Lengths
from lightning_sched.plan.state import OptimizerState

_TRIAL_BATCHES = 10
_TOLERATED_SHARE = 0.05  # of an epoch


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
    elif swa := internals.find_callback(trainer, "StochasticWeightAveraging"):
        max_epochs = swa.swa_end + 1  # it has added an epoch that only refreshes batch norms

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


class LengthCheck:
    """Warns once if one optimizer's updates depart from a length that its schedule depends on."""

    def __init__(
        self,
        controller: Controller,
        given: Collection[str],
        is_manual: bool,
        remaining: RemainingRun,
        is_a_stream: bool,
        messages: Messages,
    ) -> None:
        """`given` names the lengths that the user set."""
        self._controller, self._messages = controller, messages
        self._epoch_began_at, self._remaining = controller.step, remaining
        self._has_resumed = controller.step > 0
        plan = controller.plan
        derived = [] if plan.cooldown else [name for name in plan.lengths_used if name not in given]
        self._total_is_derived = "total_steps" in derived
        self.total = plan.end if plan.cooldown or self._total_is_derived or "total_steps" in given else None
        self._per_epoch = plan.steps_per_epoch if "steps_per_epoch" in derived else None
        # We cannot predict the updates of a manual optimizer whose length the user gave. A cooldown stops the run by
        # itself.
        self._foresees_total = self._total_is_derived or not (is_manual or plan.cooldown)
        # Until a whole epoch has run, trust a user who gives a shorter length than the data reports.
        self._doubts_the_data = "total_steps" in given and (is_a_stream or "steps_per_epoch" in given)

    def at_epoch_start(self, remaining: RemainingRun) -> None:
        self._follow_cooldown()
        step, left, per_epoch = self._controller.step, remaining.updates_left, remaining.steps_per_epoch
        self._epoch_began_at, self._remaining = step, remaining
        if self._foresees_total and self.total is not None and left is not None:
            self._compare_totals(self.total, step + left, remaining)
        if self._per_epoch is not None and per_epoch not in (None, self._per_epoch):
            problem = f"The schedule counts {self._per_epoch} updates to an epoch"
            self._warn(f"{problem}, but from step {step} an epoch has {per_epoch}.", "steps_per_epoch")
        elif self._per_epoch is not None and self._has_resumed and remaining.batch == 0:
            self._check_alignment(remaining.epoch, remaining.epoch * self._per_epoch, self._per_epoch)

    def at_epoch_end(self) -> None:
        """Compare the epoch's number of updates with the plan. Do not call it for an epoch that was stopped early."""
        self._follow_cooldown()
        remaining, began_at, step = self._remaining, self._epoch_began_at, self._controller.step
        planned, made = remaining.updates_in(1), step - began_at
        self._epoch_began_at, self._remaining = step, replace(remaining, batches=None)  # until a batch starts
        if planned is None or planned == made:
            self._doubts_the_data &= planned is None
            return
        surplus, epochs = made - planned, remaining.epochs_left or 0
        moves_the_end = self._total_is_derived and began_at + remaining.updates_left_with(surplus) != self.total
        if (self._per_epoch is not None or (epochs and moves_the_end)) and self._controller.is_in_charge:
            per_epoch = self._per_epoch or remaining.steps_per_epoch
            total = began_at + remaining.updates_left_with(surplus * epochs)
            fixes = [f"steps_per_epoch={per_epoch + surplus}"] if per_epoch else []
            if self._total_is_derived and epochs and total != self.total:
                fixes.append(f"total_steps={total}")
            problem = f"Epoch {remaining.epoch} made {made} updates, and the schedule had counted on {planned}."
            fix = self._messages.pass_argument(*fixes)
            self._messages.warn(Phrase(f"{problem} If every epoch is like that, ", fix, "."), "length")

    def after_manual_batch(self, batch: int, updates: int, shares_max_steps_unevenly: bool) -> None:
        """The derived lengths assume that every optimizer makes one update in each batch."""
        self._follow_cooldown()
        if self._total_is_derived and (updates != 1 or shares_max_steps_unevenly):
            argument = "total_steps"
        elif self._per_epoch is not None and updates != 1:
            argument = "steps_per_epoch"
        else:
            return
        seen = f"an optimizer made {updates} updates" if updates != 1 else "another optimizer did not make one"
        problem = f"The run's length assumes one update for each optimizer and batch, but in batch {batch} {seen}."
        if batch < _TRIAL_BATCHES:
            raise ConfigError(f"{problem} Pass {argument} to ScheduleCallback, as a list with one for each optimizer.")
        self._warn(problem, argument)

    def past_the_total(self) -> None:
        if not self._controller.plan.cooldown:  # in which a faster optimizer waits at rate 0 for the others
            self._warn(f"The schedule was planned for {self.total} updates, and the run has gone past them.")

    def at_end(self, is_out_of_time: bool) -> None:
        self._follow_cooldown()
        step = self._controller.step
        if self.total is None or step >= self.total:
            return
        problem = f"The schedule did not finish: the run ended after {step} of its {self.total} updates."
        if not is_out_of_time:
            self._warn(problem)
        elif self._controller.is_in_charge:
            self._messages.warn(f"{problem} The Trainer's max_time is used up; resume it with a larger one.", "length")

    def _follow_cooldown(self) -> None:
        """Once a cooldown has begun, compare the run only with the end of that cooldown."""
        if self._controller.plan.cooldown:
            self.total, self._per_epoch = self._controller.plan.end, None
            self._total_is_derived = self._foresees_total = False

    def _compare_totals(self, total: int, foreseen: int, remaining: RemainingRun) -> None:
        may_end_sooner = self._doubts_the_data and remaining.epochs_left is not None
        if foreseen < total or (foreseen > total and not may_end_sooner):
            self._warn(f"The schedule was planned for {total} updates, but the run is now set to make {foreseen}.")

    def _check_alignment(self, epoch: int, planned_start: int, per_epoch: int) -> None:
        """Warn if Lightning has lost a part of an epoch at a resume. One batch more or less is tolerated."""
        step = self._controller.step
        if abs(step - planned_start) > max(per_epoch * _TOLERATED_SHARE, 1) and self._controller.is_in_charge:
            self._messages.warn(
                f"After the resume, epoch {epoch} begins at step {step} and not at {planned_start}. Durations in "
                f"epochs count {per_epoch} updates each, so they no longer match the Trainer's epochs. A checkpoint "
                "from on_train_batch_end, as every_n_train_steps saves it, resumes exactly.",
                "length",
            )

    def _warn(self, problem: str, argument: str = "total_steps") -> None:
        if self._controller.is_in_charge:
            fix = self._messages.pass_argument(argument)
            self._messages.warn(Phrase(f"{problem} If that is not meant, ", fix, " with the real count."), "length")
