"""One batch's update: clip the gradients, and run the rule by the fastest way that is right for its tensors.

The fast kernels call torch's private functions, so each is tried against its formula before it gets a real tensor.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_sched.optim import keys
from lightning_sched.optim.step import half, shards
from lightning_sched.optim.step.batch import Batch, Group, Route
from lightning_sched.optim.step.compiled import update_compiled
from lightning_sched.optim.step.rule import Scalar, UpdateRule, norm

_HALF_BLOCKS = 4  # to a float32 block, since a 16-bit tensor takes more passes and more copies


def update(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> None:
    if isinstance(lr, Tensor):
        lr = lr.to(batch.params[0].device).reshape(())
    if batch.route is Route.ROWS:
        for param, grad, moments in batch.rows():
            _update_rows(rule, batch, group, lr, param, grad, moments)
    elif _changes_gradients(group):
        for block in batch.blocks(splits_tensors=False):  # a few copies at a time
            _update_whole_tensors(
                rule, replace(block, grads=[_changed(grad, group) for grad in block.grads]), group, lr
            )
    else:
        _update_whole_tensors(rule, batch, group, lr)


def _changes_gradients(group: Group) -> bool:
    return group["clip_value"] is not None or group["clip_norm"] is not None or bool(group.get("maximize"))


def _changed(grad: Tensor, group: Group) -> Tensor:
    """Return the gradient with clipping and sign applied. The user's gradient is never changed in place."""
    grad = grad.float() if grad.dtype in half.HALF else grad
    grad = -grad if group.get("maximize") else grad
    if group["clip_value"] is not None:
        return grad.clamp(-group["clip_value"], group["clip_value"])
    if group["clip_norm"] is None:
        return grad
    length = norm(grad)
    if hasattr(length, "full_tensor"):
        length = length.full_tensor()  # over all shards
    if grad.is_cpu:  # where reading a value costs nothing, and can save the copy
        size = length.item()
        return grad if size <= group["clip_norm"] else grad * (group["clip_norm"] / size)
    return grad * (group["clip_norm"] / length).clamp(max=1)  # type: ignore[no-any-return]


def _update_rows(
    rule: UpdateRule, batch: Batch, group: Group, lr: Scalar, param: Tensor, grad: Tensor, moments: dict[str, Tensor]
) -> None:
    """Gather the rows that have a gradient, update them as a small dense tensor, and put them back."""
    if rule.sparse_kernel and not (param.dtype in half.HALF or isinstance(lr, Tensor) or _changes_gradients(group)):
        rule.sparse_kernel(param, grad, lr)
        return
    grad = grad.coalesce()
    indices, tables = grad.indices()[0], [param, *moments.values()]
    weights, *states = rows = [table.index_select(0, indices) for table in tables]
    gathered = batch.with_columns([weights], [grad.values()], *([state] for state in states))
    update(rule, replace(gathered, route=Route.PLAIN), group, lr)
    for table, values in zip(tables, rows):
        table.index_copy_(0, indices, values)


def _update_whole_tensors(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> None:
    if rule.is_elementwise and shards.is_sharded(batch.params[0]):
        batch = batch.with_columns(*(list(map(shards.local, column)) for column in batch.columns))
    is_compiled = group.get(keys.COMPILED) and batch.is_dense
    if not is_compiled and batch.params[0].dtype not in half.HALF:
        _run(rule, batch, group, lr)
        return
    if batch.has_aliases():  # the two ways below work on copies, of which the last would win
        for row in zip(*batch.columns):
            _update_whole_tensors(rule, batch.with_columns(*([tensor] for tensor in row)), group, lr)
        return
    # These two ways take one tensor at a time.
    for part in batch.with_small_tensors_joined() if rule.is_elementwise and batch.is_dense else [batch]:
        if is_compiled:
            update_compiled(rule, part, group, lr)
        else:
            for block in part.blocks(rule.is_elementwise, _HALF_BLOCKS):
                _update_in_float32(rule, block, group, lr)


def _update_in_float32(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> None:
    rows = list(batch.rows())
    weights, grads, moments = map(list, zip(*(half.widen(*row) for row in rows)))
    columns = {name: [own[name] for own in moments] for name in moments[0]}
    _run(rule, replace(batch, params=weights, grads=grads, moments=columns), group, lr)
    for (param, _, state), weight, own in zip(rows, weights, moments):
        half.narrow(param, state, weight, own, half.noise_for(batch.count))


def _run(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> None:
    takes_the_rate = not isinstance(lr, Tensor) or rule.takes_a_tensor_rate(group)
    if rule.kernel and batch.is_dense and takes_the_rate and kernel_works(rule, batch, group, lr):
        rule.kernel(batch, group, lr)
        return
    constants = rule.constants(group, batch)
    for param, grad, moments in batch.rows():
        if shards.has_a_single_shard(param):
            with shards.gathered([param, grad.to(param.dtype, copy=True), *moments.values()]) as (weight, grad, *whole):
                rule.formula(weight, grad, lr, **dict(zip(moments, whole)), **constants)
        else:
            rule.formula(param, grad.to(param.dtype), lr, **moments, **constants)


_RATE = 0.125
_DECAYS = (0.0, 0.5)  # one verdict serves all groups, and a usual decay is too small to show in one step
_verdicts: dict[tuple[Any, ...], bool] = {}


def kernel_works(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> bool:
    first = batch.params[0]
    flags = [name for name, value in group.items() if value is True]
    key = (rule.formula, batch.route, first.device, first.dtype, isinstance(lr, Tensor), *batch.moments, *flags)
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
