"""The preset `"muon"`: which of a model's matrices are hidden ones."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from lightning_sched import integrations
from lightning_sched.config.base import read_family
from lightning_sched.config.errors import ConfigError, printable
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
    outputs, later = _output_parameters(module), rules[rules.index(MUON_PRESET) + 1 :]
    matrices = [each for each in members if each.ndim == 2 and _is_a_weight(each.names[0], holders.of(each))]
    hidden = [each.names[0] for each in matrices if id(each.tensor) not in outputs]
    if not hidden:
        raise ConfigError("finds no hidden matrix in the model. Muon takes neither convolutions nor embeddings")
    # A layer that comes last, and is neither known as an output nor part of a block, may well be one.
    last = ([each for each in matrices if each.tensor.requires_grad] or matrices)[-1]
    is_known = id(last.tensor) in outputs or (outputs and _is_in_a_block(last.names[0]))
    telling = [rule for rule in later if isinstance(rule, ParamGroup) and rule.optimizer]
    if not (is_known or any(rule._selects(each.names, 2, holders.of(each)) for rule in telling for each in matrices)):
        raise ConfigError(
            f"cannot tell which layer is the model's output; its last matrix is {printable(last.names[0])}. Follow the "
            'preset with a rule that gives that layer the main optimizer: ParamGroup(match="NAME.*", optimizer='
            'AdamWConfig(...)). If the model has none, write ParamGroup(module_type="Linear", min_ndim=2, '
            'optimizer=MuonConfig(adjust_lr_fn="MatchRmsAdamW"))'
        )
    shared = {key: value for key, value in base._group_keys().items() if key in ("weight_decay", keys.COMPENSATED)}
    muon = read_family("optimizer", {"type": "muon", "adjust_lr_fn": "MatchRmsAdamW", **shared})
    return ParamGroup(match=list(map(glob.escape, hidden)), optimizer=muon)


def _is_in_a_block(path: str) -> bool:
    return any(part.isdigit() for part in path.split("."))


def _is_a_weight(name: str, holders: list[Any]) -> bool:
    """Whether a matrix is a layer's. Tables of positions or tokens are often bare parameters."""
    is_a_table = any(is_a(each, "Embedding") or is_a(each, "EmbeddingBag") for each in holders)
    return not is_a_table and ("weight" in name.rpartition(".")[2] or name.endswith(".original"))


def _output_parameters(model: Any) -> set[int]:
    """The identities of the output layers' parameters, with any adapters on them. Empty if no such layer shows."""
    layers = [layer for layer in _output_layers(model) if hasattr(layer, "parameters")]
    return {id(tensor) for layer in [*layers, *_last_of_a_sequence(model)] for tensor in layer.parameters()}


def _output_layers(model: Any) -> Iterator[Any]:
    tables = {id(p) for each in model.modules() if is_a(each, "Embedding") for p in each.parameters()}
    for path, module in model.named_modules():
        for getter in (name for name in _OUTPUT_GETTERS if hasattr(type(module), name)):
            found = getattr(module, getter)()
            yield from found if isinstance(found, tuple) else [found]
        if _OUTPUT_NAME.fullmatch(path.rpartition(".")[2]) and not _is_in_a_block(path):  # which has its own
            yield module
        if is_a(module, "Linear") and not tables.isdisjoint(map(id, module.parameters())):
            yield module


def _last_of_a_sequence(module: Any) -> list[Any]:
    """Only a `Sequential` runs its children in their order. A module around a single child adds nothing to that."""
    children = [child for child in module.children() if any(p.ndim > 1 for p in child.parameters())]
    if not is_a(module, "Sequential"):  # a frozen teacher is no part of the path
        children = [child for child in children if any(p.requires_grad for p in child.parameters())] or children
    if is_a(module, "Linear"):
        return [module]
    return _last_of_a_sequence(children[-1]) if len(children) == 1 or (children and is_a(module, "Sequential")) else []
