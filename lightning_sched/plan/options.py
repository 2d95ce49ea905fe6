"""The one declaration of the arguments that `ScheduleCallback`, `Scheduler` and the command share."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Concatenate, Literal, ParamSpec, Union, cast, get_args, get_origin

from lightning_sched.config.base import Config, field_names
from lightning_sched.config.errors import ConfigError, shown
from lightning_sched.config.readers import PositiveCount, Reader, is_list, read_list, read_positive_count
from lightning_sched.plan.guard import GradientGuard, read_guard
from lightning_sched.plan.plateau import Plateau
from lightning_sched.schedules.base import LrSchedulerConfig, ScheduleLike, read_named_schedules
from lightning_sched.schedules.combinators import CooldownShape
from lightning_sched.schedules.durations import Clock, read_budget, read_length, split
from lightning_sched.schedules.resolved import BUDGET_AND_STEPS


def _read_per_optimizer(read: Reader, value: Any) -> Any:
    def optional(item: Any) -> Any:
        return None if item is None else read(item)

    return read_list(optional, value) if is_list(value) else optional(value)


def _read_hyperparameters(value: Any) -> dict[str, LrSchedulerConfig]:
    schedules = read_named_schedules(value)
    if "lr" in schedules:
        raise ConfigError("the rate follows the first argument, schedule", "lr")
    return schedules


def _read_all_hyperparameters(value: Any) -> Any:
    return read_list(_read_hyperparameters, value) if is_list(value) else _read_hyperparameters(value)


def _read_folder(value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or "://" in str(value) or value == "":
        raise ConfigError(f"expected the path of a folder on a mounted file system, got {shown(value)}")
    return os.fspath(value)


def read_schedules(value: Any) -> Any:
    """One schedule, or a list with one for each optimizer."""
    if not is_list(value):
        return LrSchedulerConfig._read_whole(value)
    schedules = _read_per_optimizer(LrSchedulerConfig._read_whole, value)
    if not any(schedules):
        raise ConfigError("the list holds no schedule")
    return schedules


def _read_plateau(value: Any) -> Plateau | None:
    return None if value is None else Plateau._read(value)


if TYPE_CHECKING:
    AnySchedule = ScheduleLike
else:
    AnySchedule = float | dict[str, Any]  # what LightningCLI can parse

_Named = Mapping[str, AnySchedule]
_Length = Annotated[int | Sequence[int | None] | None, partial(_read_per_optimizer, read_positive_count)]


@dataclass(frozen=True, kw_only=True)
class Options(Config, family="callback", tag="callback"):
    """Each field is an argument of `ScheduleCallback` and of `Scheduler`, and a key under Hydra's `callback`."""

    total_steps: _Length = None
    steps_per_epoch: _Length = None
    budget: Annotated[str | None, read_budget] = None
    relative: bool = False
    hyperparameters: Annotated[_Named | Sequence[_Named | None] | None, _read_all_hyperparameters] = None
    values: Annotated[_Named | None, read_named_schedules] = None
    plateau: Annotated[Plateau | Mapping[str, Any] | None, _read_plateau] = None
    guard: Annotated[GradientGuard | Mapping[str, Any] | bool | None, read_guard] = None
    diagnostics_every: PositiveCount | None = None
    on_resume: Literal["config", "checkpoint", "error"] = "config"
    resume_ramp: Annotated[int | str, partial(read_length, may_be_zero=True)] = 0
    cooldown_from_checkpoint: Annotated[int | str, read_length] | None = None
    cooldown_shape: CooldownShape = "linear"
    log_name: str | None = "lr"
    control: Annotated[str | Path | None, _read_folder] = None

    def validate(self) -> None:
        if self.budget and self.total_steps:
            raise ConfigError(BUDGET_AND_STEPS, "budget")
        if split(self.resume_ramp)[0] and self.cooldown_from_checkpoint:
            raise ConfigError("a cooldown leaves no curve to ramp to; set one of the two", "resume_ramp")
        if self.cooldown_shape != "linear" and not self.cooldown_from_checkpoint:
            raise ConfigError("is that of cooldown_from_checkpoint, which is not set", "cooldown_shape")
        if self.diagnostics_every and self.log_name is None:
            raise ConfigError("has no effect, since log_name=None turns logging off", "diagnostics_every")
        if self.log_name == "":
            raise ConfigError("is empty; None turns logging off", "log_name")

    def shared(self) -> "Options":
        """Without the arguments that an adapter has added."""
        return Options(**{name: getattr(self, name) for name in field_names(Options)})


def _read_counter(function: Any) -> Any:
    if function is not None and not callable(function):
        raise ConfigError(f"expected a function that takes one batch, got {shown(function)}")
    return function


@dataclass(frozen=True)
class TrainerOptions(Options):
    """The arguments of an adapter that sees the batches."""

    schedule: Annotated[AnySchedule | Sequence[AnySchedule | None], read_schedules]
    _: KW_ONLY
    count_tokens: Annotated[Callable[[Any], Any] | None, _read_counter] = None
    count_samples: Annotated[Callable[[Any], Any] | None, _read_counter] = None

    @property
    def counters(self) -> dict[Clock, Callable[[Any], Any]]:
        given: dict[Clock, Any] = {"tokens": self.count_tokens, "samples": self.count_samples}
        return {clock: counter for clock, counter in given.items() if counter is not None}


P = ParamSpec("P")


def takes(arguments: Callable[P, Options]) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Give an adapter's `__init__` the signature of its subclass of `Options`, for people, tools and LightningCLI."""

    def unannotated(hint: Any) -> Any:
        if get_origin(hint) is Union:
            return Union[tuple(map(unannotated, get_args(hint)))]  # noqa: UP007
        return get_args(hint)[0] if get_origin(hint) is Annotated else hint

    def decorate(init: Any) -> Any:
        own = [
            each.replace(annotation=unannotated(each.annotation)) for each in signature(arguments).parameters.values()
        ]
        init.__signature__ = Signature([Parameter("self", Parameter.POSITIONAL_OR_KEYWORD), *own])
        cast(Any, arguments).__init__.__qualname__ = init.__qualname__  # for Python's error about a wrong argument
        init.__annotations__ = {each.name: each.annotation for each in own}
        return init

    return decorate
