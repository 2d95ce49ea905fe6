"""Applies group rules to a module's parameters."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.optim import keys
from lightning_sched.optim.configs import OptimizerConfig
from lightning_sched.optim.groups import GroupRule, Groups, LayerDecay, ParamGroup, read_groups

if TYPE_CHECKING:
    from torch import Tensor, nn

    Parameters = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]

_SETTINGS = ("lr_scale", "weight_decay", "schedule", "optimizer")


@dataclass
class Member:
    """A parameter, its names (several if it is shared), and what the rules have set for it."""

    tensor: Tensor
    names: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)  # of the rule behind each setting
    layer_labels: list[str] = field(default_factory=list)
    layer_scale: float = 1.0


def param_groups(module: nn.Module, groups: Groups) -> list[dict[str, Any]]:
    """The groups as plain dicts, for any torch optimizer. `ScheduleCallback` applies their rates."""
    return make_groups(members_of(module), read_groups(groups), None)


def members_of(source: Any) -> list[Member]:
    """From a module, its named parameters or bare parameters. Frozen ones are included."""
    named = source.named_parameters(remove_duplicate=False) if hasattr(source, "named_parameters") else source
    members: dict[int, Member] = {}
    for item in named:
        name, tensor = item if isinstance(item, tuple) else (None, item)
        member = members.setdefault(id(tensor), Member(tensor))
        if name is not None:
            member.names.append(keys.readable_name(name))
    return list(members.values())


def make_groups(
    members: list[Member], rules: Sequence[GroupRule], base: OptimizerConfig | None
) -> list[dict[str, Any]]:
    """One torch group for each distinct outcome of the rules. `base` is `None` for a foreign optimizer."""
    for index, rule in enumerate(rules):
        if isinstance(rule, ParamGroup) and rule.optimizer and base is None:
            raise ConfigError("only an OptimizerConfig's init can mix optimizers", "groups", index, "optimizer")
        if not _apply(rule, index, members):
            raise ConfigError(f"matches no parameter; {_near_names(rule, members)}", "groups", index)

    outcomes: dict[tuple[Any, ...], list[Member]] = {}
    for member in members:
        if member.tensor.requires_grad:
            outcomes.setdefault(_outcome(member, base), []).append(member)
    if not outcomes:
        raise ConfigError("there is no parameter to optimize: none was given, or all are frozen")

    groups: list[dict[str, Any]] = []
    for (lr_scale, weight_decay, schedule, optimizer), sharing in outcomes.items():
        name = unique_name(_label(sharing), [each[keys.NAME] for each in groups])
        group: dict[str, Any] = {"params": [member.tensor for member in sharing], keys.NAME: name}
        groups.append(group | _group_keys(sharing, lr_scale, weight_decay, schedule, optimizer))
    return groups


def unique_name(name: str, taken: Sequence[str]) -> str:
    candidates = (name, *(f"{name}_{number}" for number in range(2, len(taken) + 2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _apply(rule: GroupRule, index: int, members: list[Member]) -> bool:
    if isinstance(rule, LayerDecay):
        places = rule._places([member.names[0] if member.names else "" for member in members])
        for member, (label, scale) in zip(members, places):
            member.layer_labels.append(label)
            member.layer_scale *= scale
        return bool(places)
    assert isinstance(rule, ParamGroup)
    if (rule.match or rule.regex or rule.exclude) and not any(member.names for member in members):
        return False
    settings = {name: getattr(rule, name) for name in _SETTINGS if getattr(rule, name) is not None}
    selected = [member for member in members if rule._selects(member.names, member.tensor.ndim)]
    labels = dict.fromkeys(settings, rule.name or _default_label(rule, index))
    for member in selected:
        member.settings |= settings
        member.labels |= labels
    return bool(selected)


def _outcome(member: Member, base: OptimizerConfig | None) -> tuple[Any, ...]:
    optimizer = member.settings.get("optimizer", base)
    weight_decay = member.settings.get("weight_decay", optimizer and optimizer._settings().get("weight_decay"))
    lr_scale = member.settings.get("lr_scale", 1.0) * member.layer_scale
    return lr_scale, weight_decay, member.settings.get("schedule"), optimizer


def _group_keys(
    members: list[Member], lr_scale: float, weight_decay: Any, schedule: Any, optimizer: OptimizerConfig | None
) -> dict[str, Any]:
    optional = {
        keys.PARAMETER_NAMES: [member.names[0] for member in members] if members[0].names else None,
        keys.LR_SCALE: None if lr_scale == 1 else lr_scale,
        keys.SCHEDULE: schedule and keys.schedule_as_text(schedule),
        "weight_decay": weight_decay,
    }
    settings = {keys.RULE: optimizer._tag, **optimizer._settings()} if optimizer else {}
    return settings | {key: value for key, value in optional.items() if value is not None}


def _default_label(rule: ParamGroup, index: int) -> str:
    if rule.optimizer:
        return rule.optimizer._tag
    if rule.weight_decay == 0 and rule.lr_scale is None and rule.schedule is None:
        return "no_decay"
    return "_".join(re.findall(r"\w+", rule.match[0] if rule.match else "")) or f"rule{index}"


def _label(members: list[Member]) -> str:
    """The rules that all of the group owes its settings to, or else those of its first parameter."""
    labels = [[*member.layer_labels, *member.labels.values()] for member in members]
    common = [label for label in labels[0] if all(label in others for others in labels)]
    parts = common if common or not all(labels) else labels[0]
    return ".".join(dict.fromkeys(filter(None, parts))) or "default"


def _near_names(rule: GroupRule, members: list[Member]) -> str:
    names = [name for member in members for name in member.names]
    if not names:
        return "to select by name, pass the module or its named_parameters()"
    patterns = [pattern for key in ("layers", "match", "regex") for pattern in getattr(rule, key, ())]
    words = ".".join(re.findall(r"\w+", " ".join(patterns)))
    return printable(f"near names: {', '.join(difflib.get_close_matches(words, names, n=4, cutoff=0))}")
