"""Checks a group's tensors, makes their moments, and sorts them into batches by the route that is right for them.

The kernels walk raw memory and check nothing, so nothing that disagrees may reach them.
"""

from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.optim import keys
from lightning_sched.optim.keys import COMPENSATION
from lightning_sched.optim.step.batch import Batch, Group, Route
from lightning_sched.optim.step.half import HALF, NARROW
from lightning_sched.optim.step.rule import UpdateRule
from lightning_sched.optim.step.shards import is_sharded, local, summed_for

_State = MutableMapping[Tensor, dict[str, Any]]
Memo = dict[tuple[Any, ...], Any]

_ORDINARY = {Tensor, Parameter}
_WITH_FUSED_KERNELS = ("cuda", "mps", "xpu")
_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_SHAPE, _DTYPE, _LAYOUT, _DEVICE, _GRAD = map(attrgetter, ("shape", "dtype", "layout", "device", "grad"))

_IS_BEFORE_2_5 = torch.__version__ < "2.5"


class CheckedGroup:
    """A group whose tensors can all be updated. Constructing it raises otherwise, and writes nothing."""

    def __init__(
        self, rule: UpdateRule, group: Group, state: _State, states_by_id: Mapping[int, Any], memo: Memo
    ) -> None:
        """`states_by_id` is `state` without a tensor's slow hash. `memo` is kept from this group's last step."""
        self._rule, self._group, self._state, self._states_by_id = rule, group, state, states_by_id
        grads = list(map(_GRAD, group["params"]))
        self.params = [param for param, grad in zip(group["params"], grads) if grad is not None]
        self._grads = [grad for grad in grads if grad is not None]
        self._steps: list[Tensor] = []
        self._usual = self._as_one_batch(memo) if self.params else None
        for param in [] if self._usual else self.params:
            self._check_kind(param)
            self._check_shapes(param)

    def count_and_sort(self) -> list[Batch]:
        if self._usual:
            torch._foreach_add_(self._steps, _ONE, alpha=1)  # several times faster than with a Python number
            return [self._usual]
        batches: dict[tuple[Any, ...], Batch] = {}
        for param in self.params:
            is_first, count, moments = self.prepare_state(param)
            row = [_real(tensor) for tensor in (param, self._gradient(param), *moments.values())]
            if self._rule.is_elementwise:
                route = _route(list(map(local, row)))
            else:
                route = _route([tensor for tensor in row if tensor.shape == row[0].shape])
            key = (route, count, is_first, param.device, param.dtype, is_sharded(param), *moments)
            batch = batches.setdefault(key, Batch(route, count, is_first, [], [], {name: [] for name in moments}))
            for column, tensor in zip(batch.columns, row):
                column.append(tensor)
        return list(batches.values())

    def _as_one_batch(self, memo: Memo) -> Batch | None:
        """Return the group as one batch, or `None` if any tensor needs special care. This is the fast case."""
        params, grads, first = self.params, self._grads, self.params[0]
        if not self._rule.formula or first.is_complex() or grads[0].is_sparse:
            return None
        names, states = list(self._moment_shapes(first)), list(map(self._states_by_id.get, map(id, params)))
        try:
            steps, *moments = (list(map(itemgetter(name), states)) for name in ("step", *names))  # type: ignore[arg-type]
        except (KeyError, TypeError):
            return None
        tensors, key = [*chain(params, grads, steps, *moments)], (len(params), *names)
        if key not in memo or not memo[key].check(*tensors):
            memo.clear()
            if not self._are_alike(steps, dict(zip(names, moments))):
                return None
            with suppress(AttributeError, TypeError):  # torch's private way to compare all that `_are_alike` has read
                memo[key] = torch._C._dynamo.guards.TensorGuards(
                    *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
                )
        has_stale_state = COMPENSATION not in names and COMPENSATION in chain(*states)  # type: ignore[arg-type]
        if has_stale_state or len(counts := set(map(Tensor.item, steps))) > 1:
            return None
        self._steps = steps
        return Batch(_route([first, grads[0]]), int(counts.pop()) + 1, False, params, grads, dict(zip(names, moments)))

    def _are_alike(self, steps: list[Tensor], moments: Mapping[str, list[Tensor]]) -> bool:
        params, grads, first = self.params, self._grads, self.params[0]
        tensors, shapes = [*chain(params, grads, *moments.values())], list(map(_SHAPE, params))
        dtypes = [first.dtype, first.dtype, *(self._dtype_of(name, first) for name in moments)]
        return (
            set(map(type, chain(tensors, steps))) <= _ORDINARY
            and set(map(_LAYOUT, grads)) == {torch.strided}
            and all(
                set(map(_DTYPE, each)) == {dtype} for each, dtype in zip([params, grads, *moments.values()], dtypes)
            )
            and len(set(map(_DEVICE, tensors))) == 1
            and all(map(Tensor.is_contiguous, tensors))
            and not any(map(Tensor.is_neg, tensors))
            and all(list(map(_SHAPE, column)) == shapes for column in (grads, *moments.values()))
            and all(map(attrgetter("is_cpu"), steps))
        )

    def _check_kind(self, param: Tensor) -> None:
        if param.dtype == torch.complex32:
            raise ConfigError(f"{self._name_of(param)} is complex32, whose moments would underflow; use complex64")
        if param.is_conj() or param.is_neg():
            raise ConfigError(
                f"{self._name_of(param)} is a conjugated or negated view, which cannot be updated in place; make the "
                "parameter from a clone() of it"
            )

    def _check_shapes(self, param: Any) -> None:
        own = self._state.get(param, {})
        shapes = {name: shape for name, shape in self._moment_shapes(param).items() if name != COMPENSATION}
        found = {"gradient": (param.grad, param.shape)} | {name: (own.get(name), shapes[name]) for name in shapes}
        has_changed_its_rank = own and self._rule.reduced_moments and shapes.keys().isdisjoint(own)
        if has_changed_its_rank:
            names = [name for ndim in (1, 2) for name in self._rule.moments(self._group, ndim)]
            found |= {name: (own.get(name), None) for name in names}
        for name, (tensor, shape) in found.items():
            if tensor is not None and tensor.shape != shape:
                raise ConfigError(
                    f"{self._name_of(param)} has the shape {list(param.shape)}, and its {name} {list(tensor.shape)}. "
                    "After resizing a parameter, build a new optimizer, or drop its gradient and its optimizer.state"
                )

    def _moment_shapes(self, param: Tensor) -> dict[str, tuple[int, ...]]:
        rule = self._rule
        shape = param.shape if rule.is_elementwise else _real(param).shape
        shapes = {name: rule.moment_shape(name, shape) for name in rule.moments(self._group, len(shape))}
        is_compensated = param.dtype in HALF and self._group.get(keys.COMPENSATED, True)
        return shapes | {COMPENSATION: tuple(shape)} if is_compensated else shapes

    def prepare_state(self, param: Tensor) -> tuple[bool, int, Mapping[str, Tensor]]:
        """Count the update. Return whether the moments are new, the count, and the moments."""
        own, shapes = self._state[param], self._moment_shapes(param)
        is_first = any(name not in own and name != COMPENSATION for name in shapes)
        if COMPENSATION not in shapes:
            own.pop(COMPENSATION, None)
        for name, shape in shapes.items():
            dtype, moment = self._dtype_of(name, param), own.get(name)
            if moment is None or moment.shape != shape:  # only a compensation gets here with an old shape
                is_alike = shape == param.shape and name not in self._rule.reduced_moments
                own[name] = torch.zeros_like(param, dtype=dtype) if is_alike else param.new_zeros(shape, dtype=dtype)
            elif moment.dtype != dtype or moment.device != param.device:  # the model has been cast or moved
                own[name] = moment.to(param.device, dtype)
        step = own.get("step", 0)
        if type(step) is not Tensor or not step.is_cpu:
            step = own["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
        return is_first, int(step.add_(_ONE)), {name: own[name] for name in shapes}

    def _dtype_of(self, moment: str, param: Tensor) -> torch.dtype:
        if param.dtype in HALF:
            return NARROW if moment == COMPENSATION or moment in self._rule.narrow_moments else torch.float32
        return param.dtype if self._rule.is_elementwise else param.dtype.to_real()

    def _gradient(self, param: Any) -> Any:
        grad = param.grad
        if type(grad) is not Tensor and is_sharded(grad):
            return summed_for(param, grad)
        if grad.layout is torch.strided:
            return grad.resolve_neg()
        grad = grad.float() if grad.dtype in HALF else grad  # the entries of a repeated index are yet to be summed
        has_rows = grad.is_sparse and grad.sparse_dim() == 1 and not grad.is_complex()
        return grad if has_rows and self._rule.leaves_other_rows(self._group) else grad.to_dense()

    def _name_of(self, param: Tensor) -> str:
        index = next(index for index, each in enumerate(self._group["params"]) if each is param)
        names = keys.stored_names(self._group)
        return printable(names[index]) if index < len(names) else f"parameter {index} of its group"


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _route(row: list[Tensor]) -> Route:
    """`row` holds a tensor, its gradient and its moments. A dense route needs them laid out alike, with no gaps."""
    param, grad = row[:2]
    if grad.is_sparse:
        return Route.ROWS
    if type(param) not in _ORDINARY or grad.dtype is not param.dtype or grad.device != param.device:
        return Route.PLAIN
    if not all(map(Tensor.is_contiguous, row)):
        layout = torch.channels_last_3d if param.ndim == 5 else torch.channels_last
        if not all(tensor.is_contiguous(memory_format=layout) for tensor in row):
            return Route.PLAIN
    return Route.CPU if param.is_cpu else Route.ACCELERATOR if param.device.type in _WITH_FUSED_KERNELS else Route.PLAIN


def increment_versions(tensors: Sequence[Tensor]) -> None:
    if _IS_BEFORE_2_5:
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)
    else:
        torch.autograd.graph.increment_version(tensors)
