"""`Batch`: tensors that one call of a rule updates, and how to walk through them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

Group = Mapping[str, Any]

# Elements per block: a rule's handful of float32 operands then stay in a CPU's cache between its passes.
CPU_BLOCK = 1 << 20
CUDA_BLOCK = 1 << 24  # there it only bounds the temporaries

_ONE = torch.ones((), dtype=torch.float32, device="cpu")


class Path(Enum):
    CPU = auto()  # dense float32 or float64 in one layout: fused kernels, or cache-sized blocks
    CUDA = auto()  # dense, in one layout: fused kernels, or many tensors to a launch
    PLAIN = auto()  # anything else, one tensor at a time


@dataclass
class Batch:
    """Parallel lists, for tensors of one device and dtype."""

    path: Path
    is_first: bool  # the moments were made for this update
    params: list[Tensor]
    grads: list[Tensor]
    steps: list[Tensor]  # on the CPU; a rule advances them
    moments: dict[str, list[Tensor]]

    @property
    def is_fast(self) -> bool:
        return self.path is not Path.PLAIN

    def count_update(self) -> None:
        torch._foreach_add_(self.steps, _ONE, alpha=1)  # several times faster than with a Python number

    def blocks(self, *columns: list[Tensor]) -> Iterator[list[list[Tensor]]]:
        """Cut parallel lists into pieces for an elementwise rule. An empty list stays empty."""
        limit = {Path.CPU: CPU_BLOCK, Path.CUDA: CUDA_BLOCK, Path.PLAIN: 0}[self.path]
        for start, stop in runs(columns[0], limit):
            size = columns[0][start].numel()
            if size <= limit or not self.is_fast:
                yield [column[start:stop] for column in columns]
                continue
            pieces = [column[start].as_strided((size,), (1,)).split(limit) if column else () for column in columns]
            for i in range(len(pieces[0])):
                yield [list(piece[i : i + 1]) for piece in pieces]


@dataclass(frozen=True)
class UpdateRule:
    """An update rule: the moments that a group's settings call for, and the update itself."""

    moments: Callable[[Group], Sequence[str]]
    update: Callable[[Batch, Group, float], None]
    elementwise: bool = True  # so it can work on each shard of a distributed tensor alone
    half_on_cuda: bool = False  # torch's CUDA kernel widens 16-bit tensors by itself


def runs(tensors: Sequence[Tensor], limit: int) -> Iterator[tuple[int, int]]:
    """Index ranges of at most `limit` elements each. A larger tensor stands alone."""
    start = total = 0
    for index, tensor in enumerate(tensors):
        total += tensor.numel()
        if total > limit and index > start:
            yield start, index
            start, total = index, tensor.numel()
    if tensors:
        yield start, len(tensors)
