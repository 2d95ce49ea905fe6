"""Parameters that `FSDPStrategy` or DeepSpeed has flattened and cut up, so that each rank holds a piece of a vector."""

import gc
import sys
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


def parts_of(joined: Any) -> list[tuple[str, int]]:
    """Each parameter in a vector that FSDP has joined: its name within the wrapped module, and its dimensions."""
    return [(name, len(shape)) for name, shape in zip(joined._fqns, joined._shapes)]


def is_held_by_fsdp(tensors: Sequence[Tensor]) -> bool:
    return any(hasattr(tensor, "_fsdp_flattened") for tensor in tensors)


def has_flat_shards(tensors: Sequence[Tensor]) -> bool:
    return any(shape != tuple(tensor.shape) for tensor, shape in zip(tensors, real_shapes(tensors)))


def is_deepspeeds(optimizer: object) -> bool:
    """Whether it is one of the wrappers that DeepSpeed puts around an optimizer, for ZeRO or for 16-bit weights."""
    module = sys.modules.get("deepspeed.runtime.base_optimizer")
    return module is not None and issubclass(type(optimizer), module.DeepSpeedOptimizer)


def deepspeeds_wrapper(optimizer: object) -> Any:
    """Return the wrapper that the optimizer is or lies within, or `None`.

    An optimizer does not know its wrapper, so memory is searched for it.
    """
    if is_deepspeeds(optimizer):
        return optimizer
    wrappers = filter(is_deepspeeds, gc.get_objects() if "deepspeed" in sys.modules else [])
    return next((each for each in wrappers if vars(each).get("optimizer") is optimizer), None)


def _fsdp_shapes() -> dict[int, Sequence[int]]:
    """Search memory for FSDP's joined vectors. Only they know the shapes, and no parameter or module refers to them."""
    joined: list[Any] = [each for each in gc.get_objects() if type(each) is Parameter and hasattr(each, "_shapes")]
    return {id(param): shape for each in joined for param, shape in zip(each._params or (), each._shapes)}
