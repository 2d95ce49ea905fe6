"""Corrects torch's `load_state_dict`, which pairs state by position and overwrites every setting."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import printable
from lightning_sched.engine.added_groups import add_saved_groups
from lightning_sched.engine.changes import ChangedSettings
from lightning_sched.engine.groups import Snapshot, parameter_names, plain_settings
from lightning_sched.engine.optimizers import constructor_settings, local_optimizer, type_name
from lightning_sched.engine.state import OptimizerState
from lightning_sched.optim import keys
from lightning_sched.optim.flat import is_deepspeeds
from lightning_sched.optim.state_matching import match_state, rule_of


def refuse_another_type(optimizer: Optimizer, saved: OptimizerState) -> None:
    # An optimizer with a known update rule is compared by that, group by group, as it loads.
    if saved.optimizer_type != type_name(optimizer) and rule_of(optimizer.param_groups[0]) is None:
        raise ConfigError(
            f"the optimizer was {printable(saved.optimizer_type)} in the checkpoint, and is {type_name(optimizer)} "
            "now. Its state does not carry over: keep the optimizer, or load only the weights and start a new run"
        )


def with_names(saved: OptimizerState, snapshot: Snapshot) -> OptimizerState:
    """Add parameter names to a format 1 state of DeepSpeed's flat groups.

    They are paired by position, as DeepSpeed does.
    """
    groups = saved.plan.groups
    has_names = any(not name.startswith("<tensor ") for group in groups for name in group.parameters)
    if has_names or len(groups) != len(snapshot.names) or not is_deepspeeds(snapshot.optimizer):
        return saved
    named = [replace(group, parameters=names) for group, names in zip(groups, snapshot.names)]
    return replace(saved, plan=replace(saved.plan, groups=named))


def refuse_other_groups(snapshot: Snapshot, saved: OptimizerState, obstacle: str) -> None:
    """Raise if the groups differ from the saved ones.

    `obstacle` names what prevents moving the state between groups.
    """
    every = [group.parameters for group in saved.plan.groups]
    constructed = [group.parameters for group in saved.plan.groups if not group.added]
    if snapshot.names not in (every, constructed):
        raise ConfigError(
            f"the parameters are grouped differently than in the checkpoint. Their moments cannot be moved with "
            f"{obstacle}; resume with the saved groups"
        )


def match_to_module(
    optimizer: Optimizer, loaded: Mapping[str, Any], module: Module, saved: OptimizerState | None
) -> dict[str, Any]:
    """The `loaded` state dict, with each parameter's state at that parameter's place in the optimizer."""
    if saved is None:
        return match_state(loaded, optimizer.param_groups)
    if optimizer is local_optimizer(optimizer):
        add_saved_groups(optimizer, module, saved, loaded)
    saved_names = [group.parameters for group in saved.plan.groups]
    return match_state(loaded, optimizer.param_groups, (saved_names, parameter_names(module, optimizer.param_groups)))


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
        for key in (*keys.IDENTITY, "initial_lr"):
            group.pop(key, None)
        for key, value in settings.items():
            if key in forced_keys or key not in group:
                group[key] = tuple(value) if key == "betas" else value  # a saved tuple comes back as a list
