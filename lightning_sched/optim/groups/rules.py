"""Rules that give some parameters their own rate, decay, schedules or optimizer."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Any

from lightning_sched.config.base import Config, read_family
from lightning_sched.config.errors import ConfigError, shown, suggest, within
from lightning_sched.config.readers import Bounded, Count, NonNegative, is_list, read_list, read_text
from lightning_sched.schedules.base import LrSchedulerConfig, ScheduleLike, read_named_schedules

if TYPE_CHECKING:
    from typing_extensions import Self

    from lightning_sched.optim.configs import OptimizerConfig

    Patterns = str | Sequence[str]
    OptionalPatterns = Patterns | None
    ModuleTypes = type | str | Sequence[type | str]
    NamedSchedules = Mapping[str, ScheduleLike] | None
    OptionalOptimizer = OptimizerConfig | None
else:
    Patterns = Annotated[Any, lambda value: _read_patterns(value)]
    OptionalPatterns = Annotated[Any, lambda value: _read_patterns(value) or None]
    ModuleTypes = Annotated[Any, lambda value: _read_module_types(value)]
    NamedSchedules = Annotated[Any, lambda value: read_named_schedules(value) or None]
    OptionalOptimizer = Annotated[Any, lambda value: None if value is None else read_family("optimizer", value)]


def _read_patterns(value: Any) -> tuple[str, ...]:
    return () if value is None else read_list(read_text, value) if is_list(value) else (read_text(value),)


def _read_module_types(value: Any) -> tuple[str, ...]:
    """A class is kept as its full name, so that the rule can be saved."""
    types = value if is_list(value) else [] if value is None else [value]
    return _read_patterns([f"{each.__module__}.{each.__name__}" if isinstance(each, type) else each for each in types])


def is_of_type(module: object, name: str) -> bool:
    """`name` is that of its class or of a base class, alone or after a package such as `torch.nn`."""
    package, _, own = re.sub(r"^nn\.", "torch.nn.", name).rpartition(".")
    modules = (f"{base.__module__}." for base in type(module).__mro__ if base.__name__ == own)
    return any(not package or each.startswith(f"{package}.") for each in modules)


class GroupRule(Config, family="groups", union=True):
    """One entry of `groups`. It needs no tag: one with `layers` or `decay` is a `LayerDecay`."""

    @classmethod
    def _untagged_variant(cls, data: Mapping[Any, Any]) -> type[Self]:
        if cls is not GroupRule:
            return cls
        return cls._variant("layer_decay" if "layers" in data or "decay" in data else "param_group")


@dataclass(frozen=True, kw_only=True)
class ParamGroup(GroupRule):
    """A rule that selects parameters by name, shape or module type, and gives them settings of their own.

    A parameter is selected if all the given conditions hold. If several rules set the same thing, the last one wins.

    Args:
        name: The group's name in the logs.
        match: A glob for the parameter's name, or several of which any may match. Here `*` also matches dots.
        regex: A regular expression to search for in the name, or several.
        exclude: A glob for names to leave out, or several.
        min_ndim: The least number of dimensions.
        max_ndim: The largest number of dimensions. 1 selects biases and norms.
        module_type: The class of the module that holds the parameter, or its name, or several. Subclasses count.
        exclude_module_type: The same, for parameters to leave out.
        lr: The peak rate of these parameters. They follow the main schedule's shape.
        lr_scale: A factor on the rate.
        weight_decay: The decay of these parameters.
        schedule: A schedule for these parameters, in the place of the main one.
        optimizer: An optimizer config for these parameters, in the place of the main one.
        hyperparameters: Schedules for settings of these parameters, such as `{"momentum": ...}`.

    Example:
        >>> import torch
        >>> from lightning_sched import param_groups
        >>> groups = param_groups(torch.nn.Linear(2, 2), [ParamGroup(match="bias", lr_scale=10)])
        >>> groups[1]["name"], groups[1]["lr_scale"]
        ('bias', 10.0)
    """

    name: str | None = None
    match: Patterns = ()
    regex: Patterns = ()
    exclude: Patterns = ()
    min_ndim: Count | None = None
    max_ndim: Count | None = None
    module_type: ModuleTypes = ()
    exclude_module_type: ModuleTypes = ()
    lr: NonNegative | None = None
    lr_scale: NonNegative | None = None
    weight_decay: NonNegative | None = None
    if TYPE_CHECKING:
        schedule: ScheduleLike | None = None
    else:
        schedule: LrSchedulerConfig | None = None
    optimizer: OptionalOptimizer = None
    hyperparameters: NamedSchedules = field(default=None, hash=False)

    def validate(self) -> None:
        if "lr" in (self.hyperparameters or ()):
            raise ConfigError("a group's rate follows its field schedule", "hyperparameters", "lr")
        if self.lr is not None and (self.lr_scale is not None or self.schedule is not None):
            raise ConfigError("sets the group's peak, and so do lr_scale and schedule; keep one of them", "lr")
        for pattern in self.regex:
            try:
                re.compile(pattern)
            except (re.error, RecursionError, OverflowError) as error:
                raise ConfigError(f"{shown(pattern)} is not a regular expression: {error}", "regex") from None
        if self.optimizer and not self.optimizer._takes_groups:
            raise ConfigError("lbfgs takes all parameters at once, so it cannot serve a group", "optimizer")

    def _selects(self, names: Sequence[str], ndim: int, holders: Sequence[object]) -> bool:
        """A shared parameter has several names and holders, and any of them counts."""

        def matches(globs: Patterns) -> bool:
            return any(fnmatchcase(name, glob) for glob in globs for name in names)

        def is_held_by(types: Any) -> bool:
            return any(is_of_type(holder, name) for holder in holders for name in types)

        return (
            (self.min_ndim or 0) <= ndim <= (ndim if self.max_ndim is None else self.max_ndim)
            and (not self.match or matches(self.match))
            and (not self.regex or any(re.search(pattern, name) for pattern in self.regex for name in names))
            and (not self.module_type or is_held_by(self.module_type))
            and not (matches(self.exclude) or is_held_by(self.exclude_module_type))
        )


@dataclass(frozen=True)
class LayerDecay(GroupRule):
    """A rule that gives lower layers lower rates, for fine-tuning.

    The top layer's rate is multiplied by `decay`, the next one's by `decay ** 2`, and so on. Whatever precedes the
    layers, such as the embeddings, is one step below the lowest layer. Whatever follows them keeps its rate.

    Args:
        decay: The factor from one layer to the next lower one.
        layers: A glob for the layers' names, such as `encoder.layer.*`, or several. Here `*` stops at a dot.
            All layers that it matches form one stack.
        within: A glob for the part of the model that the rule may touch, such as `vision`. By default all of it.

    Example:
        >>> import torch
        >>> from lightning_sched import param_groups
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        >>> [group["lr_scale"] for group in param_groups(model, [LayerDecay(0.5, layers="*")])]
        [0.25, 0.5]
    """

    decay: Annotated[float, Bounded("above 0 and at most 1", lambda x: 0 < x <= 1)]
    layers: Patterns
    within: OptionalPatterns = None

    def validate(self) -> None:
        if not self.layers:
            raise ConfigError("needs a pattern, such as encoder.layer.*", "layers")


@dataclass(frozen=True)
class _MuonPreset(GroupRule, tag="hidden_matrices"):
    """Becomes a `ParamGroup` once the module and the main optimizer are known."""


MUON_PRESET = _MuonPreset()
_PRESETS = {"no_decay": ParamGroup(name="no_decay", max_ndim=1, weight_decay=0.0), "muon": MUON_PRESET}

_Rule = GroupRule | Mapping[str, Any] | str
Groups = _Rule | Sequence[_Rule] | None


def read_groups(groups: Groups) -> tuple[GroupRule, ...]:
    """Read one rule or a list. A rule is a config, a mapping, or the name of a preset."""

    def read_rule(rule: Any) -> GroupRule:
        if not isinstance(rule, str):
            return GroupRule._read(rule)
        if rule not in _PRESETS:
            raise ConfigError(f"{shown(rule)} is not a preset; {suggest(rule, _PRESETS)}")
        return _PRESETS[rule]

    with within("groups"):
        return () if groups is None else read_list(read_rule, groups if is_list(groups) else [groups])
