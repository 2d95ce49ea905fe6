"""`LrSchedulerConfig`, the union of all schedules, and the two that plain values turn into."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast

from lightning_sched.config.base import Config, variants_of
from lightning_sched.config.errors import ConfigError, shown, within
from lightning_sched.config.readers import (
    NonNegative,
    is_list,
    read_mapping,
    read_non_negative,
    read_positive_count,
    read_text,
)
from lightning_sched.schedules.clocks import Clock, name_of
from lightning_sched.schedules.foreign import refuse_foreign_scheduler, without_warmup
from lightning_sched.schedules.phase import Phase
from lightning_sched.schedules.rate import Curve, LearningRate

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from typing_extensions import Self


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
        from lightning_sched.schedules.planned import on_one_clock

        return LearningRate(_Resolved(self, on_one_clock(self, total_steps, steps_per_epoch, budget).phase))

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
        from lightning_sched.schedules.figure import draw_one
        from lightning_sched.schedules.planned import on_one_clock

        resolved = on_one_clock(self, total_steps, steps_per_epoch, budget)
        if resolved.total_steps is None:
            raise resolved.phase._missing("total_steps", f"is drawn over a run in {name_of(resolved.clock)}")
        return draw_one(resolved)

    def _parts(self, phase: Phase) -> list[tuple[LrSchedulerConfig, Phase]]:
        """The children, each with its phase."""
        return []

    def _warms_up(self) -> bool:
        """Whether the schedule opens with a warmup of its own."""
        return False

    @classmethod
    def _read(cls, value: Any) -> Self:
        if isinstance(value, LearningRate):
            value = value.at
        if not isinstance(value, Config):
            refuse_foreign_scheduler(value)
        if isinstance(value, type) or is_list(value):
            raise ConfigError(f"expected one schedule, got {shown(value)}")
        if isinstance(value, str) and re.fullmatch(r"[A-Za-z_]{4,}|.*\.(json|ya?ml)", value):
            raise ConfigError(
                f"expected a schedule, got {shown(value)}; give a mapping with a type, or use load for a file"
            )
        if callable(value) and not isinstance(value, Config):
            value = _Function(value)
        elif not isinstance(value, Config | Mapping):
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


def whole_run(total_steps: int | None, steps_per_epoch: int | None, key: str, clock: Clock) -> Phase:
    with within("total_steps"):
        total = None if total_steps is None else read_positive_count(total_steps)
    with within("steps_per_epoch"):
        per_epoch = None if steps_per_epoch is None else read_positive_count(steps_per_epoch)
    return Phase(total, per_epoch, total, _key=tuple(key.split(".")), _stop=total, _clock=clock)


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

    def validate(self) -> None:
        if not callable(self.function):
            raise ConfigError(f"expected a callable, got {shown(self.function)}", "function")

    def curve(self, phase: Phase) -> Curve:
        return LearningRate(self.function).at

    def _body(self, burn: bool) -> Any:
        raise ConfigError("a callable cannot be saved; write it as a subclass of LrSchedulerConfig")
