"""The keys that we add to torch's parameter groups. Their values are built-in types, fit for a checkpoint."""

import codecs
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from lightning_sched.config.base import to_data
from lightning_sched.config.errors import ConfigError
from lightning_sched.integrations import WRAPPED_MODULES
from lightning_sched.schedules.base import LrSchedulerConfig

RULE = "rule"
NAME = "name"
PARAMETER_NAMES = "parameter_names"
LR_SCALE = "lr_scale"
PEAK = "peak_lr"
SCHEDULE = "lr_schedule"
HYPERPARAMETERS = "hyperparameter_schedules"
UNFROZEN = "unfrozen"  # the parameters that were frozen at first, and have joined by themselves
COMPENSATED = "compensated"
COMPILED = "compiled"
COMPENSATION = "compensation"  # in a parameter's state
_CALLABLE = "callable"

# These say what a group is, and how it is computed. They follow the program, never a checkpoint.
IDENTITY = (
    RULE,
    NAME,
    PARAMETER_NAMES,
    "param_names",
    LR_SCALE,
    PEAK,
    SCHEDULE,
    HYPERPARAMETERS,
    COMPENSATED,
    COMPILED,
)


class _TextWithValue(str):
    """Text that carries what it cannot spell out: a function, or a user's shape that has a namesake.

    The value lives as long as its group does. A checkpoint gets the plain text.
    """

    value: Any

    def __deepcopy__(self, memo: object) -> str:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Of the functions that a weights-only load allows, only this one can return a `str`.
        return codecs.encode, (codecs.encode(self, "rot13"), "rot13")


def schedule_as_text(schedule: LrSchedulerConfig) -> str:
    with suppress(ConfigError):
        text = json.dumps(to_data(schedule))
        if _read_schedule(text) == schedule:
            return text
    return _with_value(_CALLABLE, schedule)


def schedule_of(group: Mapping[str, Any]) -> LrSchedulerConfig | None:
    return None if group.get(SCHEDULE) is None else _read_schedule(group[SCHEDULE])


def hyperparameters_as_text(schedules: Mapping[str, LrSchedulerConfig]) -> str:
    """One text, since a distributed checkpoint would make a key of each entry of a dict."""
    entries = {name: schedule_as_text(schedule) for name, schedule in schedules.items()}
    text = json.dumps(entries)
    return _with_value(text, entries) if _CALLABLE in entries.values() else text


def hyperparameters_of(group: Mapping[str, Any]) -> dict[str, LrSchedulerConfig]:
    entries = group.get(HYPERPARAMETERS) or {}
    entries = getattr(entries, "value", entries)
    entries = json.loads(entries) if isinstance(entries, str) else entries
    return {name: _read_schedule(text) for name, text in entries.items()}


def _with_value(text: str, value: Any) -> str:
    carrier = _TextWithValue(text)
    carrier.value = value
    return carrier


def _read_schedule(entry: Any) -> LrSchedulerConfig:
    entry = entry.value if isinstance(entry, _TextWithValue) else entry
    if not isinstance(entry, str):  # as in a group that was written by hand
        return LrSchedulerConfig.parse(entry)
    if entry.startswith(_CALLABLE):
        problem = "a group's schedule held a function, which was lost when the optimizer was pickled or loaded"
        raise ConfigError(f"{problem}; build the optimizer and its scheduler anew, and only then load their states")
    return LrSchedulerConfig.parse(json.loads(entry))


def unique_name(name: str, taken: dict[str, int]) -> str:
    """Take the name, or else a free one of `name_2`, `name_3` and so on. `taken` has each name's last number."""
    free = name
    while free in taken:
        taken[name] += 1
        free = f"{name}_{taken[name]}"
    taken[free] = 1
    return free


def stored_names(group: Mapping[str, Any]) -> list[str]:
    """The names of a group's parameters, if we or torch have stored them in it."""
    return [readable_name(name) for name in group.get(PARAMETER_NAMES) or group.get("param_names", [])]


def ids_in(groups: Iterable[Mapping[str, Any]]) -> set[int]:
    """The ids of the groups' parameters."""
    return {id(each) for group in groups for each in group["params"]}


def readable_name(name: str) -> str:
    """A parameter's name without the parts that compiling, checkpointing and sharding add."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED_MODULES)
