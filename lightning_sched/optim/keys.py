"""The keys that we add to torch's parameter groups. Their values are built-in types, fit for a checkpoint."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning_sched.config.base import to_data
from lightning_sched.config.errors import ConfigError
from lightning_sched.schedules.base import LrSchedulerConfig

RULE = "rule"
NAME = "name"
PARAMETER_NAMES = "parameter_names"
LR_SCALE = "lr_scale"
SCHEDULE = "lr_schedule"
HYPERPARAMETERS = "hyperparameter_schedules"
COMPENSATED = "compensated"
COMPILED = "compiled"

# These say what a group is, and how it is computed. They follow the program, never a checkpoint.
IDENTITY = (RULE, NAME, PARAMETER_NAMES, "param_names", LR_SCALE, SCHEDULE, HYPERPARAMETERS, COMPENSATED, COMPILED)

# The names under which the wrappers of compiling, checkpointing and FSDP hold their module.
WRAPPED_MODULES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

# A function has no text, and two users' shapes may have the same. Then the group stores an id that refers to one.
_schedules: dict[str, LrSchedulerConfig] = {}


def schedule_as_text(schedule: LrSchedulerConfig) -> str:
    with suppress(ConfigError):
        text = json.dumps(to_data(schedule))
        if _schedules.setdefault(text, schedule) == schedule:
            return text
    reference = f"callable {id(schedule)}"
    _schedules[reference] = schedule
    return reference


def schedule_of(group: Mapping[str, Any]) -> LrSchedulerConfig | None:
    return None if group.get(SCHEDULE) is None else _read_schedule(group[SCHEDULE])


def hyperparameters_as_text(schedules: Mapping[str, LrSchedulerConfig]) -> str:
    """One text, since a distributed checkpoint would make a key of each entry of a dict."""
    return json.dumps({name: schedule_as_text(schedule) for name, schedule in schedules.items()})


def hyperparameters_of(group: Mapping[str, Any]) -> dict[str, LrSchedulerConfig]:
    entries = group.get(HYPERPARAMETERS) or {}
    entries = json.loads(entries) if isinstance(entries, str) else entries
    return {name: _read_schedule(text) for name, text in entries.items()}


def _read_schedule(text: Any) -> LrSchedulerConfig:
    if not isinstance(text, str):  # a group that was written by hand
        return LrSchedulerConfig.parse(text)
    return _schedules.get(text) or LrSchedulerConfig.parse(json.loads(text))


def stored_names(group: Mapping[str, Any]) -> list[str]:
    """The names of a group's parameters, if we or torch have stored them in it."""
    return [readable_name(name) for name in group.get(PARAMETER_NAMES) or group.get("param_names", [])]


def readable_name(name: str) -> str:
    """A parameter's name without the parts that compiling, checkpointing and FSDP add."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED_MODULES)
