"""One batch's update, by the fastest way that is right for its tensors: a kernel of torch's or of ours, or plain torch.

A kernel calls torch's private functions or walks raw memory, so each is tried against plain torch before its first use.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from lightning_sched.optim import keys
from lightning_sched.optim.step import half, shards
from lightning_sched.optim.step.batch import Batch, Group, Route, block_size
from lightning_sched.optim.step.kernel import back_end, run_kernel
from lightning_sched.optim.step.plain import run_plain
from lightning_sched.optim.step.rule import Scalar, UpdateRule, norm

_HALF_BLOCKS = 4  # to a float32 block, since a 16-bit tensor takes more passes and more copies


def update(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> None:
    if isinstance(lr, Tensor):
        lr = lr.to(batch.params[0].device).reshape(())
    if batch.route is Route.ROWS:
        for param, grad, moments in batch.rows():
            _update_rows(rule, batch, group, lr, param, grad, moments)
    elif not _run_our_kernel(rule, batch, group, lr):
        _update_with_torch(rule, batch, group, lr)


def _run_our_kernel(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> bool:
    """Return whether it has made the update."""
    first, wish, formula = batch.params[0], group.get(keys.COMPILED), rule.formula
    if wish is False or formula is None or not batch.is_dense:
        return False
    if shards.is_sharded(first) and group["clip_norm"] is not None:  # that norm is over all shards
        return False
    takes_one_pass = first.dtype not in half.HALF and not _changes_gradients(group) and rule.fuses_in_one_pass(group)
    is_torchs_as_fast = takes_one_pass and rule.fused(batch, group, lr)
    module = None if is_torchs_as_fast and not wish else back_end(first.device.type, is_required=bool(wish))
    if is_torchs_as_fast or module is None or first.dtype not in module.DTYPES:
        return False

    def run(batch: Batch, group: Group, lr: Scalar) -> bool:
        return run_kernel(module, formula, batch, group, rule.constants(group, batch, lr))

    batch = _local(batch)
    return _is_trusted(module, run, _update_with_torch, rule, batch, group, lr) and run(batch, group, lr)


def _local(batch: Batch) -> Batch:
    is_sharded = shards.is_sharded(batch.params[0])
    return batch.with_columns(*(list(map(shards.local, each)) for each in batch.columns)) if is_sharded else batch


def _update_with_torch(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> None:
    if not _changes_gradients(group):
        _update_whole_tensors(rule, batch, group, lr)
        return
    for tensors in batch.blocks(splits_tensors=False):  # a few copies at a time
        factors = [_factor(grad, group) for grad in tensors.grads]
        # A large tensor stands alone, so each of its pieces has the first factor.
        for block in _local(tensors).blocks() if rule.is_elementwise else [tensors]:
            grads = [_changed(grad, factor, group["clip_value"]) for grad, factor in zip(block.grads, factors)]
            _update_whole_tensors(rule, replace(block, grads=grads), group, lr)
            del grads  # so that the next block gets their memory


def _changes_gradients(group: Group) -> bool:
    return group["clip_value"] is not None or group["clip_norm"] is not None or bool(group.get("maximize"))


def _factor(grad: Tensor, group: Group) -> Scalar:
    """The sign of `maximize`, times what clips the gradient to its norm."""
    sign, limit = -1.0 if group.get("maximize") else 1.0, group["clip_norm"]
    if limit is None:
        return sign
    length = norm(grad)
    if hasattr(length, "full_tensor"):
        length = length.full_tensor()  # over all shards
    if grad.is_cpu:  # where reading a value costs nothing, and can save the copy
        return sign if (size := length.item()) <= limit else sign * limit / size
    factor: Tensor = (limit / length).clamp(max=1)
    return factor if sign > 0 else -factor


def _changed(grad: Tensor, factor: Scalar, limit: float | None) -> Tensor:
    """The user's gradient is never changed in place."""
    grad = grad.float() if grad.dtype in half.HALF else grad
    grad = grad * factor if isinstance(factor, Tensor) or factor != 1 else grad
    return grad if limit is None else grad.clamp(-limit, limit)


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
    _update_with_torch(rule, replace(gathered, route=Route.PLAIN), group, lr)
    for table, values in zip(tables, rows):
        table.index_copy_(0, indices, values)


def _update_whole_tensors(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> None:
    batch = _local(batch) if rule.is_elementwise else batch
    if batch.params[0].dtype not in half.HALF:
        _run(rule, batch, group, lr)
    elif batch.has_aliases():  # the update works on copies, of which the last would win
        for row in zip(*batch.columns):
            _update_whole_tensors(rule, batch.with_columns(*([tensor] for tensor in row)), group, lr)
    else:
        for part in batch.with_small_tensors_joined() if rule.is_elementwise and batch.is_dense else [batch]:
            for block in part.blocks(rule.is_elementwise, _HALF_BLOCKS):
                _update_in_float32(rule, block, group, lr)


def _update_in_float32(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> None:
    rows, first = list(batch.rows()), batch.params[0]
    is_a_large_matrix = batch.is_dense and first.ndim > 1 and first.numel() > block_size(first)  # which stands alone
    if rule.widens_large_matrices and is_a_large_matrix and batch.grads[0].dtype == first.dtype:
        _run_plain(rule, batch, group, lr)
        return
    weights, grads, moments = map(list, zip(*(half.widen(*row) for row in rows)))
    columns = {name: [own[name] for own in moments] for name in moments[0]}
    _run(rule, replace(batch, params=weights, grads=grads, moments=columns), group, lr)
    for (param, _, state), weight, own in zip(rows, weights, moments):
        half.narrow(param, state, weight, own, half.noise_for(batch.count))


def _run(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> None:
    def run_fused(batch: Batch, group: Group, lr: Scalar) -> None:
        cast(Callable[[], None], rule.fused(batch, group, lr))()

    # Over several passes, a tied weight would not have had its first update before its second.
    may_fuse = batch.is_dense and (rule.fuses_in_one_pass(group) or not batch.has_aliases())
    call = rule.fused(batch, group, lr) if may_fuse else None
    if call and _is_trusted(torch, run_fused, _run_plain, rule, batch, group, lr):
        call()
    else:
        _run_plain(rule, batch, group, lr)


def _run_plain(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> None:
    constants = rule.constants(group, batch, lr)
    if rule.formula and batch.is_dense and not batch.has_aliases():
        blocks = batch.blocks(rule.is_elementwise, shrink=2 if batch.route is Route.CPU else 1)  # room for temporaries
        run_plain(rule.formula, map(Batch.by_name, blocks), constants)
        return
    for param, grad, moments in batch.rows():
        is_gathered = shards.has_a_single_shard(param)
        row = [param, grad.to(param.dtype, copy=is_gathered), *moments.values()]
        with shards.gathered(row) if is_gathered else nullcontext(row) as whole:
            tensors = dict(zip(["weight", "grad", *moments], whole))
            if rule.formula:
                run_plain(rule.formula, [{name: [tensor] for name, tensor in tensors.items()}], constants)
            elif rule.update:
                rule.update(**tensors, **constants)


_RATE, _DECAY = 0.125, 0.5  # a usual decay is too small to show in one step
_SWITCHING_NUMBERS = ("weight_decay", "clip_value", "clip_norm")  # whether each is set changes the kernel
_verdicts: dict[tuple[Any, ...], bool] = {}


def _is_trusted(
    maker: object,
    kernel: Callable[..., Any],
    plain: Callable[..., None],
    rule: UpdateRule,
    batch: Batch,
    group: Group,
    lr: Scalar,
) -> bool:
    first = batch.params[0]
    flags = [name for name, value in group.items() if value is True or (value and name in _SWITCHING_NUMBERS)]
    key = (maker, rule.formula, first.device, first.dtype, isinstance(lr, Tensor), *batch.moments, *flags)
    if key not in _verdicts:
        rate = torch.full_like(lr, _RATE) if isinstance(lr, Tensor) else _RATE
        group = {**group, "weight_decay": _DECAY if group["weight_decay"] else 0.0}
        got, expected = _small_batch(rule, batch), _small_batch(rule, batch)
        plain(rule, expected, group, rate)
        try:
            kernel(got, group, rate)
        except (AttributeError, NotImplementedError, RuntimeError, TypeError):  # it is gone, or takes other arguments
            if group.get(keys.COMPILED) and maker is not torch:
                raise
        pairs = [(ours.cpu(), theirs.cpu()) for (ours,), (theirs,) in zip(got.columns, expected.columns)]
        limit = 0.02 if first.dtype in half.HALF else 1e-4
        _verdicts[key] = all(torch.allclose(*pair, rtol=limit, atol=limit, equal_nan=True) for pair in pairs)
    return _verdicts[key]


def _small_batch(rule: UpdateRule, like: Batch) -> Batch:
    """Make a small batch for the trial. Its moments lie between 0 and 1, so that no variance is negative."""
    ranges = [(-1, 2), (0.9, -0.7), *[(0.3, 0.6)] * len(like.moments)]
    columns = []
    for (name, column), ends in zip(like.by_name().items(), ranges):
        shape = rule.moment_shape(name, (5, 8))
        columns.append([torch.linspace(*ends, math.prod(shape), device="cpu").view(shape).to(column[0])])
    return replace(like.with_columns(*columns), count=3, is_first=False)
