"""RmsProp (Hinton, 2012), centered as in Graves, 2013."""

from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.formula import Results, Symbol
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, decay_of, plus_decay

_MOMENTS = ("square_avg", "grad_avg", "momentum_buffer")


def rmsprop(
    weight: Symbol,
    grad: Symbol,
    square_avg: Symbol,
    weight_decay: Symbol | None,
    grad_avg: Symbol | None = None,
    momentum_buffer: Symbol | None = None,
    **n: Symbol,
) -> Results:
    grad = plus_decay(grad, weight, weight_decay)
    variance = (square_avg * n["alpha"]).addcmul(grad, grad, n["share"])
    new = {"square_avg": variance}
    if grad_avg:
        mean = new["grad_avg"] = grad_avg.lerp(grad, n["share"])
        variance = variance.addcmul(mean, mean, n["minus_1"]).maximum(n["nothing"])  # rounding can take it below 0
    if momentum_buffer is None:
        return new | {"weight": weight.addcdiv(grad, variance.sqrt() + n["eps"], n["minus_lr"])}
    buffer = (momentum_buffer * n["momentum"]).addcdiv(grad, variance.sqrt() + n["eps"], n["whole"])
    return new | {"momentum_buffer": buffer, "weight": weight.add_times(buffer, n["minus_lr"])}


def _moments(group: Group, ndim: int) -> list[str]:
    return [name for name, is_needed in zip(_MOMENTS, (True, group["centered"], group["momentum"])) if is_needed]


def _constants(group: Group, batch: Batch, lr: Scalar) -> Constants:
    settings = {name: float(group[name]) for name in ("alpha", "momentum", "eps")}
    fixed = {"minus_1": -1.0, "nothing": 0.0, "whole": 1.0}
    return settings | fixed | {"minus_lr": -lr, "share": 1 - settings["alpha"], "weight_decay": decay_of(group)}


RULE = UpdateRule(
    _moments, _constants, rmsprop, settings_with_state={"centered": "grad_avg", "momentum": "momentum_buffer"}
)
