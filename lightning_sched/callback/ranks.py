"""Keeps the ranks of a distributed run at one rate."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_sched.config.errors import ConfigError


def plan_in_agreement(trainer: Trainer, plan: Callable[[], None], summary: Callable[[], Any]) -> None:
    """Run `plan`. If it fails on any rank, or `summary` differs between them, fail on all of them."""
    if trainer.world_size == 1:
        plan()
        return
    error = None
    try:
        plan()
        mine = summary()
    except ConfigError as raised:
        error, mine = raised, str(raised)
    is_like_first = trainer.strategy.broadcast(mine) == mine
    all_agree = trainer.strategy.reduce_boolean_decision(is_like_first, all=True)
    if error:
        raise error
    if not all_agree:
        raise ConfigError(
            "the ranks have different schedules, run lengths or group ratios, so their weights would drift "
            "apart; give every rank the same settings"
        )


def mean_over_ranks(trainer: Trainer, value: Any) -> float | None:
    """The mean over the ranks that have a value."""
    if trainer.world_size == 1:
        return None if value is None else float(value)
    mine = torch.tensor([0.0, 0.0] if value is None else [float(value), 1.0], device=trainer.strategy.root_device)
    total, count = trainer.strategy.reduce(mine, reduce_op="sum").tolist()
    return total / count if count else None
