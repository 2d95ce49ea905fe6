"""Adafactor: Shazeer and Stern, 2018. It has no momentum, and keeps a matrix's mean squares by row and by column."""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from lightning_sched.optim import keys
from lightning_sched.optim.step import half
from lightning_sched.optim.step.batch import Batch, Group, Route, block_size
from lightning_sched.optim.step.kernel import back_end
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, norm
from lightning_sched.optim.step.shards import summed_for


def adafactor(
    weight: Tensor,
    grad: Tensor,
    lr: Scalar,
    *,
    variance: Tensor | None = None,
    row_var: Tensor | None = None,
    col_var: Tensor | None = None,
    compensation: Tensor | None = None,
    noise: int,
    newest_share: Scalar,
    epsilon_1: Scalar,
    epsilon_2: Scalar,
    clip_threshold: Scalar,
    largest_step: Scalar,
    scale_parameter: bool,
    weight_decay: Scalar,
) -> None:
    step = lr.clamp(max=largest_step) if isinstance(lr, Tensor) else min(lr, largest_step)
    if scale_parameter:
        step = step * _root_mean_square(weight).clamp(min=epsilon_2)

    def move(direction: Tensor, step: Tensor, weights: Tensor, *lost: Tensor) -> None:
        with half.widened(weights, dict(zip([keys.COMPENSATION], lost)), noise) as wide:
            (wide.mul_(1 - lr * weight_decay) if weight_decay else wide).addcmul_(direction, step)

    if variance is not None:
        direction = variance.lerp_(grad.square().add_(epsilon_1), newest_share).rsqrt().mul_(grad)
        move(direction, -step / (_root_mean_square(direction) / clip_threshold).clamp(min=1), weight)
        return
    assert row_var is not None and col_var is not None
    rows, columns = grad.shape[-2:]
    blocks, column_sums = _in_blocks(grad, row_var, weight, *([] if compensation is None else [compensation])), []
    for part, own_rows, *_ in blocks:
        squares = part.float().square_() if part.dtype in half.HALF else part * part
        own_rows.lerp_(summed_for(own_rows, squares.sum(-1, keepdim=True)) / columns + epsilon_1, newest_share)
        column_sums.append(squares.sum(-2, keepdim=True))
        del squares  # so that the next temporary gets their memory
    col_var.lerp_(summed_for(col_var, reduce(torch.add, column_sums)) / rows + epsilon_1, newest_share)
    root_mean, by_column = (row_var.sum(-2, keepdim=True) / rows).sqrt(), col_var.rsqrt()

    def direction_of(part: Tensor, own_rows: Tensor) -> Tensor:
        return (part * own_rows.rsqrt().mul_(root_mean)).mul_(by_column)  # an unused row's share of the mean underflows

    # The size of the whole comes first, so all blocks but the last are computed twice.
    *earlier, (part, own_rows, *last_weights) = blocks
    sizes = [norm(direction_of(part, own_rows)) for part, own_rows, *_ in earlier]
    size = reduce(torch.hypot, sizes, norm(last := direction_of(part, own_rows)))
    step = -step / (size / (grad.numel() ** 0.5 * clip_threshold)).clamp(min=1)
    move(last, step, *last_weights)
    for part, own_rows, *weights in earlier:
        move(direction_of(part, own_rows), step, *weights)


def _in_blocks(matrix: Tensor, *others: Tensor) -> list[tuple[Tensor, ...]]:
    """Some rows of each at a time, so that no temporary is as large as the matrix."""
    limit = block_size(matrix)
    if matrix.numel() <= limit or type(matrix.data) is not Tensor:
        return [(matrix, *others)]
    rows = max(matrix.shape[-2] * limit // matrix.numel(), 1)
    return list(zip(*(each.split(rows, -2) for each in (matrix, *others))))


def _root_mean_square(tensor: Tensor) -> Tensor:
    return norm(tensor) / tensor.numel() ** 0.5  # type: ignore[no-any-return]


def _constants(group: Group, batch: Batch, lr: Scalar) -> Constants:
    settings = {name: float(group[name]) for name in ("epsilon_1", "epsilon_2", "clip_threshold", "weight_decay")}
    return settings | {
        "lr": lr,
        "noise": half.noise_for(batch.count),
        "newest_share": batch.count ** float(group["decay_rate"]),
        "largest_step": batch.count**-0.5 if group["relative_step"] else math.inf,
        "scale_parameter": group["scale_parameter"],
    }


def _fused(batch: Batch, group: Group, lr: Scalar) -> Callable[[], None] | None:
    wish, dtype = group.get(keys.COMPILED), batch.params[0].dtype
    module = back_end("cpu", is_required=bool(wish)) if batch.route is Route.CPU and wish is not False else None
    if module is None or not module.DTYPES or dtype != torch.float32:  # it takes none if Numba is switched off
        return None
    from lightning_sched.optim.step.numba_adafactor import call_for, takes

    constants, are_taken = _constants(group, batch, lr), list(map(takes, *batch.columns))
    if not (kernel := any(are_taken) and call_for(batch.select(are_taken), constants)):
        return None

    def call() -> None:
        kernel()
        for weight, grad, moments in batch.select([not each for each in are_taken]).rows():
            arguments: Constants = {**constants, **moments}
            adafactor(weight, grad, **arguments)

    return call


RULE = UpdateRule(
    lambda group, ndim: ["row_var", "col_var"] if ndim > 1 else ["variance"],
    _constants,
    update=adafactor,
    fused=_fused,
    is_elementwise=False,
    widens_large_matrices=True,
    reduced_moments={"row_var": -1, "col_var": -2},
)
