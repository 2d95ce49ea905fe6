"""The saved state: its records, and how they are written and read. `docs/resuming.md` describes the format.

The field names of these records, and of those within them, are the format's keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from lightning_sched.config.base import field_names, to_data
from lightning_sched.config.errors import ConfigError, shown, within
from lightning_sched.engine.counts import Counts
from lightning_sched.engine.history import History
from lightning_sched.engine.plan import Plan
from lightning_sched.engine.plateau import EpochValue, PlateauProgress
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.clocks import Clock
from lightning_sched.schedules.phase import Phase
from lightning_sched.schedules.plateau import Plateau
from lightning_sched.schedules.rate import Curve

FORMAT = 2
CALLBACK_KEY = "lightning_sched.ScheduleCallback"  # in a Lightning checkpoint's `callbacks`

_CALLABLE = "a callable"


@dataclass(frozen=True)
class OptimizerState:
    step: int
    plan: Plan
    optimizer_type: str
    defaults: Mapping[str, Any]  # the optimizer's, which a group that is added inherits
    unfrozen: Sequence[str]  # the parameters of added groups that required a gradient
    lengths_used: Sequence[str]  # these two stand in for schedules that cannot be restored
    function_values: Sequence[float]
    consumed: Counts = field(default_factory=dict)
    history: History = field(default_factory=History)


@dataclass(frozen=True)
class State:
    optimizers: Sequence[OptimizerState | None] = ()
    plateau: PlateauProgress | None = None
    last_validated_batch: int | None = None  # this and the rest are a Trainer's
    swa_has_started: bool = False
    epoch_value: EpochValue | None = None  # of the plateau's metric, if its epoch has not been counted
    first_global_step: int = 0  # at which the schedule began, on a Trainer whose epochs were reset
    uncounted: Mapping[Clock, int] = field(default_factory=dict)  # consumed since the last update

    def of_optimizer(self, index: int) -> OptimizerState | None:
        return self.optimizers[index] if index < len(self.optimizers) else None

    @property
    def first_optimizer(self) -> OptimizerState | None:
        return next(filter(None, self.optimizers), None)


@dataclass(frozen=True)
class _Unavailable(LrSchedulerConfig, tag="<unavailable>"):
    """A saved schedule that cannot be restored. It can be compared, and fails only if it is evaluated."""

    data: Any
    reason: str

    any_clock = True

    def curve(self, phase: Phase) -> Curve:
        raise ConfigError(self.reason)


def write_state(state: State) -> dict[str, Any]:
    """The state in built-in types, which JSON and a weights-only `torch.load` both accept."""
    return {"format": FORMAT, **as_data(state)}


def check_format(number: Any) -> None:
    if number not in (1, FORMAT):
        problem = f"the checkpoint's lightning_sched state has format {shown(number)}"
        raise ConfigError(f"{problem}, and this release reads formats 1 and {FORMAT}; upgrade lightning_sched")


def read_state(data: Mapping[str, Any]) -> State:
    body = dict(data)
    check_format(number := body.pop("format", None))
    try:
        state: State = _read(State, _from_format_1(body) if number == 1 else body)
    except (AttributeError, LookupError, TypeError):
        problem = f"the checkpoint's lightning_sched state has format {number}, but unknown contents"
        raise ConfigError(f"{problem}; unless it is damaged, upgrade lightning_sched") from None
    return state


def as_data(value: Any) -> Any:
    """A record, or any part of one, as it is saved."""
    if isinstance(value, _Unavailable):
        return value.data
    if isinstance(value, LrSchedulerConfig):
        try:
            return to_data(value)
        except ConfigError:
            return _CALLABLE
    if is_dataclass(value):
        record = Plateau if isinstance(value, Plateau) else value  # a subclass's own fields move no rate
        return {each.name: as_data(getattr(value, each.name)) for each in fields(record)}
    if isinstance(value, Mapping):
        return {key: as_data(item) for key, item in value.items()}
    return [as_data(item) for item in value] if isinstance(value, list | tuple) else value


def _read(hint: Any, data: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return None if data is None else _read(arguments[0], data)
    if origin is Sequence:
        return tuple(_read(arguments[0], item) for item in data)
    if origin is Mapping:
        return {key: _read(arguments[1], item) for key, item in data.items()}
    if hint is LrSchedulerConfig:
        return _read_schedule(data)
    if isinstance(hint, type) and is_dataclass(hint):
        hints = get_type_hints(hint)
        return hint(**{name: _read(hints[name], item) for name, item in data.items()})
    return data


def _read_schedule(data: Any) -> LrSchedulerConfig:
    if data == _CALLABLE:
        return _Unavailable(data, "the checkpoint's schedule was a callable, which could not be saved")
    try:
        with within("the checkpoint's schedule"):
            return LrSchedulerConfig._read_whole(data)
    except ConfigError as error:  # such as a user's shape that has not been imported
        return _Unavailable(data, str(error))


def _from_format_1(old: Mapping[str, Any]) -> dict[str, Any]:
    plateau = old["plateau"]
    return {
        "optimizers": [each and _optimizer_from_format_1(each) for each in old["optimizers"]],
        "plateau": plateau
        and {"config": {key: plateau["config"][key] for key in field_names(Plateau)}, **plateau["progress"]},
        "last_validated_batch": plateau and plateau["last_batch"],
        "swa_has_started": old.get("stood_down", False),
    }


def _optimizer_from_format_1(old: Mapping[str, Any]) -> dict[str, Any]:
    lengths_used = set()

    def schedule(saved: Mapping[str, Any]) -> Any:
        lengths_used.update(saved["uses"])
        return saved["schedule"] or _CALLABLE

    groups = [dict(group, schedule=group["own"] and schedule(group["own"])) for group in old["groups"]]
    plan = {
        "schedule": schedule(old["main"]),
        "groups": [{key: value for key, value in group.items() if key != "own"} for group in groups],
        "total_steps": old["main"]["total_steps"],
        "steps_per_epoch": old["main"]["steps_per_epoch"],
        "base_rate": old["own_rate"],
        "hyperparameters": {name: schedule(saved) for name, saved in old["hyperparameters"].items()},
    }
    if bridge := old["bridge"]:
        names = {"main": "first_rate", "groups": "first_group_rates", "scale": "plateau_scale"}
        plan["transition"] = {names.get(key, key): value for key, value in bridge.items()}
    renamed = {"optimizer_type": old["type"], "unfrozen": old["thawed"], "function_values": old["samples"]}
    return {
        "step": old["step"],
        "plan": plan,
        "history": {"known_since": old["step"]},
        "defaults": old["defaults"],
        "lengths_used": sorted(lengths_used),
    } | renamed
