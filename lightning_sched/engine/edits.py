"""Edits of a live run: what can be asked for, and the record that the plan keeps of each."""

from dataclasses import dataclass
from typing import Literal

from lightning_sched.config.base import Config
from lightning_sched.config.errors import ConfigError
from lightning_sched.config.readers import Positive
from lightning_sched.schedules.clocks import UPDATES, Amount, Clock, Position
from lightning_sched.schedules.combinators import CooldownShape
from lightning_sched.schedules.durations import Duration, DurationOrZero


@dataclass(frozen=True)
class Request(Config, family="request", tag="a request"):
    """Either a `scale`, reached `over` a duration, or a `cooldown` of some `shape`."""

    scale: Positive | None = None
    over: DurationOrZero = 0
    cooldown: Duration | None = None
    shape: CooldownShape = "linear"

    def validate(self) -> None:
        if (self.scale is None) == (self.cooldown is None):
            raise ConfigError("give either scale= or cooldown=")
        if self.cooldown is not None and self.over != 0:
            raise ConfigError("belongs to scale; a cooldown's length is cooldown=", "over")
        if self.scale is not None and self.shape != "linear":
            raise ConfigError("belongs to cooldown; a scale is reached in a straight line", "shape")

    def as_overrides(self) -> str:
        """The request as it is typed after `steer`."""
        given = {name: value for name, value in vars(self).items() if value not in (None, 0, "linear")}
        return " ".join(f"{name}={str(value).replace(' ', '')}" for name, value in given.items())


@dataclass(frozen=True)
class Edit:
    kind: Literal["scale", "cooldown"]
    step: int  # the first update that it applies to
    clock: Clock  # of `start` and `length`
    start: int
    length: int
    factor: float = 1.0
    request_id: str | None = None  # if it came from a control folder

    def multiplier(self, position: Position) -> float:
        if position[UPDATES] < self.step:
            return 1.0
        done = position[self.clock] - self.start
        return self.factor if done >= self.length else 1 + (self.factor - 1) * done / self.length

    def __str__(self) -> str:
        length, end = Amount(self.length, self.clock), Amount(self.start + self.length, self.clock)
        if self.kind == "cooldown":
            return f"from step {self.step}, all rates cool down to 0 over {length}; the run stops at {end.as_place()}"
        reached = f", which is reached over {length}" if self.length else ""
        return f"from step {self.step}, all rates are multiplied by {self.factor:g}{reached}"
