"""AdamW (Loshchilov and Hutter, 2019), and its cautious decay."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lightning_sched.optim.rules.adam import RULE as ADAM
from lightning_sched.optim.rules.adam import adam_constants, adam_direction, check_decay, run_fused
from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.rule import Constants, Scalar, plus_decay


def adamw(
    weight: Tensor,
    grad: Tensor,
    lr: Scalar,
    *,
    exp_avg: Tensor,
    weight_decay: Scalar,
    is_cautious: bool,
    **more: Tensor,
) -> None:
    direction = adam_direction(grad, exp_avg=exp_avg, **more)
    decaying = weight.where((weight >= 0) == (exp_avg >= 0), 0.0) if is_cautious else weight
    weight.sub_(lr * plus_decay(direction, decaying, weight_decay))


def _constants(group: Group, batch: Batch) -> Constants:
    return adam_constants(group, batch) | {"is_cautious": group["cautious_weight_decay"]}


def _kernel(batch: Batch, group: Group, lr: float) -> None:
    if group["weight_decay"] and group["cautious_weight_decay"]:
        for block in batch.blocks():
            averages = torch._foreach_lerp(block.moments["exp_avg"], block.grads, 1 - group["betas"][0])
            for param, average in zip(block.params, averages):
                param.addcmul_(param, (param >= 0) == (average >= 0), value=-lr * group["weight_decay"])
        group = {**group, "weight_decay": 0.0}
    run_fused("_fused_adamw_", batch, group, lr)


RULE = replace(
    ADAM,
    formula=adamw,
    constants=_constants,
    kernel=_kernel,
    takes_a_tensor_rate=lambda group: not group["cautious_weight_decay"],
    check_group=partial(check_decay, True),
)
