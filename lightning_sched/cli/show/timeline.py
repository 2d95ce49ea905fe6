"""The main rate over a whole run: the past by a checkpoint's history, and the rest by its plan and its pace."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any

from lightning_sched.cli.runs.checkpoints import read_checkpoint
from lightning_sched.config.errors import ConfigError, in_file, within
from lightning_sched.config.readers import is_list, read_list
from lightning_sched.plan.edits import with_edit
from lightning_sched.plan.plan import Plan
from lightning_sched.plan.plateau import PlateauProgress
from lightning_sched.plan.requests import Accepted
from lightning_sched.plan.state import (
    CALLBACK_KEY,
    Counts,
    History,
    OptimizerState,
    Stage,
    main_part,
    on_every_clock,
    read_state,
    scale_of,
)
from lightning_sched.schedules.durations import TIME, UPDATES, Amount, Clock, Position, amount_of, name_of, read_budget
from lightning_sched.schedules.figure import Drawing
from lightning_sched.schedules.resolved import ResolvedSchedule, Stretch, sample_steps, short_opening

_EXAMPLES = {"tokens": "4Mtok", "samples": "256samples", TIME: "0.5s"}

_GRID = 400


@dataclass(frozen=True)
class Pace:
    """A run that goes on from `start` with updates of equal size."""

    start: Position
    per_update: Mapping[Clock, Fraction]

    @classmethod
    def of(cls, given: Any, step: int = 0, consumed: Counts | None = None) -> "Pace":
        """Make the pace from `per_update`, or else from the mean update of a checkpoint's run."""
        counts = consumed or {}
        sizes = {
            clock: Fraction(n.amount, step - n.since) for clock, n in counts.items() if n.amount and step > n.since
        }
        with within("per_update"):
            texts = () if given is None else read_list(read_budget, given) if is_list(given) else [read_budget(given)]
        sizes |= {amount.clock: Fraction(amount.size) for amount in map(amount_of, filter(None, texts))}
        return cls({UPDATES: step, **{clock: n.amount for clock, n in counts.items()}}, {**sizes, UPDATES: Fraction(1)})

    def at(self, place: Amount, *clocks: Clock) -> Position:
        """The position on `clocks` when the run gets to `place`."""
        position = {place.clock: place.size}
        for clock in set(clocks) - {place.clock}:
            updates = (place.size - self.start.get(place.clock, 0)) / self._size(place.clock)
            position[clock] = max(self.start.get(clock, 0) + int(updates * self._size(clock)), 0)
        return position

    def _size(self, clock: Clock) -> Fraction:
        if clock not in self.per_update:
            problem = f"this run has {name_of(clock)} beside another unit, so show needs the amount of one update"
            raise ConfigError(f"{problem}, like per_update={_EXAMPLES[clock]}", "per_update")
        return self.per_update[clock]


def with_warmup_end(plan: Plan, pace: Pace) -> Plan:
    """Add the place at which the main schedule's opening warmup will end, if that has its own clock."""
    opening = plan.main.opening
    if opening is None or plan.main.warmup_end is not None:
        return plan

    def at_step(step: int) -> Position:
        return pace.at(Amount(step, UPDATES), *plan.main.clocks)

    step = bisect_left(range(2**62), True, lo=pace.start[UPDATES], key=lambda step: opening.is_over(at_step(step)))
    return replace(plan, warmup_ends={**plan.warmup_ends, plan.key: at_step(step)})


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
            index = bisect_right(self.resolved.stretches, position[self.plan.main.clock], key=lambda each: each.start)
            shape, plateau_scale = self.resolved.stretches[max(index - 1, 0)].shape, self.plateau_scale
        made = [edit for edit in self.plan.edits if edit.kind == "scale" and edit.step <= position[UPDATES]]
        if any(position[edit.clock] < edit.start + edit.length for edit in made):
            return f"{shape}, being scaled"
        multiplier = self.plan.multiplier_at(position) * plateau_scale
        return shape if multiplier == 1 else f"{shape} x {multiplier:.4g}"

    def turns(self) -> list[int]:
        """Where a new row of the table begins, within this part."""
        line, main = self.plan.transition, self.plan.main
        own = [self.convert(each.start, main.clock, self.clock) for each in self.resolved.stretches]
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


@dataclass(frozen=True)
class SavedRun:
    state: OptimizerState
    plan: Plan
    plateau: PlateauProgress | None
    history: History
    pace: Pace

    @classmethod
    def read(cls, path: str, per_update: Any = None) -> "SavedRun":
        with in_file(path):
            data = read_checkpoint(path).get("callbacks", {}).get(CALLBACK_KEY)
            state = data and read_state(data)
            if not state or not state.first_optimizer:
                raise ConfigError("holds no plan; it is from a run without ScheduleCallback, or from before its start")
            saved = state.first_optimizer
            plan = saved.plan.resolve()
        return cls(saved, plan, state.plateau, saved.history, Pace.of(per_update, saved.step, saved.consumed))

    def with_requests(self, accepted: list[Accepted]) -> "SavedRun":
        """Add the requests that came after the checkpoint, which a resume makes again."""
        plan, history, scale = self.plan, self.history, scale_of(self.plateau)
        made = {edit.request_id for edit in plan.edits}
        for each in accepted:
            if each.id not in made and each.step >= self.state.step:
                with suppress(ConfigError):  # the resume would set it aside
                    position = self.pace.at(Amount(each.step, UPDATES), *self.pace.start)
                    edited = with_edit(plan, each.request, position, scale, each.id)
                    history = history.closed_at(position, plan, scale) if each.request.cooldown else history
                    plan = edited
        return replace(self, plan=plan, history=history)

    def drawing(self, clock: Clock | None = None, end: Amount | None = None) -> Drawing:
        own = self.plan.main.clock
        end = self.plan.limit or end or Amount(max(2 * self.pace.start[own], 1), own)
        if end.size < self.pace.start.get(end.clock, 0):
            end = Amount(self.pace.start[end.clock], end.clock)
        return drawing_of(self.plan, self.pace, end, scale_of(self.plateau), self.history, clock)
