"""Gradient descent with momentum. Unlike torch's, it allows Nesterov's with dampening."""

import torch
from torch import Tensor

from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, plus_decay


def sgd(
    weight: Tensor,
    grad: Tensor,
    lr: Scalar,
    *,
    momentum_buffer: Tensor | None = None,
    weight_decay: Scalar,
    momentum: Scalar,
    dampening: Scalar,
    nesterov: bool,
) -> None:
    direction = plus_decay(grad, weight, weight_decay)
    if momentum_buffer is not None:
        momentum_buffer.mul_(momentum).add_((1 - dampening) * direction)
        direction = direction + momentum * momentum_buffer if nesterov else momentum_buffer
    weight.sub_(lr * direction)


def _constants(group: Group, batch: Batch) -> Constants:
    return {
        "weight_decay": float(group["weight_decay"]),
        "momentum": float(group["momentum"]),
        "dampening": 0.0 if batch.is_first else float(group["dampening"]),  # the buffer starts as the gradient
        "nesterov": group["nesterov"],
    }


def _kernel(batch: Batch, group: Group, lr: Scalar) -> None:
    buffers, lr = batch.moments.get("momentum_buffer", []), lr.float() if isinstance(lr, Tensor) else lr
    settings = _constants(group, batch)
    torch._fused_sgd_(batch.params, batch.grads, buffers, lr=lr, maximize=False, is_first_step=False, **settings)


def _sparse_kernel(weight: Tensor, grad: Tensor, lr: float) -> None:
    weight.add_(grad, alpha=-lr)


RULE = UpdateRule(
    sgd,
    lambda group, ndim: ["momentum_buffer"] if group["momentum"] else [],
    _constants,
    _kernel,
    takes_a_tensor_rate=lambda group: True,
    leaves_other_rows=lambda group: not (group["momentum"] or group["weight_decay"]),
    sparse_kernel=_sparse_kernel,
)
