"""A run that ends by a budget or a cooldown: what counts it, and how it fits the Trainer's own limits."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from fractions import Fraction
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_sched.callback import internals
from lightning_sched.config.errors import ConfigError, Messages
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.meter import Meter, Stopwatch
from lightning_sched.plan.plan import Transition
from lightning_sched.plan.planner import RemainingRun
from lightning_sched.plan.state import Consumed, Counts, State, position_at
from lightning_sched.schedules.durations import TIME, UPDATES, Amount, Clock

Counters = Mapping[Clock, Callable[[Any], Any]]  # each takes a batch

_KEY = "cooldown_from_checkpoint"
_HOW = "Give the module a method count_samples(self, batch), or pass such a function to ScheduleCallback"
_MOST_SQUARE_BATCHES = 10
_TIMER_TOLERANCE = 1000  # milliseconds, by which the timer may be ahead of the last update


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
        if counter is None and len(internals.training_loaders(trainer)) > 1:
            raise ConfigError(f"there are several loaders, so a batch's samples are unknown. {_HOW}", "count_samples")
        counters[clock] = counter or _BatchSize(trainer)
    if clocks and trainer.world_size > 1 and not torch.distributed.is_initialized():
        raise ConfigError("counting over several ranks needs torch.distributed, which this strategy does not use")
    return counters


class _BatchSize:
    """The first dimension of a batch's first tensor, provided that the loader's `batch_size` bears it out."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._is_confirmed = trainer, False
        self._square_batches = 0

    def __call__(self, batch: Any) -> int:
        loader = internals.training_loaders(self._trainer)[0]
        stated = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", 0)
        size, second, *_ = (*next(_shapes_in(batch), ()), 0, 0)
        self._square_batches += size == stated == second  # which may have time first, until its length fails to vary
        self._is_confirmed |= size == stated != second or self._square_batches >= _MOST_SQUARE_BATCHES
        is_short = 0 < size < (stated or 0) and (self._is_confirmed or self._trainer.is_last_batch)
        if is_short or 0 < size == stated:
            return size
        problem = f"the batch's first dimension is {size}" if size else "the batch has no first dimension"
        raise ConfigError(
            f"{problem}, and the loader's batch_size is {stated or 'not set'}, so its samples are unknown. {_HOW}",
            "count_samples",
        )


def _shapes_in(batch: Any) -> Iterator[tuple[int, ...]]:
    if isinstance(batch, torch.Tensor):
        yield (batch.size(0),) if batch.is_nested else batch.shape or (1,)
    elif isinstance(batch, Mapping):
        yield from _shapes_in(batch.values())
    elif isinstance(batch, Iterable):
        is_flat = isinstance(batch, str) or hasattr(type(batch), "__array__")
        for part in () if is_flat else batch:
            yield from _shapes_in(part)
    elif is_dataclass(batch):
        yield from _shapes_in([getattr(batch, each.name) for each in fields(batch)])


def max_time_as_budget(trainer: Trainer, remaining: RemainingRun) -> str | None:
    """Return `max_time` as a budget, if it is the Trainer's only limit.

    If the module adds the timer, Lightning's default of 1000 epochs is still a limit too.
    """
    timer = None if internals.has_default_epoch_limit(trainer) else internals.find_timer(trainer)
    if timer is None or remaining.epochs_left is not None or remaining.steps_left is not None:
        return None
    return str(Amount(max(round(1000 * internals.duration_of(timer)), 1), TIME).as_duration())


def with_the_timers_count(counts: Counts, trainer: Trainer) -> Counts:
    """Add the time that Lightning's timer has saved, if the saved run did not count time itself."""
    timer = internals.find_timer(trainer)
    if timer is None or TIME in counts or timer.time_elapsed() <= 0:
        return counts
    return {**counts, TIME: Consumed(round(1000 * timer.time_elapsed()))}


def measure_by_timer(trainer: Trainer, meter: Meter, counted: int) -> None:
    """Let the meter read Lightning's timer, since that stops the run. It is first set to the time that we saved."""
    timer, uncounted = internals.find_timer(trainer), meter.uncounted()[TIME]
    internals.set_timer(timer, (counted + uncounted) / 1000)
    meter.stopwatch = Stopwatch(uncounted, timer.time_elapsed)


def lift_default_epoch_limit(trainer: Trainer) -> None:
    if internals.has_default_epoch_limit(trainer):
        trainer.fit_loop.max_epochs = -1


def prepare_limits(trainer: Trainer, controller: Controller, configured: str | None, remaining: RemainingRun) -> None:
    """Make sure that the Trainer stops where the plan ends. `configured` is the budget that the user has given."""
    plan = controller.plan
    if plan.budget and not plan.cooldown:
        _refuse_least_length(trainer, "budget")
        lift_default_epoch_limit(trainer)
    elif configured and not plan.cooldown and remaining.updates_left is None:
        fix = f"set the Trainer's max_steps{f' to {plan.end}' if plan.end else ''}, or change on_resume"
        raise ConfigError(
            f"is ignored, since the checkpoint's plan is kept, and then nothing would end the run; {fix}", "budget"
        )


def _refuse_least_length(trainer: Trainer, key: str) -> None:
    if trainer.min_steps or trainer.min_epochs:
        raise ConfigError("ends the run, which the Trainer's min_steps or min_epochs could prevent; remove them", key)


def announce_if_out_of_time(trainer: Trainer) -> None:
    """Say why Lightning ended a fit before its first update, if `max_time` was the reason."""
    if internals.is_out_of_time(trainer):
        problem = "The Trainer's max_time is used up, since it is summed over resumes, so this run makes no update."
        Messages(is_rank_zero=trainer.is_global_zero).announce(f"{problem} Raise it to go on.")


def refuse_hindered_cooldown(
    trainer: Trainer, controller: Controller, cooldown: Transition, remaining: RemainingRun
) -> None:
    needed = cooldown.end - controller.position[cooldown.clock]
    if needed <= 0:
        return
    _refuse_by_updates(trainer, controller, cooldown, remaining)
    if cooldown.clock == UPDATES:
        return
    _refuse_least_length(trainer, cooldown.key)
    timer = internals.find_timer(trainer)
    if cooldown.clock == TIME and timer and needed > 1000 * timer.time_remaining() + _TIMER_TOLERANCE:
        left = Amount(max(round(1000 * timer.time_remaining()), 0), TIME)
        problem = f"the cooldown needs {Amount(needed, TIME)}, but the Trainer's max_time leaves {left}"
        raise ConfigError(problem, cooldown.key)


def _refuse_by_updates(trainer: Trainer, controller: Controller, cooldown: Transition, remaining: RemainingRun) -> None:
    # In manual optimization an optimizer is taken to keep its pace so far.
    is_manual = not trainer.lightning_module.automatic_optimization and controller.step > 0
    per_batch = Fraction(controller.step, trainer.fit_loop.total_batch_idx + 1) if is_manual else 1
    per_global_step = Fraction(controller.step, trainer.global_step) if is_manual and trainer.global_step else 1

    by_epochs = replace(remaining, steps_left=None).updates_left
    allowed = min(
        math.inf if by_epochs is None else round(by_epochs * per_batch),
        math.inf if trainer.max_steps == -1 else math.ceil((trainer.max_steps - trainer.global_step) * per_global_step),
    )
    controller.refuse_a_cut_cooldown(cooldown, allowed, "max_steps or max_epochs")
    if cooldown.clock != UPDATES:
        return
    needed = cooldown.end - controller.step
    epochs_owed = (trainer.min_epochs or 0) - internals.epochs_done(trainer)
    owed = remaining.updates_in(epochs_owed) if epochs_owed > 0 else 0
    steps_owed = ((trainer.min_steps or 0) - trainer.global_step) * per_global_step
    if allowed > needed and (owed is None or max(owed * per_batch, steps_owed) > needed):
        problem = f"the cooldown needs {needed} more updates, but the Trainer's min_steps or min_epochs"
        raise ConfigError(f"{problem} would keep it going at rate 0; lower them", cooldown.key)


def refuse_skipped_cooldown(state: State) -> None:
    """Lightning calls no training hook if the checkpoint is at the Trainer's limit already."""
    saved = state.first_optimizer
    if not (saved and saved.plan.cooldown and saved.plan.cooldown.is_over(position_at(saved.step, saved.consumed))):
        raise ConfigError(
            "the Trainer's max_steps, max_epochs or max_time leave no update for the cooldown; raise them", _KEY
        )
