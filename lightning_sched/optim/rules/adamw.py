"""AdamW (Loshchilov and Hutter, 2019), and its cautious decay."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lightning_sched.optim.rules.adam import RULE as ADAM
from lightning_sched.optim.rules.adam import adam_constants, adam_moments, check_decay, fused
from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.formula import Results, Symbol
from lightning_sched.optim.step.rule import Constants, Scalar, decay_of, plus_decay


def adamw(
    weight: Symbol, grad: Symbol, weight_decay: Symbol | None, keep: Symbol | None, step: Symbol, **more: Symbol
) -> Results:
    new, scale = adam_moments(grad, **more)
    decayed = weight * keep if keep else plus_decay(weight, weight.where_alike(new["exp_avg"]), weight_decay)
    return new | {"weight": decayed.addcdiv(new["exp_avg"], scale, step)}


def _constants(group: Group, batch: Batch, lr: Scalar) -> Constants:
    """A cautious decay is added. Any other multiplies, so that an infinite weight stays one."""
    decay, is_cautious = decay_of(group), group["cautious_weight_decay"]
    own = {
        "weight_decay": -lr * decay if decay and is_cautious else None,
        "keep": 1 - lr * decay if decay and not is_cautious else None,
    }
    return adam_constants(group, batch, lr) | own


def _fused(batch: Batch, group: Group, lr: Scalar) -> Callable[[], None] | None:
    is_cautious = group["weight_decay"] and group["cautious_weight_decay"]
    return None if is_cautious else fused("_fused_adamw_", batch, group, lr)


RULE = replace(ADAM, constants=_constants, formula=adamw, fused=_fused, check_group=partial(check_decay, True))
