"""Counts the tokens, samples and time of a Trainer's updates."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, cast

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor

from lightning_sched.callback import internals
from lightning_sched.config.errors import ConfigError, shown, within
from lightning_sched.engine.measuring import Stopwatch, read_amount, sum_over_ranks
from lightning_sched.schedules.clocks import TIME, Clock

Counters = Mapping[Clock, Callable[[Any], Any]]  # each takes a batch


def read_counters(**functions: Any) -> Counters:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise ConfigError(f"expected a function that takes one batch, got {shown(function)}", f"count_{name}")
    return {cast(Clock, name): function for name, function in functions.items() if function is not None}


def find_counters(trainer: Trainer, clocks: Collection[Clock], given: Counters) -> Counters:
    """Return the counting functions: those given to the callback, or else the module's methods.

    Only samples have a default.
    """
    counters = {}
    for clock in sorted(set(clocks) - {TIME}):
        method = getattr(trainer.lightning_module, f"count_{clock}", None)
        counter = given.get(clock) or (method if callable(method) else None)
        if counter is None and clock == "tokens":
            raise ConfigError(
                "the run is planned in tokens, which are never guessed. Give the module a method count_tokens(self, "
                "batch), or pass count_tokens=lambda batch: ... to ScheduleCallback"
            )
        if internals.fetches_its_own_batches(trainer):
            problem = f"a training_step that takes dataloader_iter hides its batches, so {clock} cannot be counted"
            raise ConfigError(f"{problem}; plan in updates or time")
        counters[clock] = counter or _batch_size
    if clocks and trainer.world_size > 1 and not dist.is_initialized():
        raise ConfigError("counting over several ranks needs torch.distributed, which this strategy does not use")
    return counters


def _batch_size(batch: Any) -> int:
    try:
        return extract_batch_size(batch)
    except Exception:  # Lightning's two packages each have their own class for it
        raise ConfigError("Lightning finds no batch size in this batch; pass a function", "count_samples") from None


class BatchMeter:
    """Collects the counts of an update's batches.

    They are read when the update ends, so the device is waited for only once.
    """

    def __init__(
        self, trainer: Trainer, counters: Counters, stopwatch: Stopwatch | None, carried: Mapping[Clock, int]
    ) -> None:
        """`carried` holds the counts of an update that was unfinished in the checkpoint, summed over all ranks."""
        self._trainer, self._counters, self._stopwatch = trainer, counters, stopwatch
        self._carried = {clock: carried.get(clock, 0) for clock in counters}
        self._in_batch: dict[Clock, Any] = {}
        self._batches: list[dict[Clock, Any]] = []
        # Under tensor parallelism, several ranks see each batch.
        self._replicas: int = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size)

    def start_batch(self, batch: Any) -> None:
        """Count the batch before `training_step`, which may change it."""
        counts = {clock: count(batch) for clock, count in self._counters.items()}
        # A function may fill the same tensor for each batch.
        self._in_batch = {clock: each.clone() if isinstance(each, Tensor) else each for clock, each in counts.items()}

    def end_batch(self) -> None:
        if self._in_batch:
            self._batches.append(self._in_batch)
        self._in_batch = {}

    def take(self) -> dict[Clock, int]:
        """What the update has consumed over all ranks. Call it on every rank."""
        batches, self._batches = self._batches, []
        own, error = dict.fromkeys(self._counters, 0), None
        try:
            own = self._sums(batches)
        except ConfigError as caught:  # the other ranks are waiting in the collective
            error = caught
        # Only rank 0 adds the time and the carried counts, so that the sum over ranks has them once.
        is_first, extras = self._trainer.is_global_zero, dict(self._carried)
        if self._stopwatch:
            extras[TIME] = self._stopwatch.take()
        numbers = [error is not None, *own.values(), *(each if is_first else 0 for each in extras.values())]
        ranks = self._trainer.world_size
        failures, *sums = sum_over_ranks(numbers) if ranks > 1 else numbers
        if failures:
            raise error or ConfigError("another rank's count of tokens or samples is not a whole number of 0 or more")
        self._carried = dict.fromkeys(self._counters, 0)
        amounts = dict(zip(extras, sums[len(own) :]))
        for clock, total in zip(own, sums):
            amounts[clock] += total * self._replicas // ranks
        return amounts

    def uncounted(self, with_this_batch: bool) -> dict[Clock, int]:
        """Return the counts of the unfinished update, for a checkpoint.

        Only one rank may be saving, so the other ranks are assumed to have the same counts.
        """
        amounts = dict(self._carried)
        batches = [*self._batches, self._in_batch] if with_this_batch and self._in_batch else self._batches
        with suppress(ConfigError):  # the update reports it, and a checkpoint must not be lost to it
            amounts = {clock: amounts[clock] + own * self._replicas for clock, own in self._sums(batches).items()}
        return {**amounts, TIME: self._stopwatch.uncounted()} if self._stopwatch else amounts

    def _sums(self, batches: list[dict[Clock, Any]]) -> dict[Clock, int]:
        sums = {}
        for clock in self._counters:
            with within(f"count_{clock}"):
                sums[clock] = sum(read_amount(batch[clock]) for batch in batches)
        return sums
