"""Adafactor for the CPU. Its sums over rows and columns are beyond a formula, so this kernel is written by hand.

One thread takes a whole tensor through all three passes, so the later ones find it in the cache.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lightning_sched.optim.step.batch import Batch
from lightning_sched.optim.step.kernel import table_of
from lightning_sched.optim.step.numba_kernel import compile_kernel, launch

_NUMBERS = "lr newest_share epsilon_1 epsilon_2 clip_threshold largest_step scale_parameter weight_decay"
_NARROWEST = 8  # in smaller matrices, such as those of a convolution, torch is faster

# A vector is one row. Its `variance` stands in for `col_var`, and it has no `row_var`.
_KERNEL = """
def kernel(table_at, numbers_at, layouts_at, _, first, last):
    table, layouts, tensor = pointer(table_at, int64), pointer(layouts_at, int64), -1
    lr, share, epsilon_1, epsilon_2, clip_threshold, largest_step, scale_parameter, decay = numba.carray(
        pointer(numbers_at, float64), 8
    )
    while table[4 * (tensor := tensor + 1)] < last:
        size, rows, columns = table[4 * tensor + 1], layouts[4 * tensor], layouts[4 * tensor + 1]
        if table[4 * tensor] < first or size == 0:
            continue
        shape, is_factored = (size // (rows * columns), rows, columns), layouts[4 * tensor + 2] != 0
        weight = numba.carray(pointer(table[4 * tensor + 2], float32), shape)
        grad = numba.carray(pointer(table[4 * tensor + 3], float32), shape)
        row_var = numba.carray(pointer(layouts[4 * tensor + 2], float32), (shape[0], rows * is_factored))
        col_var = numba.carray(pointer(layouts[4 * tensor + 3], float32), (shape[0], columns))
        by_row, by_column = numpy.ones((shape[0], rows)), numpy.zeros((shape[0], columns), float32)
        weight_squares = direction_squares = 0.0
        for m in range(shape[0]):
            column_sums, mean = numpy.zeros(columns), 0.0
            for i in range(rows):
                w, g, row_sum = weight[m, i], grad[m, i], 0.0
                for j in range(columns):
                    square = float64(g[j] * g[j])
                    row_sum += square
                    column_sums[j] += square
                    weight_squares += float64(w[j] * w[j])
                if is_factored:
                    row_var[m, i] += share * (row_sum / columns + epsilon_1 - row_var[m, i])
                    mean += float64(row_var[m, i]) / rows
            for j in range(columns):
                col_var[m, j] += share * (column_sums[j] / rows + epsilon_1 - col_var[m, j])
                by_column[m, j] = float32(1) / sqrt(col_var[m, j])
            for i in range(rows):
                g, c, row_sum = grad[m, i], by_column[m], 0.0
                for j in range(columns):
                    row_sum += float64(g[j] * c[j]) ** 2
                if is_factored:
                    by_row[m, i] = sqrt(mean / row_var[m, i])
                direction_squares += row_sum * by_row[m, i] ** 2
        step, excess = min(lr, largest_step), sqrt(direction_squares / size) / clip_threshold
        if scale_parameter:
            step *= where(sqrt(weight_squares / size) < epsilon_2, epsilon_2, sqrt(weight_squares / size))
        step, keep = step / where(excess < 1, 1.0, excess), float32(1 - lr * decay)
        for m in range(shape[0]):
            for i in range(rows):
                w, g, c, factor = weight[m, i], grad[m, i], by_column[m], float32(step * by_row[m, i])
                for j in range(columns):
                    w[j] = w[j] * keep - g[j] * c[j] * factor
"""


def takes(weight: Tensor, *others: Tensor) -> bool:
    """Whether the kernel is right and fast for this float32 weight, with its gradient and its moments."""
    is_wide = weight.ndim < 2 or min(weight.shape[-1 if weight.ndim == 2 else -2 :]) >= _NARROWEST
    return is_wide and all(each.is_contiguous() and each.data_ptr() and not each.is_neg() for each in (weight, *others))


def call_for(batch: Batch, constants: Mapping[str, Any]) -> Callable[[], None] | None:
    """For tensors that it `takes`. `None` if they share memory."""
    table = table_of(batch.with_columns(batch.params, batch.grads))
    moments = [each.data_ptr() for column in batch.moments.values() for each in column]
    if table is None or len(set(moments)) < len(moments):
        return None
    layouts: list[tuple[int, ...]]
    if "variance" in batch.moments:
        layouts = [(1, each.numel(), 0, each.data_ptr()) for each in batch.moments["variance"]]
    else:
        factors = zip(batch.params, batch.moments["row_var"], batch.moments["col_var"])
        layouts = [(*each.shape[-2:], rows.data_ptr(), columns.data_ptr()) for each, rows, columns in factors]
    numbers = torch.tensor([constants[name] for name in _NUMBERS.split()], dtype=torch.float64, device="cpu")
    described = torch.tensor(layouts, dtype=torch.int64, device="cpu")
    return partial(launch, _compiled(), table, numbers, described, described, int(table[-1, 0]))


@cache
def _compiled() -> Any:
    return compile_kernel(_KERNEL, regroups_sums=True)
