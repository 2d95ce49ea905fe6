"""Keeps the ranks of a distributed run at one rate."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_sched.callback import internals
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.state import as_data
from lightning_sched.schedules.clocks import UPDATES


def start_in_agreement(trainer: Trainer, start: Callable[[], dict[int, Controller]]) -> dict[int, Controller]:
    """Call `start`. If it fails on any rank, or the ranks' plans differ, fail on all of them."""
    if trainer.world_size == 1:
        return start()
    try:
        controllers = start()
        summary = [_summary(controller) for controller in controllers.values()]
    except ConfigError as error:
        _all_agree(trainer, str(error))  # the other ranks are waiting in it
        raise
    if not _all_agree(trainer, summary):
        raise ConfigError(
            "the ranks have different schedules, run lengths or group ratios, so their weights would drift "
            "apart; give every rank the same settings"
        )
    return controllers


def _all_agree(trainer: Trainer, value: object) -> bool:
    return trainer.strategy.reduce_boolean_decision(trainer.strategy.broadcast(value) == value, all=True)


def _summary(controller: Controller) -> Any:
    """Everything that decides a rate, for comparing the ranks. A function is represented by some of its values."""
    plan, step = controller.plan, controller.step
    last = max((plan.total_steps or step + 2) - 1, step)
    steps = (step, min(step + 1, last), (step + last) // 2)
    samples = [plan.rates_at({**controller.position, UPDATES: t}) for t in steps]
    schedules = [each.schedule for each in plan.all_schedules]
    lengths = [getattr(plan, name) for name in plan.lengths_used]
    ratios = [group.ratio for group in plan.groups]
    counting = [plan.budget, controller.consumed]
    return as_data([schedules, lengths, counting, ratios, plan.base_rate, plan.transition, controller.plateau, samples])


def mean_over_ranks(trainer: Trainer, value: Any) -> float | None:
    """The mean over the ranks that have a value."""
    if trainer.world_size == 1:
        return None if value is None else float(value)
    mine = torch.tensor([0.0, 0.0] if value is None else [float(value), 1.0], device=trainer.strategy.root_device)
    total, count = trainer.strategy.reduce(mine, reduce_op="sum").tolist()
    return total / count if count else None


class EpochAgreement:
    """Refuses ranks whose epochs end at different steps. They would wait forever for the plateau's mean over ranks."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, batches = trainer, trainer.num_training_batches
        may_differ = batches == math.inf or internals.reloads_its_data(trainer)
        self.is_needed = trainer.world_size > 1 and (not _all_agree(trainer, batches) or may_differ)

    def check(self, reads_now: bool) -> None:
        """Call it on every rank after each batch."""
        if mean_over_ranks(self._trainer, reads_now) not in (0, 1):
            raise ConfigError(
                f"the ranks' epochs differ in length, so only some of them would read the metric at step "
                f"{self._trainer.global_step}. Give them equal epochs with limit_train_batches, or validate by steps "
                "with val_check_interval=N and check_val_every_n_epoch=None",
                "plateau",
            )
