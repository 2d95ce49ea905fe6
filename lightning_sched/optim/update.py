"""One group's update: clip, sort the tensors by the path that is right for them, and run the rule."""

from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from lightning_sched.optim.batch import CPU_BLOCK, CUDA_BLOCK, Batch, Group, Path, UpdateRule, runs

State = MutableMapping[Tensor, dict[str, Any]]

_HALF = (torch.float16, torch.bfloat16)
_ORDINARY = (Tensor, Parameter)


def update_group(rule: UpdateRule, group: Group, lr: float, state: State) -> None:
    params = [param for param in group["params"] if param.grad is not None]
    if not params:
        return
    clips = group["clip_value"] is not None or group["clip_norm"] is not None
    widens = params[0].dtype in _HALF and not (rule.half_on_cuda and params[0].is_cuda)
    names = rule.moments(group)
    # Both make copies, so they go a few tensors at a time.
    limit = CUDA_BLOCK if params[0].is_cuda else CPU_BLOCK
    for start, stop in runs(params, limit) if clips or widens else [(0, len(params))]:
        some, grads = params[start:stop], _dense_grads(params[start:stop])
        if clips:
            grads = [_clipped(grad, group) for grad in grads]
        for batch in _ordinary_batch(names, some, grads, state) or _sorted_batches(rule, names, some, grads, state):
            if batch.params[0].dtype in _HALF and not (rule.half_on_cuda and batch.path is Path.CUDA):
                _update_in_float32(rule, batch, group, lr)
            else:
                rule.update(batch, group, lr)


def _dense_grads(params: list[Any]) -> list[Tensor]:
    grads = [param.grad for param in params]
    for index, grad in enumerate(grads):
        if type(grad) is not Tensor and hasattr(grad, "placements"):
            grads[index] = grad.redistribute(placements=params[index].placements)  # it may be a partial sum
        elif grad.layout is not torch.strided:
            grads[index] = grad.to_dense()
    return grads


def _clipped(grad: Tensor, group: Group) -> Tensor:
    """Never in place: the gradient is the user's."""
    if grad.is_complex():
        return torch.view_as_complex(_clipped(torch.view_as_real(grad.resolve_conj()), group))
    if group["clip_value"] is not None:
        return grad.clamp(-group["clip_value"], group["clip_value"])
    norm = torch.linalg.vector_norm(grad, dtype=torch.promote_types(grad.dtype, torch.float32))
    if hasattr(norm, "full_tensor"):
        norm = norm.full_tensor()  # over all shards
    if grad.is_cpu:  # where reading a value costs nothing, and can save the copy
        size = norm.item()
        return grad if size <= group["clip_norm"] else grad * (group["clip_norm"] / size)
    return grad * (group["clip_norm"] / norm).clamp(max=1)  # type: ignore[no-any-return]


def _ordinary_batch(names: Sequence[str], params: list[Tensor], grads: list[Tensor], state: State) -> list[Batch]:
    """The usual case, checked a column at a time because that is faster: one batch, or none if anything is special."""
    states = list(map(state.__getitem__, params))
    try:
        steps, *moments = (list(map(itemgetter(name), states)) for name in ("step", *names))
    except KeyError:
        return []
    is_ordinary = (
        set(map(type, chain(params, steps))).issubset(_ORDINARY)
        and len(set(map(attrgetter("dtype"), chain(params, grads)))) == len(set(map(Tensor.get_device, params))) == 1
        and all(map(attrgetter("is_cpu"), steps))
        and all(map(Tensor.is_contiguous, chain(params, grads, *moments)))
        and not params[0].is_complex()
    )
    path = _path([params[0], grads[0]])
    return [Batch(path, False, params, grads, steps, dict(zip(names, moments)))] if is_ordinary else []


def _sorted_batches(
    rule: UpdateRule, names: Sequence[str], params: list[Tensor], grads: list[Tensor], state: State
) -> Iterable[Batch]:
    rows: dict[tuple[Any, ...], list[list[Tensor]]] = {}
    for param, grad in zip(params, grads):
        own = state[param]
        is_first = any(name not in own for name in names)
        own.update({name: torch.zeros_like(param) for name in names if name not in own})
        row, step = [param, grad, *(own[name] for name in names)], own.get("step", 0)
        if type(step) is not Tensor or not step.is_cpu:
            step = own["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
        dtype = param.dtype
        if rule.elementwise and (type(param) not in _ORDINARY or dtype.is_complex):
            row = [_local_and_real(tensor) for tensor in row]
        rows.setdefault((_path(row), is_first, param.device, dtype), []).append([step, *row])
    for (path, is_first, *_), batch in rows.items():
        steps, params, grads, *moments = map(list, zip(*batch))
        yield Batch(path, is_first, params, grads, steps, dict(zip(names, moments)))


def _local_and_real(tensor: Any) -> Any:
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _path(row: list[Tensor]) -> Path:
    """The fused kernels walk raw memory, so all of a row must be laid out alike, with no gaps."""
    param = row[0]
    if type(param) not in _ORDINARY or row[1].dtype is not param.dtype:
        return Path.PLAIN
    if not all(map(Tensor.is_contiguous, row)):
        layout = torch.channels_last_3d if param.ndim == 5 else torch.channels_last
        if not all(tensor.is_contiguous(memory_format=layout) for tensor in row):
            return Path.PLAIN
    return Path.CPU if param.is_cpu else Path.CUDA if param.is_cuda else Path.PLAIN


def _update_in_float32(rule: UpdateRule, batch: Batch, group: Group, lr: float) -> None:
    """16-bit tensors are rounded once, at the end. torch's fused SGD also gets them wrong on the CPU."""

    def widened(tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.float() for tensor in tensors]

    moments = {name: widened(tensors) for name, tensors in batch.moments.items()}
    wide = replace(batch, params=widened(batch.params), grads=widened(batch.grads), moments=moments)
    rule.update(wide, group, lr)
    for narrow, result in zip([batch.params, *batch.moments.values()], [wide.params, *moments.values()]):
        for tensor, value in zip(narrow, result):
            tensor.copy_(value)
