"""Corrects torch's `load_state_dict`, which pairs state by position and overwrites every setting."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.engine.groups import Snapshot, parameter_names, plain_settings
from lightning_sched.engine.optimizers import (
    constructor_settings,
    frozen_of,
    loads_in_its_own_way,
    local_optimizer,
    type_name,
)
from lightning_sched.optim import keys
from lightning_sched.optim.state_matching import match_state, rule_of
from lightning_sched.plan.resume import ChangedSettings
from lightning_sched.plan.state import OptimizerState


def fitted(saved: OptimizerState, snapshot: Snapshot, obstacle: str | None = None) -> OptimizerState:
    """The saved state, once it is known that the optimizer's own state reaches the right parameters.

    `obstacle` names anything of the adapter's that keeps moments from moving between groups.
    """
    optimizer, groups = snapshot.optimizer, saved.plan.groups
    # An optimizer with a known update rule is compared by that, group by group, as it loads.
    if saved.optimizer_type not in ("", type_name(optimizer)) and rule_of(optimizer.param_groups[0]) is None:
        raise ConfigError(
            f"the optimizer was {printable(saved.optimizer_type)} in the checkpoint, and is {type_name(optimizer)} "
            "now. Its state does not carry over: keep the optimizer, or load only the weights and start a new run"
        )
    is_held = integrations.is_sharding_wrapper(snapshot.holder)
    # Format 1 has no names for a sharding wrapper's groups. They are paired by position, as that wrapper does.
    is_nameless = all(name.startswith("<tensor ") for group in groups for name in group.parameters)
    if is_held and is_nameless and len(groups) == len(snapshot.names):
        saved = with_names(saved, snapshot.names)
    if is_held or loads_in_its_own_way(optimizer):
        obstacle = obstacle or f"a wrapped optimizer, here {type(snapshot.holder).__name__}"
    every = [group.parameters for group in saved.plan.groups]
    constructed = [group.parameters for group in saved.plan.groups if not group.added]
    if obstacle and snapshot.names not in (every, constructed):
        raise ConfigError(
            f"the parameters are grouped differently than in the checkpoint. Their moments cannot be moved with "
            f"{obstacle}; resume with the saved groups"
        )
    return saved


def join_as_saved(snapshot: Snapshot, saved: OptimizerState) -> list[Tensor]:
    """Let the parameters join that the saved run had unfrozen. Return the parameters of all added groups."""
    if not (frozen := frozen_of(inner := snapshot.reached[-1])):
        return []
    frozen.join_as_saved(inner, [group.settings for group in saved.plan.groups])
    return [each for group in inner.param_groups[len(snapshot.groups) :] for each in group["params"]]


def with_names(saved: OptimizerState, names: Sequence[tuple[str, ...]]) -> OptimizerState:
    groups = [replace(group, parameters=parameters) for group, parameters in zip(saved.plan.groups, names)]
    return replace(saved, plan=replace(saved.plan, groups=groups))


def match_to_module(
    optimizer: Optimizer, loaded: Mapping[str, Any], module: Module, saved: OptimizerState | None
) -> dict[str, Any]:
    """The `loaded` state dict, with each parameter's state at that parameter's place in the optimizer."""
    if saved is None:
        return match_state(loaded, optimizer.param_groups)
    if frozen := frozen_of(optimizer):
        frozen.join_as_saved(optimizer, loaded["param_groups"])
    if optimizer is local_optimizer(optimizer):
        _add_saved_groups(optimizer, module, saved, loaded)
    saved_names = [group.parameters for group in saved.plan.groups]
    return match_state(loaded, optimizer.param_groups, (saved_names, parameter_names(module, optimizer.param_groups)))


def _add_saved_groups(optimizer: Optimizer, module: Module, saved: OptimizerState, loaded: Mapping[str, Any]) -> None:
    """Give the optimizer the groups that the checkpoint's run had added, so that their state can be loaded."""
    tensors = {keys.readable_name(name): tensor for name, tensor in module.named_parameters()}
    held = set().union(*parameter_names(module, optimizer.param_groups))
    for group, settings in zip(saved.plan.groups, loaded["param_groups"]):
        if group.added and held.isdisjoint(group.parameters) and tensors.keys() >= set(group.parameters):
            optimizer.add_param_group({**settings, "params": [tensors[name] for name in group.parameters]})


def settings_unlike_loaded(snapshot: Snapshot, scheduled: Collection[str] = ()) -> ChangedSettings:
    """Return the settings that the load has changed, for a checkpoint without our state."""
    changed = []
    for constructed, live in zip(snapshot.groups, snapshot.optimizer.param_groups):
        new, old = plain_settings(constructed), plain_settings(constructed | live)
        settings = constructor_settings(snapshot.optimizer, constructed).difference(scheduled)
        changed.append({key: [old[key]] for key in new if key in settings and old[key] != new[key]})
    return changed


def overwrite_settings(
    optimizer: Optimizer, constructed: Sequence[Mapping[str, Any]], forced: Sequence[Collection[str]]
) -> None:
    """Give each group its constructed `forced` keys, the keys that say what it is, and those that a load dropped."""
    for group, settings, forced_keys in zip(optimizer.param_groups, constructed, forced):
        for key in keys.IDENTITY:
            group.pop(key, None)
        for key, value in settings.items():
            if key in forced_keys or key not in group:
                group[key] = tuple(value) if key == "betas" else value  # a saved tuple comes back as a list
