"""Refuses a cooldown that the Trainer's limits would cut short or prolong."""

import math
from dataclasses import replace
from fractions import Fraction

from lightning.pytorch import Trainer

from lightning_sched.callback import budget, internals
from lightning_sched.callback.length import RemainingRun
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.counts import position_at
from lightning_sched.engine.state import State
from lightning_sched.engine.transition import Transition
from lightning_sched.schedules.clocks import TIME, UPDATES, Amount

_KEY = "cooldown_from_checkpoint"
_TIMER_TOLERANCE = 1000  # milliseconds, by which the timer may be ahead of the last update


def refuse_hindered_cooldown(
    trainer: Trainer, controller: Controller, cooldown: Transition, remaining: RemainingRun, key: str
) -> None:
    needed = cooldown.end - controller.position[cooldown.clock]
    if needed <= 0:
        return
    if cooldown.clock == UPDATES:
        _refuse_by_updates(trainer, controller, needed, remaining, key)
        return
    budget.refuse_least_length(trainer, key)
    timer = budget.find_timer(trainer)
    if cooldown.clock == TIME and timer and needed > 1000 * timer.time_remaining() + _TIMER_TOLERANCE:
        left = Amount(max(round(1000 * timer.time_remaining()), 0), TIME)
        raise ConfigError(f"the cooldown needs {Amount(needed, TIME)}, but the Trainer's max_time leaves {left}", key)


def _refuse_by_updates(
    trainer: Trainer, controller: Controller, needed: int, remaining: RemainingRun, key: str
) -> None:
    # In manual optimization an optimizer is taken to keep its pace so far.
    is_manual = not trainer.lightning_module.automatic_optimization and controller.step > 0
    per_batch = Fraction(controller.step, trainer.fit_loop.total_batch_idx + 1) if is_manual else 1
    per_global_step = Fraction(controller.step, trainer.global_step) if is_manual and trainer.global_step else 1

    by_epochs = replace(remaining, steps_left=None).updates_left
    allowed = min(
        math.inf if by_epochs is None else round(by_epochs * per_batch),
        math.inf if trainer.max_steps == -1 else math.ceil((trainer.max_steps - trainer.global_step) * per_global_step),
    )
    problem = f"the cooldown needs {needed} more updates, but the Trainer's"
    if allowed < needed:
        raise ConfigError(f"{problem} max_steps or max_epochs allow {allowed}; shorten it, or raise them", key)

    epochs_owed = (trainer.min_epochs or 0) - internals.epochs_done(trainer)
    owed = remaining.updates_in(epochs_owed) if epochs_owed > 0 else 0
    steps_owed = ((trainer.min_steps or 0) - trainer.global_step) * per_global_step
    if allowed > needed and (owed is None or max(owed * per_batch, steps_owed) > needed):
        raise ConfigError(f"{problem} min_steps or min_epochs would keep it going at rate 0; lower them", key)


def refuse_skipped_cooldown(state: State) -> None:
    """Lightning calls no training hook if the checkpoint is at the Trainer's limit already."""
    saved = state.first_optimizer
    if not (saved and saved.plan.cooldown and saved.plan.cooldown.is_over(position_at(saved.step, saved.consumed))):
        raise ConfigError(
            "the Trainer's max_steps, max_epochs or max_time leave no update for the cooldown; raise them", _KEY
        )
