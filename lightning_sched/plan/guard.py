"""`GradientGuard`, and how it tells a spike from the norms before it."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from lightning_sched.config.base import Config
from lightning_sched.config.readers import Bounded, Positive, PositiveCount, read_integer

_FEWEST_NORMS = 8  # from which a spike can be told
_LEAST_DEVIATION = 0.25  # of the logarithms, so that a steady run may still have a hard batch
_read_window = Bounded("from 8 to 10,000", lambda size: _FEWEST_NORMS <= size <= 10_000, read_integer)


@dataclass(frozen=True)
class GradientGuard(Config, family="guard"):
    """Skips an update whose gradient is not finite or is a spike, and clips the others.

    It takes one norm over all of an optimizer's gradients: unscaled, summed over shards, and the same on every rank.
    A skipped update leaves the weights and the optimizer as they were, and still counts for the schedule.

    Args:
        max_norm: Scale larger gradients down to this norm, as `clip_grad_norm_` does.
        sigmas: Skip an update whose norm lies this many standard deviations above the recent ones, on a log scale.
            `None` skips only updates that are not finite.
        window: How many recent norms are compared with.
        patience: This many updates in a row that are not finite end the run with an error.

    Example:
        >>> import torch
        >>> from lightning_sched import Scheduler
        >>> weight = torch.ones(1, requires_grad=True)
        >>> optimizer = torch.optim.SGD([weight])
        >>> scheduler = Scheduler(optimizer, 0.1, guard=GradientGuard())
        >>> weight.grad = torch.tensor([torch.nan])
        >>> optimizer.step()
        >>> scheduler.step()
        >>> weight.item(), scheduler.metrics["skipped"]
        (1.0, 1)
    """

    max_norm: Positive | None = None
    sigmas: Positive | None = 6.0
    window: Annotated[int, _read_window] = 128
    patience: PositiveCount = 20

    _is_required: ClassVar[bool] = True


class OptionalGuard(GradientGuard):
    """The command's default. Nobody has asked for it, so it is left out where it cannot work."""

    _is_required = False


def read_guard(value: Any) -> GradientGuard | None:
    if isinstance(value, bool | None):
        return GradientGuard() if value else None
    return GradientGuard._read_whole(value)


@dataclass(frozen=True)
class GuardProgress:
    log_norms: Sequence[float] = ()
    skipped: int = 0
    failures: int = 0  # the updates in a row that were not finite

    def after(self, norm: float, guard: GradientGuard, is_excused: bool = False) -> "GuardProgress":
        """The progress after an update with this norm. One that `is_excused` does not try the guard's patience."""
        if not math.isfinite(norm):
            return GuardProgress(self.log_norms, self.skipped + 1, self.failures + (not is_excused))
        if norm == 0 or guard.sigmas is None:
            return replace(self, failures=0)
        logs = self.log_norms[-guard.window :]
        limit = _limit(logs, guard.sigmas) if len(logs) >= _FEWEST_NORMS else math.inf
        # A spike is kept at the limit. So one of them cannot hide the next, and a lasting rise lifts the limit.
        logs = (*logs, min(math.log(norm), limit))[-guard.window :]
        return GuardProgress(logs, self.skipped + (math.log(norm) > limit))


def _limit(logs: Sequence[float], sigmas: float) -> float:
    """Norms fall steeply early in a run. That trend is no noise, so the deviation comes from neighbouring updates."""
    mean_jump = sum(map(abs, map(operator.sub, logs[1:], logs))) / (len(logs) - 1)
    deviation = mean_jump * math.sqrt(math.pi) / 2  # as for a normal distribution
    level = max(sum(logs) / len(logs), sum(logs[-_FEWEST_NORMS:]) / _FEWEST_NORMS)
    return level + sigmas * max(deviation, _LEAST_DEVIATION)
