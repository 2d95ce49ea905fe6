"""`UpdateRule`: all that the package knows of one optimizer, apart from its config. And what the rules share.

The functions named `fused_` borrow torch's fused AdamW kernel for the costly end of other rules, on the CPU.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.shards import is_sharded

Scalar = float | Tensor  # a compiled formula gets its numbers as tensors, so that they can change
Constants = dict[str, Any]


@dataclass(frozen=True)
class UpdateRule:
    """Clipping, dtypes, layouts and sparse gradients are dealt with before any of these is called.

    Attributes:
        formula: `formula(weight, grad, lr, **moments, **constants)` updates one tensor and its moments in place. It
            is plain tensor arithmetic, and may branch on anything but a float.
        moments: The names of the state that a group keeps for a tensor with this many dimensions.
        constants: The formula's other arguments, from a group's settings and the batch's count of updates.
        kernel: A faster way to the formula's result, for a batch of dense tensors.
        takes_a_tensor_rate: Whether the kernel does, for this group.
        is_elementwise: It can then work on any piece or shard of a tensor alone.
        reduced_moments: Those that are means over one axis of the tensor, each with that axis.
        narrow_moments: Those that need no more than 16 bits beside a 16-bit tensor. The others are float32.
        settings_with_state: Each setting that needs a moment's history, and so cannot be switched on at a resume.
        leaves_other_rows: Whether, in this group, a row without a gradient stays as it is.
        sparse_kernel: A faster way for such a group than gathering its rows.
        check_group: Raises `ConfigError` for a group that the rule cannot take.
    """

    formula: Callable[..., None]
    moments: Callable[[Group, int], Sequence[str]]
    constants: Callable[[Group, Batch], Constants]
    kernel: Callable[[Batch, Group, Any], None] | None = None
    takes_a_tensor_rate: Callable[[Group], bool] = lambda group: False
    is_elementwise: bool = True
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


def norm(tensor: Tensor) -> Tensor:
    """On the CPU torch's norm adds up in one running sum, which ends 1% low for a huge tensor. So go by rows."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    if not tensor.is_cpu or torch.compiler.is_compiling() or tensor.numel() <= 4 * _ROW:
        return torch.linalg.vector_norm(tensor, dtype=wide)  # type: ignore[no-any-return]
    if is_sharded(tensor) or not tensor.is_contiguous():
        return tensor.to(wide).square().sum().sqrt()
    rows, rest = tensor.view(-1).tensor_split([tensor.numel() // _ROW * _ROW])
    return torch.cat([torch.linalg.vector_norm(rows.view(-1, _ROW), dim=1, dtype=wide), rest]).square_().sum().sqrt_()


def plus_decay(update: Tensor, weight: Tensor, weight_decay: Scalar) -> Tensor:
    """`update + weight_decay * weight`. Without decay, an infinite weight such as a masked logit is left out of it."""
    if isinstance(weight_decay, Tensor):
        return update.where(weight_decay == 0, update + weight_decay * weight)
    return update + weight_decay * weight if weight_decay else update


_NO_BIAS_CORRECTION = torch.tensor(1e30, dtype=torch.float32, device="cpu")  # a count at which beta^n is 0
NEARLY_ONE = 1 - 2**-53  # a beta that leaves its average as it is, without a bias correction of 0


def fused_step(
    targets: list[Tensor],
    numerators: list[Tensor],
    squares: list[Tensor],
    samples: list[Tensor],
    *,
    beta: float,
    eps: float,
    keep: float,
    rate: float,
) -> None:
    """Both of these in one pass. If `rate` is 0, `keep` must be 1.

    square = beta square + (1 - beta) sample^2
    target = keep target - rate numerator / (sqrt(square) + eps)
    """
    torch._fused_adamw_(
        *(targets, samples, numerators, squares, [], [_NO_BIAS_CORRECTION] * len(targets)),
        lr=rate,
        beta1=0.0 if numerators is samples else NEARLY_ONE,
        beta2=beta,
        weight_decay=0.0 if keep == 1 else (1 - keep) / rate,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )


def fused_averages(means: list[Tensor], squares: list[Tensor], samples: list[Tensor], beta: float) -> None:
    """Move the averages of the samples and of their squares in one pass. A sample that is infinite becomes NaN."""
    torch._fused_adamw_(
        *(samples, samples, means, squares, [], [_NO_BIAS_CORRECTION] * len(samples)),
        lr=0.0,
        beta1=beta,
        beta2=beta,
        weight_decay=0.0,
        eps=1.0,
        amsgrad=False,
        maximize=False,
    )


def plain_step(
    targets: list[Tensor],
    numerators: list[Tensor],
    squares: list[Tensor],
    samples: list[Tensor],
    *,
    beta: float,
    eps: float,
    keep: float,
    rate: float,
) -> None:
    """`fused_step` for any device."""
    torch._foreach_mul_(squares, beta)
    torch._foreach_addcmul_(squares, samples, samples, value=1 - beta)
    scales = torch._foreach_sqrt(squares)
    torch._foreach_add_(scales, eps)
    if keep != 1:
        torch._foreach_mul_(targets, keep)
    torch._foreach_addcdiv_(targets, numerators, scales, value=-rate)
