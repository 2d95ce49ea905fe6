"""Notices a frozen parameter that is unfrozen while no optimizer holds it."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim import Optimizer

from lightning_sched.config.errors import ScheduleWarning, printable
from lightning_sched.optim.groups.assignment import Member


class FrozenWatch:
    def __init__(self, members: Iterable[Member] = ()) -> None:
        self._frozen = [member for member in members if not member.tensor.requires_grad]
        self._by_tensor = {id(member.tensor): member for member in self._frozen}

    def hand_over(self) -> None:
        """Leave `check` to the callback, which knows all of the optimizers."""
        self._frozen = []

    def check_added(self, group: Mapping[str, Any]) -> None:
        """Warn if a newly unfrozen parameter joins a group that lacks a setting which the rules gave it."""
        for member in filter(None, (self._by_tensor.get(id(tensor)) for tensor in group["params"])):
            settings = {"lr_scale": 1.0} | member.settings
            settings["lr_scale"] *= member.layer_scale
            lost = [
                key
                for key, value in settings.items()
                if value != group.get(key, 1.0) and (key, value) != ("lr_scale", 1)
            ]
            if lost:
                name = printable(member.names[0]) if member.names else "A parameter"
                warnings.warn(
                    f"{name} was frozen when the optimizer was built, so the group that it joins "
                    f"now lacks the {', '.join(lost)} that the rules set for it. Put that into the added group.",
                    ScheduleWarning,
                    stacklevel=3,
                )
                return

    def check(self, optimizers: Iterable[Optimizer]) -> None:
        """Warn once for each batch of parameters that has been unfrozen."""
        unfrozen = [member for member in self._frozen if member.tensor.requires_grad]
        if not unfrozen:
            return
        self._frozen = [member for member in self._frozen if not member.tensor.requires_grad]
        held = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        lost = [member.names[0] if member.names else "?" for member in unfrozen if id(member.tensor) not in held]
        if lost:
            warnings.warn(
                f"{len(lost)} parameters ({printable(', '.join(lost[:3]))}) were frozen when the optimizer was "
                "built. They are unfrozen now, but in no optimizer, so they will not train. Add them with "
                "optimizer.add_param_group, as BaseFinetuning does.",
                ScheduleWarning,
                stacklevel=2,
            )
