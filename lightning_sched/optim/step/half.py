"""Updates 16-bit tensors in float32, and keeps what rounding them drops.

A weight's `compensation` is the difference between its float32 value and the rounded one, so small updates add up
there until they move the weight. It is itself bfloat16, and rounded stochastically so that it loses nothing on average.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from hashlib import blake2b

import torch
from torch import Tensor

from lightning_sched.optim.keys import COMPENSATION
from lightning_sched.optim.step.shards import local

HALF = (torch.float16, torch.bfloat16)
NARROW = torch.bfloat16  # for state in 16 bits. float16 would lack the range

_DROPPED_BITS = 1 << 16
_GOLDEN_STEP = 40503  # this is the golden section of `_DROPPED_BITS`, so its multiples spread most evenly
_STRETCH = 64  # updates


def noise_for(count: int) -> int:
    """The noise for stochastic rounding.

    It depends only on the count of updates, so ranks agree and a resume is exact. The golden steps spread evenly, but
    a weight that gets a gradient only now and then could fall into step with them. So each stretch starts anew.
    """
    stretch = count // _STRETCH
    start = stretch and int.from_bytes(blake2b(stretch.to_bytes(8, "little"), digest_size=2).digest(), "little")
    return (start + count * _GOLDEN_STEP) % _DROPPED_BITS


def widen(param: Tensor, grad: Tensor, state: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The weight, the gradient and the moments in float32. Moments that are float32 already are not copied."""
    moments = {name: moment.float() for name, moment in state.items() if name != COMPENSATION}
    return _exact(param, state), grad.float(), moments


def narrow(
    param: Tensor, state: Mapping[str, Tensor], weight: Tensor, moments: Mapping[str, Tensor], noise: int
) -> None:
    """Round what `widen` has copied, and write it back. The copies are overwritten."""
    param, weight = local(param), local(weight)
    param.copy_(weight)
    if COMPENSATION in state:
        remainder = weight.sub_(param).nan_to_num_(0.0, 0.0, 0.0)  # a weight that is not finite has none
        _round_stochastically(remainder, state[COMPENSATION], noise)
    for name, moment in moments.items():
        if state[name].dtype != moment.dtype:
            _round_stochastically(moment, state[name], noise)


@contextmanager
def widened(param: Tensor, state: Mapping[str, Tensor], noise: int) -> Iterator[Tensor]:
    """The weight to update in place, which for a 16-bit one is a copy. `state` holds at most its compensation."""
    weight = _exact(param, state) if param.dtype in HALF else param
    yield weight
    if weight is not param:
        narrow(param, state, weight, {}, noise)


def _exact(param: Tensor, state: Mapping[str, Tensor]) -> Tensor:
    weight = param.float()
    if COMPENSATION in state:
        local(weight).add_(_at_most_half_a_step(local(state[COMPENSATION]), local(weight), param.dtype))
    return weight


def _at_most_half_a_step(compensation: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Limit the remainder to half a rounding step.

    A larger one means that the weight was overwritten, as by pruning.
    """
    bound = weight.abs()
    if dtype == torch.float16:  # its steps stop shrinking at a size that weights do have
        bound.clamp_(min=torch.finfo(dtype).smallest_normal)
    bound.mul_(torch.finfo(dtype).eps / 2)
    return compensation.float().clamp_(max=bound).clamp_(min=bound.neg_())


def _round_stochastically(wide: Tensor, out: Tensor, noise: int) -> None:
    """Round away from zero with the probability that the dropped bits give. A NaN may become 0."""
    bits = local(wide).view(torch.int32).add_(noise).bitwise_and_(-_DROPPED_BITS)
    local(out).copy_(bits.view(torch.float32))
