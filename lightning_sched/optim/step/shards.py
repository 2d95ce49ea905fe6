"""torch's `DTensor`s, of which each rank holds a shard. Their class is slow to import, so their methods tell them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a sharded tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def summed_for(model: Any, sums: Any) -> Any:
    """Finish sums that each rank has taken over its own shard. torch 2.4 would go on with the partial ones."""
    return sums.redistribute(placements=model.placements) if is_sharded(model) else sums


def sharded_like(model: Any, whole: Tensor) -> Tensor:
    """Shard `whole` in the way that another tensor is sharded. It must be the same on all ranks."""
    from torch.distributed._tensor import DTensor, Replicate  # type: ignore[attr-defined]

    everywhere = DTensor.from_local(whole, model.device_mesh, [Replicate()] * len(model.placements), run_check=False)
    return everywhere.redistribute(placements=model.placements)


def has_a_single_shard(tensor: Any) -> bool:
    """Whether the sharded axis has size 1, as in a ViT's class token.

    torch refuses to update such a tensor in place.
    """
    return is_sharded(tensor) and any(each.is_shard() and tensor.shape[each.dim] == 1 for each in tensor.placements)


@contextmanager
def gathered(tensors: Sequence[Any]) -> Iterator[list[Tensor]]:
    """Work on whole copies of sharded tensors. Afterwards each rank keeps its own part."""
    copies = [tensor.full_tensor() for tensor in tensors]
    yield copies
    for tensor, whole in zip(tensors, copies):
        local(tensor).copy_(local(sharded_like(tensor, whole)))
