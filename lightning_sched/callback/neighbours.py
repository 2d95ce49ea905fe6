"""Other callbacks and schedulers that bear on the rate."""

from typing import Any

from lightning.pytorch import Trainer
from torch.optim import ASGD, Optimizer, Rprop
from torch.optim.swa_utils import SWALR

from lightning_sched.callback.messages import warn
from lightning_sched.config.errors import ConfigError


def find_callback(trainer: Trainer, class_name: str) -> Any:
    """By name, because `lightning.pytorch` and `pytorch_lightning` each have their own classes."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if any(base.__name__ == class_name for base in type(callback).__mro__):
            return callback
    return None


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """The one that `ZeroRedundancyOptimizer` wraps, or else `optimizer`."""
    return getattr(optimizer, "optim", optimizer)


def swa_has_taken_over(trainer: Trainer, optimizer: Optimizer) -> bool:
    """SWA adds its scheduler mid-run. Any other scheduler on the optimizer is refused."""
    for config in trainer.lr_scheduler_configs:
        if config.scheduler.optimizer is optimizer:
            if isinstance(config.scheduler, SWALR) and find_callback(trainer, "StochasticWeightAveraging"):
                return True
            raise _second_writer(f"the scheduler {type(config.scheduler).__name__}")
    return False


def check_optimizer(trainer: Trainer, optimizer: Optimizer) -> None:
    swa_has_taken_over(trainer, optimizer)
    # A scheduler that Lightning was not told of still leaves this key.
    if any("initial_lr" in group for group in optimizer.param_groups):
        raise _second_writer("a scheduler (its groups have the key initial_lr)")
    if isinstance(inner_optimizer(optimizer), Rprop):
        warn("Rprop reads its rate only at the first update, so the rest of the schedule has no effect.")
    if isinstance(inner_optimizer(optimizer), ASGD):
        warn("ASGD applies each rate one update late: update t gets the schedule's rate of step t - 1.")


def _second_writer(scheduler: str) -> ConfigError:
    return ConfigError(
        f"the optimizer has {scheduler}, which would write the rate as ScheduleCallback does. "
        "Return only the optimizer from configure_optimizers, and give the schedule to the callback"
    )
