"""The optimizer for a module that has no `configure_optimizers` of its own."""

import glob
from collections.abc import Sequence
from typing import Any

from torch import nn

from lightning_sched.cli.hydra_glue.targets import instantiate
from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import printable
from lightning_sched.optim.assignment import members_of, param_groups
from lightning_sched.optim.configs import AdamWConfig, MuonConfig, OptimizerConfig
from lightning_sched.optim.groups import GroupRule, ParamGroup


def configure_optimizers(
    module: nn.Module, optimizer: OptimizerConfig | dict[str, Any], groups: Sequence[GroupRule]
) -> Any:
    if isinstance(optimizer, MuonConfig):
        return optimizer.init(module, groups=[*beside_muon(module, module), *groups])
    if isinstance(optimizer, OptimizerConfig):
        return optimizer.init(module, groups=groups)
    make, torch_groups = (instantiate(optimizer | {"_partial_": True}, "optimizer"), param_groups(module, groups))
    try:
        return make(torch_groups)
    except (TypeError, ValueError) as error:
        raise ConfigError(printable(str(error)), "optimizer") from None


def beside_muon(module: nn.Module, trained: Any) -> list[ParamGroup]:
    """Muon is for hidden matrices. The embeddings, the last linear layer and all else go to AdamW.

    `trained` is the module, or those of its named parameters that the optimizer gets.
    """
    embeddings = [layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    linears = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    outer = {id(layer.weight) for layer in [*embeddings, *linears[-1:]]}
    rest = [each.names[0] for each in members_of(trained) if each.ndim != 2 or id(each.tensor) in outer]
    return [ParamGroup(match=[glob.escape(name) for name in rest], optimizer=AdamWConfig())] if rest else []
