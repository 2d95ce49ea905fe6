"""The main rate over a whole run: the past by its history, and the rest by its plan."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from lightning_sched.cli.show.pace import Pace, with_warmup_end
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.counts import on_every_clock
from lightning_sched.engine.history import History, Stage, main_part
from lightning_sched.engine.plan import Plan
from lightning_sched.schedules.clocks import UPDATES, Amount, Clock, Position
from lightning_sched.schedules.outline import Drawing, Stretch, sample_steps, short_opening, stretches
from lightning_sched.schedules.resolved import ResolvedSchedule

_GRID = 400


def drawing_of(
    plan: Plan,
    pace: Pace,
    end: Amount,
    plateau_scale: float = 1.0,
    history: History | None = None,
    clock: Clock | None = None,
) -> Drawing:
    """For a run that is at `pace.start`, and stops at `end`. By default it is drawn on the main schedule's clock."""
    plan = with_warmup_end(plan, pace)
    clock, present = clock or plan.main.clock, replace(main_part(plan), edits=plan.edits)
    needed = {clock, *present.main.clocks, *(line.clock for line in plan.edits)}
    needed |= {UPDATES} if plan.edits else set()
    needed |= {plan.transition.clock} if plan.transition else set()
    last = {**pace.start, **pace.at(end, *needed)}
    past = [stage for stage in (history.stages if history else ()) if _can_be_evaluated(stage.plan)]
    # The pace changes at the present, unless the history reaches past it with requests that a resume will make again.
    is_ahead = bool(past) and past[-1].until[UPDATES] > pace.start[UPDATES]
    stages = [*past, *(Stage(until, present, plateau_scale) for until in ([last] if is_ahead else [pace.start, last]))]
    starts = [{}, *(stage.until for stage in stages)]
    parts = [
        _Part(
            clock,
            on_every_clock(start),
            on_every_clock(stage.until),
            replace(stage.plan, edits=plan.edits),
            stage.plateau_scale,
        )
        for start, stage in zip(starts, stages)
    ]
    return _Timeline([part for part in parts if part.stop[clock] > part.start[clock]] or parts[-1:]).drawing()


def _can_be_evaluated(plan: Plan) -> bool:
    try:
        plan.resolve()
    except ConfigError:  # it was a function, or a shape that has not been imported
        return False
    return True


@dataclass(frozen=True)
class _Part:
    """A part of the run with one plan. Its updates are taken to be of one size."""

    clock: Clock  # of the drawing
    start: Position
    stop: Position
    plan: Plan
    plateau_scale: float

    def convert(self, t: int, old: Clock, new: Clock) -> int:
        if old == new:
            return t
        spans = [self.stop[clock] - self.start[clock] for clock in (old, new)]
        return self.start[new] + (t - self.start[old]) * spans[1] // max(spans[0], 1)

    def position(self, t: int) -> Position:
        return {clock: self.convert(t, self.clock, clock) for clock in self.start}

    def rate(self, t: int) -> float:
        position, main = self.position(t), self.plan.main
        if main.opening and main.warmup_end and position[main.clock] < main.warmup_end[main.clock]:
            own = main.opening.length.clock
            position = {**position, own: main.warmup_end[own] * position[main.clock] // main.warmup_end[main.clock]}
            return self._within_the_warmup.rates_at(position, self.plateau_scale).main
        return self.plan.rates_at(position, self.plateau_scale).main

    def label(self, t: int) -> str:
        position, line = self.position(t), self.plan.transition
        if line and (line.kind == "cooldown" or not line.is_over(position)):
            shape = f"cooldown ({line.shape})" if line.kind == "cooldown" else "ramp"
            plateau_scale = 1.0
        else:
            index = bisect_right(self._stretches, position[self.plan.main.clock], key=lambda each: each.start)
            shape, plateau_scale = self._stretches[max(index - 1, 0)].shape, self.plateau_scale
        made = [edit for edit in self.plan.edits if edit.kind == "scale" and edit.step <= position[UPDATES]]
        if any(position[edit.clock] < edit.start + edit.length for edit in made):
            return f"{shape}, being scaled"
        multiplier = self.plan.multiplier_at(position) * plateau_scale
        return shape if multiplier == 1 else f"{shape} x {multiplier:.4g}"

    def turns(self) -> list[int]:
        """Where a new row of the table begins, within this part."""
        line, main = self.plan.transition, self.plan.main
        own = [self.convert(each.start, main.clock, self.clock) for each in self._stretches]
        if line:
            end = self.convert(line.end, line.clock, self.clock)
            own = [] if line.kind == "cooldown" else [end, *(t for t in own if t > end)]
        for edit in self.plan.edits:
            own += [self.convert(t, edit.clock, self.clock) for t in (edit.start, edit.start + edit.length)]
        return [t for t in own if self.start[self.clock] <= t < self.stop[self.clock]]

    def samples(self, stop: int) -> list[int]:
        clock = self.plan.main.clock
        own = sample_steps(self.resolved, max(self.convert(stop, self.clock, clock), 1))
        return [t for t in (self.convert(t, clock, self.clock) for t in own) if t >= self.start[self.clock]]

    @cached_property
    def resolved(self) -> ResolvedSchedule:
        resolved = self.plan.main.resolved
        return replace(resolved, total_steps=resolved.total_steps or max(self.stop[resolved.clock], 1))

    @cached_property
    def _stretches(self) -> list[Stretch]:
        return list(stretches(self.resolved.schedule, self.resolved.phase))

    @cached_property
    def _within_the_warmup(self) -> Plan:
        return replace(self.plan, warmup_ends={})


class _Timeline:
    def __init__(self, parts: Sequence[_Part]) -> None:
        self._parts, self._clock = parts, parts[0].clock
        self._starts = [part.start[self._clock] for part in parts]
        self._end = max(parts[-1].stop[self._clock], 1)
        changes = [
            part.start[self._clock]
            for before, part in pairwise(parts)
            if (before.plan, before.plateau_scale) != (part.plan, part.plateau_scale)
        ]
        self._turns = sorted({0, *changes, *(turn for part in parts for turn in part.turns())})

    def drawing(self) -> Drawing:
        rows = [Stretch(a, b, self._part_at(a).label(a)) for a, b in pairwise([*self._turns, self._end])]
        first = self._parts[0]
        zoom = short_opening(first.resolved) if first.resolved.clock == self._clock else None
        return Drawing(self._clock, self._end, lambda t: self._part_at(t).rate(t), rows, self._samples, zoom)

    def _part_at(self, t: int) -> _Part:
        return self._parts[max(bisect_right(self._starts, t) - 1, 0)]

    def _samples(self, stop: int) -> list[int]:
        steps = {stop - 1, *(stop * i // _GRID for i in range(_GRID))}
        if len(self._parts) > 1 or self._parts[0].plan.edits or self._parts[0].plan.transition:
            steps.update(turn + side for turn in self._turns for side in (-1, 0))
        for part in self._parts:
            steps.update(part.samples(min(stop, part.stop[self._clock])))
        return sorted(step for step in steps if 0 <= step < stop)
