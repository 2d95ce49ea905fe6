"""Updates 16-bit tensors in float32, and keeps what rounding them drops.

A weight's `compensation` is the difference between its float32 value and the rounded one, so small updates add up
there until they move the weight. It is itself bfloat16, and rounded stochastically so that it loses nothing on average.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)
COMPENSATION = "compensation"
NARROW = torch.bfloat16  # for state in 16 bits. float16 would lack the range

_DROPPED_BITS = 1 << 16
_GOLDEN_STEP = 40503  # of `_DROPPED_BITS`, it is the golden section, which spreads any run of multiples most evenly


def noise_for(count: int) -> int:
    """It depends on the count of updates alone, so ranks agree and a resume is exact."""
    return count * _GOLDEN_STEP % _DROPPED_BITS


def widen(param: Tensor, grad: Tensor, state: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The weight, the gradient and the moments in float32. Moments that are float32 already are not copied."""
    weight = param.float().add_(state[COMPENSATION]) if COMPENSATION in state else param.float()
    return weight, grad.float(), {name: moment.float() for name, moment in state.items() if name != COMPENSATION}


def narrow(
    param: Tensor, state: Mapping[str, Tensor], weight: Tensor, moments: Mapping[str, Tensor], noise: int | Tensor
) -> None:
    """Write back what `widen` has copied. The copies are used up."""
    param, weight = local(param), local(weight)
    if COMPENSATION in state:
        rounded = _rounded(weight, param.dtype)
        param.copy_(rounded)
        _round_stochastically(weight.sub_(rounded), state[COMPENSATION], noise)
    else:
        param.copy_(weight)
    for name, moment in moments.items():
        if state[name].dtype != moment.dtype:
            _round_stochastically(moment, state[name], noise)


def _rounded(wide: Tensor, dtype: torch.dtype) -> Tensor:
    """In float32, and by its bits, since a compiler would skip a cast there and back."""
    step = _DROPPED_BITS if dtype == torch.bfloat16 else 1 << 13
    return (wide.view(torch.int32) + step // 2).bitwise_and_(-step).view(torch.float32)


def _round_stochastically(wide: Tensor, out: Tensor, noise: int | Tensor) -> None:
    """Away from zero in the share of updates that the dropped bits stand for."""
    bits = local(wide).view(torch.int32).add_(noise).bitwise_and_(-_DROPPED_BITS)
    local(out).copy_(bits.view(torch.float32))


def local(tensor: Tensor) -> Tensor:
    """Of a sharded tensor, this rank's part."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
