"""Gradient descent with momentum. Unlike torch's, it allows Nesterov's with dampening."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.formula import Results, Symbol
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, decay_of, plus_decay


def sgd(
    weight: Symbol,
    grad: Symbol,
    minus_lr: Symbol,
    weight_decay: Symbol | None,
    momentum: Symbol,
    share: Symbol,
    nesterov: bool,
    momentum_buffer: Symbol | None = None,
) -> Results:
    direction = plus_decay(grad, weight, weight_decay)
    if momentum_buffer is None:
        return {"weight": weight.add_times(direction, minus_lr)}
    buffer = (momentum_buffer * momentum).add_times(direction, share)
    return {
        "momentum_buffer": buffer,
        "weight": weight.add_times(direction.add_times(buffer, momentum) if nesterov else buffer, minus_lr),
    }


def _constants(group: Group, batch: Batch, lr: Scalar) -> Constants:
    return {
        "minus_lr": -lr,
        "weight_decay": decay_of(group),
        "momentum": float(group["momentum"]),
        "share": 1.0 if batch.is_first else 1 - float(group["dampening"]),  # the buffer starts as the gradient
        "nesterov": bool(group["nesterov"]),
    }


def _fused(batch: Batch, group: Group, lr: Scalar) -> Callable[[], None]:
    def call() -> None:
        buffers, rate = batch.moments.get("momentum_buffer", []), lr.float() if isinstance(lr, Tensor) else lr
        settings = {name: group[name] for name in ("weight_decay", "momentum", "dampening", "nesterov")}
        settings |= {"dampening": 0.0} if batch.is_first else {}
        torch._fused_sgd_(batch.params, batch.grads, buffers, lr=rate, maximize=False, is_first_step=False, **settings)

    return call


def _sparse_kernel(weight: Tensor, grad: Tensor, lr: float) -> None:
    weight.add_(grad, alpha=-lr)


RULE = UpdateRule(
    lambda group, ndim: ["momentum_buffer"] if group["momentum"] else [],
    _constants,
    sgd,
    fused=_fused,
    leaves_other_rows=lambda group: not (group["momentum"] or group["weight_decay"]),
    sparse_kernel=_sparse_kernel,
)
