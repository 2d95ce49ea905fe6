"""Lamb: You et al., 2020. As in Burn, nothing caps the trust ratio, and there is no clipping over all tensors."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from lightning_sched.optim.rules.adam import adam_constants, adam_moments, fused
from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.formula import Results, Symbol
from lightning_sched.optim.step.plain import Columns, run_plain
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, decay_of, plus_decay


def lamb(weight: Symbol, grad: Symbol, weight_decay: Symbol | None, **more: Symbol) -> Results:
    new, scale = adam_moments(grad, **more)
    return new | _move(weight, plus_decay(new["exp_avg"] / scale, weight, weight_decay), **more)


def _move(weight: Symbol, direction: Symbol, step: Symbol, **n: Symbol) -> Results:
    if not n["use_trust_ratio"]:
        return {"weight": weight.add_times(direction, step)}
    return {"weight": weight.addcmul(direction, weight.norm().ratio_or_1(direction.norm() * n["correction"]), step)}


def _constants(group: Group, batch: Batch, lr: Scalar) -> Constants:
    """The formula's direction lacks the bias `correction`, which saves a pass."""
    constants, decay = adam_constants(group, batch, -1.0), decay_of(group)
    correction = constants["step"]
    own = {"correction": correction, "step": -lr * correction, "weight_decay": decay and decay / correction}
    return constants | own | {"use_trust_ratio": bool(group["use_trust_ratio"])}


def _fused(batch: Batch, group: Group, lr: Scalar) -> Callable[[], None]:
    """The direction is Adam's, which torch's kernel adds to the decay at the rate -1."""

    def blocks() -> Iterator[Columns]:
        for block in batch.blocks(splits_tensors=False):
            decay, weights = decay_of(group), block.params
            directions = list(torch._foreach_mul(weights, decay) if decay else map(torch.zeros_like, weights))
            adam = {**group, "weight_decay": 0.0, "amsgrad": False}
            fused("_fused_adam_", replace(block, params=directions), adam, -1.0)()
            yield {"weight": weights, "direction": directions}
            directions.clear()  # so that the next block gets their memory

    return lambda: run_plain(_move, blocks(), _constants(group, batch, lr) | {"correction": 1.0, "step": -lr})


RULE = UpdateRule(
    lambda group, ndim: ["exp_avg", "exp_avg_sq"],
    _constants,
    lamb,
    fused=_fused,
    fuses_in_one_pass=lambda group: False,
    is_elementwise=False,
    narrow_moments=["exp_avg"],
)
