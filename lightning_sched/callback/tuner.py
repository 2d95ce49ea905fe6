"""`LearningRateFinder` and `BatchSizeFinder`, and whatever else sets a rate before training starts."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_sched.callback.internals import find_callback, sets_the_rate
from lightning_sched.engine.groups import Snapshot
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizers import live_rates

UNUSED_RATE = "The rate that lr_find picked is unused: the schedule overwrites it. Pass relative=True to use it."


def picks_the_rate(trainer: Trainer) -> bool:
    finder = find_callback(trainer, "LearningRateFinder")
    return finder is not None and sets_the_rate(finder)


def warn_of_lost_progress(trainer: Trainer, messages: Messages) -> None:
    if find_callback(trainer, "LearningRateFinder") or find_callback(trainer, "BatchSizeFinder"):
        messages.warn(
            "With LearningRateFinder or BatchSizeFinder, Lightning keeps only the checkpoint's weights, so the "
            "schedule starts over at step 0."
        )


def allow_trial_steps(optimizer: Optimizer) -> list[float]:
    """Give an optimizer without a rate the rate 0, since a finder steps it without any callback. Return the rates."""
    for group in optimizer.param_groups:
        if math.isnan(group["lr"]):
            group["lr"] = 0.0
    return live_rates(optimizer)


def with_early_rates(trainer: Trainer, snapshot: Snapshot, earlier: Sequence[float], was_loaded: bool) -> Snapshot:
    """Treat rates that were set before training, other than by a checkpoint, as the constructed ones."""
    rates = live_rates(snapshot.optimizer)[: len(earlier)]
    if rates == earlier:
        return snapshot
    if find_callback(trainer, "LearningRateFinder"):  # it gives all groups one rate, which says nothing of their ratios
        return replace(snapshot, found_rate=max(rates))
    return snapshot if was_loaded else replace(snapshot, rates=rates)
