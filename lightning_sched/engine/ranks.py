"""`Ranks`: all that the engine knows of a run's other processes."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist


class Ranks:
    """A run in one process. Every rank must call the methods of a subclass, and in the same order."""

    is_first = True
    size = 1
    replicas = 1  # the ranks that see different batches. Under tensor parallelism, several see each

    def sum(self, numbers: Sequence[Any]) -> list[Any]:
        """Sum each number over the ranks. Whole numbers stay exact."""
        return list(numbers)

    def broadcast(self, value: Any) -> Any:
        """Return the first rank's value."""
        return value

    def mean(self, value: Any) -> float | None:
        """The mean over the ranks that have a value."""
        total, count = self.sum([0.0, 0.0] if value is None else [float(value), 1.0])
        return total / count if count else None

    def agree(self, value: object) -> bool:
        return not self.sum([float(self.broadcast(value) != value)])[0]


class GroupRanks(Ranks):
    """The ranks of a torch process group. They talk on the CPU, so that none waits for its accelerator."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self._group, self.is_first = group, dist.get_rank(group) == 0
        self.size = self.replicas = dist.get_world_size(group)

    def sum(self, numbers: Sequence[Any]) -> list[Any]:
        dtype = torch.float64 if isinstance(numbers[0], float) else torch.int64
        total = torch.tensor(numbers, dtype=dtype, device="cpu")
        dist.all_reduce(total, group=_on_the_cpu(self._group or dist.group.WORLD))
        return total.tolist()

    def broadcast(self, value: Any) -> Any:
        values, on_the_cpu = [value], _on_the_cpu(self._group or dist.group.WORLD)
        dist.broadcast_object_list(values, dist.get_global_rank(on_the_cpu, 0), on_the_cpu, torch.device("cpu"))
        return values[0]


_cpu_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _on_the_cpu(group: Any) -> Any:
    if "gloo" in dist.get_backend(group):
        return group
    if group not in _cpu_groups:
        ranks, is_a_part = dist.get_process_group_ranks(group), group is not dist.group.WORLD
        _cpu_groups[group] = dist.new_group(ranks, backend="gloo", use_local_synchronization=is_a_part)
    return _cpu_groups[group]
