"""A run whose end is in tokens, samples or time, beside the Trainer's own limits."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_sched.callback import internals
from lightning_sched.callback.length import RemainingRun
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.counts import Count, Counts
from lightning_sched.engine.measuring import Stopwatch
from lightning_sched.engine.messages import Messages
from lightning_sched.schedules.clocks import TIME, UPDATES, Amount, Clock


def find_timer(trainer: Any) -> Any:
    """The `Timer` that `max_time` has added, if there is one."""
    timers = (each for each in trainer.callbacks if internals.is_a(each, "Timer"))
    return next((timer for timer in timers if timer.time_remaining() is not None), None)


def is_out_of_time(trainer: Trainer) -> bool:
    timer = find_timer(trainer)
    return timer is not None and timer.time_remaining() <= 0


def max_time_as_budget(trainer: Trainer, remaining: RemainingRun) -> str | None:
    """Return `max_time` as a budget, if it is the Trainer's only limit.

    If the module adds the timer, Lightning's default of 1000 epochs is still a limit too.
    """
    timer = None if internals.has_default_epoch_limit(trainer) else find_timer(trainer)
    if timer is None or remaining.epochs_left is not None or remaining.steps_left is not None:
        return None
    return str(Amount(max(round(1000 * internals.duration_of(timer)), 1), TIME).as_duration())


def with_the_timers_count(counts: Counts, trainer: Trainer) -> Counts:
    """Add the time that Lightning's timer has saved, if the saved run did not count time itself."""
    timer = find_timer(trainer)
    if timer is None or TIME in counts or timer.time_elapsed() <= 0:
        return counts
    return {**counts, TIME: Count(round(1000 * timer.time_elapsed()))}


def stopwatch_on_timer(trainer: Trainer, counted: int, uncounted: int) -> Stopwatch:
    """Return a stopwatch that reads Lightning's timer, since that timer stops the run.

    The timer is first set to the time that we saved.
    """
    timer = find_timer(trainer)
    internals.set_timer(timer, (counted + uncounted) / 1000)
    return Stopwatch(uncounted, timer.time_elapsed)


def lift_default_epoch_limit(trainer: Trainer) -> None:
    if internals.has_default_epoch_limit(trainer):
        trainer.fit_loop.max_epochs = -1


def prepare_limits(trainer: Trainer, controller: Controller, configured: str | None, remaining: RemainingRun) -> None:
    """Make sure that the Trainer stops where the plan ends. `configured` is the budget that the user has given."""
    plan = controller.plan
    if plan.budget and not plan.cooldown:
        refuse_least_length(trainer, "budget")
        lift_default_epoch_limit(trainer)
    elif configured and not plan.cooldown and remaining.updates_left is None:
        fix = f"set the Trainer's max_steps{f' to {plan.end}' if plan.end else ''}, or change on_resume"
        raise ConfigError(
            f"is ignored, since the checkpoint's plan is kept, and then nothing would end the run; {fix}", "budget"
        )


def refuse_least_length(trainer: Trainer, key: str) -> None:
    if trainer.min_steps or trainer.min_epochs:
        raise ConfigError("ends the run, which the Trainer's min_steps or min_epochs could prevent; remove them", key)


def announce_if_spent(controller: Controller, messages: Messages) -> None:
    plan = controller.plan
    if plan.budget and not plan.cooldown and controller.is_finished:
        messages.announce(
            f"The budget of {plan.budget} was used up by step {controller.step}, so this run makes no update. Raise "
            "it to go on, or set cooldown_from_checkpoint."
        )


def announce_if_out_of_time(trainer: Trainer) -> None:
    """Say why Lightning ended a fit before its first update, if `max_time` was the reason."""
    if is_out_of_time(trainer):
        problem = "The Trainer's max_time is used up, since it is summed over resumes, so this run makes no update."
        Messages("ScheduleCallback", trainer.is_global_zero).announce(f"{problem} Raise it to go on.")


def warn_if_unspent(
    trainer: Trainer, controller: Controller, uncounted: Mapping[Clock, int], messages: Messages
) -> None:
    """Warn if the run has ended before its budget or cooldown.

    Time may have run out after the last update, as when a timer stops an accumulation.
    """
    limit = controller.plan.limit
    if limit is None or limit.clock == UPDATES or not controller.is_in_charge or internals.is_dev_run(trainer):
        return
    reached = Amount(controller.position[limit.clock] + uncounted.get(limit.clock, 0), limit.clock)
    if reached.size < limit.size:
        what = "cooldown" if controller.plan.cooldown else "budget"
        problem = f"The schedule did not finish: the run ended after {reached}, and its {what} lasts until {limit}."
        name = limit_reached(trainer)
        messages.warn(f"{problem} The Trainer's {name} has ended it." if name else problem, "length")


def limit_reached(trainer: Trainer) -> str | None:
    limits = {
        "max_time": is_out_of_time(trainer),
        "max_steps": 0 <= trainer.max_steps <= trainer.global_step,
        "max_epochs": 0 <= (trainer.max_epochs or 0) <= internals.epochs_done(trainer),
    }
    return next((name for name, is_reached in limits.items() if is_reached), None)
