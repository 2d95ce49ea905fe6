"""Edits of a live run: what can be asked for, and the plan that results."""

import math
from dataclasses import dataclass, replace

from lightning_sched.config.base import Config
from lightning_sched.config.errors import ConfigError, Key
from lightning_sched.config.readers import Positive
from lightning_sched.plan.plan import Edit, Plan, Transition
from lightning_sched.schedules.combinators import CooldownShape
from lightning_sched.schedules.durations import UPDATES, Amount, Duration, DurationOrZero, Position, name_of, split


@dataclass(frozen=True)
class Request(Config, family="request", tag="a request"):
    """Either a `scale`, reached `over` a duration, or a `cooldown` of some `shape`, or to `save` a checkpoint."""

    scale: Positive | None = None
    over: DurationOrZero = 0
    cooldown: Duration | None = None
    shape: CooldownShape = "linear"
    save: bool = False  # type: ignore[assignment]  # a request is never written as a config file

    def validate(self) -> None:
        if (self.scale is not None) + (self.cooldown is not None) + self.save != 1:
            raise ConfigError("give either scale= or cooldown=, or save=true")
        if self.scale is None and self.over != 0:
            raise ConfigError("belongs to scale; a cooldown's length is cooldown=", "over")
        if self.cooldown is None and self.shape != "linear":
            raise ConfigError("belongs to cooldown; a scale is reached in a straight line", "shape")

    def as_overrides(self) -> str:
        """The request as it is typed after `steer`."""
        given = {name: value for name, value in vars(self).items() if value not in (None, 0, "linear")}
        return " ".join(f"{name}={str(value).replace(' ', '')}" for name, value in given.items())


_WIDEST_MULTIPLIER = 1e12


def with_edit(
    plan: Plan,
    request: Request,
    position: Position,
    plateau_scale: float,
    request_id: str | None = None,
    overrides: float | str | None = None,
) -> Plan:
    """Return the plan with an edit from `position` on. `overrides` is the run's `cooldown_from_checkpoint`."""
    step = position[UPDATES]
    if request.scale is not None:
        size, clock = _measure(plan, request.over, "over", position)
        edits = (*plan.edits, Edit("scale", step, clock, position[clock], size, request.scale, request_id))
        _refuse_extreme_scale(edits)
        return replace(plan, edits=edits)
    assert request.cooldown is not None
    size, clock = _measure(plan, request.cooldown, "cooldown", position)
    start, rates = position[clock], plan.unscaled_rates_at(position, plateau_scale)
    line = Transition(start, rates.main, rates.groups, plateau_scale, "cooldown", size, clock, request.shape)
    return replace(
        plan,
        transition=replace(line, is_an_edit=True, overrides=overrides),
        edits=(*plan.edits, Edit("cooldown", step, clock, start, size, request_id=request_id)),
    )


def _measure(plan: Plan, duration: float | str, name: str, position: Position) -> Amount:
    if split(duration)[0] == 0:
        return Amount(0, UPDATES)
    length = plan.run.measure(duration, Key((name,)))
    if length.clock not in position:
        counted = " or ".join(map(name_of, position))
        raise ConfigError(f"is in {name_of(length.clock)}, which this run does not count; give it in {counted}", name)
    return length


def _refuse_extreme_scale(edits: tuple[Edit, ...]) -> None:
    multiplier = math.prod(edit.factor for edit in edits)
    if not 1 / _WIDEST_MULTIPLIER <= multiplier <= _WIDEST_MULTIPLIER:
        raise ConfigError(f"all scales together would be {multiplier:g}; the limits are 1e-12 and 1e12", "scale")
