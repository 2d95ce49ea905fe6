"""The fast kernels call torch's private functions. Each is tried against its formula before it gets a real tensor."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_sched.optim.batch import Batch, Group
from lightning_sched.optim.rule import Scalar, UpdateRule

_RATE = 0.125
_DECAYS = (0.0, 0.5)  # one verdict serves all groups, and a usual decay is too small to show in one step
_verdicts: dict[tuple[Any, ...], bool] = {}


def kernel_works(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> bool:
    first = batch.params[0]
    flags = [name for name, value in group.items() if value is True]
    key = (rule.formula, batch.path, first.device, first.dtype, isinstance(lr, Tensor), *batch.moments, *flags)
    if key not in _verdicts:
        _verdicts[key] = all(
            _agrees_with_the_formula(rule, batch, {**group, "weight_decay": each}, lr) for each in _DECAYS
        )
    return _verdicts[key]


def _agrees_with_the_formula(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> bool:
    rate = torch.full_like(lr, _RATE) if isinstance(lr, Tensor) else _RATE
    fast, plain = _small_batch(batch), _small_batch(batch)
    ((weight, grad, moments),) = plain.rows()
    rule.formula(weight, grad, rate, **moments, **rule.constants(group, plain))
    try:
        assert rule.kernel is not None
        rule.kernel(fast, group, rate)
    except (AttributeError, NotImplementedError, RuntimeError, TypeError):  # it is gone, or takes other arguments
        return False
    pairs = zip(fast.columns, plain.columns)
    return all(torch.allclose(got, expected, rtol=1e-3, atol=1e-4, equal_nan=True) for (got,), (expected,) in pairs)


def _small_batch(like: Batch) -> Batch:
    """Make a small batch for the trial. Its moments lie between 0 and 1, so that no variance is negative."""

    def column(low: float, high: float) -> list[Tensor]:
        first = like.params[0]
        return [torch.linspace(low, high, 40, dtype=first.dtype, device=first.device)]

    batch = like.with_columns(column(-1, 2), column(0.9, -0.7), *(column(0.3, 0.6) for _ in like.moments))
    return replace(batch, count=3, is_first=False)
