"""`OptimizerConfig.init`: from a config, parameters and rules to one torch optimizer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_sched.config.errors import ConfigError, within
from lightning_sched.config.readers import read_non_negative
from lightning_sched.optim.assignment import make_groups, members_of
from lightning_sched.optim.configs import LBFGSConfig, OptimizerConfig
from lightning_sched.optim.frozen import FrozenWatch
from lightning_sched.optim.groups import Groups, read_groups
from lightning_sched.optim.optimizer import LBFGS, BurnOptimizer

if TYPE_CHECKING:
    from lightning_sched.optim.assignment import Parameters


def build_optimizer(
    config: OptimizerConfig, source: Parameters, lr: float | Tensor | None, groups: Groups
) -> Optimizer:
    with within("lr"):
        rate = math.nan if lr is None else lr if isinstance(lr, Tensor) else read_non_negative(lr)
    rules = read_groups(groups)
    if isinstance(source, Tensor):
        raise ConfigError("expected a module or a list of parameters, got one tensor")
    given: Any = source if hasattr(source, "named_parameters") else list(source)

    if isinstance(given, list) and given and isinstance(given[0], dict):
        if rules:
            raise ConfigError("cannot regroup dicts of parameters; pass the module", "groups")
        if lr is None and len({"lr" in group for group in given}) > 1:
            raise ConfigError("only some groups have a rate, so their ratio is unknown; give lr for the rest", "lr")
        members, torch_groups = [], [dict(group) for group in given]
    else:
        members = members_of(given)
        torch_groups = make_groups(members, rules, config)

    if isinstance(config, LBFGSConfig):
        if rules or len(torch_groups) > 1:
            raise ConfigError("lbfgs takes all parameters at once, so it cannot have groups", "groups")
        return LBFGS(torch_groups, rate, config._settings())
    optimizer = BurnOptimizer(torch_groups, {"lr": rate, **config._group_keys()})
    optimizer.frozen = FrozenWatch(members)
    return optimizer
