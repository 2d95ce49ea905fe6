"""Compares the updates that a Trainer makes with those that were planned."""

from collections.abc import Collection
from dataclasses import replace

from lightning_sched.callback.length import RemainingRun
from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import Phrase
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.messages import Messages

_TRIAL_BATCHES = 10
_TOLERATED_SHARE = 0.05  # of an epoch


class DriftWatch:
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
        self._total = plan.end if plan.cooldown or self._total_is_derived or "total_steps" in given else None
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
        if self._foresees_total and self._total is not None and left is not None:
            self._compare_totals(self._total, step + left, remaining)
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
        moves_the_end = self._total_is_derived and began_at + remaining.updates_left_with(surplus) != self._total
        if (self._per_epoch is not None or (epochs and moves_the_end)) and self._controller.is_in_charge:
            per_epoch = self._per_epoch or remaining.steps_per_epoch
            total = began_at + remaining.updates_left_with(surplus * epochs)
            fixes = [f"steps_per_epoch={per_epoch + surplus}"] if per_epoch else []
            if self._total_is_derived and epochs and total != self._total:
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

    def after_update(self) -> None:
        # In a cooldown, a faster optimizer waits at rate 0 for the others.
        if self._total is not None and self._controller.step > self._total and not self._controller.plan.cooldown:
            self._warn(f"The schedule was planned for {self._total} updates, and the run has gone past them.")

    def at_end(self, is_out_of_time: bool) -> None:
        self._follow_cooldown()
        step = self._controller.step
        if self._total is None or step >= self._total:
            return
        problem = f"The schedule did not finish: the run ended after {step} of its {self._total} updates."
        if not is_out_of_time:
            self._warn(problem)
        elif self._controller.is_in_charge:
            self._messages.warn(f"{problem} The Trainer's max_time is used up; resume it with a larger one.", "length")

    def _follow_cooldown(self) -> None:
        """Once a cooldown has begun, compare the run only with the end of that cooldown."""
        if self._controller.plan.cooldown:
            self._total, self._per_epoch = self._controller.plan.end, None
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
