"""What a few of an optimizer's weights and gradients show of a loop, at a moment when no update has been seen."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError

_SAMPLED_TENSORS, _SAMPLED_WEIGHTS = 8, 256
_MOST_FOREIGN_UPDATES = 3


def sample(optimizer: Optimizer) -> list[Tensor]:
    trained = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
    trained = [each for each in trained if not is_lazy(each)]
    trained = [each for each in trained if each in getattr(optimizer, "state", ())] or trained  # a teacher has none
    return trained[:: -max(len(trained) // _SAMPLED_TENSORS, 1)]


def gradients_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None)


def has_overflowed(optimizer: Optimizer) -> bool:
    parts = (integrations.local_part(each) for each in gradients_of(optimizer) if not each.is_sparse)
    return not all(each.isfinite().all() for each in parts)


class WeightCheck:
    """Between moments that had no update, looks whether another optimizer moves the weights."""

    def __init__(self) -> None:
        self._weights: list[Tensor] = []
        self._moves = 0  # in a row

    def look(self, optimizer: Optimizer, is_first: bool, fix: str) -> None:
        parts = [each for each in map(integrations.local_part, sample(optimizer)) if type(each) is Tensor]
        weights = [each.flatten()[-_SAMPLED_WEIGHTS:].clone() for each in parts if not (each.is_meta or each.is_sparse)]
        pairs = [(old, new) for old, new in zip(self._weights, weights) if _kind(old) == _kind(new)]
        moved = sum(not torch.allclose(*pair, rtol=1e-6, atol=0, equal_nan=True) for pair in pairs)
        has_moved = 2 * moved > len(pairs)  # a teacher or a codebook moves without any optimizer
        self._weights, self._moves = weights, self._moves + 1 if has_moved and not is_first else 0
        if self._moves >= _MOST_FOREIGN_UPDATES and not has_overflowed(optimizer):
            raise ConfigError(f"the weights move, and the scheduled optimizer makes no update. {fix}")


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
