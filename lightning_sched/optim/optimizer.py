"""The torch optimizers that `OptimizerConfig.init` returns."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_sched.config.base import allow_in_checkpoints
from lightning_sched.config.errors import ConfigError
from lightning_sched.optim import keys
from lightning_sched.optim.frozen import FrozenWatch
from lightning_sched.optim.rules import RULES
from lightning_sched.optim.rules.muon import refuse_non_matrices
from lightning_sched.optim.state_matching import match_state
from lightning_sched.optim.update import update_group

allow_in_checkpoints()


def rate_of(group: Mapping[str, Any]) -> float:
    """NaN stands for a rate that nothing has set. It survives any arithmetic, unlike a default would."""
    rate = float(group["lr"])
    if math.isnan(rate):
        raise ConfigError(
            "the optimizer has no rate yet; add a ScheduleCallback to the Trainer, use a Scheduler, or pass lr= to "
            "init (which is not enough for a group with its own schedule)"
        )
    return rate


class BurnOptimizer(Optimizer):
    """Updates each parameter group by the rule that the group names."""

    frozen = FrozenWatch()

    def __init__(self, groups: list[dict[str, Any]], defaults: dict[str, Any]) -> None:
        super().__init__(groups, defaults)
        self.register_load_state_dict_pre_hook(_match_loaded_state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if _match_loaded_state not in self._optimizer_load_state_dict_pre_hooks.values():  # pickling drops hooks
            self.register_load_state_dict_pre_hook(_match_loaded_state)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if keys.SCHEDULE in param_group:
            param_group["lr"] = math.nan
        elif keys.LR_SCALE in param_group:
            param_group.setdefault("lr", self.defaults["lr"] * param_group[keys.LR_SCALE])
        super().add_param_group(param_group)
        self.frozen.check_added(param_group)
        if param_group[keys.RULE] == "muon":
            refuse_non_matrices(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    # Nothing here gains from compiling, and each new rate would compile it again.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _update(self) -> None:
        self.frozen.check([self])
        rates = [rate_of(group) for group in self.param_groups]
        for group, lr in zip(self.param_groups, rates):
            update_group(RULES[group[keys.RULE]], group, lr, self.state)


class LBFGS(torch.optim.LBFGS):
    """torch's, by inheritance because Lightning recognises it by type."""

    def __init__(self, groups: list[dict[str, Any]], lr: float | Tensor, settings: dict[str, Any]) -> None:
        super().__init__([{"lr": lr} | group for group in groups], **settings)
        self.defaults["lr"] = lr  # past the constructor, which refuses NaN

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        rate_of(self.param_groups[0])
        if any(hasattr(param, "to_local") or not param.is_contiguous() for param in self.param_groups[0]["params"]):
            raise ConfigError("lbfgs joins all tensors into one vector, so they cannot be sharded or channels-last")
        return super().step(closure)  # type: ignore[no-untyped-call]


def _match_loaded_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    return match_state(state_dict, optimizer.param_groups, live_wins_if_regrouped=True)
