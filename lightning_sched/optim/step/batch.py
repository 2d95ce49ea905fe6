"""`Batch`: tensors that one call of a rule updates, and how to walk through them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

Group = Mapping[str, Any]

# Elements per block: a rule's handful of float32 operands then stay in a CPU's cache between its passes.
CPU_BLOCK = 1 << 20
ACCELERATOR_BLOCK = 1 << 24  # there it only bounds the temporaries
# Below this size, copying a tensor to and fro costs less than the calls that it would need alone.
CPU_SMALL = 1 << 14
ACCELERATOR_SMALL = 1 << 21


class Route(Enum):
    CPU = auto()  # dense, in one layout: fused kernels, or cache-sized blocks
    ACCELERATOR = auto()  # likewise: fused kernels, or many tensors to a launch
    ROWS = auto()  # the gradients are sparse, and the rule leaves the other rows alone
    PLAIN = auto()  # anything else, one tensor at a time


@dataclass
class Batch:
    """Parallel lists, for tensors of one device and dtype that have had equally many updates."""

    route: Route
    count: int  # of updates, this one included
    is_first: bool  # the moments were made for this update
    params: list[Tensor]
    grads: list[Tensor]
    moments: dict[str, list[Tensor]]

    @property
    def is_dense(self) -> bool:
        return self.route is Route.CPU or self.route is Route.ACCELERATOR

    @property
    def columns(self) -> list[list[Tensor]]:
        return [self.params, self.grads, *self.moments.values()]

    def by_name(self) -> dict[str, list[Tensor]]:
        """The columns, as a formula calls them."""
        return {"weight": self.params, "grad": self.grads, **self.moments}

    def has_aliases(self) -> bool:
        """Whether two parameters are the same memory, as tied weights are after a load with `assign=True`."""
        addresses = list(filter(None, map(Tensor.data_ptr, self.params)))  # an empty or a sharded tensor has none
        return len(set(addresses)) < len(addresses)

    def counts(self) -> list[Tensor]:
        """The count as torch's fused kernels take it."""
        return [torch.full((), self.count, dtype=torch.float32, device=self.params[0].device)] * len(self.params)

    def rows(self) -> Iterator[tuple[Tensor, Tensor, dict[str, Tensor]]]:
        """Each tensor, with its gradient and its moments."""
        for param, grad, *moments in zip(*self.columns):
            yield param, grad, dict(zip(self.moments, moments))

    def with_columns(self, params: list[Tensor], grads: list[Tensor], *moments: list[Tensor]) -> "Batch":
        return Batch(self.route, self.count, self.is_first, params, grads, dict(zip(self.moments, moments)))

    def with_small_tensors_joined(self) -> Iterator["Batch"]:
        """The large tensors, then the small ones as a few joined copies, for an elementwise rule on dense tensors.

        Each copy is written back when the next part is asked for.
        """
        limit = CPU_SMALL if self.params[0].is_cpu else ACCELERATOR_SMALL
        is_small = [0 < param.numel() < limit for param in self.params]
        if sum(is_small) < 2:
            yield self
            return
        if not all(is_small):
            yield self.select([not each for each in is_small])
        for block in self.select(is_small).blocks():
            params, grads, *moments = map(_flatten_dense_tensors, block.columns)
            yield block.with_columns([params], [grads], *([moment] for moment in moments))
            for column, joined in zip([block.params, *block.moments.values()], [params, *moments]):
                torch._foreach_copy_(column, _unflatten_dense_tensors(joined, column))

    def select(self, flags: list[bool]) -> "Batch":
        return self.with_columns(*(list(compress(column, flags)) for column in self.columns))

    def blocks(self, splits_tensors: bool = True, shrink: int = 1) -> Iterator["Batch"]:
        """Parts of a block's size over `shrink`. Only an elementwise rule may have its large tensors split."""
        limit, columns = max(block_size(self.params[0]) // shrink, 1), self.columns
        for start, stop in _runs(self.params, limit):
            size = self.params[start].numel()
            if size <= limit or not (splits_tensors and self.is_dense):
                yield self.with_columns(*(column[start:stop] for column in columns))
                continue
            for pieces in zip(*(in_memory_order(column[start]).split(limit) for column in columns)):
                yield self.with_columns(*([piece] for piece in pieces))


def block_size(tensor: Tensor) -> int:
    return CPU_BLOCK if tensor.is_cpu else ACCELERATOR_BLOCK


def in_memory_order(tensor: Tensor) -> Tensor:
    """The elements as a vector. That is a view of any dense tensor, also of a channels-last one."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.flatten()


def _runs(tensors: Sequence[Tensor], limit: int) -> Iterator[tuple[int, int]]:
    """Index ranges of at most `limit` elements each. A larger tensor stands alone."""
    start = total = 0
    for index, tensor in enumerate(tensors):
        total += tensor.numel()
        if total > limit and index > start:
            yield start, index
            start, total = index, tensor.numel()
    yield start, len(tensors)
