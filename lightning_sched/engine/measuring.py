"""Measures an update: its tokens and samples as the user gives them, its time, and their sums over the ranks."""

import time
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sched.config.errors import ConfigError, shown
from lightning_sched.config.readers import read_count

_LARGEST_COUNT = 10**15  # of one update, so that a sum over the ranks fits 64 bits


def read_amount(value: Any) -> int:
    """A count of tokens or samples. Reading a tensor waits for its device."""
    if isinstance(value, Tensor) and value.is_floating_point() and value.element_size() < 4:
        raise ConfigError(f"is a tensor of {value.dtype}, which has rounded the count; sum with dtype=torch.int64")
    if getattr(value, "shape", None) in ((), (1,)):
        value = value.item()
    amount: int = value if type(value) is int and value >= 0 else _read_other(value)
    if amount > _LARGEST_COUNT:
        raise ConfigError(f"{amount} is too large; the limit is 10^15 for one update")
    return amount


def _read_other(value: Any) -> int:
    if not isinstance(value, Real):
        raise ConfigError(f"expected one whole number, got {shown(value)}")
    return int(read_count(value))


class Stopwatch:
    """Measures the time that has not been counted yet, in whole milliseconds. Rounding errors do not add up."""

    def __init__(self, uncounted: int = 0, read_seconds: Callable[[], float] | None = None) -> None:
        self._read_seconds = read_seconds
        self._counted = self._read() - uncounted

    def __reduce__(self) -> tuple[Any, ...]:
        return Stopwatch, (self.uncounted(),)  # a reading means nothing in another process

    def uncounted(self) -> int:
        return self._read() - self._counted

    def take(self) -> int:
        lap = self.uncounted()
        self._counted += lap
        return lap

    def _read(self) -> int:
        return round(1000 * (self._read_seconds or time.monotonic)())


def sum_over_ranks(numbers: Sequence[int], group: "dist.ProcessGroup | None" = None) -> list[int]:
    """Sum the amounts in one collective. It runs on the CPU, so that no rank waits for its accelerator."""
    total = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    dist.all_reduce(total, group=_on_the_cpu(group or dist.group.WORLD))
    return total.tolist()


def from_first_rank(value: Any, group: "dist.ProcessGroup | None" = None) -> Any:
    values, on_the_cpu = [value], _on_the_cpu(group or dist.group.WORLD)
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
