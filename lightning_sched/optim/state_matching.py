"""Fits a saved optimizer state to the live groups, so that no tensor gets another's moments.

torch pairs them by position alone, and checks only the size of each group.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, count
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.optim import keys
from lightning_sched.optim.rules import RULES
from lightning_sched.optim.step.rule import UpdateRule

_Group = Mapping[str, Any]
Names = Sequence[Sequence[str]]

ANY_ADAM = "adamw or adam"  # before torch 2.6, their groups have the same keys

# How torch's own optimizers show their rule.
_TELLING_KEYS = {
    "amsgrad": ANY_ADAM,
    "lr_decay": "adagrad",
    "centered": "rmsprop",
    "dampening": "sgd",
    "history_size": "lbfgs",
}


def rule_of(group: _Group) -> str | None:
    """Our name for a group's update rule, which torch's own optimizers show by their keys."""
    if keys.RULE in group:
        return str(group[keys.RULE])
    if "amsgrad" in group and "decoupled_weight_decay" in group:
        return "adamw" if group["decoupled_weight_decay"] else "adam"
    return next((rule for key, rule in _TELLING_KEYS.items() if key in group), None)


def match_state(
    saved: Mapping[str, Any],
    groups: Sequence[_Group],
    names: tuple[Names, Names] | None = None,
    live_wins_if_regrouped: bool = False,
) -> dict[str, Any]:
    """A state dict in the layout of `groups`, or a `ConfigError`.

    `names` holds the saved and the live parameter names. By default they are taken from the groups.
    """
    saved_groups = saved["param_groups"]
    saved_names, live_names = _pairing(saved_groups, groups, names)
    sources = {
        name: (group, index)
        for group, group_names in zip(saved_groups, saved_names)
        for name, index in zip(group_names, group["params"])
    }
    live = set(chain(*live_names))
    lost, fresh = sorted(sources.keys() - live), sorted(live - sources.keys())
    if lost and fresh:
        raise ConfigError(
            printable(f"the checkpoint's optimizer has {lost[0]} and lacks {fresh[0]}; ")
            + "if parameters were renamed, their moments cannot be paired"
        )

    keep_saved = not live_wins_if_regrouped or saved_names == live_names
    taken = {index for _, index in sources.values()}
    new_indices = (index for index in count(len(sources)) if index not in taken)
    aligned = []
    for group, group_names in zip(groups, live_names):
        for tensor, name in zip(group["params"], group_names):
            if name in sources:
                source, index = sources[name]
                _check_pair(name, tensor, group, source, saved["state"].get(index) or {})
        source = next((sources[name][0] for name in group_names if name in sources), {}) if keep_saved else {}
        settings = {**group, **{key: value for key, value in source.items() if key not in keys.IDENTITY}}
        indices = [sources[name][1] if name in sources else next(new_indices) for name in group_names]
        aligned.append(settings | {"params": indices})
    dropped = {sources[name][1] for name in lost}
    state = {index: moments for index, moments in saved["state"].items() if index not in dropped}
    return {**saved, "state": state, "param_groups": aligned}


def _pairing(saved: Sequence[_Group], live: Sequence[_Group], names: tuple[Names, Names] | None) -> tuple[Names, Names]:
    """Names to pair the parameters by: their own, or else their positions."""
    if names is None:
        names = (list(map(keys.stored_names, saved)), list(map(keys.stored_names, live)))
    sizes = [[len(group["params"]) for group in groups] for groups in (saved, live)]
    if renumbered := integrations.renumbered(saved, live, names, _positions(sizes[1])):
        return cast(tuple[Names, Names], renumbered)
    # torch's distributed checkpoints arrive keyed by name and already in the live order.
    is_distributed = any(isinstance(index, str) for group in saved for index in group["params"])
    if not is_distributed and [[len(group) for group in side] for side in names] == sizes:
        return names
    if sizes[0] != sizes[1]:
        raise ConfigError(
            f"the checkpoint's optimizer has groups of {sizes[0]} tensors, and this one of {sizes[1]}. It does "
            "not name them, so their moments cannot be paired; resume with the groups that it was saved with"
        )
    return _positions(sizes[0]), _positions(sizes[0])


def _positions(sizes: Sequence[int]) -> Names:
    return [[f"parameter {i} of group {g}" for i in range(size)] for g, size in enumerate(sizes)]


def _check_pair(name: str, tensor: Tensor, group: _Group, source: _Group, moments: Mapping[str, Any]) -> None:
    # torch's distributed loader leaves a group that is newly split off without any settings.
    source = source if "lr" in source else group
    name, old, new = printable(name), rule_of(source), rule_of(group)
    if old != new and {old, new} not in ({ANY_ADAM, "adam"}, {ANY_ADAM, "adamw"}):
        raise ConfigError(
            f"the optimizer of {name} was {old or 'of another type'} in the checkpoint, and is "
            f"{new or 'of another type'} now. Its state does not carry over: keep the optimizer, or load "
            "only the weights and start a new run"
        )
    if rule := RULES.get("adam" if new == ANY_ADAM else new or ""):
        _check_moments(name, tensor, rule, group, source, moments)


def _check_moments(
    name: str, tensor: Tensor, rule: UpdateRule, group: _Group, source: _Group, moments: Mapping[str, Any]
) -> None:
    # A foreign optimizer may have keys like torch's, and other state.
    names = rule.moments(defaultdict(bool, group), tensor.ndim)
    has_run = any(key in moments for key in names)
    for setting, needed in rule.settings_with_state.items():
        if group.get(setting) and not source.get(setting) and has_run and needed not in moments:
            raise ConfigError(
                f"{setting} needs the state {needed}, which the checkpoint lacks; resume with {setting} as it was"
            )
    for key in [] if tensor.dtype.is_complex or is_lazy(tensor) else names:
        saved = moments.get(key)
        shape = rule.moment_shape(key, tensor.shape) if key in rule.reduced_moments else tensor.shape
        if isinstance(saved, Tensor) and saved.shape != shape:
            raise ConfigError(
                f"{name} has the shape {list(tensor.shape)}, and its saved {key} {list(saved.shape)}; "
                "resume with the parameters and groups that the checkpoint was saved with"
            )


def updates_made(optimizer: Optimizer) -> int:
    """The count of steps in the optimizer's state. Where that has none, moments that are not 0 stand for one."""
    states = [state for state in getattr(optimizer, "state", {}).values() if isinstance(state, Mapping)]
    if steps := [state["step"] for state in states if state.get("step") is not None]:
        return max(int(torch.as_tensor(step).max()) for step in steps)
    moments = (each for state in states for each in state.values() if isinstance(each, Tensor))
    return int(any(each.is_floating_point() and integrations.local_part(each).any() for each in moments))


def has_torchs_scheduler(optimizer: Optimizer) -> bool:
    """torch's schedulers patch `step`, which no load undoes or brings along."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")
