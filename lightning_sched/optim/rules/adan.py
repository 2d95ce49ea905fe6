"""Adan: Xie et al., 2022."""

from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.formula import Results, Symbol
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule

_MOMENTS = ("exp_avg", "neg_exp_avg_diff", "exp_avg_sq", "previous_grad")


def adan(
    weight: Symbol,
    grad: Symbol,
    exp_avg: Symbol,
    neg_exp_avg_diff: Symbol,
    exp_avg_sq: Symbol,
    previous_grad: Symbol,
    keep: Symbol | None,
    **n: Symbol,
) -> Results:
    drop = previous_grad - grad
    mean, mean_drop = exp_avg.lerp(grad, n["share_1"]), neg_exp_avg_diff.lerp(drop, n["share_2"])
    sample = grad.add_times(drop, n["minus_beta_2"])
    square = (exp_avg_sq * n["beta_3"]).addcmul(sample, sample, n["share_3"])
    weight = (weight * keep if keep else weight).addcdiv(
        mean.add_times(mean_drop, n["drops_share"]), square.sqrt() + n["eps"], n["step"]
    )
    return dict(zip(_MOMENTS, (mean, mean_drop, square, grad))) | {"weight": weight}


def _constants(group: Group, batch: Batch, lr: Scalar) -> Constants:
    """The bias corrections are folded into the other numbers."""
    beta_1, beta_2, beta_3 = map(float, group["betas"])
    bias_1, bias_2, bias_3 = (1 - beta**batch.count for beta in (beta_1, beta_2, beta_3))
    decay = lr * float(group["weight_decay"])
    keep, lr = (1 - decay, lr) if group["no_prox"] else (1 / (1 + decay), lr / (1 + decay))
    return {
        "share_1": 1 - beta_1,
        "share_2": 0.0 if batch.is_first else 1 - beta_2,  # the first gradient has no drop
        "share_3": 1 - beta_3,
        "minus_beta_2": 0.0 if batch.is_first else -beta_2,
        "beta_3": beta_3,
        "drops_share": -beta_2 * bias_1 / bias_2,
        "eps": float(group["eps"]) * bias_3**0.5,
        "step": -lr * bias_3**0.5 / bias_1,
        "keep": keep if group["weight_decay"] else None,
    }


RULE = UpdateRule(lambda group, ndim: _MOMENTS, _constants, adan)
