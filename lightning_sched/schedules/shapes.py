"""Schedules that are one formula. `t` counts from 0 on the schedule's clock, and `p` is `t / num_iters`."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Annotated, Literal

from lightning_sched.config.base import NOT_IN_BURN
from lightning_sched.config.errors import ConfigError
from lightning_sched.config.readers import Bounded, NonNegative, Positive, PositiveCount, Share
from lightning_sched.schedules.base import LrSchedulerConfig, Turns
from lightning_sched.schedules.durations import Duration, Milestone, Phase, check_order, periods_in
from lightning_sched.schedules.resolved import Curve


def between(start: float, end: float, remaining: float) -> float:
    """`start` when `remaining` is 1 and `end` when it is 0, both exactly."""
    return start if remaining == 1 else end + (start - end) * remaining


def half_cosine(p: float) -> float:
    """`(1 + cos(pi p)) / 2`, in a form that does not round to 0 before `p` is 1."""
    return (1 + math.cos(math.pi * p)) / 2 if p <= 0.5 else math.sin(math.pi * (1 - p) / 2) ** 2


@dataclass(frozen=True)
class Linear(LrSchedulerConfig):
    """A straight line from `initial_lr` to `final_lr`. After that it stays at `final_lr`.

    The rate is `initial_lr + (final_lr - initial_lr) * min(t / num_iters, 1)`.

    Args:
        initial_lr: The rate at `t = 0`.
        final_lr: The rate from `t = num_iters` on.
        num_iters: The length. By default it fills the rest of the run, or of its phase in a combinator.

    Example:
        >>> Linear(1.0, 0.0).init(total_steps=4).at(3)
        0.25
    """

    initial_lr: NonNegative
    final_lr: NonNegative
    num_iters: Duration | None = None

    any_clock = True
    _peak_field = "initial_lr"

    def curve(self, phase: Phase) -> Curve:
        n = phase.steps(self.num_iters, "num_iters")
        return lambda t: between(self.initial_lr, self.final_lr, max(n - t, 0) / n)

    def _turns(self, phase: Phase) -> Turns:
        return [(0, self._tag), (phase.steps(self.num_iters, "num_iters"), "hold")]


@dataclass(frozen=True)
class Cosine(LrSchedulerConfig):
    """Cosine decay from `initial_lr` to `min_lr`.

    The rate is `min_lr + (initial_lr - min_lr) * (1 + cos(pi * t / num_iters)) / 2`.

    Args:
        initial_lr: The rate at `t = 0`.
        num_iters: The length. By default it fills the rest of the run, or of its phase in a combinator.
        min_lr: The rate at `t = num_iters`.
        hold: Stay at `min_lr` after `num_iters`. Otherwise the cosine rises again, as in Burn and torch.
            A cosine without `num_iters` always stays.

    Example:
        >>> Cosine(1.0, 10).init().at(5)
        0.5
    """

    initial_lr: Positive
    num_iters: Duration | None = None
    min_lr: NonNegative = 0.0
    hold: bool = field(default=False, metadata=NOT_IN_BURN)

    any_clock = True
    _peak_field = "initial_lr"

    def validate(self) -> None:
        if self.min_lr > self.initial_lr:
            problem = f"must be at most initial_lr ({self.initial_lr}), got {self.min_lr}"
            raise ConfigError(f"{problem}; a cosine that rises is Anneal(start, end), of the type anneal", "min_lr")

    @property
    def _swings(self) -> bool:
        return not self.hold and self.num_iters is not None

    def curve(self, phase: Phase) -> Curve:
        n, swings = phase.steps(self.num_iters, "num_iters"), self._swings
        peak, floor = self.initial_lr, self.min_lr

        def rate(t: int) -> float:
            if t > n:
                t = n - abs(t % (2 * n) - n) if swings else n
            return between(peak, floor, half_cosine(t / n))

        return rate

    def _turns(self, phase: Phase) -> Turns:
        return [
            (0, self._tag),
            (phase.steps(self.num_iters, "num_iters"), "cosine, swinging" if self._swings else "hold"),
        ]


@dataclass(frozen=True)
class Anneal(LrSchedulerConfig):
    """A smooth change from `start` to `end`, up or down. After that it stays at `end`.

    With `p = min(t / num_iters, 1)`, the shape `cosine` is `end + (start - end) * (1 + cos(pi * p)) / 2`, and the shape
    `geometric` is `start * (end / start) ** p`.

    Args:
        start: The value at `t = 0`.
        end: The value from `t = num_iters` on.
        num_iters: The length. By default it fills the rest of the run, or of its phase in a combinator.
        shape: `"cosine"`, or `"geometric"` for a range test.

    Example:
        >>> Anneal(1.0, 4.0, 10).init().at(5), Anneal(1.0, 4.0, 10, shape="geometric").init().at(5)
        (2.5, 2.0)
    """

    start: NonNegative
    end: NonNegative
    num_iters: Duration | None = None
    shape: Literal["cosine", "geometric"] = "cosine"

    any_clock = True
    _peak_field = "start"

    def validate(self) -> None:
        if self.shape == "geometric" and 0 in (self.start, self.end):
            raise ConfigError("must be above 0 for the geometric shape", "start" if self.start == 0 else "end")

    def curve(self, phase: Phase) -> Curve:
        n = phase.steps(self.num_iters, "num_iters")

        def value(t: int) -> float:
            p = min(t / n, 1)
            if self.shape == "geometric":
                return math.pow(self.start, 1 - p) * math.pow(self.end, p)
            return between(self.start, self.end, half_cosine(p))

        return value

    def _turns(self, phase: Phase) -> Turns:
        return [(0, self._tag), (phase.steps(self.num_iters, "num_iters"), "hold")]


@dataclass(frozen=True)
class Exponential(LrSchedulerConfig):
    """Exponential decay. The rate is `initial_lr * gamma ** t`.

    Args:
        initial_lr: The rate at `t = 0`.
        gamma: The factor for each update, above 0 and at most 1.

    Example:
        >>> Exponential(1.0, 0.5).init().at(2)
        0.25
    """

    initial_lr: Positive
    gamma: Annotated[float, Bounded("above 0 and at most 1", lambda x: 0 < x <= 1)]

    _peak_field = "initial_lr"

    def curve(self, phase: Phase) -> Curve:
        return lambda t: self.initial_lr * self.gamma**t


@dataclass(frozen=True)
class Noam(LrSchedulerConfig):
    """The schedule of the original Transformer: a linear warmup, then a decay with the inverse square root.

    With `s = t + 1`, the rate is `factor / sqrt(model_size) * min(s ** -0.5, s * warmup_steps ** -1.5)`.

    Args:
        factor: Scales the whole curve. It is not the peak rate.
        warmup_steps: The length of the warmup.
        model_size: The width of the model.

    Example:
        >>> Noam(1.0, warmup_steps=4, model_size=16).init().at(3)
        0.125
    """

    factor: NonNegative
    warmup_steps: Duration = 4000
    model_size: PositiveCount = 512

    _old_names = {"init_lr": "factor"}  # noqa: RUF012 (up to Burn 0.18)

    def curve(self, phase: Phase) -> Curve:
        slope = phase.steps(self.warmup_steps, "warmup_steps") ** -1.5
        scale = self.factor / math.sqrt(self.model_size)
        return lambda t: scale * min(1 / math.sqrt(t + 1), (t + 1) * slope)

    def _turns(self, phase: Phase) -> Turns:
        return [(0, "noam, rising"), (phase.steps(self.warmup_steps, "warmup_steps"), "noam, falling")]

    def _warms_up(self) -> bool:
        return True


@dataclass(frozen=True)
class Step(LrSchedulerConfig):
    """A drop at regular intervals. The rate is `initial_lr * gamma ** floor(t / step_size)`.

    Args:
        initial_lr: The rate before the first drop.
        step_size: The time between drops, such as `"30ep"`.
        gamma: The factor of each drop.

    Example:
        >>> Step(1.0, 10, gamma=0.5).init().at(25)
        0.25
    """

    initial_lr: NonNegative
    step_size: Duration
    gamma: NonNegative = 0.1

    any_clock = True
    _peak_field = "initial_lr"

    def curve(self, phase: Phase) -> Curve:
        size = phase._period(self.step_size, "step_size")
        return lambda t: self.initial_lr * self.gamma ** periods_in(t, size)

    def _turns_passed(self, phase: Phase, step: int) -> int:
        return periods_in(max(step - phase._start, 0), phase._period(self.step_size, "step_size"))


@dataclass(frozen=True)
class Polynomial(LrSchedulerConfig):
    """Polynomial decay. After that it stays at `final_lr`.

    The rate is `final_lr + (initial_lr - final_lr) * (1 - t / num_iters) ** power`.

    Args:
        initial_lr: The rate at `t = 0`.
        power: The exponent. 1 gives a straight line.
        num_iters: The length. By default it fills the rest of the run, or of its phase in a combinator.
        final_lr: The rate from `t = num_iters` on.

    Example:
        >>> Polynomial(1.0, power=2, num_iters=10).init().at(5)
        0.25
    """

    initial_lr: NonNegative
    power: Positive
    num_iters: Duration | None = None
    final_lr: NonNegative = 0.0

    any_clock = True
    _peak_field = "initial_lr"

    def curve(self, phase: Phase) -> Curve:
        n = phase.steps(self.num_iters, "num_iters")
        return lambda t: between(self.initial_lr, self.final_lr, (max(n - t, 0) / n) ** self.power)

    def _turns(self, phase: Phase) -> Turns:
        return [(0, self._tag), (phase.steps(self.num_iters, "num_iters"), "hold")]


@dataclass(frozen=True)
class InverseSqrt(LrSchedulerConfig):
    """A decay that needs no end. The rate is `initial_lr / sqrt(1 + t / timescale)`.

    Args:
        initial_lr: The rate at `t = 0`.
        timescale: The rate has halved after three times this duration.

    Example:
        >>> InverseSqrt(1.0, timescale=10).init().at(30)
        0.5
    """

    initial_lr: NonNegative
    timescale: Duration

    any_clock = True
    _peak_field = "initial_lr"

    def curve(self, phase: Phase) -> Curve:
        timescale = phase.steps(self.timescale, "timescale")
        return lambda t: self.initial_lr / math.sqrt(1 + t / timescale)


@dataclass(frozen=True)
class MultiStep(LrSchedulerConfig):
    """A drop at each milestone. The rate is `initial_lr * gamma ** (number of milestones reached)`.

    Args:
        initial_lr: The rate before the first milestone.
        milestones: Where the rate drops. A negative one counts back from the end.
        gamma: The factor of each drop.

    Example:
        >>> MultiStep(1.0, ["50%", "-10%"], gamma=0.5).init(total_steps=100).at(90)
        0.25
    """

    initial_lr: NonNegative
    milestones: Sequence[Milestone]
    gamma: NonNegative = 0.1

    any_clock = True
    _peak_field = "initial_lr"

    def validate(self) -> None:
        check_order(self.milestones, strictly=False)

    def curve(self, phase: Phase) -> Curve:
        drops = sorted(phase._milestones(self.milestones))
        return lambda t: self.initial_lr * self.gamma ** bisect_right(drops, t)

    def _turns(self, phase: Phase) -> Turns:
        return [(step, self._tag) for step in (0, *sorted(phase._milestones(self.milestones)))]


@dataclass(frozen=True)
class OneCycle(LrSchedulerConfig):
    """The rates of torch's `OneCycleLR`: half a cosine up to `max_lr`, and half a cosine down. Then it stays there.

    It starts at `max_lr / div_factor`, and ends at `max_lr / div_factor / final_div_factor`.

    Args:
        max_lr: The peak rate.
        num_iters: The length. By default it fills the rest of the run, or of its phase in a combinator.
        pct_start: The share of the length in which the rate rises, from 0 to 1.
        div_factor: The peak over the first rate.
        final_div_factor: The first rate over the last rate.

    Example:
        >>> OneCycle(1.0, 10).init().at(2)
        1.0
    """

    max_lr: NonNegative
    num_iters: Duration | None = None
    pct_start: Share = 0.3
    div_factor: Positive = 25.0
    final_div_factor: Positive = 1e4

    any_clock = True
    _peak_field = "max_lr"

    def curve(self, phase: Phase) -> Curve:
        n = phase.steps(self.num_iters, "num_iters")
        top, last = self.pct_start * n - 1, n - 1
        first_lr = self.max_lr / self.div_factor
        last_lr = first_lr / self.final_div_factor

        def rate(t: int) -> float:
            t = min(t, last)
            if t <= top:
                return between(first_lr, self.max_lr, half_cosine(t / top) if top else 0)
            return between(self.max_lr, last_lr, half_cosine((t - top) / (last - top)))

        return rate

    def _turns(self, phase: Phase) -> Turns:
        n = phase.steps(self.num_iters, "num_iters")
        return [(0, f"{self._tag}, rising"), (int(self.pct_start * n), f"{self._tag}, falling"), (n, "hold")]

    def _warms_up(self) -> bool:
        return True


@dataclass(frozen=True)
class Piecewise(LrSchedulerConfig):
    """Straight lines between the points `(milestones[i], lrs[i])`. It is flat before the first and after the last.

    Args:
        milestones: The positions of the points, in rising order. A negative one counts back from the end.
        lrs: The rate at each milestone.

    Example:
        >>> Piecewise([0, 10, 20], [0.0, 1.0, 0.5]).init().at(15)
        0.75
    """

    milestones: Sequence[Milestone]
    lrs: Sequence[NonNegative]

    any_clock = True

    def validate(self) -> None:
        if not self.milestones:
            raise ConfigError("needs at least one point", "milestones")
        if len(self.lrs) != len(self.milestones):
            raise ConfigError(f"{len(self.milestones)} milestones need as many rates, got {len(self.lrs)}", "lrs")
        check_order(self.milestones, strictly=True)

    def curve(self, phase: Phase) -> Curve:
        steps = list(accumulate(phase._milestones(self.milestones), max))

        def rate(t: int) -> float:
            i = bisect_right(steps, t)
            if i in (0, len(steps)):
                return self.lrs[max(i - 1, 0)]
            return between(self.lrs[i - 1], self.lrs[i], (steps[i] - t) / (steps[i] - steps[i - 1]))

        return rate

    def _turns(self, phase: Phase) -> Turns:
        *points, last = accumulate(phase._milestones(self.milestones), max)
        return [(0, "hold"), *((step, self._tag) for step in points), (last, "hold")]
