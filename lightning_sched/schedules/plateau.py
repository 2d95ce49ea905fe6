"""A multiplier that falls when a metric stops improving."""

import math
from dataclasses import dataclass
from typing import Literal

from lightning_sched.config.base import Config
from lightning_sched.config.readers import BelowOne, Count, NonNegative, Share


@dataclass(frozen=True)
class Plateau(Config, family="plateau"):
    """torch's `ReduceLROnPlateau`, as a multiplier on any schedule, with `min_scale` as its floor.

    `patience` and `cooldown` count validations. `threshold` is relative to the best value so far.
    """

    monitor: str
    factor: BelowOne = 0.1
    patience: Count = 10
    mode: Literal["min", "max"] = "min"
    threshold: NonNegative = 1e-4
    cooldown: Count = 0
    min_scale: Share = 0.0


@dataclass
class PlateauProgress:
    scale: float = 1.0
    best: float | None = None
    bad_validations: int = 0
    cooldown_left: int = 0

    def observe(self, value: float, plateau: Plateau) -> None:
        sign = 1 if plateau.mode == "min" else -1
        bar = math.inf if self.best is None else sign * self.best * (1 - sign * plateau.threshold)
        if sign * value < bar:  # never so for NaN
            self.best, self.bad_validations = value, 0
        else:
            self.bad_validations += 1
        if self.cooldown_left:
            self.cooldown_left, self.bad_validations = self.cooldown_left - 1, 0
        if self.bad_validations > plateau.patience:
            self.scale = min(self.scale, max(self.scale * plateau.factor, plateau.min_scale))
            self.cooldown_left, self.bad_validations = plateau.cooldown, 0
