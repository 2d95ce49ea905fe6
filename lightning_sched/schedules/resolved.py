"""A schedule in a run of a known length: its checked rate, and the samples that miss none of its turns."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import TYPE_CHECKING, NamedTuple

from lightning_sched.config.base import is_ours
from lightning_sched.config.errors import ConfigError, Key, shown, within
from lightning_sched.config.readers import MAX_NODES, read_non_negative, read_positive_count
from lightning_sched.schedules.durations import UPDATES, Amount, Clock, MissingLength, Phase, amount_of, clock_of

if TYPE_CHECKING:
    from lightning_sched.schedules.base import LrSchedulerConfig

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


Node = tuple["LrSchedulerConfig", Phase]

LENGTHS = ("total_steps", "steps_per_epoch")
_SAMPLES = 256


def _walk(schedule: LrSchedulerConfig, phase: Phase) -> Iterator[Node]:
    """A schedule and all within it, parents first."""
    pending = [(schedule, phase)]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(node[0]._parts(node[1]))


@dataclass(frozen=True)
class ResolvedSchedule:
    """A schedule on one `clock`, which `total_steps` and the steps of its `rate` count.

    `key` is its name in messages. For `shift`, see `RunLength`.
    """

    schedule: LrSchedulerConfig
    total_steps: int | None = None
    steps_per_epoch: int | None = None
    key: str = "schedule"
    clock: Clock = UPDATES
    shift: int = 0

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))  # without the curve

    @cached_property
    def phase(self) -> Phase:
        total = self.total_steps and max(self.total_steps + self.shift, 1)
        phase = _whole_run(total, self.steps_per_epoch, self.key, self.clock)
        return replace(phase, _start=-self.shift, _stop=self.total_steps) if self.shift else phase

    @cached_property
    def curve(self) -> Curve:
        """The unchecked `rate`."""
        self._refuse_missing_length()
        curve, shift = self.schedule.curve(self.phase), self.shift
        return (lambda t: curve(max(t + shift, 0))) if shift else curve

    @cached_property
    def rate(self) -> LearningRate:
        return LearningRate(self.curve)

    @cached_property
    def nodes(self) -> list[Node]:
        # Nested `Repeat`s can yield their child twice at each level.
        return list(islice(_walk(self.schedule, self.phase), MAX_NODES))

    @cached_property
    def holds_callable(self) -> bool:
        return any(schedule._is_a_function for schedule, _ in self.nodes)

    @cached_property
    def stretches(self) -> list[Stretch]:
        return list(_stretches(self.schedule, self.phase))

    @cached_property
    def lengths_used(self) -> list[str]:
        """Those of `total_steps` and `steps_per_epoch` that the values depend on."""
        return [name for name in LENGTHS if self._is_needed(name) or self._moves_a_users_shape(name)]

    def _is_needed(self, name: str) -> bool:
        try:
            self._with(name, None).rate  # noqa: B018
        except MissingLength:
            return True
        return False

    def _moves_a_users_shape(self, name: str) -> bool:
        """Whether another length changes the values of a user's shape. It may read a length without `Phase.steps`."""
        length = getattr(self, name)
        return length is not None and self._samples(self) != self._samples(self._with(name, 2 * length + 1))

    def _samples(self, other: ResolvedSchedule) -> list[object]:
        """The values of the users' shapes within `other`, at steps that this run reaches. A failure gives its type."""
        samples: list[object] = []
        for (shape, phase), (_, own) in zip(other._users_shapes, self._users_shapes):
            reach = _SAMPLES if own._stop is None else max(own._stop - own._start, 1)
            try:
                curve = shape.curve(phase)
                samples += [curve(t) for t in {reach - 1, *(reach * i // _SAMPLES for i in range(_SAMPLES))}]
            except MissingLength:
                raise
            except Exception as error:
                samples.append(type(error))
        return samples

    def _refuse_missing_length(self) -> None:
        """Refuse a user's shape that computes with a length of `None`. It would raise `TypeError`, perhaps mid-run."""
        missing = [name for name in LENGTHS if getattr(self, name) is None]
        if not missing or TypeError not in self._samples(self):
            return
        known = replace(
            self, total_steps=self.total_steps or _SAMPLES, steps_per_epoch=self.steps_per_epoch or _SAMPLES
        )
        if TypeError not in self._samples(known):
            name = next((name for name in missing if TypeError in self._samples(known._with(name, None))), missing[0])
            raise self._users_shapes[0][1]._missing(name, "reads the length of the run")

    def _with(self, name: str, length: int | None) -> ResolvedSchedule:
        return replace(self, **{name: length})  # type: ignore[arg-type]

    @cached_property
    def _users_shapes(self) -> list[Node]:
        return [node for node in self.nodes if not is_ours(type(node[0]))]


BUDGET_AND_STEPS = "is the run's length, and so is total_steps; keep one of the two"


@dataclass(frozen=True)
class RunLength:
    """A run has `total_steps` or a `budget`, or its length is unknown.

    If past epochs have made `shift` updates fewer than `steps_per_epoch` says, a schedule with durations in epochs
    runs that far ahead of the step. So it keeps its place in the epochs.
    """

    total_steps: int | None = None
    steps_per_epoch: int | None = None
    budget: str | None = None
    shift: int = 0

    @cached_property
    def total(self) -> Amount | None:
        if self.budget:
            return amount_of(self.budget)
        return None if self.total_steps is None else Amount(self.total_steps, UPDATES)

    @property
    def clock(self) -> Clock | None:
        return self.total.clock if self.total else None

    def resolve(self, schedule: LrSchedulerConfig, key: str, clock: Clock) -> ResolvedSchedule:
        resolved = ResolvedSchedule(schedule, *self._on(clock), key, clock)
        is_shifted = self.shift and "steps_per_epoch" in resolved.lengths_used
        return replace(resolved, shift=self.shift) if is_shifted else resolved

    def _on(self, clock: Clock) -> tuple[int | None, int | None]:
        """The lengths of the run and of an epoch, as far as they are known on this clock."""
        total = self.total.size if self.total and self.total.clock == clock else None
        return total, self.steps_per_epoch if clock == UPDATES else None

    def measure(self, duration: float | str, key: Key) -> Amount:
        """A duration on its own clock, which for a share is the run's."""
        phase = replace(self._phase_of(duration), _key=key.path[:-1])
        return Amount(phase.steps(duration, str(key.path[-1])), phase._clock)

    def is_whole(self, duration: float | str) -> bool:
        """Whether `measure` need not round it."""
        return self._phase_of(duration)._period(duration, "").denominator == 1

    def _phase_of(self, duration: float | str) -> Phase:
        clock = clock_of(duration) or self.clock or UPDATES
        return _whole_run(*self._on(clock), "", clock)


def _whole_run(total_steps: int | None, steps_per_epoch: int | None, key: str, clock: Clock) -> Phase:
    with within("total_steps"):
        total = None if total_steps is None else read_positive_count(total_steps)
    with within("steps_per_epoch"):
        per_epoch = None if steps_per_epoch is None else read_positive_count(steps_per_epoch)
    return Phase(total, per_epoch, total, _key=tuple(key.split(".")), _stop=total, _clock=clock)


_GRID = 400
_MOST_EVALUATIONS = 500_000  # of single shapes, over all samples


class Stretch(NamedTuple):
    """The updates from `start` up to `stop`, which follow one shape."""

    start: int
    stop: int
    shape: str


def _stretches(schedule: LrSchedulerConfig, phase: Phase) -> Iterator[Stretch]:
    """The stretches that the run reaches, in order. The phase must have a known end."""
    own = _own_stretches(schedule, phase)
    if not schedule._runs_its_parts_in_turn:
        return iter(own)
    return iter(sorted([*own, *(each for part in schedule._parts(phase) for each in _stretches(*part))]))


def _own_stretches(schedule: LrSchedulerConfig, phase: Phase) -> list[Stretch]:
    assert phase._stop is not None
    found = []
    for (begin, shape), (end, _) in pairwise([*schedule._turns(phase), (phase._stop, None)]):
        start, stop = max(phase._start + max(begin, 0), 0), min(phase._start + end, phase._stop)
        if shape and start < stop:
            found.append(Stretch(start, stop, shape))
    return found


def sample_steps(resolved: ResolvedSchedule, stop: int | None = None) -> list[int]:
    """Rising steps below `stop` (default: the run's end): an even grid, and both sides of every turn."""
    stop = stop or resolved.total_steps
    assert stop is not None
    steps = {stop * i // _GRID for i in range(_GRID)}
    for schedule, phase in resolved.nodes:
        turns = [stretch.start for stretch in _own_stretches(schedule, phase)]
        turns += schedule._restarts(phase, stop)
        steps.update(turn + side for turn in turns for side in (-1, 0))
    inside = sorted(step for step in steps if 0 <= step < stop - 1)
    stride = math.ceil(len(inside) / max(_MOST_EVALUATIONS // len(resolved.nodes), 20))
    return [*inside[:: stride or 1], stop - 1]


def top_near(resolved: ResolvedSchedule, steps: Sequence[int]) -> int:
    """The step of the peak that lies beside the highest of these rising steps. A function shows none of its turns."""
    while True:
        best = max(range(len(steps)), key=lambda index: resolved.rate.at(steps[index]))
        low, high = steps[max(best - 1, 0)], steps[min(best + 1, len(steps) - 1)]
        if high - low <= 2:
            return steps[best]
        steps = sorted({steps[best], *(low + (high - low) * i // 8 for i in range(9))})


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
