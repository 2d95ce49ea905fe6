"""Writes learning rates into an optimizer, and notices when something else has."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_RATE = itemgetter("lr")


class RateWriter:
    """It looks the groups up each time, since loading a state and `BaseFinetuning` replace them."""

    def __init__(self, optimizer: Optimizer, first_values: Sequence[Any]) -> None:
        """`first_values` are the groups' `lr` as constructed: numbers, or the tensors to keep filling."""
        self._optimizer = optimizer
        self._written: Sequence[Any] = []
        self._group_count = 0
        self._tensors: dict[int, Tensor] = {}
        self._versions: dict[int, int] = {}
        self._take_groups(first_values)

    def write(self, rates: Sequence[float]) -> None:
        groups = self._optimizer.param_groups
        if len(rates) > self._group_count:
            self._take_groups([group["lr"] for group in groups[self._group_count : len(rates)]])
        self._written = self._fill_tensors(rates) if self._tensors else rates
        for group, rate in zip(groups, self._written):
            group["lr"] = rate

    def forget(self) -> None:
        self._written, self._versions = [], {}

    def is_intact(self) -> bool:
        """Whether the optimizer has just the groups and rates that were written."""
        if self._tensors:
            return len(self._optimizer.param_groups) == len(self._written) and not self.overwritten()
        return [*map(_RATE, self._optimizer.param_groups)] == self._written

    def overwritten(self) -> list[int]:
        """The groups whose rate is not the one that was written. Tensors are not read, which would sync a device."""
        live = map(_RATE, self._optimizer.param_groups)
        filled = [index for index, version in self._versions.items() if self._tensors[index]._version != version]
        return filled + [i for i, (now, ours) in enumerate(zip(live, self._written)) if now is not ours and now != ours]

    def _fill_tensors(self, rates: Sequence[float]) -> list[Any]:
        filled = {index: tensor.fill_(rates[index]) for index, tensor in self._tensors.items()}
        self._versions = {index: tensor._version for index, tensor in filled.items()}
        return [filled.get(index, rate) for index, rate in enumerate(rates)]

    def _take_groups(self, values: Sequence[Any]) -> None:
        """Note which groups have a tensor as their rate.

        Each gets its own, since a shared one would give them one value.
        """
        for index, value in enumerate(values, self._group_count):
            if isinstance(value, Tensor):
                is_shared = any(value is other for other in self._tensors.values())
                self._tensors[index] = value.clone() if is_shared else value
        self._group_count += len(values)
