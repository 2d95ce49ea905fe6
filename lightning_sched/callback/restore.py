"""Puts an optimizer right around the loading of its state, which overwrites all of its settings."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from lightning_sched.callback.groups import Blueprint, Group, parameter_names, plain, settings_of
from lightning_sched.callback.hyperparameters import group_keys
from lightning_sched.callback.neighbours import inner_optimizer
from lightning_sched.callback.rates import RatePlan, sources
from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.optim import keys
from lightning_sched.optim.realign import realign, rule_of
from lightning_sched.schedules.plan import changes

Saved = Mapping[str, Any]  # one optimizer's entry in the callback's state

Changes = list[dict[str, list[Any]]]  # for each constructed group: the changed settings, with their old values


def type_name(optimizer: Optimizer) -> str:
    return type(inner_optimizer(optimizer)).__name__


def refuse_what_cannot_load(optimizer: Optimizer, blueprint: Blueprint, saved: Saved, can_regroup: bool) -> None:
    # Those with a rule are compared by it, group by group, as they load.
    if saved["type"] != type_name(optimizer) and rule_of(optimizer.param_groups[0]) is None:
        raise ConfigError(
            f"the optimizer was {printable(saved['type'])} in the checkpoint, and is {type_name(optimizer)} now. Its "
            "state does not carry over: keep the optimizer, or load only the weights and start a new run"
        )
    layouts = [[group["parameters"] for group in saved["groups"] if added or not group["added"]] for added in (0, 1)]
    if not can_regroup and blueprint.names not in layouts:
        raise ConfigError(
            "the parameters are grouped differently than in the checkpoint. Their moments cannot be moved with "
            'on_resume="checkpoint", a finetuning callback or a wrapped optimizer; resume with the saved groups'
        )


def fit_to_optimizer(optimizer: Optimizer, module: Module, saved: Saved | None, state: Saved) -> dict[str, Any]:
    """The optimizer's saved `state`, with each parameter's moments at that parameter's place."""
    if saved is None:
        return realign(state, optimizer.param_groups)
    tensors = {keys.readable_name(name): tensor for name, tensor in module.named_parameters()}
    held = {name for names in parameter_names(module, optimizer.param_groups) for name in names}
    for group, loaded in zip(saved["groups"], state["param_groups"]):
        names = group["parameters"]
        is_missing = group["added"] and held.isdisjoint(names) and tensors.keys() >= set(names)
        if is_missing and optimizer is inner_optimizer(optimizer):
            optimizer.add_param_group({**loaded, "params": [tensors[name] for name in names]})
    saved_names = [group["parameters"] for group in saved["groups"]]
    return realign(state, optimizer.param_groups, (saved_names, parameter_names(module, optimizer.param_groups)))


def thaw_added_groups(module: Module, saved: Saved) -> None:
    """`BaseFinetuning` puts its groups back on a resume, but leaves their parameters frozen."""
    thawed = set(saved["thawed"])
    for name, tensor in module.named_parameters():
        if keys.readable_name(name) in thawed:
            tensor.requires_grad_()


def changed_settings(plan: RatePlan, saved: Saved) -> Changes:
    """Constructor against constructor, which leaves alone the running state that some optimizers keep in groups."""
    found: Changes = []
    for group, indices in zip(plan.groups, sources(saved, plan.groups)):
        olds = [saved["groups"][index]["settings"] for index in indices]
        differing = {key: [old[key] for old in olds if old.get(key, new) != new] for key, new in group.settings.items()}
        found.append({key: values for key, values in differing.items() if values})
    return found


def settings_unlike_loaded(optimizer: Optimizer, blueprint: Blueprint) -> Changes:
    """For a checkpoint without our state. There a setting is told from running state by the constructor."""
    arguments = inspect.signature(type(inner_optimizer(optimizer))).parameters
    takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    return [
        {
            key: [plain(loaded[key])]
            for key, value in settings_of(built).items()
            if (key in arguments or takes_any or keys.RULE in built) and plain(loaded.get(key, value)) != plain(value)
        }
        for built, loaded in zip(blueprint.groups, optimizer.param_groups)
    ]


def describe_changes(plan: RatePlan, found: Changes) -> list[str]:
    return [
        line
        for group, settings in zip(plan.groups, found)
        for key, olds in settings.items()
        for old in olds
        for line in changes(old, group.settings[key], f"group {group.name}: {key}" if len(plan.groups) > 1 else key)
    ]


def apply_settings(optimizer: Optimizer, constructed: list[Group], found: Changes, scheduled: Iterable[str]) -> None:
    """Write back what was changed, what the loaded groups lack, and what the saved plan had `scheduled`."""
    always = [key for name in scheduled for key in group_keys(name)]
    for group, built, settings in zip(optimizer.param_groups, constructed, found):
        for key in (*keys.IDENTITY, "initial_lr"):
            group.pop(key, None)
        group.update(
            {key: value for key, value in built.items() if key in settings or key in always or key not in group}
        )
