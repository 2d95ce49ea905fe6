"""The arguments that `ScheduleCallback`, `Scheduler` and the command share, validated."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from lightning_sched.config.base import Config
from lightning_sched.config.errors import ConfigError, shown, within
from lightning_sched.config.readers import Reader, is_list, read_list, read_positive_count
from lightning_sched.schedules.base import LrSchedulerConfig, read_named_schedules
from lightning_sched.schedules.durations import Duration, DurationOrZero, read_budget, split
from lightning_sched.schedules.planned import BUDGET_AND_STEPS
from lightning_sched.schedules.plateau import Plateau
from lightning_sched.schedules.resolved import LENGTHS

T = TypeVar("T")

PerOptimizer: TypeAlias = T | tuple[T | None, ...] | None


def read_per_optimizer(read: Reader, value: Any) -> Any:
    def optional(item: Any) -> Any:
        return None if item is None else read(item)

    return read_list(optional, value) if is_list(value) else optional(value)


def for_each_optimizer(value: PerOptimizer[T], count: int, key: str) -> list[T | None]:
    if not isinstance(value, tuple):
        return [value] * count
    if len(value) != count:
        raise ConfigError(f"has {len(value)} entries, and the module has {count} optimizers; give one for each", key)
    return list(value)


def read_schedules(value: Any) -> PerOptimizer[LrSchedulerConfig]:
    if not is_list(value):
        return LrSchedulerConfig.parse(value)
    with within("schedule"):
        schedules: tuple[LrSchedulerConfig | None, ...] = read_per_optimizer(LrSchedulerConfig._read_whole, value)
        if not any(schedules):
            raise ConfigError("the list holds no schedule")
        return schedules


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


_read_lengths = partial(read_per_optimizer, read_positive_count)


@dataclass(frozen=True)
class Options(Config, family="callback", tag="callback"):
    total_steps: Annotated[PerOptimizer[int], _read_lengths] = None
    steps_per_epoch: Annotated[PerOptimizer[int], _read_lengths] = None
    relative: bool = False
    hyperparameters: Annotated[Any, _read_all_hyperparameters] = None
    plateau: Plateau | None = None
    on_resume: Literal["config", "checkpoint", "error"] = "config"
    resume_ramp: DurationOrZero = 0
    cooldown_from_checkpoint: Duration | None = None
    log_name: str | None = "lr"
    budget: Annotated[str | None, read_budget] = None
    values: Annotated[Any, read_named_schedules] = None
    control: Annotated[str | None, _read_folder] = None

    @property
    def ramps(self) -> bool:
        return split(self.resume_ramp)[0] > 0

    def given_lengths(self, index: int = 0, count: int = 1) -> dict[str, int]:
        """Those of `total_steps` and `steps_per_epoch` that the user set for one of `count` optimizers."""
        lengths = {name: for_each_optimizer(getattr(self, name), count, name)[index] for name in LENGTHS}
        return {name: length for name, length in lengths.items() if length}

    def for_optimizer(self, index: int, count: int, sets_values: bool) -> "Options":
        """With only the schedules that follow one of `count` optimizers."""
        hyperparameters = for_each_optimizer(self.hyperparameters, count, "hyperparameters")[index]
        return replace(self, hyperparameters=hyperparameters, values=self.values if sets_values else None)

    def validate(self) -> None:
        if self.budget and self.total_steps:
            raise ConfigError(BUDGET_AND_STEPS, "budget")
        if self.ramps and self.cooldown_from_checkpoint:
            raise ConfigError("a cooldown leaves no curve to ramp to; set one of the two", "resume_ramp")
        if self.log_name == "":
            raise ConfigError("is empty; None turns logging off", "log_name")
