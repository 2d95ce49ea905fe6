"""Muon. Burn's differs from torch's in its dampening, its decay and the precision of its iteration."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import printable
from lightning_sched.optim import keys
from lightning_sched.optim.batch import Batch, Group, UpdateRule

# Such a CPU has no bfloat16 product. Rounding float32 products gives its numbers several times faster.
_CPU_LACKS_BFLOAT16 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "NO AVX")


def refuse_non_matrices(group: Group) -> None:
    names = group.get(keys.PARAMETER_NAMES) or ["a parameter"] * len(group["params"])
    for name, param in zip(names, group["params"]):
        if param.ndim != 2 or param.is_complex():
            raise ConfigError(
                f"Muon takes real matrices only, and {printable(name)} has the shape {list(param.shape)}; "
                "use AdamWConfig().init(module, groups=[ParamGroup(min_ndim=2, max_ndim=2, optimizer=MuonConfig())])"
            )


def _muon(batch: Batch, group: Group, lr: float) -> None:
    batch.count_update()
    momentum, dampening = group["momentum"], 0.0 if batch.is_first else group["dampening"]
    device = batch.params[0].device.type
    # In manual optimization the step runs within the Trainer's autocast.
    with torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext():
        for param, grad, buffer in zip(batch.params, batch.grads, batch.moments["momentum_buffer"]):
            buffer.mul_(momentum).add_(grad, alpha=1 - dampening)
            direction = grad.add(buffer, alpha=momentum) if group["nesterov"] else buffer.clone()
            rows, columns = param.shape
            if group["adjust_lr_fn"] == "Original":
                adjustment = math.sqrt(max(1, rows / max(columns, 1)))
            else:
                adjustment = 0.2 * math.sqrt(max(rows, columns))
            if group["weight_decay"]:
                param.mul_(1 - lr * group["weight_decay"])
            param.add_(_whole_matrix(direction, group), alpha=-lr * adjustment)


def _whole_matrix(matrix: Any, group: Group) -> Any:
    """The iteration mixes all rows, so a sharded matrix is gathered for it."""
    if not hasattr(matrix, "full_tensor"):
        return _orthogonalized(matrix, group)
    from torch.distributed.tensor import distribute_tensor

    whole = _orthogonalized(matrix.full_tensor(), group)
    return distribute_tensor(whole, matrix.device_mesh, matrix.placements, src_data_rank=None)


def _orthogonalized(matrix: Tensor, group: Group) -> Tensor:
    """Overwrites `matrix`, so that the iteration needs only one more of its size."""
    in_bfloat16 = group["ns_dtype"] == "bfloat16"
    is_emulated = in_bfloat16 and matrix.is_cpu and _CPU_LACKS_BFLOAT16

    def rounded(tensor: Tensor) -> Tensor:
        return tensor.copy_(tensor.bfloat16()) if is_emulated else tensor

    x = rounded(matrix.div_(matrix.norm().clamp(min=group["eps"])))
    x = x.bfloat16() if in_bfloat16 and not is_emulated else x
    is_tall = x.shape[0] > x.shape[1]
    x = x.T if is_tall else x
    spare, (a, b, c) = torch.empty_like(x), group["ns_coefficients"]
    for _ in range(group["ns_steps"]):
        gram = rounded(x @ x.T)
        gram = rounded(torch.addmm(gram, gram, gram, beta=b, alpha=c))
        x, spare = rounded(torch.addmm(x, gram, x, beta=a, out=spare)), x
    return matrix.copy_(x.T if is_tall else x)


MUON = UpdateRule(lambda group: ["momentum_buffer"], _muon, elementwise=False)
