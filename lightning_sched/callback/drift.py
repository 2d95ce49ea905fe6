"""Compares the updates that a run makes with those that were planned."""

from lightning_sched.callback.length import Outlook
from lightning_sched.callback.messages import warn
from lightning_sched.callback.rates import RatePlan
from lightning_sched.config.errors import ConfigError

_TRIAL_BATCHES = 10


class DriftWatch:
    """Watches one optimizer, and only for the lengths that its schedule depends on."""

    def __init__(self, plan: RatePlan, given: set[str], is_manual: bool, warned: list[bool]) -> None:
        """`given` names the lengths that the user set. `warned` is shared, so that a run warns once."""
        cooldown, main = plan.cooldown, plan.main
        matters = plan.uses("total_steps") or "total_steps" in given  # the plan check went only so far
        self._total = cooldown.end if cooldown else main.total_steps if matters else None
        per_epoch_is_derived = plan.uses("steps_per_epoch") and "steps_per_epoch" not in given and not cooldown
        self._per_epoch = main.steps_per_epoch if per_epoch_is_derived else None
        self._total_is_derived = self._total is not None and "total_steps" not in given and not cooldown
        # Nothing tells how often a manual optimizer with a given length steps, and a cooldown stops by itself.
        self._foresees_total = self._total_is_derived or not (is_manual or cooldown)
        self._is_cooling = cooldown is not None  # a faster optimizer then waits at rate 0 for the others
        self._warned = warned

    def at_epoch_start(self, step: int, outlook: Outlook) -> None:
        left = outlook.updates_left
        if self._foresees_total and self._total is not None and left is not None and step + left != self._total:
            self._warn(
                f"The schedule is laid over {self._total} updates, but the run is now set to make {step + left}."
            )
        if self._per_epoch is not None and outlook.steps_per_epoch not in (None, self._per_epoch):
            self._warn(
                f"The schedule counts {self._per_epoch} updates to an epoch, but from step {step} an epoch has "
                f"{outlook.steps_per_epoch}.",
                "steps_per_epoch",
            )

    def after_manual_batch(self, batch: int, updates: int, shares_max_steps_unevenly: bool) -> None:
        """The derived lengths assume that every optimizer makes one update in each batch."""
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

    def after_batch(self, step: int) -> None:
        if self._total is not None and step > self._total and not self._is_cooling:
            self._warn(f"The schedule is laid over {self._total} updates, and the run has gone past them.")

    def at_end(self, step: int) -> None:
        if self._total is not None and step < self._total:
            self._warn(f"The schedule did not finish: the run ended after {step} of its {self._total} updates.")

    def _warn(self, problem: str, argument: str = "total_steps") -> None:
        if not self._warned:
            self._warned.append(True)
            warn(f"{problem} If that is not meant, pass the real count to ScheduleCallback as {argument}.")
