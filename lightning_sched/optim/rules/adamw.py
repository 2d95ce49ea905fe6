"""AdamW (Loshchilov and Hutter, 2019), and its cautious decay."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lightning_sched.optim.rules.adam import RULE as ADAM
from lightning_sched.optim.rules.adam import adam_constants, adam_moments, check_decay, fused
from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.formula import Results, Symbol
from lightning_sched.optim.step.plain import run_plain
from lightning_sched.optim.step.rule import Constants, Scalar, decay_of


def adamw(weight: Symbol, grad: Symbol, keep: Symbol | None, step: Symbol, **more: Symbol) -> Results:
    new, scale = adam_moments(grad, **more)
    decayed = weight * keep if keep else _cautiously_decayed(weight, new["exp_avg"], **more)
    return new | {"weight": decayed.addcdiv(new["exp_avg"], scale, step)}


def _cautiously_decayed(weight: Symbol, mean: Symbol, weight_decay: Symbol | None, **n: Symbol) -> Symbol:
    if weight_decay is None:
        return weight
    side = (mean.sign() + n["half"]).sign()  # a mean of 0 counts as positive
    return weight.addcmul((weight * side).maximum(n["nothing"]), side, weight_decay)


def _decay_alone(weight: Symbol, grad: Symbol, exp_avg: Symbol, **n: Symbol) -> Results:
    return {"weight": _cautiously_decayed(weight, exp_avg.lerp(grad, n["share_1"]), **n)}


def _constants(group: Group, batch: Batch, lr: Scalar) -> Constants:
    """A cautious decay is added. Any other multiplies, so that an infinite weight stays one."""
    decay, is_cautious = decay_of(group), _is_cautious(group)
    own = {
        "weight_decay": -lr * decay if decay and is_cautious else None,
        "keep": 1 - lr * decay if decay and not is_cautious else None,
    }
    return adam_constants(group, batch, lr) | own | {"half": 0.5, "nothing": 0.0}


def _is_cautious(group: Group) -> bool:
    return bool(group["weight_decay"] and group["cautious_weight_decay"])


def _fused(batch: Batch, group: Group, lr: Scalar) -> Callable[[], None]:
    def decay_first() -> None:
        run_plain(_decay_alone, map(Batch.by_name, batch.blocks()), _constants(group, batch, lr))
        fused("_fused_adamw_", batch, {**group, "weight_decay": 0.0}, lr)()

    return decay_first if _is_cautious(group) else fused("_fused_adamw_", batch, group, lr)


RULE = replace(
    ADAM,
    constants=_constants,
    formula=adamw,
    fused=_fused,
    fuses_in_one_pass=lambda group: not _is_cautious(group),
    check_group=partial(check_decay, True),
)
