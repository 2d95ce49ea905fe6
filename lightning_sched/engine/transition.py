"""Ramps and cooldowns: straight lines that take the schedule's place after a resume."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from lightning_sched.engine.options import Options
from lightning_sched.engine.values import Values
from lightning_sched.schedules.phase import Phase
from lightning_sched.schedules.shapes import between


@dataclass(frozen=True)
class Transition:
    """A line from the rates at a resume, to the schedule (a ramp) or to 0 (a cooldown)."""

    kind: Literal["ramp", "cooldown"]
    start: int
    length: int
    first_rate: float
    first_group_rates: Sequence[float]
    plateau_scale: float  # at the start

    @property
    def end(self) -> int:
        return self.start + self.length

    def rates_at(self, step: int, target: Values, plateau_scale: float | None = None) -> Values:
        """On the way to the `target` rates at `end`. A plateau's cuts since the start apply to the whole line."""
        remaining = max(self.end - step, 0) / self.length
        cut = plateau_scale / self.plateau_scale if plateau_scale is not None and self.plateau_scale else 1.0
        groups = [between(first * cut, last, remaining) for first, last in zip(self.first_group_rates, target.groups)]
        return Values(between(self.first_rate * cut, target.main, remaining), groups)

    def with_group_rate(self, index: int, first_rate: float) -> "Transition":
        """Set where one group's line starts. The index after the last group adds one."""
        rates = self.first_group_rates
        return replace(self, first_group_rates=(*rates[:index], first_rate, *rates[index + 1 :]))


def choose_transition(
    options: Options, run: Phase, saved: Transition | None, here: Transition, rates_changed: bool
) -> tuple[Transition | None, str | None]:
    """Go on with the `saved` transition, start one, or have none. Return it, and a line for the user.

    `here` is a transition of no length at the resumed step, from which a new one is made.
    """
    was_cooling = saved is not None and saved.kind == "cooldown"
    if options.cooldown_from_checkpoint:
        length = run.steps(options.cooldown_from_checkpoint, "cooldown_from_checkpoint")
        if saved and was_cooling and saved.length == length:
            return saved, None
        cooldown = replace(here, kind="cooldown", length=length)
        return cooldown, f"cooling down to 0 over {length} updates; the run stops at step {cooldown.end}"
    if saved and here.start < saved.end and not rates_changed:
        return saved, f"going on with the cooldown; the run stops at step {saved.end}" if was_cooling else None
    if options.ramps and (rates_changed or was_cooling):
        ramp = replace(here, kind="ramp", length=run.steps(options.resume_ramp, "resume_ramp"))
        return ramp, f"ramping to the new schedule, which is reached at step {ramp.end}"
    return None, "leaving the checkpoint's cooldown for the schedule" if was_cooling else None
