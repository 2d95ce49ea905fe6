"""`Ranks`: all that the engine knows of a run's other processes."""

import hashlib
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

_SECONDS_OF_LAG = 60


class Ranks:
    """A run in one process. Every rank must call the methods of a subclass, and in the same order."""

    _group: "dist.ProcessGroup | None" = None
    is_first = True
    size = 1
    replicas = 1  # the ranks that see different batches. Under tensor parallelism, several see each

    def sum(self, numbers: Sequence[Any]) -> list[Any]:
        """Sum each number over the ranks. Whole numbers stay exact."""
        return list(numbers)

    def sum_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over the ranks, without waiting for its device."""
        return tensor

    def broadcast(self, value: Any) -> Any:
        """Return the first rank's value."""
        return value

    def mean(self, value: Any) -> float | None:
        """The mean over the ranks that have a value."""
        total, count = self.sum([0.0, 0.0] if value is None else [float(value), 1.0])
        return total / count if count else None

    def agree(self, value: object) -> bool:
        return not self.sum([float(self.broadcast(value) != value)])[0]

    def sign(self, deed: object) -> None:
        """Note that this rank has done something. It does not wait, and other ranks need not call it."""
        if self._store and self._store.add(f"{_digest(deed)}/{dist.get_rank()}", 1) == 1:  # each rank counts once
            self._store.add(_digest(deed), 1)

    def have_all_signed(self, deed: object) -> bool:
        """Gradients keep most ranks in step. One that lags anyway is given some time."""
        deadline = time.monotonic() + _SECONDS_OF_LAG
        with suppress(dist.DistError):  # the first rank has finished its run, and closed the store
            while self._store and self._store.add(_digest(deed), 0) < self.size:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.01)
        return True

    @property
    def _store(self) -> Any:
        return _store_of(self._group or dist.group.WORLD) if self.size > 1 and dist.is_initialized() else None


class GroupRanks(Ranks):
    """The ranks of a torch process group. They talk on the CPU, so that none waits for its accelerator."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self._group, self.is_first = group, dist.get_rank(group) == 0
        self.size = self.replicas = dist.get_world_size(group)

    def sum(self, numbers: Sequence[Any]) -> list[Any]:
        dtype = torch.float64 if isinstance(numbers[0], float) else torch.int64
        total = torch.tensor(numbers, dtype=dtype, device="cpu")
        _on_the_cpu(self._group or dist.group.WORLD).allreduce([total]).wait()
        return total.tolist()

    def sum_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        group = self._group or dist.group.WORLD
        (_on_the_cpu(group) if tensor.is_cpu else cast(Any, group)).allreduce([tensor := tensor.clone()]).wait()
        return tensor

    def broadcast(self, value: Any) -> Any:
        data = pickle.dumps(value) if self.is_first else b""
        (size,) = self.sum([len(data)])
        return pickle.loads(bytes(self.sum(list(data.ljust(size, b"\0")))))

    def post(self, topic: object, value: object) -> tuple[str, str]:
        """Leave a value for `posts_agree`. Neither waits, so it does no harm if other ranks call neither."""
        store = self._store
        turn = store.add(f"{_digest(topic)}/{dist.get_rank()}", 1)
        keys = f"{_digest(topic)}/turn {turn}/{_digest(value)}", f"{_digest(topic)}/turn {turn}"
        for key in keys:
            store.add(key, 1)
        return keys

    def posts_agree(self, keys: tuple[str, str]) -> bool:
        """Whether all that have posted so far have posted the same."""
        posts, alike = (self._store.add(key, 0) for key in reversed(keys))
        return bool(alike >= posts)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()


def _store_of(group: Any) -> Any:
    store = dist.distributed_c10d._get_process_group_store(group)
    return dist.PrefixStore("lightning_sched", store)  # type: ignore[attr-defined]


_cpu_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _on_the_cpu(group: Any) -> Any:
    """A gloo group of the same ranks. `new_group` would hang if they are in different numbers of other groups."""
    if "gloo" in dist.get_backend(group):
        return group
    if group not in _cpu_groups:
        options = getattr(group._get_backend(group._device_types[0]), "options", None)
        timeout = getattr(options, "_timeout", dist.default_pg_timeout)
        _cpu_groups[group] = dist.ProcessGroupGloo(_store_of(group), group.rank(), group.size(), timeout)
    return _cpu_groups[group]
