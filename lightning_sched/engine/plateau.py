"""The multiplier that a `Plateau` cuts when its metric stops improving."""

import math
from dataclasses import dataclass, replace

from lightning_sched.schedules.plateau import Plateau


@dataclass(frozen=True)
class PlateauProgress:
    config: Plateau
    scale: float = 1.0
    best: float | None = None
    bad_validations: int = 0
    cooldown_left: int = 0

    def after(self, value: float) -> "PlateauProgress":
        """The progress once the metric has had this value."""
        config, best, bad_validations = self.config, self.best, self.bad_validations + 1
        sign = 1 if config.mode == "min" else -1
        to_beat = math.inf if best is None else sign * best * (1 - sign * config.threshold)
        if sign * value < to_beat:  # never so for NaN
            best, bad_validations = value, 0
        if self.cooldown_left:
            return PlateauProgress(config, self.scale, best, cooldown_left=self.cooldown_left - 1)
        if bad_validations > config.patience:
            scale = max(self.scale * config.factor, config.min_scale)
            return PlateauProgress(config, scale, best, cooldown_left=config.cooldown)
        return PlateauProgress(config, self.scale, best, bad_validations)


@dataclass(frozen=True)
class EpochValue:
    """A training metric over the batches of an epoch so far."""

    value: float | None  # `None` if it is known only at the epoch's end
    weight: float = 0.0  # the number of samples in a mean. At 0, a later value replaces this one

    def followed_by(self, later: "EpochValue") -> "EpochValue":
        if later.value is None:
            return self
        if self.value is None or not (self.weight and later.weight):
            return later
        weight = self.weight + later.weight
        return EpochValue((self.value * self.weight + later.value * later.weight) / weight, weight)


def resume_plateau(config: Plateau | None, saved: PlateauProgress | None) -> PlateauProgress | None:
    """Keep the cuts so far. Reset the best value when the monitored metric or its direction changes."""
    if config is None or saved is None:
        return PlateauProgress(config) if config else None
    scale = max(saved.scale, config.min_scale)
    if (config.monitor, config.mode) != (saved.config.monitor, saved.config.mode):
        return PlateauProgress(config, scale)
    return replace(saved, config=config, scale=scale)


def scale_of(progress: PlateauProgress | None) -> float:
    return progress.scale if progress else 1.0
