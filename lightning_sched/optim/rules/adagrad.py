"""AdaGrad: Duchi, Hazan and Singer, 2011."""

from collections.abc import Callable

import torch

from lightning_sched.config.errors import ConfigError
from lightning_sched.optim.step.batch import Batch, Group, Route
from lightning_sched.optim.step.formula import Results, Symbol
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, decay_of, plus_decay


def adagrad(
    weight: Symbol, grad: Symbol, sum: Symbol, minus_lr: Symbol, weight_decay: Symbol | None, eps: Symbol, whole: Symbol
) -> Results:
    grad = plus_decay(grad, weight, weight_decay)
    sum = sum.addcmul(grad, grad, whole)
    return {"sum": sum, "weight": weight.addcdiv(grad, sum.sqrt() + eps, minus_lr)}


def _constants(group: Group, batch: Batch, lr: Scalar) -> Constants:
    slowdown = 1 + (batch.count - 1) * float(group["lr_decay"])
    return {"minus_lr": -lr / slowdown, "weight_decay": decay_of(group), "eps": float(group["eps"]), "whole": 1.0}


def _fused(batch: Batch, group: Group, lr: Scalar) -> Callable[[], None] | None:
    def call() -> None:
        settings = {name: group[name] for name in ("lr_decay", "weight_decay", "eps")}
        sums = batch.moments["sum"]
        torch._fused_adagrad_(batch.params, batch.grads, sums, batch.counts(), lr=lr, maximize=False, **settings)

    return call if batch.route is Route.CPU else None


def _check_group(group: Group) -> None:
    if group.get("initial_accumulator_value"):
        raise ConfigError("our AdaGrad's sums start at 0; remove it, or use torch's", "initial_accumulator_value")


RULE = UpdateRule(
    lambda group, ndim: ["sum"],
    _constants,
    adagrad,
    fused=_fused,
    leaves_other_rows=lambda group: not group["weight_decay"],
    check_group=_check_group,
)
