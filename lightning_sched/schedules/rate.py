"""`LearningRate`: a checked function of the step."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator

from lightning_sched.config.errors import ConfigError, shown
from lightning_sched.config.readers import read_non_negative

Curve = Callable[[int], float]


class LearningRate:
    """A rate as a function of the step, which is what a schedule's `init` returns. Iterating gives the rates in order.

    Args:
        rate: A number, or a function of the step. A negative or non-finite value raises `ConfigError`.

    Example:
        >>> LearningRate(lambda step: 1 / (1 + step)).at(3)
        0.25
    """

    def __init__(self, rate: float | Curve) -> None:
        self._rate: float | Curve = rate if callable(rate) else read_non_negative(rate)

    def at(self, step: int) -> float:
        """Return the rate at a position.

        Args:
            step: The index of the update, from 0. Or the tokens, samples or milliseconds that were used before it.
        """
        step = operator.index(step)
        if step < 0:
            raise ConfigError(f"steps count from 0, got {step}")
        if not callable(self._rate):
            return self._rate
        try:
            value = self._rate(step)
        except OverflowError:
            raise ConfigError(f"the rate overflows at step {step}") from None
        if type(value) is float and 0 <= value < math.inf:
            return value
        if isinstance(value, bool) or not hasattr(value, "__float__"):
            raise ConfigError(f"the schedule gave {shown(value)} at step {step}, which is not a number")
        rate = float(value)
        if not 0 <= rate < math.inf:
            raise ConfigError(f"the schedule gave {rate} at step {step}; a rate is finite and not negative")
        return rate

    def __iter__(self) -> Iterator[float]:
        return map(self.at, itertools.count())

    def __repr__(self) -> str:
        return f"LearningRate({self._rate!r})"
