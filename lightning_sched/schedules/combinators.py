"""Schedules made of other schedules. A child is a schedule, a number or a callable."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import Any, Literal

from lightning_sched.config.base import field_names
from lightning_sched.config.errors import ConfigError, Key
from lightning_sched.config.readers import NonNegative, PositiveCount
from lightning_sched.schedules.base import LrSchedulerConfig, ScheduleLike, Turns, as_schedule
from lightning_sched.schedules.durations import (
    Duration,
    DurationOrZero,
    Milestone,
    Phase,
    check_order,
    counts_back,
    periods_in,
    round_half_up,
    split,
)
from lightning_sched.schedules.resolved import Curve
from lightning_sched.schedules.shapes import between, half_cosine

Parts = list[tuple[LrSchedulerConfig, Phase]]
_MOST_SAMPLED_CYCLES = 500

_REDUCTIONS: dict[str, Callable[[list[float]], float]] = {
    "prod": math.prod,
    "sum": sum,
    "avg": lambda rates: sum(rates) / max(len(rates), 1),
    "min": min,
    "max": max,
}

CooldownShape = Literal["linear", "cosine", "sqrt"]
COOLDOWN_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda p: 1 - p,
    "cosine": half_cosine,
    "sqrt": lambda p: 1 - math.sqrt(p),
}


def _curves(parts: Parts) -> list[Curve]:
    return [child.curve(phase) for child, phase in parts]


@dataclass(frozen=True)
class Composed(LrSchedulerConfig):
    """Combines the values that several schedules have at the same step, by default as their product.

    Args:
        schedulers: Schedules, numbers or functions of the step.
        reduction: `"prod"`, `"sum"`, `"avg"`, `"min"` or `"max"`.

    Example:
        >>> Composed([0.5, lambda t: 1 / (t + 1)]).init().at(1)
        0.25
    """

    schedulers: Sequence[ScheduleLike] = ()
    reduction: Literal["prod", "sum", "avg", "min", "max"] = "prod"

    any_clock = True

    def validate(self) -> None:
        if not self.schedulers and self.reduction in ("min", "max"):
            raise ConfigError(f"the {self.reduction} of no schedules has no value", "schedulers")

    def curve(self, phase: Phase) -> Curve:
        curves, reduce = _curves(self._parts(phase)), _REDUCTIONS[self.reduction]
        return lambda t: reduce([curve(t) for curve in curves])

    def _parts(self, phase: Phase) -> Parts:
        return [(as_schedule(child), phase._inner("schedulers", i)) for i, child in enumerate(self.schedulers)]

    def _turns(self, phase: Phase) -> Turns:
        children = [as_schedule(child)._tag for child in self.schedulers]
        return [(0, f"{self.reduction}({', '.join(children[:3])}{', ...' * (len(children) > 3)})")]

    def _warms_up(self) -> bool:
        return any(as_schedule(child)._warms_up() for child in self.schedulers)

    def _body(self, burn: bool) -> Any:
        return super()._body(burn) | ({"reduction": self.reduction.capitalize()} if burn else {})


@dataclass(frozen=True)
class Sequential(LrSchedulerConfig):
    """Runs one schedule after another. Each starts at its own `t = 0`.

    Args:
        schedulers: Schedules, numbers or functions of the step.
        milestones: Where each schedule after the first begins. A negative one counts back from the end.

    Example:
        >>> Sequential([1.0, lambda t: 1 / (t + 1)], [10]).init().at(11)
        0.5
    """

    schedulers: Sequence[ScheduleLike]
    milestones: Sequence[Milestone]

    any_clock = _runs_its_parts_in_turn = True

    def validate(self) -> None:
        if not self.schedulers:
            raise ConfigError("needs at least one schedule", "schedulers")
        if len(self.milestones) != len(self.schedulers) - 1:
            problem = f"needs one milestone between every two schedules, so {len(self.schedulers) - 1} in all"
            raise ConfigError(f"{problem}, got {len(self.milestones)}", "milestones")
        for index, milestone in enumerate(self.milestones):
            if split(milestone)[0] == 0 and not counts_back(milestone):
                raise ConfigError(f"must be above 0, got {milestone}", "milestones", index)
        check_order(self.milestones, strictly=True)

    def curve(self, phase: Phase) -> Curve:
        parts = self._parts(phase)
        curves, starts = _curves(parts), [inner._start - phase._start for _, inner in parts]

        def rate(t: int) -> float:
            i = bisect_right(starts, t) - 1
            return curves[i](t - starts[i])

        return rate

    def _parts(self, phase: Phase) -> Parts:
        edges = list(accumulate([-phase._warmed, *phase._milestones(self.milestones)], max))
        parts = []
        for i, (child, edge) in enumerate(zip(self.schedulers, edges)):
            begin = max(edge, 0)
            end = max(edges[i + 1], 0) if i + 1 < len(edges) else None
            until = phase.length if end is None else end
            length = None if until is None else max(until - begin, 0)
            inner = phase._inner("schedulers", i, begin=begin, end=end, length=length, _warmed=begin - edge)
            parts.append((as_schedule(child), inner))
        return parts

    def _turns(self, phase: Phase) -> Turns:
        return []

    def _turns_passed(self, phase: Phase, step: int) -> int:
        return sum(inner._start <= step for _, inner in self._parts(phase))

    def _ends_with(self, index: int | None) -> bool:
        return index == len(self.schedulers) - 1

    def _warms_up(self) -> bool:
        return as_schedule(self.schedulers[0])._warms_up()


@dataclass(frozen=True)
class Warmup(LrSchedulerConfig):
    """A linear warmup to the first value `v` of another schedule. That schedule then starts at its own `t = 0`.

    During the warmup the rate is `v * (t + 1) / num_iters`, so that no update is spent at rate 0.

    Args:
        scheduler: What follows the warmup: a schedule, a number or a function of the step.
        num_iters: The length of the warmup. 0 means none.
        initial_lr: Start at this rate instead, and reach `v` at `t = num_iters`. 0 gives transformers' warmup.

    Example:
        >>> rate = Warmup(1.0, 4).init()
        >>> [rate.at(t) for t in range(5)]
        [0.25, 0.5, 0.75, 1.0, 1.0]
    """

    scheduler: ScheduleLike
    num_iters: DurationOrZero
    initial_lr: NonNegative | None = None

    any_clock = _runs_its_parts_in_turn = True

    def validate(self) -> None:
        child = as_schedule(self.scheduler)
        if split(self.num_iters)[0] and child._warms_up():
            lengths = [name for name in ("warmup_steps", "pct_start") if name in field_names(type(child))]
            fix = f"set this one to 0, and give {child._tag} the length as {lengths[0]}" if lengths else "keep only one"
            raise ConfigError(f"{child._tag} has a warmup of its own; {fix}", "num_iters")

    def curve(self, phase: Phase) -> Curve:
        (child,), n, start = _curves(self._parts(phase)), self._length(phase), self.initial_lr

        def rate(t: int) -> float:
            if t >= n:
                return child(t - n)
            return child(0) * ((t + 1) / n) if start is None else between(start, child(0), (n - t) / n)

        return rate

    def _length(self, phase: Phase) -> int:
        return phase._updates(self.num_iters, "num_iters")

    def _parts(self, phase: Phase) -> Parts:
        n = self._length(phase)
        length = None if phase.length is None else max(phase.length - n, 0)
        inner = phase._inner("scheduler", begin=n, length=length, _warmed=phase._warmed + n)
        return [(as_schedule(self.scheduler), inner)]

    def _turns(self, phase: Phase) -> Turns:
        return [(0, self._tag), (self._length(phase), None)]

    def _opening(self, key: Key) -> tuple[Any, Key] | None:
        return self, key

    def _warms_up(self) -> bool:
        return split(self.num_iters)[0] > 0 or as_schedule(self.scheduler)._warms_up()


@dataclass(frozen=True)
class Cooldown(LrSchedulerConfig):
    """Follows another schedule, and at the end of the run falls from that schedule's value `v` to `final_lr`.

    When the share `p` of the cooldown is over, the rate is `final_lr + (v - final_lr) * shape(p)`.

    Args:
        scheduler: What precedes the cooldown: a schedule, a number or a function of the step.
        num_iters: The length of the cooldown. 0 means none.
        final_lr: The rate at the end.
        shape: `"linear"` is `1 - p`, `"cosine"` is `(1 + cos(pi * p)) / 2`, and `"sqrt"` is `1 - sqrt(p)`.

    Example:
        >>> rate = Cooldown(1.0, "50%").init(total_steps=8)
        >>> [rate.at(t) for t in range(3, 8)]
        [1.0, 1.0, 0.75, 0.5, 0.25]
    """

    scheduler: ScheduleLike
    num_iters: DurationOrZero
    final_lr: NonNegative = 0.0
    shape: CooldownShape = "linear"

    any_clock = _runs_its_parts_in_turn = _lengths_count_back = True

    def curve(self, phase: Phase) -> Curve:
        (child,), span, fall = _curves(self._parts(phase)), self._span(phase), COOLDOWN_SHAPES[self.shape]
        if span is None:
            return child
        start, n = span
        return lambda t: child(t) if t < start else between(child(start), self.final_lr, fall(min((t - start) / n, 1)))

    def _span(self, phase: Phase) -> tuple[int, int] | None:
        """Where the cooldown starts and how long it is, if there is one."""
        n = phase._updates(self.num_iters, "num_iters")
        length = n and phase._known_length("counts back from the end", "num_iters")
        return (max(length - n, 0), min(n, length)) if length else None

    def _parts(self, phase: Phase) -> Parts:
        span = self._span(phase)
        return [(as_schedule(self.scheduler), phase._inner("scheduler", end=span[0] if span else None))]

    def _turns(self, phase: Phase) -> Turns:
        span = self._span(phase)
        return [(span[0], f"cooldown ({self.shape})")] if span else []

    def _opening(self, key: Key) -> tuple[Any, Key] | None:
        return as_schedule(self.scheduler)._opening(key / "scheduler")

    def _warms_up(self) -> bool:
        return as_schedule(self.scheduler)._warms_up()


@dataclass(frozen=True)
class Repeat(LrSchedulerConfig):
    """Restarts a schedule over and over, as in cosine decay with warm restarts.

    Cycle `i`, counted from 0, lasts `period * period_mult ** i`, and its rates are multiplied by `gamma ** i`.

    Args:
        scheduler: One cycle: a schedule, a number or a function of the step.
        period: The length of the first cycle.
        period_mult: How many times longer each cycle is than the one before. A whole number.
        gamma: The factor on the rates from one cycle to the next.

    Example:
        >>> rate = Repeat(lambda t: 1 / (t + 1), period=2, gamma=0.5).init()
        >>> [rate.at(t) for t in range(4)]
        [1.0, 0.5, 0.5, 0.25]
    """

    scheduler: ScheduleLike
    period: Duration
    period_mult: PositiveCount = 1
    gamma: NonNegative = 1.0

    any_clock = True

    def curve(self, phase: Phase) -> Curve:
        period, child = phase._period(self.period, "period"), as_schedule(self.scheduler)

        @lru_cache(maxsize=64)
        def cycle_curve(cycle: int) -> tuple[int, Curve]:
            return self._cycle_start(period, cycle), child.curve(self._cycle_phase(phase, cycle))

        def rate(t: int) -> float:
            cycle = self._cycle_at(period, t)
            # After as many cycles as the period has parts, cycles of one length begin on whole numbers again.
            rounds, alike = divmod(cycle, period.denominator) if self.period_mult == 1 else (0, cycle)
            start, curve = cycle_curve(alike)
            return curve(t - rounds * period.numerator - start) * self.gamma**cycle

        cycle_curve(0)  # so that a missing length is an error now
        return rate

    def _cycle_start(self, period: Fraction, cycle: int) -> int:
        mult = self.period_mult
        return round_half_up(period * (cycle if mult == 1 else (int(mult**cycle) - 1) // (mult - 1)))

    def _cycle_at(self, period: Fraction, t: int) -> int:
        periods, mult = periods_in(t, period), self.period_mult
        if mult == 1:
            return periods
        # The logarithm can be one off at the edge of a cycle, so integers decide.
        guess = int(math.log(periods * (mult - 1) + 1, mult))
        return next(cycle for cycle in (guess + 1, guess, guess - 1) if (mult**cycle - 1) // (mult - 1) <= periods)

    def _cycle_phase(self, phase: Phase, cycle: int) -> Phase:
        period = phase._period(self.period, "period")
        begin, end = self._cycle_start(period, cycle), self._cycle_start(period, cycle + 1)
        return phase._inner("scheduler", begin=begin, end=end, length=end - begin, _warmed=0)

    def _parts(self, phase: Phase) -> Parts:
        """The first cycle stands for all, with the second if it is longer and the run gets there."""
        first, second = self._cycle_phase(phase, 0), self._cycle_phase(phase, 1)
        grows = self.period_mult > 1 and phase._stop is not None and second._start < phase._stop
        return [(as_schedule(self.scheduler), cycle) for cycle in ([first, second] if grows else [first])]

    def _turns(self, phase: Phase) -> Turns:
        return [(0, f"repeat({as_schedule(self.scheduler)._tag})")]

    def _turns_passed(self, phase: Phase, step: int) -> int:
        return self._cycle_at(phase._period(self.period, "period"), max(step - phase._start, 0))

    def _restarts(self, phase: Phase, stop: int) -> list[int]:
        period = phase._period(self.period, "period")
        cycles = min(self._cycle_at(period, stop), _MOST_SAMPLED_CYCLES)
        return [phase._start + self._cycle_start(period, i + 1) for i in range(cycles)]

    def _ends_with(self, index: int | None) -> bool:
        return False

    def _warms_up(self) -> bool:
        return as_schedule(self.scheduler)._warms_up()
