"""Lamb: You et al., 2020. As in Burn, nothing caps the trust ratio, and there is no clipping over all tensors."""

from lightning_sched.optim.rules.adam import adam_constants, adam_moments
from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.formula import Results, Symbol
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, decay_of, plus_decay


def lamb(
    weight: Symbol, grad: Symbol, weight_decay: Symbol | None, use_trust_ratio: bool, step: Symbol, **more: Symbol
) -> Results:
    new, scale = adam_moments(grad, **more)
    direction = plus_decay(new["exp_avg"] / scale, weight, weight_decay)
    if not use_trust_ratio:
        return new | {"weight": weight.add_times(direction, step)}
    ratio = weight.norm().ratio_or_1(direction.norm() * more["correction"])
    return new | {"weight": weight.addcmul(direction, ratio, step)}


def _constants(group: Group, batch: Batch, lr: Scalar) -> Constants:
    """The formula's direction lacks the bias `correction`, which saves a pass."""
    constants, decay = adam_constants(group, batch, -1.0), decay_of(group)
    correction = constants["step"]
    own = {"correction": correction, "step": -lr * correction, "weight_decay": decay and decay / correction}
    return constants | own | {"use_trust_ratio": bool(group["use_trust_ratio"])}


RULE = UpdateRule(
    lambda group, ndim: ["exp_avg", "exp_avg_sq"], _constants, lamb, is_elementwise=False, narrow_moments=["exp_avg"]
)
