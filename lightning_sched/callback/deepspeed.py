"""`DeepSpeedStrategy`. Its engine decides when to update, so its count of updates can differ from Lightning's.

The engine carries the remainder of an accumulation into the next epoch, and forgets it at a resume.
"""

from typing import Any

from torch.optim import Optimizer

from lightning_sched.callback.internals import is_a
from lightning_sched.callback.schedule_free import with_modes
from lightning_sched.config.errors import ConfigError


def engine_of(trainer: Any) -> Any:
    """Return DeepSpeed's engine, or `None` under any other strategy."""
    return trainer.strategy.deepspeed_engine if is_a(trainer.strategy, "DeepSpeedStrategy") else None


def batches_carried(engine: Any) -> int:
    """Return the number of batches in DeepSpeed's unfinished accumulation."""
    return int(engine.micro_steps % engine.gradient_accumulation_steps())


def refuse_schedule_free(optimizer: Optimizer) -> None:
    if type(optimizer).__module__.startswith("deepspeed.") and with_modes(optimizer):
        raise ConfigError(
            "a schedulefree optimizer switches its weights for validation, and under DeepSpeed it holds only copies "
            "of them, so the model would not follow. Use DDP, or another optimizer"
        )
