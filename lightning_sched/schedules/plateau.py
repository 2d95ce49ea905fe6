"""A multiplier that falls when a metric stops improving."""

from dataclasses import dataclass
from typing import Literal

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
