"""RmsProp, for which torch has no fused kernel."""

import torch
from torch import Tensor

from lightning_sched.optim.batch import Batch, Group, Path, Rule
from lightning_sched.optim.parts import RmsPropMomentum

_NO_BIAS_CORRECTION = torch.tensor(1e30, dtype=torch.float32, device="cpu")  # a count at which beta^n is 0


def _rmsprop(batch: Batch, group: Group, lr: float) -> None:
    stage, alpha = RmsPropMomentum(group["momentum"], group["eps"]), group["alpha"]
    moments = (batch.moments.get(name, []) for name in ("square_avg", "grad_avg", "momentum_buffer"))
    torch._foreach_add_(batch.steps, 1)
    for params, grads, squares, means, buffers in batch.blocks(batch.params, batch.grads, *moments):
        if group["weight_decay"]:
            grads = list(torch._foreach_add(grads, params, alpha=group["weight_decay"]))
        if batch.path is not Path.CPU or means:
            directions = stage.transform(grads, _variances(grads, squares, means, alpha), buffers)
            torch._foreach_add_(params, directions, alpha=-lr)
        elif buffers:
            # A rate of -1 and a decay of momentum - 1 turn the kernel's step into the momentum stage.
            _fused(buffers, grads, squares, alpha, stage.epsilon, lr=-1.0, decay=stage.momentum - 1)
            torch._foreach_add_(params, buffers, alpha=-lr)
        else:
            _fused(params, grads, squares, alpha, stage.epsilon, lr=lr, decay=0.0)


def _variances(grads: list[Tensor], squares: list[Tensor], means: list[Tensor], alpha: float) -> list[Tensor]:
    torch._foreach_mul_(squares, alpha)
    torch._foreach_addcmul_(squares, grads, grads, value=1 - alpha)
    if not means:
        return squares
    torch._foreach_lerp_(means, grads, 1 - alpha)
    variances = list(torch._foreach_addcmul(squares, means, means, value=-1))
    torch._foreach_clamp_min_(variances, 0)  # rounding takes a steady gradient's variance below 0
    return variances


def _fused(
    targets: list[Tensor], grads: list[Tensor], squares: list[Tensor], alpha: float, eps: float, lr: float, decay: float
) -> None:
    """`target = (1 - lr decay) target - lr g / (sqrt(square) + eps)` in one pass, by AdamW's kernel.

    With beta 1 at 0 the first moment is the gradient, so the gradient serves as its storage.
    """
    counts = [_NO_BIAS_CORRECTION] * len(targets)
    torch._fused_adamw_(
        *(targets, grads, grads, squares, [], counts),
        lr=lr,
        beta1=0.0,
        beta2=alpha,
        weight_decay=decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )


def _moments(group: Group) -> list[str]:
    return ["square_avg"] + ["grad_avg"] * group["centered"] + ["momentum_buffer"] * bool(group["momentum"])


RMSPROP = Rule(_moments, _rmsprop)
