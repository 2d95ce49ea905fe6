"""Adam (Kingma and Ba, 2015) with L2 decay, and what it shares with AdamW and Lamb."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lightning_sched.config.errors import ConfigError
from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.formula import Results, Symbol
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, decay_of, plus_decay


def adam(weight: Symbol, grad: Symbol, weight_decay: Symbol | None, step: Symbol, **more: Symbol) -> Results:
    new, scale = adam_moments(plus_decay(grad, weight, weight_decay), **more)
    return new | {"weight": weight.addcdiv(new["exp_avg"], scale, step)}


def adam_moments(
    grad: Symbol, exp_avg: Symbol, exp_avg_sq: Symbol, max_exp_avg_sq: Symbol | None = None, **n: Symbol
) -> tuple[Results, Symbol]:
    """Return the new moments, and what the mean is divided by."""
    square = (exp_avg_sq * n["beta_2"]).addcmul(grad, grad, n["share_2"])
    new = {"exp_avg": exp_avg.lerp(grad, n["share_1"]), "exp_avg_sq": square}
    if max_exp_avg_sq:
        square = new["max_exp_avg_sq"] = square.maximum(max_exp_avg_sq)
    return new, square.sqrt() + n["eps"]


def adam_constants(group: Group, batch: Batch, lr: Scalar) -> Constants:
    """The bias corrections are folded into `eps` and `step`."""
    beta_1, beta_2 = map(float, group["betas"])
    root_bias_2 = (1 - beta_2**batch.count) ** 0.5
    return {
        "share_1": 1 - beta_1,
        "beta_2": beta_2,
        "share_2": 1 - beta_2,
        "eps": float(group["eps"]) * root_bias_2,
        "step": -lr * root_bias_2 / (1 - beta_1**batch.count),
        "weight_decay": decay_of(group),
    }


def fused(name: str, batch: Batch, group: Group, lr: Scalar) -> Callable[[], None]:
    moments = (batch.moments.get(name, []) for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
    return lambda: getattr(torch, name)(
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
    lambda group, ndim: ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"] if group["amsgrad"] else ["exp_avg", "exp_avg_sq"],
    adam_constants,
    adam,
    fused=partial(fused, "_fused_adam_"),
    narrow_moments=["exp_avg"],
    settings_with_state={"amsgrad": "max_exp_avg_sq"},
    check_group=partial(check_decay, False),
)
