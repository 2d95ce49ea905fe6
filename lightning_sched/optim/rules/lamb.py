"""Lamb: You et al., 2020. As in Burn, nothing caps the trust ratio, and there is no clipping over all tensors."""

import torch
from torch import Tensor

from lightning_sched.optim.rules.adam import adam_constants, adam_direction, run_fused
from lightning_sched.optim.step.batch import Batch, Group, Route
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, norm, plus_decay


def lamb(
    weight: Tensor, grad: Tensor, lr: Scalar, *, weight_decay: Scalar, use_trust_ratio: bool, **more: Tensor
) -> None:
    direction = plus_decay(adam_direction(grad, **more), weight, weight_decay)
    if use_trust_ratio:
        lr = lr * _trust_ratio(norm(weight), norm(direction))
    weight.sub_(lr * direction)


def _trust_ratio(weight_norm: Tensor, direction_norm: Tensor) -> Tensor:
    return torch.where((weight_norm > 0) & (direction_norm > 0), weight_norm / direction_norm, 1.0)


def _constants(group: Group, batch: Batch) -> Constants:
    return adam_constants(group, batch) | {"use_trust_ratio": group["use_trust_ratio"]}


def _kernel(batch: Batch, group: Group, lr: float) -> None:
    """At a rate of -1 and without decay, Adam's kernel adds its direction to whatever stands for the weights."""
    adam_group = {**group, "weight_decay": 0.0, "amsgrad": False}
    for block in batch.blocks(splits_tensors=False):
        if group["weight_decay"]:
            directions = list(torch._foreach_mul(block.params, group["weight_decay"]))
        else:  # 0 times an infinite weight would be NaN
            directions = list(map(torch.zeros_like, block.params))
        run_fused(
            "_fused_adam_", block.with_columns(directions, block.grads, *block.moments.values()), adam_group, -1.0
        )
        if not group["use_trust_ratio"]:
            torch._foreach_add_(block.params, directions, alpha=-lr)
            continue
        norms = (lambda tensors: list(map(norm, tensors))) if batch.route is Route.CPU else torch._foreach_norm
        ratios = _trust_ratio(*(torch.stack(norms(each)) for each in (block.params, directions)))
        if batch.route is Route.CPU:  # where reading the ratios costs nothing, and saves a pass
            for param, direction, ratio in zip(block.params, directions, ratios.tolist()):
                param.add_(direction, alpha=-lr * ratio)
        else:
            torch._foreach_addcmul_(block.params, directions, ratios.unbind(), value=-lr)
        del directions  # so that the next block gets their memory


RULE = UpdateRule(
    lamb,
    lambda group, ndim: ["exp_avg", "exp_avg_sq"],
    _constants,
    _kernel,
    is_elementwise=False,
    narrow_moments=["exp_avg"],
)
