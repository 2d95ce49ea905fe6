"""Parameters that were frozen when their optimizer was built. Each joins it under its rules, once it is unfrozen.

Until then they are in no group, so that `BaseFinetuning` or the user can add them at a rate of their own.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.optim import keys
from lightning_sched.optim.groups.assignment import Member, as_groups
from lightning_sched.optim.state_matching import has_torchs_scheduler

if TYPE_CHECKING:
    from lightning_sched.optim.configs import OptimizerConfig

_NOT_SETTINGS = {"params", "lr", keys.NAME, keys.PARAMETER_NAMES, keys.UNFROZEN, keys.COMPENSATED, keys.COMPILED}


class FrozenParameters:
    model: weakref.ref[Module] | None = None  # that the optimizer was built from, in which others may come to train

    def __init__(
        self,
        members: Sequence[Member] = (),
        base: OptimizerConfig | None = None,
        refused_by: str | None = None,
        model: object = None,
    ) -> None:
        """`refused_by` names the optimizer if it cannot take another group."""
        labels = [member.names[0] if member.names else f"parameter {i}" for i, member in enumerate(members)]
        self._waiting = {label: each for label, each in zip(labels, members) if not each.tensor.requires_grad}
        self._base, self._refused_by = base, refused_by
        self.model = weakref.ref(model) if isinstance(model, Module) else None
        self.siblings: Sequence[weakref.ref[Optimizer]] = ()  # a parameter that one of them holds is left to it
        self.wrapper: weakref.ref[Optimizer] | None = None  # one that must be told of each added group
        self.are_left_out = False  # a finetuning callback says which of them train
        self.lacks_a_template = False  # until the `zero_grad` that follows a distributed checkpoint's dummy step
        self.as_joined: dict[tuple[str, ...], dict[str, Any]] = {}  # each such group, before any load or schedule

    def __getstate__(self) -> dict[str, Any]:
        """A rule's schedule may hold a function, which a pickled group loses too."""
        plain = {
            label: each
            for label, each in self._waiting.items()
            if not (each.hyperparameters or "schedule" in each.settings)
        }
        return vars(self) | {"_waiting": plain, "siblings": (), "wrapper": None, "model": None}

    @property
    def are_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def unfrozen(self) -> list[str]:
        if self.are_left_out:
            return []
        return [label for label, each in self._waiting.items() if each.tensor.requires_grad]

    def watch(self, optimizer: Optimizer) -> None:
        """Join at the first gradient, before a gradient scaler or clipping goes through the groups."""
        owner = weakref.ref(optimizer)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def join(*_: Any) -> None:
            if (optimizer := owner()) is not None:
                frozen: FrozenParameters = optimizer.frozen  # type: ignore[attr-defined]
                frozen.join(optimizer, frozen.unfrozen)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def before_step(optimizer: Any, *_: Any) -> None:
            frozen: FrozenParameters = optimizer.frozen
            has_gradient = any(frozen._waiting[label].tensor.grad is not None for label in frozen.unfrozen)
            # A distributed checkpoint makes its template by such a step, and cannot take one more group within it.
            frozen.lacks_a_template = bool(frozen.unfrozen) and is_dummy_step(optimizer) and not has_gradient
            if not frozen.lacks_a_template:
                join()

        def on_gradient(tensor: Tensor) -> None:
            hooks.pop(id(tensor)).remove()
            optimizer: Any = owner()
            if optimizer is not None and optimizer.frozen.unfrozen:  # the first gradient makes them all join
                optimizer.frozen._mind_a_toggle(optimizer)
            join()

        hooks = {}
        for tensor in (member.tensor for member in self._waiting.values()):
            if type(tensor) is Parameter and tensor.is_floating_point() and not tensor.is_inference():
                is_unfrozen = tensor.requires_grad  # only such a tensor takes a hook
                hooks[id(tensor)] = tensor.requires_grad_().register_post_accumulate_grad_hook(on_gradient)
                weakref.finalize(optimizer, hooks[id(tensor.requires_grad_(is_unfrozen))].remove)
        if self._waiting and takes_step_hooks(optimizer):  # for a gradient that comes in another way, as a shard's
            optimizer.register_step_pre_hook(before_step)

    def _mind_a_toggle(self, optimizer: Optimizer) -> None:
        """A GAN freezes one optimizer's parameters for the other's loss, and has missed those that are yet to join.

        If the rest are unfrozen again before any update, that is what has happened, and this gradient is dropped.
        """
        held, owner = [each for group in optimizer.param_groups for each in group["params"]], weakref.ref(optimizer)

        def before_a_gradient(tensor: Tensor, _: Tensor) -> None:
            has_updated = tensor in getattr(owner(), "state", [tensor])
            if has_updated or any(each.requires_grad for each in held):
                hooks.pop(id(tensor)).remove()
                tensor.grad = tensor.grad if has_updated else None

        joining = [] if any(each.requires_grad for each in held) else [self._waiting[x].tensor for x in self.unfrozen]
        hooks = {id(x): x.register_hook(unserializable_hook(partial(before_a_gradient, x))) for x in joining}
        for hook in hooks.values():
            weakref.finalize(optimizer, hook.remove)

    def join(self, optimizer: Optimizer, labels: Collection[str]) -> None:
        """Add those of these parameters that are still in no group."""
        if not (members := {label: self._waiting[label] for label in labels if label in self._waiting}):
            return
        optimizers = [optimizer, *filter(None, (each() for each in self.siblings))]
        held = keys.ids_in(group for each in optimizers for group in each.param_groups)
        labels_by_id = {id(each.tensor): label for label, each in members.items() if id(each.tensor) not in held}
        if labels_by_id and integrations.steps_copies(optimizer):
            problem = f"{min(labels_by_id.values())} was frozen when the optimizer was sharded, so it cannot train now"
            raise ConfigError(printable(f"{problem}; unfreeze it from the start, and hold it with a schedule at 0"))
        if labels_by_id and self._refused_by:
            problem = f"{self._refused_by} cannot take in {min(labels_by_id.values())}, which is unfrozen now"
            raise ConfigError(printable(f"{problem}; build the optimizer in your own code, with that parameter"))
        self._waiting = {label: each for label, each in self._waiting.items() if label not in members}
        taken = {str(group.get(keys.NAME)): 1 for group in optimizer.param_groups}
        for group in as_groups(map(members.__getitem__, labels_by_id.values()), self._base, taken):
            group[keys.UNFROZEN] = [labels_by_id[id(tensor)] for tensor in group["params"]]
            _add((self.wrapper and self.wrapper()) or optimizer, {keys.LR_SCALE: 1.0} | group)
            self.as_joined[tuple(group[keys.UNFROZEN])] = optimizer.param_groups[-1] | {"params": []}

    def join_as_saved(self, optimizer: Optimizer, saved: Iterable[Mapping[str, Any]]) -> None:
        for group in saved:
            self.join(optimizer, group.get(keys.UNFROZEN, ()))

    def under_their_rules(self, group: dict[str, Any]) -> list[dict[str, Any]]:
        """Complete a group that the user adds, and split it where the rules tell its parameters apart."""
        if keys.RULE in group or not self._waiting or isinstance(group["params"], set):  # a saved group is complete
            return [group]
        given = group["params"] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        waiting = {id(member.tensor): label for label, member in self._waiting.items()}
        parts: list[tuple[dict[str, Any], list[Any]]] = []
        for item in given:
            member = self._waiting.pop(waiting.get(id(item[1] if isinstance(item, tuple) else item), ""), None)
            added = self._settings_for(member, group) if member else {}
            part = next((items for settings, items in parts if settings == added), None)
            parts += [(added, [item])] if part is None else []
            (part or []).append(item)
        if not any(added for added, _ in parts):
            return [group]
        return [group | added | {"params": items} for added, items in parts]

    def _settings_for(self, member: Member, group: Mapping[str, Any]) -> dict[str, Any]:
        """What the rules have set and the `group` has not. Their scale multiplies a rate that it gives."""
        (ruled,), (plain,) = (as_groups([each], self._base, {}) for each in (member, Member(member.tensor)))
        own = ruled.keys() - {"params", keys.NAME, keys.PARAMETER_NAMES, *group}
        own -= {keys.PEAK} if "lr" in group else set()
        inherited = plain if ruled[keys.RULE] == plain[keys.RULE] else {}
        settings = {key: ruled[key] for key in own if key not in inherited or ruled[key] != inherited[key]}
        if "lr" in group and keys.LR_SCALE in settings and keys.SCHEDULE not in settings:
            settings["lr"] = group["lr"] * settings.pop(keys.LR_SCALE)
        return settings


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """Whether step hooks can be registered. Some wrappers skip `Optimizer.__init__`, which sets them up."""
    return "_optimizer_step_pre_hooks" in getattr(optimizer, "__dict__", ())


def is_dummy_step(optimizer: Optimizer) -> bool:
    """Whether this is the step at rate 0 with which torch's distributed checkpoints create an optimizer's state."""
    return not getattr(optimizer, "state", None) and not any(group["lr"] for group in optimizer.param_groups)


def _add(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Start at the rate that the other groups have now. A torch scheduler knows only the groups that it began with."""
    following = [each for each in optimizer.param_groups if each.get(keys.LR_SCALE, 1) and keys.SCHEDULE not in each]
    # Another library's optimizer may use that key for itself.
    could_be_scheduled = keys.RULE in group or has_torchs_scheduler(optimizer)
    if not (could_be_scheduled and any("initial_lr" in each for each in following)):
        for first in [each for each in following if each.get(keys.PEAK) == group.get(keys.PEAK)][:1]:
            group["lr"] = first["lr"] / first.get(keys.LR_SCALE, 1) * group[keys.LR_SCALE]
            group |= {"initial_lr": first["initial_lr"]} if "initial_lr" in first else {}
        optimizer.add_param_group(group)
        return
    settings = group.keys() - _NOT_SETTINGS
    alike = (each for each in following if all(each.get(key, 1) == group[key] for key in settings))
    if (home := next(alike, None)) is None:
        problem = (
            f"{group[keys.UNFROZEN][0]} is unfrozen and needs a group of its own, which a torch scheduler would miss"
        )
        raise ConfigError(printable(f"{problem}; use Scheduler or ScheduleCallback"))
    for key in group.keys() & {"params", keys.PARAMETER_NAMES, keys.UNFROZEN}:
        home[key] = [*home.get(key, ()), *group[key]]
