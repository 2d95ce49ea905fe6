"""Adam (Kingma and Ba, 2015) with L2 decay, and what it shares with AdamW and Lamb."""

from functools import partial

import torch
from torch import Tensor

from lightning_sched.config.errors import ConfigError
from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, plus_decay


def adam(weight: Tensor, grad: Tensor, lr: Scalar, *, weight_decay: Scalar, **moments_and_constants: Tensor) -> None:
    weight.sub_(lr * adam_direction(plus_decay(grad, weight, weight_decay), **moments_and_constants))


def adam_direction(
    grad: Tensor,
    *,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor | None = None,
    one_minus_beta_1: Scalar,
    one_minus_beta_2: Scalar,
    debias_1: Scalar,
    root_debias_2: Scalar,
    eps: Scalar,
) -> Tensor:
    """Update the moments, and return the corrected mean over the corrected root of the mean square."""
    exp_avg.lerp_(grad, one_minus_beta_1)
    square = exp_avg_sq.lerp_(grad * grad, one_minus_beta_2)
    if max_exp_avg_sq is not None:
        square = max_exp_avg_sq.copy_(torch.maximum(max_exp_avg_sq, exp_avg_sq))
    return (exp_avg * debias_1).div_(square.sqrt().mul_(root_debias_2).add_(eps))


def adam_constants(group: Group, batch: Batch) -> Constants:
    beta_1, beta_2 = map(float, group["betas"])
    return {
        "one_minus_beta_1": 1 - beta_1,
        "one_minus_beta_2": 1 - beta_2,
        "debias_1": 1 / (1 - beta_1**batch.count),
        "root_debias_2": (1 - beta_2**batch.count) ** -0.5,
        "eps": float(group["eps"]),
        "weight_decay": float(group["weight_decay"]),
    }


def run_fused(name: str, batch: Batch, group: Group, lr: Scalar) -> None:
    moments = (batch.moments.get(name, []) for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
    getattr(torch, name)(
        *(batch.params, batch.grads, *moments, batch.counts()),
        lr=lr.float() if isinstance(lr, Tensor) else lr,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=False,
    )


def check_decay(is_decoupled: bool, group: Group) -> None:
    if group.get("decoupled_weight_decay", is_decoupled) != is_decoupled:
        raise ConfigError("AdamWConfig's decay is decoupled, and AdamConfig's is not", "decoupled_weight_decay")


RULE = UpdateRule(
    adam,
    lambda group, ndim: ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"] if group["amsgrad"] else ["exp_avg", "exp_avg_sq"],
    adam_constants,
    partial(run_fused, "_fused_adam_"),
    takes_a_tensor_rate=lambda group: True,
    narrow_moments=["exp_avg"],
    settings_with_state={"amsgrad": "max_exp_avg_sq"},
    check_group=partial(check_decay, False),
)
