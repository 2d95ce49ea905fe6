"""Applies group rules to a module's parameters."""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, cast

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, printable, suggest, within
from lightning_sched.optim import keys
from lightning_sched.optim.groups.layer_decay import (
    doubts_about,
    find_stack,
    holder_of,
    matching_prefix,
    patterns_meant,
)
from lightning_sched.optim.groups.muon import muon_rule
from lightning_sched.optim.groups.rules import (
    MUON_PRESET,
    GroupRule,
    Groups,
    LayerDecay,
    ParamGroup,
    is_of_type,
    read_groups,
)

if TYPE_CHECKING:
    from torch import Tensor, nn

    from lightning_sched.optim.configs import OptimizerConfig

    Parameters = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]

_SETTINGS = ("lr", "lr_scale", "weight_decay", "schedule", "optimizer")


@dataclass
class Member:
    """A parameter, its names (several if it is shared), and what the rules have set for it."""

    tensor: Tensor
    ndim: int | None = None  # of its whole shape, if that is known
    names: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    hyperparameters: dict[str, Any] = field(default_factory=dict)  # the schedules of some settings
    labels: dict[str, str] = field(default_factory=dict)  # of the rule behind each setting
    layer_label: str = ""
    layer_scale: float = 1.0


def param_groups(module: nn.Module, groups: Groups) -> list[dict[str, Any]]:
    """Apply group rules to a module, and return the list of dicts that any torch optimizer takes.

    `ScheduleCallback` and `Scheduler` apply the groups' ratios and schedules. Without them, an early update is
    refused if it shows that nothing else does.

    Args:
        module: The module whose parameters are grouped. Frozen ones are left out.
        groups: `ParamGroup`s, `LayerDecay`s, mappings with their fields, or `"no_decay"`.

    Example:
        >>> import torch
        >>> optimizer = torch.optim.AdamW(param_groups(torch.nn.Linear(2, 2), "no_decay"), weight_decay=0.1)
        >>> [group["weight_decay"] for group in optimizer.param_groups]
        [0.1, 0.0]
    """
    from lightning_sched.optim.groups.unscheduled import watch  # which imports torch

    made = make_groups(members_of(module), read_groups(groups), None, module)
    watch.add(made)
    return made


def members_of(source: Any, module: nn.Module | None = None) -> list[Member]:
    """List the parameters of a module, or some of `module`'s, with or without names. Frozen ones are included."""
    named = source
    if hasattr(source, "named_parameters"):
        module, named = source, source.named_parameters(remove_duplicate=False)
    members: dict[int, Member] = {}
    for item in named:
        name, tensor = item if isinstance(item, tuple) else (None, item)
        member = members.setdefault(id(tensor), Member(tensor))
        if name is not None:
            member.names.append(keys.readable_name(name))

    shapes = integrations.whole_shapes([each.tensor for each in members.values()], module)
    for member, shape in zip(members.values(), shapes):
        member.ndim = None if shape is None else len(shape)
    return list(members.values())


def make_groups(
    members: list[Member], rules: Sequence[GroupRule], base: OptimizerConfig | None, module: Any = None
) -> list[dict[str, Any]]:
    """One torch group for each distinct outcome of the rules. `base` is `None` for a foreign optimizer."""
    parts = list(map(_parts_of, members))
    _apply_rules(rules, [part for each in parts for part in each], base, module if hasattr(module, "modules") else None)

    trained = [_as_one(whole, each, base) for whole, each in zip(members, parts) if whole.tensor.requires_grad]
    if not trained:
        raise ConfigError("there is no parameter to optimize: none was given, or all are frozen")
    return as_groups(trained, base, {})


def as_groups(members: Iterable[Member], base: OptimizerConfig | None, taken: dict[str, int]) -> list[dict[str, Any]]:
    """The rules have been applied to the `members`. `taken` holds the names of other groups."""
    outcomes: dict[tuple[Any, ...], list[Member]] = {}
    for member in members:
        outcomes.setdefault(_outcome(member, base), []).append(member)
    groups: list[dict[str, Any]] = []
    for (*outcome, _), sharing in outcomes.items():
        name = keys.unique_name(_label(sharing), taken)
        group: dict[str, Any] = {"params": [member.tensor for member in sharing], keys.NAME: name}
        groups.append(group | _group_keys(sharing, *outcome))
    return groups


def _parts_of(member: Member) -> list[Member]:
    """The parameters that the rules see: the member itself, or those that sharding has joined in it."""
    prefixes = [name.rpartition(".")[0] for name in member.names]
    return [
        Member(member.tensor, ndim, [keys.readable_name(f"{prefix}.{name}".lstrip(".")) for prefix in prefixes])
        for name, ndim in integrations.joined_in(member.tensor)
    ] or [member]


def _as_one(whole: Member, parts: list[Member], base: OptimizerConfig | None) -> Member:
    if len({_outcome(part, base) for part in parts}) > 1:
        raise ConfigError(integrations.JOINED, "groups")
    return replace(parts[0], names=whole.names)


class Holders:
    """The modules that hold each parameter themselves, by its names. Sharding keeps those, and not the tensors."""

    def __init__(self, module: Any) -> None:
        named = () if module is None else module.named_modules(remove_duplicate=False)
        self._modules = {keys.readable_name(name): each for name, each in named}  # the innermost of wrappers

    def of(self, member: Member) -> list[Any]:
        paths = (re.sub(r"(^|\.)(parametrizations\.\w+\.)?[^.]*$", "", name) for name in member.names)
        return [self._modules[path] for path in paths if path in self._modules]

    def refuse_missing(self, names: Any, members: Sequence[Member]) -> None:
        """A list may name a real class that this model lacks, as a rule for several models does."""
        if names and not self._modules:
            raise ConfigError("selects by the type of a module; pass the module in the place of its parameters")
        holders = [holder for member in members for holder in self.of(member)] if names else []
        missing = [name for name in names if not any(is_of_type(holder, name) for holder in holders)]
        for name in missing:
            package, _, own = name.rpartition(".")
            present = sorted({type(holder).__name__ for holder in holders})
            alike = [each for each in present if each.endswith(own)]  # as LlamaRMSNorm is no RMSNorm
            is_real = hasattr(sys.modules.get("torch.nn" if package in ("", "nn") else package), own)
            if len(missing) == len(names) or not is_real or set(alike).difference(n.rpartition(".")[2] for n in names):
                fix = suggest(own, alike or present)
                if any(is_of_type(each, name) for each in self._modules.values()):
                    fix = "to select all that lies within such a module, use match="
                raise ConfigError(f"the model has no {printable(name)} that holds a parameter itself; {fix}")


def _apply_rules(rules: Sequence[GroupRule], members: list[Member], base: OptimizerConfig | None, module: Any) -> None:
    holders = Holders(module)
    for index, rule in enumerate(rules):
        with within("groups", index):
            rule = muon_rule(rules, members, holders, base, module) if rule == MUON_PRESET else rule
        if not isinstance(rule, ParamGroup):
            continue
        if rule.optimizer and base is None:
            raise ConfigError("only an OptimizerConfig's init can mix optimizers", "groups", index, "optimizer")
        for name in ("module_type", "exclude_module_type"):
            with within("groups", index, name):
                holders.refuse_missing(getattr(rule, name), members)
        if not _apply(rule, index, members, holders):
            patterns = [*rule.match, *rule.regex]
            raise ConfigError(f"matches no parameter; {_near_names(patterns, members)}", "groups", index)
    decays = {index: rule for index, rule in enumerate(rules) if isinstance(rule, LayerDecay)}
    _apply_layer_decays(decays, members, module)


def _refuse_a_missing_start(globs: Sequence[str], members: list[Member], selected: list[Member]) -> None:
    """A model may lack what a rule excludes. If the rule selects that further down, the pattern seems meant for it."""
    if any(fnmatchcase(name, glob) for glob in globs for member in members for name in member.names):
        return
    for glob in globs:
        if any(fnmatchcase(name, f"*.{glob}") for member in selected for name in member.names):
            problem = f'matches no parameter, since it starts at the root; write "*.{glob}", or remove it'
            raise ConfigError(printable(problem))


def _apply_layer_decays(rules: Mapping[int, LayerDecay], members: list[Member], module: Any) -> None:
    names = [member.names for member in members]
    stacks = [find_stack(rule, names) for rule in rules.values()]
    for index, stack in zip(rules, stacks):
        if not stack.layers:
            raise ConfigError(f"matches no parameter; {_why_no_layer(stack.rule, members)}", "groups", index)
        if module is not None:  # a list of parameters may leave a part out on purpose
            with within("groups", index):
                _refuse_an_unused_pattern(stack.rule, members, module)
    for position, member in enumerate(members):
        if holder := holder_of(position, stacks):
            member.layer_label, member.layer_scale = holder.places[position].label, holder.places[position].scale
    for index, stack in zip(rules, stacks):
        for doubt in doubts_about(stack, stacks, names, [member.tensor.requires_grad for member in members]):
            raise ConfigError(f'{doubt} If the rule is meant as it is, write within="*"', "groups", index)


def _refuse_an_unused_pattern(rule: LayerDecay, members: list[Member], module: Any) -> None:
    """Only the members name what sharding has joined, and only the module what the optimizer is not given."""
    names = [name for member in members for name in member.names]
    names += [keys.readable_name(name) for name, _ in module.named_parameters(remove_duplicate=False)]
    for glob in (*rule.layers, *(rule.within or ())):
        if not any(matching_prefix(name, [glob]) for name in names):
            raise ConfigError(f"{printable(glob)} matches no parameter; {_near_names([glob], members)}")


def _why_no_layer(rule: LayerDecay, members: list[Member]) -> str:
    names = [name for member in members for name in member.names]
    if names and rule.within:
        within, layers = printable(", ".join(rule.within)), (matching_prefix(name, rule.layers) for name in names)
        if layer := next(filter(None, layers), None):
            fix = f'write within="{layer.partition(".")[0]}", or a longer start of that name'
            return f"{printable(layer)} does not lie within {within}, which starts at the root too; {printable(fix)}"
        names = [name for name in names if matching_prefix(name, rule.within)]
        if not names:
            return f"nothing lies within {within}; {_near_names(rule.within, members)}"
    if not (patterns := patterns_meant(rule.layers, names)):
        return _near_names(rule.layers, members)
    fix = " or ".join(f'layers="{pattern}"' for pattern in patterns[:4])
    return printable(f"a pattern starts at the module's root, and its * stops at a dot, so write {fix}")


def _apply(rule: ParamGroup, index: int, members: list[Member], holders: Holders) -> bool:
    if (rule.match or rule.regex or rule.exclude) and not any(member.names for member in members):
        return False
    if (rule.min_ndim is not None or rule.max_ndim is not None) and any(member.ndim is None for member in members):
        raise ConfigError(integrations.UNKNOWN_SHAPE, "groups", index)
    settings = {name: getattr(rule, name) for name in _SETTINGS if getattr(rule, name) is not None}
    selected = [member for member in members if rule._selects(member.names, member.ndim or 0, holders.of(member))]
    with within("groups", index, "exclude"):
        _refuse_a_missing_start(rule.exclude, members, selected)
    scheduled = rule.hyperparameters or {}
    labels = dict.fromkeys([*settings, *scheduled], rule.name or _default_label(rule, index))
    for member in selected:
        if "weight_decay" in settings:  # the last rule wins over an earlier one's schedule too
            member.hyperparameters.pop("weight_decay", None)
        for name in ("lr", "schedule") if settings.keys() & {"lr", "schedule"} else ():  # these replace each other
            member.settings.pop(name, None)
            member.labels.pop(name, None)
        member.settings |= settings
        member.hyperparameters |= scheduled
        member.labels |= labels
    return bool(selected)


def _outcome(member: Member, base: OptimizerConfig | None) -> tuple[Any, ...]:
    optimizer = member.settings.get("optimizer", base)
    weight_decay = member.settings.get("weight_decay", optimizer and optimizer._settings().get("weight_decay"))
    lr_scale = member.settings.get("lr_scale", 1.0) * member.layer_scale
    peak, schedule = member.settings.get("lr"), member.settings.get("schedule")
    return peak, lr_scale, weight_decay, schedule, optimizer, frozenset(member.hyperparameters.items())


def _group_keys(
    members: list[Member],
    peak: float | None,
    lr_scale: float,
    weight_decay: Any,
    schedule: Any,
    optimizer: OptimizerConfig | None,
) -> dict[str, Any]:
    scheduled = members[0].hyperparameters
    optional = {
        keys.PARAMETER_NAMES: [member.names[0] for member in members] if members[0].names else None,
        "lr": None if peak is None else peak * lr_scale,  # which holds if nothing schedules the optimizer
        keys.PEAK: peak,
        keys.LR_SCALE: None if lr_scale == 1 else lr_scale,
        keys.SCHEDULE: schedule and keys.schedule_as_text(schedule),
        keys.HYPERPARAMETERS: keys.hyperparameters_as_text(scheduled) if scheduled else None,
        "weight_decay": weight_decay,
    }
    settings = optimizer._group_keys() if optimizer else {}
    return settings | {key: value for key, value in optional.items() if value is not None}


def _default_label(rule: ParamGroup, index: int) -> str:
    if rule.optimizer:
        return rule.optimizer._tag
    if rule.weight_decay == 0 and rule.lr is rule.lr_scale is rule.schedule is None:
        return "no_decay"
    selectors = [*rule.match, *(name.rpartition(".")[2] for name in cast(Any, rule.module_type)), ""]
    return "_".join(re.findall(r"\w+", selectors[0])) or f"rule{index}"


def _label(members: list[Member]) -> str:
    """Name a group after the rules that apply to all its parameters, or else those of its first parameter."""
    labels = [[*filter(None, [member.layer_label]), *member.labels.values()] for member in members]
    common = [label for label in labels[0] if all(label in others for others in labels)]
    parts = common if common or not all(labels) else labels[0]
    return ".".join(dict.fromkeys(filter(None, parts))) or "default"


def _near_names(patterns: Sequence[str], members: list[Member]) -> str:
    names = [name for member in members for name in member.names]
    if not names:
        return "to select by name, pass the module or its named_parameters()"
    words = ".".join(re.findall(r"\w+", " ".join(patterns)))
    return printable(f"near names: {', '.join(difflib.get_close_matches(words, names, n=4, cutoff=0))}")
