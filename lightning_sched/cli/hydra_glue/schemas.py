"""Hydra's structured configs, derived from the config classes."""

import dataclasses
import types
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from lightning_sched.config.base import Config, field_names, to_data, variants_of
from lightning_sched.optim.configs import OptimizerConfig
from lightning_sched.schedules.base import LrSchedulerConfig

SCHEMAS: dict[str, type] = {}


def register() -> None:
    for union in (LrSchedulerConfig, OptimizerConfig):
        for variant in variants_of(union):
            ConfigStore.instance().store(variant._tag, _schema(variant), group=f"lightning_sched/{union._family}")


def _schema(variant: type[Config]) -> type:
    """A mutable twin: a frozen dataclass would make a node that takes no overrides."""
    hints = get_type_hints(variant, include_extras=True)
    fields: list[tuple[str, Any, Any]] = [("type", str, variant._tag)]
    for field in dataclasses.fields(variant):
        default = partial(deepcopy, _default(field, hints[field.name]))
        fields.append((field.name, _node_type(hints[field.name]), dataclasses.field(default_factory=default)))
    schema = dataclasses.make_dataclass(f"{variant.__name__}Schema", fields)
    # Launchers pickle a config, and pickle looks its schema up by module and name.
    schema.__module__ = "lightning_sched.cli.schemas"
    SCHEMAS[schema.__name__] = schema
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
