"""`UpdateRule`: all that the package knows of one optimizer, apart from its config. And what the rules share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_sched.optim.step.batch import Batch, Group, in_memory_order
from lightning_sched.optim.step.formula import Formula, Symbol
from lightning_sched.optim.step.shards import is_sharded

Scalar = float | Tensor  # a rate on a device is never read
Constants = dict[str, Any]


@dataclass(frozen=True)
class UpdateRule:
    """Clipping, dtypes, layouts and sparse gradients are dealt with before any of these is called.

    Attributes:
        moments: The names of the state that a group keeps for a tensor with this many dimensions.
        constants: The formula's other arguments, from a group's settings, the batch's count of updates and the rate.
        formula: Gives the new weight and moments, in the language of `formula.py`.
        update: For a rule without a formula. It takes the same arguments, and updates one tensor in place.
        fused: Gives the call of a ready-made kernel for a dense batch, mostly torch's, or `None` if there is none.
        fuses_in_one_pass: Whether that call is all that this group's update takes, so that ours is no faster.
        is_elementwise: It can then work on any piece or shard of a tensor alone.
        widens_large_matrices: `update` then takes a 16-bit one as it is, so that it is never copied whole.
        reduced_moments: Those that are means over one axis of the tensor, each with that axis.
        narrow_moments: Those that need no more than 16 bits beside a 16-bit tensor. The others are float32.
        settings_with_state: Each setting that needs a moment's history, and so cannot be switched on at a resume.
        leaves_other_rows: Whether, in this group, a row without a gradient stays as it is.
        sparse_kernel: A faster way for such a group than gathering its rows.
        check_group: Raises `ConfigError` for a group that the rule cannot take.
    """

    moments: Callable[[Group, int], Sequence[str]]
    constants: Callable[[Group, Batch, Scalar], Constants]
    formula: Formula | None = None
    update: Callable[..., None] | None = None
    fused: Callable[[Batch, Group, Scalar], Callable[[], None] | None] = lambda batch, group, lr: None
    fuses_in_one_pass: Callable[[Group], bool] = lambda group: True
    is_elementwise: bool = True
    widens_large_matrices: bool = False
    reduced_moments: Mapping[str, int] = field(default_factory=dict)
    narrow_moments: Sequence[str] = ()
    settings_with_state: Mapping[str, str] = field(default_factory=dict)
    leaves_other_rows: Callable[[Group], bool] = lambda group: False
    sparse_kernel: Callable[[Tensor, Tensor, float], None] | None = None
    check_group: Callable[[Group], None] = lambda group: None

    def moment_shape(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        sizes = list(shape)
        if name in self.reduced_moments:
            sizes[self.reduced_moments[name]] = 1
        return tuple(sizes)


_ROW = 1024


def _needs_rows(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.numel() > 4 * _ROW


def norm(tensor: Tensor) -> Tensor:
    """On the CPU torch's norm adds up in one running sum, which ends 1% low for a huge tensor. So go by rows."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    if is_sharded(tensor):  # torch 2.4 miscalculates with a norm that is still partial
        return tensor.to(wide).square().sum().sqrt()
    if not _needs_rows(tensor):
        return torch.linalg.vector_norm(tensor, dtype=wide)  # type: ignore[no-any-return]
    return torch.cat(partial_norms(tensor)).square_().sum().sqrt_()


def partial_norms(tensor: Tensor) -> list[Tensor]:
    """Vectors whose squares add up to the tensor's. One in 16 bits is widened a block at a time."""
    flat, wide = in_memory_order(tensor), torch.promote_types(tensor.dtype, torch.float32)
    rest = [flat[-left:]] if (left := len(flat) % _ROW) else []
    rows = (flat[:-left] if left else flat).view(-1, _ROW)
    blocks = [rows] if rows.dtype == wide else rows.split(_ROW)
    return [*(torch.linalg.vector_norm(each, dim=1, dtype=wide) for each in blocks), *rest]


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return list(map(norm, tensors)) if any(map(_needs_rows, tensors)) else torch._foreach_norm(list(tensors))


def plus_decay(update: Symbol, weight: Symbol, weight_decay: Symbol | None) -> Symbol:
    """Without decay, an infinite weight such as a masked logit is left out of the update."""
    return update.add_times(weight, weight_decay) if weight_decay else update


def decay_of(group: Group) -> float | None:
    return float(group["weight_decay"]) or None
