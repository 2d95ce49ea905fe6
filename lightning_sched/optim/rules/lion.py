"""Lion: Chen et al., 2023."""

import torch
from torch import Tensor

from lightning_sched.optim.step.batch import Batch, Group, Route, scratch_like
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, plus_decay


def lion(
    weight: Tensor,
    grad: Tensor,
    lr: Scalar,
    *,
    exp_avg: Tensor,
    one_minus_beta_1: Scalar,
    one_minus_beta_2: Scalar,
    weight_decay: Scalar,
) -> None:
    mixed = exp_avg.lerp(grad, one_minus_beta_1)
    direction = mixed.sign().where(mixed.abs() < torch.inf, torch.nan)  # torch's sign of NaN is 0, which would hide it
    weight.sub_(lr * plus_decay(direction, weight, weight_decay))
    exp_avg.lerp_(grad, one_minus_beta_2)


def _constants(group: Group, batch: Batch) -> Constants:
    beta_1, beta_2 = map(float, group["betas"])
    return {
        "one_minus_beta_1": 1 - beta_1,
        "one_minus_beta_2": 1 - beta_2,
        "weight_decay": float(group["weight_decay"]),
    }


def _kernel(batch: Batch, group: Group, lr: float) -> None:
    beta_1, beta_2 = group["betas"]
    for block in batch.blocks():
        means, grads = block.moments["exp_avg"], block.grads
        if batch.route is Route.CPU:
            columns = zip(means, grads, scratch_like(grads))
            directions = [torch.lerp(mean, grad, 1 - beta_1, out=out) for mean, grad, out in columns]
        else:
            directions = list(torch._foreach_lerp(means, grads, 1 - beta_1))
        torch._foreach_lerp_(means, grads, 1 - beta_2)
        torch._foreach_add_(block.params, directions, alpha=0)  # NaN, for a direction that is not finite
        torch._foreach_sign_(directions)
        if group["weight_decay"]:
            torch._foreach_add_(directions, block.params, alpha=group["weight_decay"])
        torch._foreach_add_(block.params, directions, alpha=-lr)


RULE = UpdateRule(lion, lambda group, ndim: ["exp_avg"], _constants, _kernel)
