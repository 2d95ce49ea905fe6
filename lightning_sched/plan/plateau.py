"""`Plateau`, and the multiplier that it cuts when its metric stops improving."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from lightning_sched.config.base import Config
from lightning_sched.config.readers import BelowOne, Count, NonNegative, Share


@dataclass(frozen=True)
class Plateau(Config, family="plateau"):
    """Cuts all rates when a metric stops improving. It is torch's `ReduceLROnPlateau`, on top of any schedule.

    Each cut sets the multiplier on the schedule to `max(multiplier * factor, min_scale)`.

    Args:
        monitor: The name under which the metric is logged.
        factor: The factor of each cut.
        patience: How many values without improvement are tolerated. The next one causes a cut.
        mode: `"min"` if lower is better, and `"max"` if higher is.
        threshold: The least change that counts as an improvement, relative to the best value so far.
        cooldown: How many values are ignored after a cut.
        min_scale: The lowest multiplier.

    Example:
        >>> import torch
        >>> from lightning_sched import Scheduler
        >>> plateau = Plateau("val_loss", factor=0.5, patience=0)
        >>> scheduler = Scheduler(torch.optim.SGD([torch.zeros(1)]), 0.1, plateau=plateau)
        >>> scheduler.observe(2.0)
        >>> scheduler.observe(2.0)
        >>> scheduler.get_last_lr()
        [0.05]
    """

    monitor: str
    factor: BelowOne = 0.1
    patience: Count = 10
    mode: Literal["min", "max"] = "min"
    threshold: NonNegative = 1e-4
    cooldown: Count = 0
    min_scale: Share = 0.0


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


def are_cuts_of(theirs: Mapping[str, Any], rate: float, scheduled: float) -> bool:
    """Whether torch's `ReduceLROnPlateau`, which saves only this state, can have cut the one rate to the other."""
    if "num_bad_epochs" not in theirs or not 0 < rate < scheduled * (1 - 1e-6):
        return False
    cuts = math.log(rate / scheduled, theirs["factor"])
    is_whole = abs(cuts - round(cuts)) < 1e-4 or rate in theirs["min_lrs"]
    return bool(is_whole and cuts - 1e-4 <= theirs["last_epoch"] // (theirs["patience"] + 1))


def resume_plateau(config: Any, saved: PlateauProgress | None) -> PlateauProgress:
    """Keep the cuts so far. Reset the best value when the monitored metric or its direction changes."""
    if saved is None:
        return PlateauProgress(config)
    scale = max(saved.scale, config.min_scale)
    if (config.monitor, config.mode) != (saved.config.monitor, saved.config.mode):
        return PlateauProgress(config, scale)
    return replace(saved, config=config, scale=scale)
