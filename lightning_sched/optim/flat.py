"""Parameters that `FSDPStrategy` or DeepSpeed has flattened and cut up, so that each rank holds a piece of a vector."""

import gc
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter


def real_shapes(tensors: Sequence[Any]) -> list[tuple[int, ...] | None]:
    """As the module was written. `None` for a vector into which FSDP has joined several parameters."""
    of_fsdp = _fsdp_shapes() if any(hasattr(tensor, "_fsdp_flattened") for tensor in tensors) else {}
    return [
        None if hasattr(each, "_is_flat_param") else tuple(of_fsdp.get(id(each), getattr(each, "ds_shape", each.shape)))
        for each in tensors
    ]


def has_flat_shards(tensors: Sequence[Tensor]) -> bool:
    return any(shape != tuple(tensor.shape) for tensor, shape in zip(tensors, real_shapes(tensors)))


def _fsdp_shapes() -> dict[int, Sequence[int]]:
    """Only FSDP's joined vectors know them, and neither a parameter nor its module refers to those."""
    joined: list[Any] = [each for each in gc.get_objects() if type(each) is Parameter and hasattr(each, "_shapes")]
    return {id(param): shape for each in joined for param, shape in zip(each._params or (), each._shapes)}
