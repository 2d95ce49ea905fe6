"""Lion: Chen et al., 2023."""

from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.formula import Results, Symbol
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, decay_of, plus_decay


def lion(
    weight: Symbol,
    grad: Symbol,
    exp_avg: Symbol,
    minus_lr: Symbol,
    share_1: Symbol,
    share_2: Symbol,
    weight_decay: Symbol | None,
    nothing: Symbol,
) -> Results:
    mixed = exp_avg.lerp(grad, share_1)
    weight = weight.add_times(mixed, nothing)  # the sign of NaN is 0, which would hide it
    return {
        "weight": weight.add_times(plus_decay(mixed.sign(), weight, weight_decay), minus_lr),
        "exp_avg": exp_avg.lerp(grad, share_2),
    }


def _constants(group: Group, batch: Batch, lr: Scalar) -> Constants:
    beta_1, beta_2 = map(float, group["betas"])
    return {
        "minus_lr": -lr,
        "share_1": 1 - beta_1,
        "share_2": 1 - beta_2,
        "weight_decay": decay_of(group),
        "nothing": 0.0,
    }


RULE = UpdateRule(lambda group, ndim: ["exp_avg"], _constants, lion)
