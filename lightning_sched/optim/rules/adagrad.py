"""AdaGrad: Duchi, Hazan and Singer, 2011."""

import torch
from torch import Tensor

from lightning_sched.config.errors import ConfigError
from lightning_sched.optim.step.batch import Batch, Group, Route
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, plus_decay


def adagrad(
    weight: Tensor, grad: Tensor, lr: Scalar, *, sum: Tensor, weight_decay: Scalar, eps: Scalar, slowdown: Scalar
) -> None:
    grad = plus_decay(grad, weight, weight_decay)
    sum.addcmul_(grad, grad)
    weight.sub_(lr * slowdown * grad / (sum.sqrt() + eps))


def _constants(group: Group, batch: Batch) -> Constants:
    slowdown = 1 / (1 + (batch.count - 1) * float(group["lr_decay"]))
    return {"weight_decay": float(group["weight_decay"]), "eps": float(group["eps"]), "slowdown": slowdown}


def _kernel(batch: Batch, group: Group, lr: float) -> None:
    if batch.route is Route.CPU:
        settings = {name: group[name] for name in ("lr_decay", "weight_decay", "eps")}
        sums = batch.moments["sum"]
        torch._fused_adagrad_(batch.params, batch.grads, sums, batch.counts(), lr=lr, maximize=False, **settings)
        return
    lr *= _constants(group, batch)["slowdown"]
    for block in batch.blocks():
        grads, decay = block.grads, group["weight_decay"]
        grads = list(torch._foreach_add(grads, block.params, alpha=decay)) if decay else grads
        torch._foreach_addcmul_(block.moments["sum"], grads, grads)
        scales = torch._foreach_sqrt(block.moments["sum"])
        torch._foreach_add_(scales, group["eps"])
        torch._foreach_addcdiv_(block.params, grads, scales, value=-lr)


def _check_group(group: Group) -> None:
    if group.get("initial_accumulator_value"):
        raise ConfigError("our AdaGrad's sums start at 0; remove it, or use torch's", "initial_accumulator_value")


RULE = UpdateRule(
    adagrad,
    lambda group, ndim: ["sum"],
    _constants,
    _kernel,
    leaves_other_rows=lambda group: not group["weight_decay"],
    check_group=_check_group,
)
