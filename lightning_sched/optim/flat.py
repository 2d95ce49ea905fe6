"""Parameters that `FSDPStrategy` or DeepSpeed has flattened and cut up, so that each rank holds a piece of a vector."""

import gc
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter


def real_shapes(tensors: Sequence[Any]) -> list[tuple[int, ...] | None]:
    """Return the shapes as the module defined them.

    A vector that FSDP has joined from several parameters gives `None`.
    """
    of_fsdp = _fsdp_shapes() if is_held_by_fsdp(tensors) else {}
    return [
        None if hasattr(each, "_is_flat_param") else tuple(of_fsdp.get(id(each), getattr(each, "ds_shape", each.shape)))
        for each in tensors
    ]


def is_held_by_fsdp(tensors: Sequence[Tensor]) -> bool:
    return any(hasattr(tensor, "_fsdp_flattened") for tensor in tensors)


def has_flat_shards(tensors: Sequence[Tensor]) -> bool:
    return any(shape != tuple(tensor.shape) for tensor, shape in zip(tensors, real_shapes(tensors)))


def _fsdp_shapes() -> dict[int, Sequence[int]]:
    """Search memory for FSDP's joined vectors. Only they know the shapes, and no parameter or module refers to them."""
    joined: list[Any] = [each for each in gc.get_objects() if type(each) is Parameter and hasattr(each, "_shapes")]
    return {id(param): shape for each in joined for param, shape in zip(each._params or (), each._shapes)}
