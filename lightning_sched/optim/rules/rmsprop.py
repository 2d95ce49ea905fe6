"""RmsProp, for which torch has no fused kernel."""

import torch
from torch import Tensor

from lightning_sched.optim.batch import Batch, Group, Path, UpdateRule
from lightning_sched.optim.parts import RmsPropMomentum
from lightning_sched.optim.rules.kernel import NEARLY_ONE, fused_step


def _rmsprop(batch: Batch, group: Group, lr: float) -> None:
    stage, alpha = RmsPropMomentum(group["momentum"], group["eps"]), group["alpha"]
    moments = (batch.moments.get(name, []) for name in ("square_avg", "grad_avg", "momentum_buffer"))
    batch.count_update()
    for params, grads, squares, means, buffers in batch.blocks(batch.params, batch.grads, *moments):
        if group["weight_decay"]:
            grads = list(torch._foreach_add(grads, params, alpha=group["weight_decay"]))
        if batch.path is not Path.CPU:
            directions = stage.transform(grads, _variances(grads, squares, means, alpha), buffers)
            torch._foreach_add_(params, directions, alpha=-lr)
            continue
        # The kernel averages the squares itself, but a centered variance must be handed to it.
        variances, beta = (_variances(grads, squares, means, alpha), NEARLY_ONE) if means else (squares, alpha)
        targets, keep, rate = (buffers, stage.momentum, -1.0) if buffers else (params, 1.0, lr)
        fused_step(targets, grads, variances, grads, beta=beta, eps=stage.epsilon, keep=keep, rate=rate)
        if buffers:
            torch._foreach_add_(params, buffers, alpha=-lr)
        del variances  # so that the next block gets its memory


def _variances(grads: list[Tensor], squares: list[Tensor], means: list[Tensor], alpha: float) -> list[Tensor]:
    torch._foreach_mul_(squares, alpha)
    torch._foreach_addcmul_(squares, grads, grads, value=1 - alpha)
    if not means:
        return squares
    torch._foreach_lerp_(means, grads, 1 - alpha)
    variances = list(torch._foreach_addcmul(squares, means, means, value=-1))
    torch._foreach_clamp_min_(variances, 0)  # rounding takes a steady gradient's variance below 0
    return variances


def _moments(group: Group) -> list[str]:
    is_needed = {"square_avg": True, "grad_avg": group["centered"], "momentum_buffer": group["momentum"]}
    return [name for name in is_needed if is_needed[name]]


RMSPROP = UpdateRule(_moments, _rmsprop)
