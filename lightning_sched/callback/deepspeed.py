"""`DeepSpeedStrategy`. Its engine decides when to update, so its count of updates can differ from Lightning's.

The engine carries the remainder of an accumulation into the next epoch, and forgets it at a resume.
"""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_sched.callback.internals import is_a
from lightning_sched.callback.schedule_free import with_modes
from lightning_sched.config.errors import ConfigError
from lightning_sched.optim.flat import is_deepspeeds


def engine_of(trainer: Any) -> Any:
    """Return DeepSpeed's engine, or `None` under any other strategy."""
    return trainer.strategy.deepspeed_engine if is_a(trainer.strategy, "DeepSpeedStrategy") else None


def batches_carried(engine: Any) -> int:
    """Return the number of batches in DeepSpeed's unfinished accumulation."""
    return int(engine.micro_steps % engine.gradient_accumulation_steps())


def refuse_schedule_free(optimizer: Optimizer) -> None:
    if is_deepspeeds(optimizer) and with_modes(optimizer):
        raise ConfigError(
            "a schedulefree optimizer switches its weights for validation, and under DeepSpeed it holds only copies "
            "of them, so the model would not follow. Use DDP, or another optimizer"
        )


class TrialStepUndo:
    """With 16-bit weights and no ZeRO, DeepSpeed steps the optimizer on zero gradients while it sets up.

    That step would decay the weights at the constructor's rate. Until `remove`, it gets the rate 0 and leaves no state.
    The optimizer does not exist yet, so the hooks are torch's global ones.
    """

    def __init__(self, trainer: Any) -> None:
        self._rates: list[Any] = []  # of the trial step that is under way
        self._had_state = False
        self._hooks = []
        if is_a(trainer.strategy, "DeepSpeedStrategy"):
            self._hooks += [
                register_optimizer_step_pre_hook(self._before),
                register_optimizer_step_post_hook(self._after),
            ]

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _before(self, optimizer: Optimizer, *_: Any) -> None:
        groups = optimizer.param_groups
        if self._rates or any(each.grad is None or each.grad.any() for group in groups for each in group["params"]):
            return
        self._rates, self._had_state = [group["lr"] for group in groups], bool(optimizer.state)
        for group in groups:
            if group["lr"] is not None and not math.isnan(group["lr"]):  # without a rate, ours skip the step anyway
                group["lr"] = group["lr"] * 0

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if self._rates and not self._had_state:
            optimizer.state.clear()
        for group, rate in zip(optimizer.param_groups, self._rates):
            group["lr"] = rate
        self._rates = []
