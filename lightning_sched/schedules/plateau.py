"""A multiplier that falls when a metric stops improving."""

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
