"""Hydra's structured configs, derived from the config classes. Pickled configs look their schemas up here."""

import dataclasses
import types
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from lightning_sched.config.base import Config, field_names, is_ours, to_data, variants_of
from lightning_sched.optim.configs import OptimizerConfig
from lightning_sched.plan.guard import GradientGuard
from lightning_sched.plan.options import Options
from lightning_sched.plan.plateau import Plateau
from lightning_sched.schedules.base import LrSchedulerConfig

UNSET = "default"  # for the fields of a guard, where null has a meaning of its own
_SCHEMAS: dict[str, type] = {}

# In a user's app, each preset's peak is `model.optimizer.lr` unless the user sets that field.
STAND_IN_PEAK = 1  # without that key. The callback replaces it with the rate that the optimizer was built with
_PEAK = f"${{oc.select:model.optimizer.lr,{STAND_IN_PEAK}}}"
# The presets of `conf/schedule` that wrap another schedule.
_NESTED_PEAKS = {
    "cooldown": "scheduler.lr",
    "cosine_restarts": "scheduler.initial_lr",
    "cyclic": "scheduler.scheduler.initial_lr",
    "repeat": "scheduler.initial_lr",
    "warmup": "scheduler.initial_lr",
    "wsd": "scheduler.scheduler.lr",
}
_NO_LONGER_AN_ENTRY = "replace this entry with lightning_sched_keys and lightning_sched_callback, as CHANGELOG says"


def register() -> None:
    store = ConfigStore.instance().store
    for union in (LrSchedulerConfig, OptimizerConfig):
        for variant in sorted(variants_of(union), key=is_ours):  # ours win over a namesake
            store(variant._tag, _schema(variant), group=f"lightning_sched/{union._family}")
    for preset, node in _peaks().items():
        store(preset, node, group="lightning_sched/peak", package="_global_")
    store("callback", _callback_keys(), group="lightning_sched", package="callback")
    store("lightning_sched", {"defaults": [_NO_LONGER_AN_ENTRY]})  # Hydra's error then says that


def __getattr__(name: str) -> type:
    if name.endswith("Schema") and name not in _SCHEMAS:
        register()  # a process that unpickles a config has not done so yet
    if name not in _SCHEMAS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _SCHEMAS[name]


def _callback_keys() -> dict[str, Any]:
    """The options but `budget`, which is a key of its own. Their usual parts are spelled out, to need no `+`."""
    keys = {field.name: field.default for field in dataclasses.fields(Options) if field.name != "budget"}
    hyperparameters, plateau = dict.fromkeys(["momentum", "weight_decay"]), dict.fromkeys(field_names(Plateau))
    guard = dict.fromkeys(field_names(GradientGuard), UNSET)
    return keys | {"hyperparameters": hyperparameters, "values": {}, "plateau": plateau, "guard": guard}


def _schema(variant: type[Config]) -> type:
    """A mutable twin: a frozen dataclass would make a node that takes no overrides."""
    hints = get_type_hints(variant, include_extras=True)
    fields: list[tuple[str, Any, Any]] = [("type", str, variant._tag)]
    for field in dataclasses.fields(variant):
        default = partial(deepcopy, _default(field, hints[field.name]))
        fields.append((field.name, _node_type(hints[field.name]), dataclasses.field(default_factory=default)))
    schema = dataclasses.make_dataclass(f"{variant.__name__}Schema", fields)
    # Launchers pickle a config, and pickle looks its schema up by module and name.
    schema.__module__ = __name__
    _SCHEMAS[schema.__name__] = schema
    return schema


def _default(field: dataclasses.Field[Any], hint: Any) -> Any:
    part = get_args(hint)[-1] if get_origin(hint) is Annotated else None
    if field.default is None and isinstance(part, type) and issubclass(part, Config):
        return dict.fromkeys(field_names(part))  # so that `weight_decay.penalty=0.1` needs no `+`
    return MISSING if field.default is dataclasses.MISSING else to_data(field.default)


def _node_type(hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _node_type(arguments[0])
    if origin in (Union, types.UnionType):
        members = tuple(map(_node_type, arguments))
        return Any if Any in members else Union[members]  # noqa: UP007
    if origin in (tuple, list, Sequence):
        return list[Any]
    return str if origin is Literal else hint if hint in (int, float, bool, str, type(None)) else Any


def _peaks() -> dict[str, Any]:
    shapes: list[Any] = variants_of(LrSchedulerConfig)
    paths = {shape._tag: shape._peak_field for shape in shapes if shape._peak_field} | _NESTED_PEAKS
    return {
        preset: {"schedule": nested(path, _PEAK), "lightning_sched": {"preset": preset}}
        for preset, path in paths.items()
    }


def nested(path: str, value: Any) -> Any:
    for name in reversed(path.split(".") if path else []):
        value = {name: value}
    return value
