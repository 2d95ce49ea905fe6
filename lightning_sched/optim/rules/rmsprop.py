"""RmsProp (Hinton, 2012), centered as in Graves, 2013. torch has no fused kernel for it."""

import torch
from torch import Tensor

from lightning_sched.optim.parts import RmsPropMomentum
from lightning_sched.optim.step.batch import Batch, Group, Route, scratch_like
from lightning_sched.optim.step.rule import (
    NEARLY_ONE,
    Constants,
    Scalar,
    UpdateRule,
    fused_averages,
    fused_step,
    plus_decay,
)

_MOMENTS = ("square_avg", "grad_avg", "momentum_buffer")


def rmsprop(
    weight: Tensor,
    grad: Tensor,
    lr: Scalar,
    *,
    square_avg: Tensor,
    grad_avg: Tensor | None = None,
    momentum_buffer: Tensor | None = None,
    weight_decay: Scalar,
    one_minus_alpha: Scalar,
    momentum: Scalar,
    eps: Scalar,
) -> None:
    grad = plus_decay(grad, weight, weight_decay)
    variance = square_avg.lerp_(grad * grad, one_minus_alpha)
    if grad_avg is not None:
        grad_avg.lerp_(grad, one_minus_alpha)
        variance = (square_avg - grad_avg * grad_avg).clamp(min=0)  # rounding takes a steady gradient's below 0
    direction = grad / (variance.sqrt() + eps)
    if momentum_buffer is not None:
        direction = momentum_buffer.mul_(momentum).add_(direction)
    weight.sub_(lr * direction)


def _moments(group: Group, ndim: int) -> list[str]:
    return [name for name, is_needed in zip(_MOMENTS, (True, group["centered"], group["momentum"])) if is_needed]


def _constants(group: Group, batch: Batch) -> Constants:
    settings = {name: float(group[name]) for name in ("weight_decay", "momentum", "eps")}
    return settings | {"one_minus_alpha": 1 - float(group["alpha"])}


def _kernel(batch: Batch, group: Group, lr: float) -> None:
    stage, alpha = RmsPropMomentum(group["momentum"], group["eps"]), group["alpha"]
    for block in batch.blocks():
        params, grads = block.params, block.grads
        squares, means, buffers = (block.moments.get(name, []) for name in _MOMENTS)
        if group["weight_decay"]:
            grads = list(torch._foreach_add(grads, params, alpha=group["weight_decay"]))
        elif batch.route is Route.CPU:  # the borrowed kernel writes to the gradients
            grads = scratch_like(grads)
            torch._foreach_copy_(grads, block.grads)
        if batch.route is not Route.CPU:
            torch._foreach_mul_(squares, alpha)
            torch._foreach_addcmul_(squares, grads, grads, value=1 - alpha)
            if means:
                torch._foreach_lerp_(means, grads, 1 - alpha)
            torch._foreach_add_(params, stage.transform(grads, _variances(squares, means), buffers), alpha=-lr)
            continue
        # The kernel averages the squares itself, but a centered variance must be handed to it.
        if means:
            fused_averages(means, squares, grads, alpha)
        variances, beta = _variances(squares, means), NEARLY_ONE if means else alpha
        targets, keep, rate = (buffers, stage.momentum, -1.0) if buffers else (params, 1.0, lr)
        fused_step(targets, grads, variances, grads, beta=beta, eps=stage.epsilon, keep=keep, rate=rate)
        if buffers:
            torch._foreach_add_(params, buffers, alpha=-lr)
        del grads, variances  # so that the next block gets their memory


def _variances(squares: list[Tensor], means: list[Tensor]) -> list[Tensor]:
    if not means:
        return squares
    variances = list(torch._foreach_addcmul(squares, means, means, value=-1))
    torch._foreach_clamp_min_(variances, 0)
    return variances


RULE = UpdateRule(
    rmsprop, _moments, _constants, _kernel, settings_with_state={"centered": "grad_avg", "momentum": "momentum_buffer"}
)
