"""The outline of a schedule: its stretches, and the steps at which to sample it without missing one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.clocks import UPDATES, Amount, Clock
from lightning_sched.schedules.combinators import Composed, Cooldown, Repeat, Sequential, Warmup
from lightning_sched.schedules.phase import Phase
from lightning_sched.schedules.resolved import ResolvedSchedule
from lightning_sched.schedules.shapes import (
    Anneal,
    Cosine,
    Linear,
    MultiStep,
    Noam,
    OneCycle,
    Piecewise,
    Polynomial,
    Step,
)

_GRID = 400
_MOST_CYCLES = 500
_MOST_EVALUATIONS = 500_000  # of single shapes, over all samples


class Stretch(NamedTuple):
    """The updates from `start` up to `stop`, which follow one shape."""

    start: int
    stop: int
    shape: str


def stretches(schedule: LrSchedulerConfig, phase: Phase) -> Iterator[Stretch]:
    """The stretches that the run reaches, in order. The phase must have a known end."""
    own = _own_stretches(schedule, phase)
    if not isinstance(schedule, Warmup | Cooldown | Sequential):
        return iter(own)
    return iter(sorted([*own, *(each for part in schedule._parts(phase) for each in stretches(*part))]))


def _own_stretches(schedule: LrSchedulerConfig, phase: Phase) -> list[Stretch]:
    assert phase._stop is not None
    found = []
    for (begin, shape), (end, _) in pairwise([*_turns(schedule, phase), (phase._stop, None)]):
        start, stop = phase._start + max(begin, 0), min(phase._start + end, phase._stop)
        if shape and start < stop:
            found.append(Stretch(start, stop, shape))
    return found


def _turns(schedule: LrSchedulerConfig, phase: Phase) -> list[tuple[int, str | None]]:
    """Where, on its own clock, a schedule turns to which shape. `None` leaves it to a child."""
    name = schedule._tag
    match schedule:
        case Warmup():
            return [(0, name), (schedule._length(phase), None)]
        case Cooldown():
            span = schedule._span(phase)
            return [(span[0], f"cooldown ({schedule.shape})")] if span else []
        case Sequential():
            return []
        case Composed():
            children = [child._tag for child, _ in schedule._parts(phase)]
            return [(0, f"{schedule.reduction}({', '.join(children[:3])}{', ...' * (len(children) > 3)})")]
        case Repeat():
            return [(0, f"repeat({schedule._parts(phase)[0][0]._tag})")]
        case Linear() | Polynomial() | Cosine() | Anneal():
            after = "cosine, swinging" if isinstance(schedule, Cosine) and schedule._swings else "hold"
            return [(0, name), (phase.steps(schedule.num_iters, "num_iters"), after)]
        case Noam():
            return [(0, "noam, rising"), (phase.steps(schedule.warmup_steps, "warmup_steps"), "noam, falling")]
        case OneCycle():
            n = phase.steps(schedule.num_iters, "num_iters")
            return [(0, f"{name}, rising"), (int(schedule.pct_start * n), f"{name}, falling"), (n, "hold")]
        case MultiStep():
            return [(0, name), *((step, name) for step in sorted(phase._milestones(schedule.milestones)))]
        case Piecewise():
            *points, last = accumulate(phase._milestones(schedule.milestones), max)
            return [(0, "hold"), *((step, name) for step in points), (last, "hold")]
    return [(0, name)]


def turns_passed(schedule: LrSchedulerConfig, phase: Phase, step: int) -> int:
    """How many of its own phases, drops or cycles a schedule has left behind at this step of the run."""
    t = max(step - phase._start, 0)
    match schedule:
        case Step():
            return t // phase.steps(schedule.step_size, "step_size")
        case Repeat():
            return schedule._cycle_at(phase.steps(schedule.period, "period"), t)
        case Sequential():
            return sum(inner._start <= step for _, inner in schedule._parts(phase))
    return sum(begin <= t for begin, _ in _turns(schedule, phase))


def sample_steps(resolved: ResolvedSchedule, stop: int | None = None) -> list[int]:
    """Rising steps below `stop` (default: the run's end): an even grid, and both sides of every turn."""
    stop = stop or resolved.total_steps
    assert stop is not None
    steps = {stop * i // _GRID for i in range(_GRID)}
    for schedule, phase in resolved.nodes:
        turns = [stretch.start for stretch in _own_stretches(schedule, phase)]
        if isinstance(schedule, Repeat):
            period = phase.steps(schedule.period, "period")
            cycles = min(schedule._cycle_at(period, stop), _MOST_CYCLES)
            turns += [phase._start + schedule._cycle_start(period, i + 1) for i in range(cycles)]
        steps.update(turn + side for turn in turns for side in (-1, 0))
    inside = sorted(step for step in steps if 0 <= step < stop - 1)
    stride = math.ceil(len(inside) / max(_MOST_EVALUATIONS // len(resolved.nodes), 20))
    return [*inside[:: stride or 1], stop - 1]


def rises_up_to(resolved: ResolvedSchedule, t: int) -> bool:
    """Whether the schedule rises all the way from its start to `t`, as far as samples show."""
    total = resolved.total_steps or t + 1
    samples = sample_steps(replace(resolved, total_steps=total), min(t + 1, total))
    return t > 0 and all(before < after for before, after in pairwise(map(resolved.rate.at, samples)))


def short_opening(resolved: ResolvedSchedule) -> int | None:
    """How many updates to zoom in on, if the run opens with a stretch too short to see."""
    assert resolved.total_steps is not None
    ends = [each.stop for node in resolved.nodes for each in _own_stretches(*node)[:1] if each.start == 0]
    end = min(ends, default=resolved.total_steps)
    return 2 * end if end * 25 < resolved.total_steps else None


@dataclass(frozen=True)
class Drawing:
    """What the terminal, a picture and a table show of a curve, from 0 up to `end` on its `clock`."""

    clock: Clock
    end: int
    at: Callable[[int], float]
    stretches: Sequence[Stretch]
    samples: Callable[[int], list[int]]  # below a place
    zoom: int | None  # the length of an opening that is too short to see

    @classmethod
    def of(cls, resolved: ResolvedSchedule) -> "Drawing":
        assert resolved.total_steps is not None
        found, samples = list(stretches(resolved.schedule, resolved.phase)), partial(sample_steps, resolved)
        return cls(resolved.clock, resolved.total_steps, resolved.rate.at, found, samples, short_opening(resolved))

    @property
    def zoom_title(self) -> str:
        zoom = self.zoom or 0
        return f"first {zoom:,} updates" if self.clock == UPDATES else f"first {Amount(zoom, self.clock)}"
