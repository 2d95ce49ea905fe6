"""The preset `"muon"`: which of a model's matrices are hidden ones."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from lightning_sched import integrations
from lightning_sched.config.base import read_family
from lightning_sched.config.errors import ConfigError
from lightning_sched.integrations import is_a
from lightning_sched.optim import keys
from lightning_sched.optim.groups.rules import MUON_PRESET, GroupRule, ParamGroup

if TYPE_CHECKING:
    from lightning_sched.optim.configs import OptimizerConfig
    from lightning_sched.optim.groups.assignment import Holders, Member

_OUTPUT_NAME = re.compile(r"(\w+_)?(head|classifier|logits|score|outputs?|unembed)s?|fc|out")
_OUTPUT_GETTERS = ("get_output_embeddings", "get_classifier")  # of transformers, and of timm


def muon_rule(
    rules: Sequence[GroupRule], members: list[Member], holders: Holders, base: OptimizerConfig | None, module: Any
) -> ParamGroup:
    if base is None or module is None or base._group_keys()[keys.RULE] == "muon":
        raise ConfigError(
            'needs another optimizer beside Muon, and the module: AdamWConfig().init(module, groups="muon")'
        )
    if integrations.are_flat_pieces([member.tensor for member in members]):
        raise ConfigError(f"muon {integrations.FLAT_PIECES}")
    outputs = _output_parameters(module)
    later = rules[rules.index(MUON_PRESET) + 1 :]
    if not outputs and not any(isinstance(rule, ParamGroup) and rule.optimizer for rule in later):
        raise ConfigError(
            "cannot tell which layer is the model's output. Follow the preset with a rule that gives that layer the "
            'main optimizer: ParamGroup(match="NAME.*", optimizer=AdamWConfig(...)). If the model has none, write '
            'ParamGroup(module_type="Linear", min_ndim=2, optimizer=MuonConfig(adjust_lr_fn="MatchRmsAdamW"))'
        )
    matrices = [member for member in members if member.ndim == 2 and id(member.tensor) not in outputs]
    hidden = [member.names[0] for member in matrices if _is_hidden_weight(member.names[0], holders.of(member))]
    if not hidden:
        raise ConfigError("finds no hidden matrix in the model. Muon takes neither convolutions nor embeddings")
    shared = {key: value for key, value in base._group_keys().items() if key in ("weight_decay", keys.COMPENSATED)}
    muon = read_family("optimizer", {"type": "muon", "adjust_lr_fn": "MatchRmsAdamW", **shared})
    return ParamGroup(match=list(map(glob.escape, hidden)), optimizer=muon)


def _is_hidden_weight(name: str, holders: list[Any]) -> bool:
    """For a matrix outside the output layers. Tables of positions or tokens are often bare parameters."""
    is_a_table = any(is_a(each, "Embedding") or is_a(each, "EmbeddingBag") for each in holders)
    return not is_a_table and ("weight" in name.rpartition(".")[2] or name.endswith(".original"))


def _output_parameters(model: Any) -> set[int]:
    """The identities of the output layers' parameters, with any adapters on them. Empty if no such layer shows."""
    layers = [layer for layer in _output_layers(model) if hasattr(layer, "parameters")]
    return {id(tensor) for layer in layers or _last_of_a_sequence(model) for tensor in layer.parameters()}


def _output_layers(model: Any) -> Iterator[Any]:
    tables = {id(p) for each in model.modules() if is_a(each, "Embedding") for p in each.parameters()}
    for path, module in model.named_modules():
        for getter in (name for name in _OUTPUT_GETTERS if hasattr(type(module), name)):
            found = getattr(module, getter)()
            yield from found if isinstance(found, tuple) else [found]
        is_in_a_block = any(part.isdigit() for part in path.split("."))  # which has heads and outputs of its own
        if not is_in_a_block and _OUTPUT_NAME.fullmatch(path.rpartition(".")[2]):
            yield module
        if is_a(module, "Linear") and not tables.isdisjoint(map(id, module.parameters())):
            yield module


def _last_of_a_sequence(module: Any) -> list[Any]:
    """Only a `Sequential` runs its children in their order. A module around a single child adds nothing to that."""
    children = [child for child in module.children() if any(each.ndim > 1 for each in child.parameters())]
    if is_a(module, "Linear"):
        return [module]
    return _last_of_a_sequence(children[-1]) if len(children) == 1 or (children and is_a(module, "Sequential")) else []
