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
    """Collects the counts of an update's batches.

    In one process it reads them when the update ends, to wait for the device once. Ranks sum theirs at each batch,
    since a checkpoint may be saved at any moment, and by one rank alone.
    """

    def __init__(self, ranks: Ranks, clocks: Collection[Clock], uncounted: Mapping[Clock, int]) -> None:
        """`uncounted` is what a checkpoint's unfinished update had consumed."""
        self.stopwatch = Stopwatch(uncounted.get(TIME, 0)) if TIME in clocks else None
        self._ranks = ranks
        self._batch: Mapping[Clock, Any] = {}  # the one that is under way
        self._batches: list[Mapping[Clock, Any]] = [{clock: uncounted[clock] for clock in uncounted if clock != TIME}]

    def start_batch(self, counts: Mapping[Clock, Any]) -> None:
        counts = self._over_all_ranks(counts) if counts and self._ranks.size > 1 else counts
        # A function may fill the same tensor for each batch.
        self._batch = {clock: each.clone() if isinstance(each, Tensor) else each for clock, each in counts.items()}

    def end_batch(self) -> None:
        if self._batch:
            self._batches.append(self._batch)
        self._batch = {}

    def take(self, clocks: Sequence[Clock]) -> dict[Clock, int]:
        """What the update has consumed over all ranks. Its time is the first rank's."""
        batches, self._batches = self._batches, []
        amounts = _sums(batches)
        if self.stopwatch:
            (amounts[TIME],) = self._ranks.sum([self.stopwatch.take() * self._ranks.is_first])
        return {clock: amounts.get(clock, 0) for clock in clocks}

    def uncounted(self, with_this_batch: bool = False) -> dict[Clock, int]:
        """The counts of the unfinished update."""
        amounts = {}
        with suppress(ConfigError):  # the update reports it, and a checkpoint must not be lost to it
            amounts = _sums([*self._batches, self._batch] if with_this_batch else self._batches)
        return {**amounts, TIME: self.stopwatch.uncounted()} if self.stopwatch else amounts

    def _over_all_ranks(self, counts: Mapping[Clock, Any]) -> dict[Clock, int]:
        own, error = {}, None
        try:
            own = _sums([counts])
        except ConfigError as caught:  # the other ranks are waiting in the collective
            error = caught
        failures, *sums = self._ranks.sum([int(error is not None), *(own.get(clock, 0) for clock in counts)])
        if failures:
            raise error or ConfigError("another rank's count of tokens or samples is not a whole number of 0 or more")
        return {clock: total * self._ranks.replicas // self._ranks.size for clock, total in zip(counts, sums)}


def _sums(batches: Sequence[Mapping[Clock, Any]]) -> dict[Clock, int]:
    sums: dict[Clock, int] = {}
    for clock, count in (pair for batch in batches for pair in batch.items()):
        with within(f"count_{clock}"):
            sums[clock] = sums.get(clock, 0) + read_amount(count)
    return sums
