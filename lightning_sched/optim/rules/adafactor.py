"""Adafactor: Shazeer and Stern, 2018. It has no momentum, and keeps a matrix's mean squares by row and by column."""

import math

from torch import Tensor

from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, norm


def adafactor(
    weight: Tensor,
    grad: Tensor,
    lr: Scalar,
    *,
    variance: Tensor | None = None,
    row_var: Tensor | None = None,
    col_var: Tensor | None = None,
    newest_share: Scalar,
    epsilon_1: Scalar,
    epsilon_2: Scalar,
    clip_threshold: Scalar,
    largest_step: Scalar,
    scale_parameter: bool,
    weight_decay: Scalar,
) -> None:
    if row_var is not None and col_var is not None:
        squares, (rows, columns) = grad * grad, grad.shape[-2:]
        row_var.lerp_(squares.sum(-1, keepdim=True) / columns + epsilon_1, newest_share)
        col_var.lerp_(squares.sum(-2, keepdim=True) / rows + epsilon_1, newest_share)
        del squares  # so that the direction gets their memory
        row_shares = row_var / row_var.mean(-2, keepdim=True)
        direction = (grad * row_shares.rsqrt()).mul_(col_var.rsqrt())
    else:
        assert variance is not None
        direction = grad * variance.lerp_(grad * grad + epsilon_1, newest_share).rsqrt()
    step = lr.clamp(max=largest_step) if isinstance(lr, Tensor) else min(lr, largest_step)
    if scale_parameter:
        step = step * _root_mean_square(weight).clamp(min=epsilon_2)
    step = step / (_root_mean_square(direction) / clip_threshold).clamp(min=1)
    if isinstance(weight_decay, Tensor) or weight_decay:
        weight.mul_(1 - lr * weight_decay)
    weight.addcmul_(direction, -step)


def _root_mean_square(tensor: Tensor) -> Tensor:
    return norm(tensor) / tensor.numel() ** 0.5  # type: ignore[no-any-return]


def _constants(group: Group, batch: Batch) -> Constants:
    settings = {name: float(group[name]) for name in ("epsilon_1", "epsilon_2", "clip_threshold", "weight_decay")}
    return settings | {
        "newest_share": batch.count ** float(group["decay_rate"]),
        "largest_step": batch.count**-0.5 if group["relative_step"] else math.inf,
        "scale_parameter": group["scale_parameter"],
    }


RULE = UpdateRule(
    adafactor,
    lambda group, ndim: ["row_var", "col_var"] if ndim > 1 else ["variance"],
    _constants,
    is_elementwise=False,
    reduced_moments={"row_var": -1, "col_var": -2},
)
