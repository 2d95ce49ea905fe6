"""Measures what an update consumes: its tokens and samples as the user counts them, and its time."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

from torch import Tensor

from lightning_sched.config.errors import ConfigError, shown, within
from lightning_sched.config.readers import read_count
from lightning_sched.engine.ranks import Ranks
from lightning_sched.schedules.durations import TIME, Clock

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


class Meter:
    """Collects the counts of an update's batches. It reads them when the update ends, to wait for the device once."""

    def __init__(self, ranks: Ranks, clocks: Collection[Clock], uncounted: Mapping[Clock, int]) -> None:
        """`uncounted` is what a checkpoint's unfinished update had consumed, over all ranks."""
        self.stopwatch = Stopwatch(uncounted.get(TIME, 0)) if TIME in clocks else None
        self._ranks = ranks
        self._carried: dict[Clock, int] = {
            clock: amount for clock, amount in uncounted.items() if clock in clocks and clock != TIME
        }
        self._batch: Mapping[Clock, Any] = {}  # the one that is under way
        self._batches: list[Mapping[Clock, Any]] = []

    def start_batch(self, counts: Mapping[Clock, Any]) -> None:
        # A function may fill the same tensor for each batch.
        self._batch = {clock: each.clone() if isinstance(each, Tensor) else each for clock, each in counts.items()}

    def end_batch(self) -> None:
        if self._batch:
            self._batches.append(self._batch)
        self._batch = {}

    def take(self, clocks: Sequence[Clock]) -> dict[Clock, int]:
        """What the update has consumed over all ranks, in one collective."""
        batches, self._batches = self._batches, []
        own, error = {}, None
        try:
            own = _sums(batches)
        except ConfigError as caught:  # the other ranks are waiting in the collective
            error = caught
        extras, self._carried = self._carried | ({TIME: self.stopwatch.take()} if self.stopwatch else {}), {}
        extras = extras if self._ranks.is_first else {}  # so that the sum has them once
        numbers = [int(error is not None), *(each.get(clock, 0) for each in (own, extras) for clock in clocks)]
        failures, *sums = self._ranks.sum(numbers)
        if failures:
            raise error or ConfigError("another rank's count of tokens or samples is not a whole number of 0 or more")
        return {
            clock: total * self._ranks.replicas // self._ranks.size + extra
            for clock, total, extra in zip(clocks, sums, sums[len(clocks) :])
        }

    def uncounted(self, with_this_batch: bool = False) -> dict[Clock, int]:
        """The counts of the unfinished update. Only one rank may be saving, so the others are taken to be like it."""
        amounts = dict(self._carried)
        with suppress(ConfigError):  # the update reports it, and a checkpoint must not be lost to it
            for clock, own in _sums([*self._batches, self._batch] if with_this_batch else self._batches).items():
                amounts[clock] = amounts.get(clock, 0) + own * self._ranks.replicas
        return {**amounts, TIME: self.stopwatch.uncounted()} if self.stopwatch else amounts


def _sums(batches: Sequence[Mapping[Clock, Any]]) -> dict[Clock, int]:
    sums: dict[Clock, int] = {}
    for clock, count in (pair for batch in batches for pair in batch.items()):
        with within(f"count_{clock}"):
            sums[clock] = sums.get(clock, 0) + read_amount(count)
    return sums
