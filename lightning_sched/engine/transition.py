"""Ramps and cooldowns: lines that take the schedule's place, after a resume or an edit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from lightning_sched.engine.values import Values
from lightning_sched.schedules.clocks import UPDATES, Amount, Clock, Position
from lightning_sched.schedules.combinators import COOLDOWN_SHAPES, CooldownShape
from lightning_sched.schedules.shapes import between


@dataclass(frozen=True)
class Transition:
    """A line from the rates at its start, before any edit's scale, to the schedule (a ramp) or to 0 (a cooldown)."""

    start: int
    first_rate: float
    first_group_rates: Sequence[float]
    plateau_scale: float  # at the start
    kind: Literal["ramp", "cooldown"]
    length: int
    clock: Clock = UPDATES  # of `start` and `length`
    shape: CooldownShape = "linear"
    is_an_edit: bool = False
    overrides: float | str | None = None  # of an edit: the `cooldown_from_checkpoint` that its run was started with

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def end_place(self) -> str:
        return Amount(self.end, self.clock).as_place()

    def is_over(self, position: Position) -> bool:
        return position[self.clock] >= self.end

    def rates_at(self, position: Position, target: Values, plateau_scale: float | None = None) -> Values:
        """Return the rates on the way to `target`. Plateau cuts since the start apply to the whole line."""
        remaining = max(self.end - position[self.clock], 0) / self.length
        if self.shape != "linear":
            remaining = COOLDOWN_SHAPES[self.shape](1 - remaining)
        cut = plateau_scale / self.plateau_scale if plateau_scale is not None and self.plateau_scale else 1.0
        groups = [between(first * cut, last, remaining) for first, last in zip(self.first_group_rates, target.groups)]
        return Values(between(self.first_rate * cut, target.main, remaining), groups)

    def with_group_rate(self, index: int, first_rate: float) -> "Transition":
        """Set where one group's line starts. The index after the last group adds one."""
        rates = self.first_group_rates
        return replace(self, first_group_rates=(*rates[:index], first_rate, *rates[index + 1 :]))
