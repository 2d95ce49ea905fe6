"""Muon. Burn's differs from torch's in its dampening, its decay and the precision of its iteration."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.optim import keys
from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.rule import Constants, Scalar, UpdateRule, norm
from lightning_sched.optim.step.shards import is_sharded, sharded_like

# Such a CPU has no bfloat16 product. Rounding float32 products gives its numbers several times faster.
_CPU_LACKS_BFLOAT16 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "NO AVX")


def _refuse_non_matrices(group: Group) -> None:
    names = group.get(keys.PARAMETER_NAMES) or ["a parameter"] * len(group["params"])
    for name, param in zip(names, group["params"]):
        if param.ndim != 2 or param.is_complex():
            raise ConfigError(
                f"Muon takes real matrices only, and {printable(name)} has the shape {list(param.shape)}; "
                'use AdamWConfig().init(module, groups="muon"), which gives it the hidden matrices'
            )


def muon(
    weight: Tensor,
    grad: Tensor,
    lr: Scalar,
    *,
    momentum_buffer: Tensor,
    momentum: Scalar,
    dampening: Scalar,
    nesterov: bool,
    weight_decay: Scalar,
    adjust_lr_fn: str,
    **iteration: Any,
) -> None:
    momentum_buffer.mul_(momentum).add_((1 - dampening) * grad)
    direction = (momentum * momentum_buffer).add_(grad) if nesterov else momentum_buffer.clone()
    rows, columns = weight.shape
    adjustment = (
        max(1, rows / max(columns, 1)) ** 0.5 if adjust_lr_fn == "Original" else 0.2 * max(rows, columns) ** 0.5
    )
    weight.mul_(1 - lr * weight_decay).sub_(_whole_matrix(direction, iteration).mul_(lr * adjustment))


def _constants(group: Group, batch: Batch, lr: Scalar) -> Constants:
    numbers = {name: float(group[name]) for name in ("momentum", "weight_decay", "eps")}
    others = {name: group[name] for name in ("nesterov", "adjust_lr_fn", "ns_coefficients", "ns_steps", "ns_dtype")}
    return numbers | others | {"lr": lr, "dampening": 0.0 if batch.is_first else float(group["dampening"])}


def _whole_matrix(matrix: Any, iteration: Constants) -> Any:
    """The iteration mixes all rows, so a sharded matrix is gathered for it."""
    if not is_sharded(matrix):
        return _orthogonalized(matrix, **iteration)
    return sharded_like(matrix, _orthogonalized(matrix.full_tensor(), **iteration))


def _orthogonalized(matrix: Tensor, eps: Any, ns_coefficients: Sequence[float], ns_steps: int, ns_dtype: str) -> Tensor:
    """It overwrites `matrix`."""
    in_bfloat16 = ns_dtype == "bfloat16"
    is_emulated = in_bfloat16 and matrix.is_cpu and _CPU_LACKS_BFLOAT16

    def rounded(tensor: Tensor) -> Tensor:
        return tensor.copy_(tensor.bfloat16()) if is_emulated else tensor

    x = rounded(matrix.div_(norm(matrix).clamp(min=eps)))
    x = x.bfloat16() if in_bfloat16 and not is_emulated else x
    is_tall = x.shape[0] > x.shape[1]
    x = x.T if is_tall else x
    a, b, c = ns_coefficients
    for _ in range(ns_steps):
        gram = rounded(x @ x.T)
        gram = rounded(_plus_product(b, gram, c, gram))
        x = rounded(_plus_product(a, x, 1.0, gram))
    return matrix.copy_(x.T if is_tall else x)


def _plus_product(weight: float, matrix: Tensor, product_weight: float, gram: Tensor) -> Tensor:
    if matrix.device.type == "xla":  # where `addmm` with weights runs on the host
        return weight * matrix + product_weight * (gram @ matrix)
    return torch.addmm(matrix, gram, matrix, beta=weight, alpha=product_weight)


RULE = UpdateRule(
    lambda group, ndim: ["momentum_buffer"],
    _constants,
    update=muon,
    is_elementwise=False,
    check_group=_refuse_non_matrices,
)
