"""`LrSchedulerConfig`, the union of all schedules, and the two that plain values turn into."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast, get_args, get_type_hints

from lightning_sched.config.base import Config, field_names, field_values, is_ours, variants_of
from lightning_sched.config.errors import ConfigError, Key, shown, within
from lightning_sched.config.readers import NonNegative, is_list, read_mapping, read_non_negative, read_text
from lightning_sched.schedules.durations import (
    UPDATES,
    Clock,
    ClockUse,
    Duration,
    DurationOrZero,
    Milestone,
    Phase,
    name_of,
    one_clock,
    read_budget,
    uses_of_duration,
)
from lightning_sched.schedules.figure import draw_one
from lightning_sched.schedules.foreign import refuse_foreign_scheduler, without_warmup
from lightning_sched.schedules.resolved import BUDGET_AND_STEPS, Curve, LearningRate, ResolvedSchedule, RunLength

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from typing_extensions import Self

Turns = list[tuple[int, str | None]]


class LrSchedulerConfig(Config, family="schedule", union=True):
    """The base class of all schedules.

    A schedule is immutable, and its rate depends only on the position `t` in the run.

    `schedule.with_<field>(value)` gives a changed copy, and `str(schedule)` gives Burn's JSON.

    To add a shape, subclass this as a frozen dataclass and write `curve`. Its `t` counts updates. If the shape also
    makes sense with `t` in tokens, samples or time, set `any_clock = True` in its class.

    Example:
        >>> schedule = LrSchedulerConfig.parse({"type": "linear", "initial_lr": 1.0, "final_lr": 0.0})
        >>> schedule.with_final_lr(0.5)
        Linear(initial_lr=1.0, final_lr=0.5, num_iters=None)
    """

    any_clock: ClassVar[bool] = False

    _saves_tag = True
    _peak_field: ClassVar[str | None] = None  # the field that holds the peak rate, or the first
    _runs_its_parts_in_turn: ClassVar[bool] = False
    _lengths_count_back: ClassVar[bool] = False
    _is_a_function: ClassVar[bool] = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "curve" in vars(cls) and "any_clock" not in vars(cls):  # a new formula may take `t` for updates
            cls.any_clock = False

    def curve(self, phase: Phase) -> Curve:
        """Return the rate as a function of `t`, which counts from the start of `phase`. It must keep no state.

        Args:
            phase: The part of the run that this schedule fills.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method curve(self, phase)")

    def init(
        self, total_steps: int | None = None, steps_per_epoch: int | None = None, *, budget: str | None = None
    ) -> LearningRate:
        """Resolve the durations for a run of this length, and return a `LearningRate`.

        Args:
            total_steps: The run's length in updates. Needed for `%`, and for a length that is left out.
            steps_per_epoch: The updates in one epoch. Needed for `ep`.
            budget: The run's length in tokens, samples or time, in the place of `total_steps`.

        Example:
            >>> from lightning_sched import Linear
            >>> Linear(1.0, 0.0).init(budget="1M tokens").at(250_000)
            0.75
        """

        return LearningRate(_Resolved(self, self._on_one_clock(total_steps, steps_per_epoch, budget).phase))

    def plot(
        self, total_steps: int | None = None, steps_per_epoch: int | None = None, *, budget: str | None = None
    ) -> Figure:
        """Draw the rate over a run, and return the matplotlib figure. Needs the `plot` extra.

        Args:
            total_steps: The run's length in updates. Needed for `%`, and for a length that is left out.
            steps_per_epoch: The updates in one epoch. Needed for `ep`.
            budget: The run's length in tokens, samples or time, in the place of `total_steps`.

        Example:
            >>> from lightning_sched import Cosine
            >>> figure = Cosine(3e-4).plot(total_steps=1000)
        """

        resolved = self._on_one_clock(total_steps, steps_per_epoch, budget)
        if resolved.total_steps is None:
            raise resolved.phase._missing("total_steps", f"is drawn over a run in {name_of(resolved.clock)}")
        return draw_one(resolved)

    def _parts(self, phase: Phase) -> list[tuple[LrSchedulerConfig, Phase]]:
        """The children, each with its phase."""
        return []

    def _warms_up(self) -> bool:
        """Whether the schedule opens with a warmup of its own."""
        return False

    def _opening(self, key: Key) -> tuple[Any, Key] | None:
        """The warmup that is this schedule, or is reached through cooldowns only."""
        return None

    def _turns(self, phase: Phase) -> Turns:
        """Where, on its own clock, the schedule turns to which shape. `None` leaves it to a child."""
        return [(0, self._tag)]

    def _turns_passed(self, phase: Phase, step: int) -> int:
        """How many of its own phases, drops or cycles it has left behind at this step of the run."""
        return sum(begin <= max(step - phase._start, 0) for begin, _ in self._turns(phase))

    def _restarts(self, phase: Phase, stop: int) -> list[int]:
        """The steps of the run, up to `stop`, at which a cycle begins."""
        return []

    def _ends_with(self, index: int | None) -> bool:
        """Whether the child at this index of its field lasts as long as this schedule."""
        return True

    def _clock_uses(self, key: Key, ends_with_the_run: bool = True) -> Iterator[ClockUse]:
        durations = _duration_fields(type(self))  # type: ignore[arg-type]
        if self._is_a_function:
            yield ClockUse(key, UPDATES, "is a function, which takes updates")
        elif not self.any_clock:
            unless = "" if is_ours(type(self)) else " unless its class sets any_clock = True"
            yield ClockUse(key, UPDATES, f"is {self._tag}, which runs on updates{unless}")
        elif ends_with_the_run and not durations and not is_ours(type(self)):  # it may read `phase.length`
            yield ClockUse(key, None, "fills the rest of the run")
        for name, value in field_values(self).items():
            for index, item in enumerate(value) if isinstance(value, tuple) else [(None, value)]:
                place = key / name if index is None else key / name / index
                if name in durations:
                    yield from uses_of_duration(item, place, ends_with_the_run, self._lengths_count_back)
                elif isinstance(item, LrSchedulerConfig):
                    yield from item._clock_uses(place, ends_with_the_run and self._ends_with(index))

    def _clocks(self, key: Key, run_clock: Clock | None) -> tuple[Clock, Clock]:
        """The schedule's clock, and its opening warmup's. One without a duration, like a constant, takes the run's."""
        opening, uses = self._opening(key), list(self._clock_uses(key))
        of_the_warmup = [use for use in uses if opening and use.key == opening[1] / "num_iters"]
        own = one_clock(of_the_warmup, run_clock)
        # In a run of unknown length, the rest may fill it and so have no clock. It then lacks a length on the warmup's.
        clock = one_clock([use for use in uses if use not in of_the_warmup], run_clock) or own or run_clock or UPDATES
        return clock, own or clock

    def _on_one_clock(self, total_steps: int | None, per_epoch: int | None, budget: str | None) -> ResolvedSchedule:
        """Resolve the schedule outside a run. Two clocks are refused, since only a run tells where the warmup ends."""
        with within("budget"):
            if budget is not None and total_steps is not None:
                raise ConfigError(BUDGET_AND_STEPS)
            run, key = RunLength(total_steps, per_epoch, read_budget(budget)), Key(("schedule",))
        (clock, own), opening = self._clocks(key, run.clock), self._opening(key)
        if opening and own != clock:
            raise ConfigError(
                f"is in {name_of(own)}, and the rest of the schedule in {name_of(clock)}. Only a run has a position on "
                "both; use one unit here, or draw it with lightning-sched show and per_update=",
                *opening[1].path,
                "num_iters",
            )
        return run.resolve(self, "schedule", clock)

    @classmethod
    def _read(cls, value: Any) -> Self:
        if isinstance(value, LearningRate):
            value = value.at
        if isinstance(value, Mapping):
            try:
                return super()._read(value)
            except ConfigError:
                refuse_foreign_scheduler(value)
                raise
        if not isinstance(value, Config | float):
            refuse_foreign_scheduler(value)
        if isinstance(value, type) or is_list(value):
            raise ConfigError(f"expected one schedule, got {shown(value)}")
        if isinstance(value, str) and re.fullmatch(r"[A-Za-z_]{4,}|.*\.(json|ya?ml)", value):
            raise ConfigError(
                f"expected a schedule, got {shown(value)}; give a mapping with a type, or use load for a file"
            )
        if callable(value) and not isinstance(value, Config):
            value = _Function(value)
        elif not isinstance(value, Config):
            value = Constant(read_non_negative(value))
        return super()._read(value)

    @classmethod
    def _type_hint(cls, tag: str) -> str:
        if inner := without_warmup(tag, [each._tag for each in variants_of(cls)]):
            return f"write {{type: warmup, num_iters: LENGTH, scheduler: {{type: {inner}, ...}}}}"
        return super()._type_hint(tag)


if TYPE_CHECKING:
    ScheduleLike = LrSchedulerConfig | float | Curve | LearningRate | Mapping[str, Any]
else:
    # Lightning's loggers hand hyperparameters to OmegaConf, which fails on a union of classes.
    ScheduleLike = Annotated[Any, LrSchedulerConfig._read]


def as_schedule(child: ScheduleLike) -> LrSchedulerConfig:
    """A `ScheduleLike` field holds a config once its owner is constructed."""
    return cast(LrSchedulerConfig, child)


def read_named_schedules(value: Any) -> dict[str, LrSchedulerConfig]:
    """A mapping from names to schedules. An entry of `None` is left out."""
    schedules = {}
    for name, schedule in read_mapping({} if value is None else value).items():
        with within(name):
            if schedule is not None:
                schedules[read_text(name)] = LrSchedulerConfig._read_whole(schedule)
    return schedules


@cache
def _duration_fields(shape: type[LrSchedulerConfig]) -> list[str]:
    def is_a_duration(hint: Any) -> bool:
        return hint in (Duration, DurationOrZero, Milestone) or any(map(is_a_duration, get_args(hint)))

    hints = get_type_hints(shape, include_extras=True)
    return [name for name in field_names(shape) if is_a_duration(hints[name])]


class _Resolved:
    """A curve that can be pickled, which a closure cannot."""

    def __init__(self, schedule: LrSchedulerConfig, phase: Phase) -> None:
        self.schedule, self.phase, self.curve = schedule, phase, schedule.curve(phase)

    def __call__(self, step: int) -> float:
        return self.curve(step)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Resolved, (self.schedule, self.phase)

    def __repr__(self) -> str:
        return repr(self.schedule)


@dataclass(frozen=True)
class Constant(LrSchedulerConfig):
    """The same rate at every step. Wherever a schedule is expected, a bare number means this.

    Args:
        lr: The rate.

    Example:
        >>> Constant(0.1).init().at(1000)
        0.1
    """

    lr: NonNegative

    any_clock = True
    _number_field = _peak_field = "lr"

    def curve(self, phase: Phase) -> Curve:
        return lambda t: self.lr

    def _body(self, burn: bool) -> Any:
        return self.lr if burn else super()._body(burn)


@dataclass(frozen=True)
class _Function(LrSchedulerConfig, tag="<callable>"):
    """A callable in the place of a schedule."""

    function: Any

    _is_a_function = True

    def validate(self) -> None:
        if not callable(self.function):
            raise ConfigError(f"expected a callable, got {shown(self.function)}", "function")

    def curve(self, phase: Phase) -> Curve:
        return LearningRate(self.function).at

    def _body(self, burn: bool) -> Any:
        raise ConfigError("a callable cannot be saved; write it as a subclass of LrSchedulerConfig")
