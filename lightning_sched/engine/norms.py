"""Norms over all ranks, and the diagnostics that are made of them. Each costs one collective and one read."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_sched import integrations
from lightning_sched.engine.ranks import Ranks
from lightning_sched.optim.step.batch import in_memory_order
from lightning_sched.optim.step.rule import partial_norms

_SAMPLE = 2**15  # the most weights of one tensor whose change is measured

Parts = list[tuple[Tensor, float]]  # this rank's numbers, each with the share by which their squares count


class Norms:
    """Sums of squares, of which the sum over the ranks is the whole model's. Copies count once between them."""

    def __init__(self, optimizer: Optimizer, ranks: Ranks, module: Module | None) -> None:
        params = [each for group in optimizer.param_groups for each in group["params"]]
        dtype = torch.float64 if params[0].dtype == torch.float64 else torch.float32
        self.ranks, self.zero = ranks, torch.zeros((), dtype=dtype, device=params[0].device)
        if ranks.size > 1:
            integrations.learn_sharding(params, module)

    def parts(self, tensors: Sequence[Any], params: Sequence[Tensor]) -> Parts:
        """Each of the `tensors` is a parameter, or its gradient."""
        size = self.ranks.size
        if size == 1 and all(type(each) is Tensor and not each.is_sparse for each in tensors):
            return [(each, 1.0) for each in tensors]
        parts = map(integrations.shard_of, tensors, params)
        return [(part.coalesce().values() if part.is_sparse else part, shards / size) for part, shards in parts]

    def of(self, parts: Parts) -> Tensor:
        alike: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for part, share in parts:
            alike[part.is_cpu or part.device, part.dtype, share, part.numel() > _SAMPLE].append(part)
        total = self.zero
        for (place, dtype, share, is_large), tensors in alike.items():
            if is_large and place is True and dtype.is_floating_point:
                lengths = torch.cat([part for each in tensors for part in partial_norms(each)])
            else:  # float16's range ends at 65,504, and bfloat16 has three digits
                wider: Any = {"dtype": torch.float32} if dtype.itemsize == 2 else {}
                lengths = torch.stack(torch._foreach_norm(tensors, 2, **wider))
            total = total + lengths.to(total).square().sum() * share
        return total

    def of_gradients(self, params: Sequence[Tensor]) -> Tensor:
        pairs = [(grad, each) for each in params if (grad := each.grad) is not None]
        return self.of(self.parts(*zip(*pairs))) if pairs else self.zero


class Diagnosis:
    """One update of one optimizer. Construct it when the gradients are there, and `finish` it after the step."""

    def __init__(self, groups: Sequence[Sequence[Tensor]], norms: Norms, scale: Any) -> None:
        """The gradients are still `scale` times too large."""
        self._groups, self._norms = groups, norms
        self._samples, self._sums = [], []
        for params in groups:
            weights = norms.parts(params, params)
            size = norms.zero + sum(part.numel() * share for part, share in weights)
            self._samples.append([_sample(part).clone() for part, _ in weights])
            self._sums.append([(norms.of_gradients(params) / scale**2).reshape(()), norms.of(weights), size])

    @torch.no_grad()
    def finish(self, names: Sequence[str]) -> dict[str, float]:
        norms, metrics = self._norms, dict[str, float]()
        for params, samples, sums in zip(self._groups, self._samples, self._sums):
            pairs = zip(norms.parts(params, params), samples)
            changes = [(_sample(new) - old, share * new.numel() / max(len(old), 1)) for (new, share), old in pairs]
            sums.append(norms.of(changes))
        totals = norms.ranks.sum_on_device(torch.stack([torch.stack(each) for each in self._sums])).tolist()
        for name, (gradients, weights, size, change) in zip(names, totals):
            if size:
                metrics |= {f"grad_norm/{name}": gradients**0.5, f"weight_rms/{name}": (weights / size) ** 0.5}
            if weights:  # an adapter may start at 0
                metrics[f"update_ratio/{name}"] = (change / weights) ** 0.5
        return metrics


def _sample(tensor: Tensor) -> Tensor:
    """The stride shares no factor with the tensor's size, so it visits all columns."""
    size = tensor.numel()
    stride = next(each for each in range(size // _SAMPLE + 1, size + 2) if math.gcd(each, size) == 1)
    return in_memory_order(tensor)[::stride].to(torch.promote_types(tensor.dtype, torch.float32))
