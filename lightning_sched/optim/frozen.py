"""Notices a frozen parameter that thaws while no optimizer holds it."""

import warnings
from collections.abc import Iterable

from torch.optim import Optimizer

from lightning_sched.config.errors import ScheduleWarning, printable
from lightning_sched.optim.assignment import Member


class FrozenWatch:
    def __init__(self, members: Iterable[Member] = ()) -> None:
        self._frozen = [member for member in members if not member.tensor.requires_grad]

    def check(self, optimizers: Iterable[Optimizer]) -> None:
        """Warn once for each batch of parameters that has thawed."""
        thawed = [member for member in self._frozen if member.tensor.requires_grad]
        if not thawed:
            return
        self._frozen = [member for member in self._frozen if not member.tensor.requires_grad]
        held = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        lost = [member.names[0] if member.names else "?" for member in thawed if id(member.tensor) not in held]
        if lost:
            warnings.warn(
                f"{len(lost)} parameters ({printable(', '.join(lost[:3]))}) were frozen when the optimizer was "
                "built. They are unfrozen now, but in no optimizer, so they will not train. Add them with "
                "optimizer.add_param_group, as BaseFinetuning does.",
                ScheduleWarning,
                stacklevel=2,
            )
