"""The arguments that `ScheduleCallback`, `Scheduler` and the command share, validated."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from lightning_sched.config.base import Config
from lightning_sched.config.errors import ConfigError, within
from lightning_sched.config.readers import Reader, is_list, read_list, read_mapping, read_positive_count, read_text
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.durations import Duration, DurationOrZero, split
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
    schedules = {}
    for key, schedule in read_mapping({} if value is None else value).items():
        with within(key):
            if read_text(key) == "lr":
                raise ConfigError("the rate follows the first argument, schedule")
            if schedule is not None:
                schedules[str(key)] = LrSchedulerConfig._read_whole(schedule)
    return schedules


_read_lengths = partial(read_per_optimizer, read_positive_count)


@dataclass(frozen=True)
class Options(Config, family="callback", tag="callback"):
    total_steps: Annotated[PerOptimizer[int], _read_lengths] = None
    steps_per_epoch: Annotated[PerOptimizer[int], _read_lengths] = None
    relative: bool = False
    hyperparameters: Annotated[Any, _read_hyperparameters] = None
    plateau: Plateau | None = None
    on_resume: Literal["config", "checkpoint", "error"] = "config"
    resume_ramp: DurationOrZero = 0
    cooldown_from_checkpoint: Duration | None = None
    log_name: str | None = "lr"

    @property
    def ramps(self) -> bool:
        return split(self.resume_ramp)[0] > 0

    def given_lengths(self, index: int = 0, count: int = 1) -> dict[str, int]:
        """Those of `total_steps` and `steps_per_epoch` that the user set for one of `count` optimizers."""
        lengths = {name: for_each_optimizer(getattr(self, name), count, name)[index] for name in LENGTHS}
        return {name: length for name, length in lengths.items() if length}

    def validate(self) -> None:
        if self.ramps and self.cooldown_from_checkpoint:
            raise ConfigError("a cooldown leaves no curve to ramp to; set one of the two", "resume_ramp")
        if self.log_name == "":
            raise ConfigError("is empty; None turns logging off", "log_name")
