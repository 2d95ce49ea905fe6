"""Adan: Xie et al., 2022."""

import torch
from torch import Tensor

from lightning_sched.optim.step.batch import Batch, Group, Route
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, fused_step, plain_step

_MOMENTS = ("exp_avg", "neg_exp_avg_diff", "exp_avg_sq", "previous_grad")


def adan(
    weight: Tensor,
    grad: Tensor,
    lr: Scalar,
    *,
    exp_avg: Tensor,
    neg_exp_avg_diff: Tensor,
    exp_avg_sq: Tensor,
    previous_grad: Tensor,
    has_previous: Scalar,
    one_minus_beta_1: Scalar,
    one_minus_beta_2: Scalar,
    one_minus_beta_3: Scalar,
    debias_1: Scalar,
    debias_2: Scalar,
    root_debias_3: Scalar,
    eps: Scalar,
    weight_decay: Scalar,
    no_prox: bool,
) -> None:
    beta_2, difference = 1 - one_minus_beta_2, has_previous * (grad - previous_grad)
    exp_avg.lerp_(grad, one_minus_beta_1)
    neg_exp_avg_diff.lerp_(-difference, one_minus_beta_2)
    exp_avg_sq.lerp_((grad + beta_2 * difference).square(), one_minus_beta_3)
    previous_grad.copy_(grad)
    direction = (debias_1 * exp_avg - beta_2 * debias_2 * neg_exp_avg_diff) / (root_debias_3 * exp_avg_sq.sqrt() + eps)
    if no_prox:
        weight.mul_(1 - lr * weight_decay).sub_(lr * direction)
    else:
        weight.sub_(lr * direction).div_(1 + lr * weight_decay)


def _constants(group: Group, batch: Batch) -> Constants:
    beta_1, beta_2, beta_3 = map(float, group["betas"])
    return {
        "has_previous": float(not batch.is_first),
        "one_minus_beta_1": 1 - beta_1,
        "one_minus_beta_2": 1 - beta_2,
        "one_minus_beta_3": 1 - beta_3,
        "debias_1": 1 / (1 - beta_1**batch.count),
        "debias_2": 1 / (1 - beta_2**batch.count),
        "root_debias_3": (1 - beta_3**batch.count) ** -0.5,
        "eps": float(group["eps"]),
        "weight_decay": float(group["weight_decay"]),
        "no_prox": group["no_prox"],
    }


def _kernel(batch: Batch, group: Group, lr: float) -> None:
    (beta_1, beta_2, beta_3), decay = group["betas"], lr * group["weight_decay"]
    keep, lr = (1 - decay, lr) if group["no_prox"] else (1 / (1 + decay), lr / (1 + decay))
    # The bias corrections are folded into the scalars, which saves three passes.
    debias_1, debias_2, root_debias_3 = map(
        _constants(group, batch).__getitem__, ("debias_1", "debias_2", "root_debias_3")
    )
    rate, eps = lr * debias_1 / root_debias_3, group["eps"] / root_debias_3
    finish = fused_step if batch.route is Route.CPU else plain_step
    for block in batch.blocks():
        grads, (means, drops, squares, previous) = block.grads, (block.moments[name] for name in _MOMENTS)
        # `previous` is the scratch space: first for minus the difference, then for the sample to square.
        if batch.is_first:
            torch._foreach_copy_(previous, grads)
        torch._foreach_sub_(previous, grads)
        torch._foreach_lerp_(drops, previous, 1 - beta_2)
        torch._foreach_mul_(previous, -beta_2)
        torch._foreach_add_(previous, grads)
        torch._foreach_lerp_(means, grads, 1 - beta_1)
        numerators = list(torch._foreach_sub(means, drops, alpha=beta_2 * debias_2 / debias_1))
        finish(block.params, numerators, squares, previous, beta=beta_3, eps=eps, keep=keep, rate=rate)
        torch._foreach_copy_(previous, grads)
        del numerators  # so that the next block gets their memory


RULE = UpdateRule(adan, lambda group, ndim: _MOMENTS, _constants, _kernel)
