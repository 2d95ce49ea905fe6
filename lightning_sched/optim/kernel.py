"""torch's fused AdamW kernel, borrowed for the costly end of other rules. It is private, and used on the CPU only."""

import torch
from torch import Tensor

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
