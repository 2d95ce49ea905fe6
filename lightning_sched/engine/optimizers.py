"""What the engine has to know of optimizer classes: their wrappers, their hooks and their quirks."""

from collections.abc import Iterator
from typing import Any

from torch.optim import ASGD, Optimizer, Rprop

from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.messages import Messages


def takes_hooks(optimizer: Optimizer) -> bool:
    """Wrappers that skip `Optimizer.__init__` do not."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """The one that `ZeroRedundancyOptimizer` keeps for this rank, or else `optimizer`."""
    return getattr(optimizer, "optim", optimizer)


def is_wrapper(optimizer: Optimizer) -> bool:
    """Whether it loads a state in its own way, which our hooks cannot be relied on to see."""
    return not takes_hooks(optimizer) or optimizer is not local_optimizer(optimizer)


def wrapped_optimizers(optimizer: Optimizer) -> Iterator[Optimizer]:
    """Those that a wrapper such as SAM holds in an attribute, alone or in a list."""
    for value in vars(optimizer).values():
        items: Any = value if isinstance(value, list | tuple) else [value]
        yield from (item for item in items if isinstance(item, Optimizer))


def type_name(optimizer: Optimizer) -> str:
    return type(local_optimizer(optimizer)).__name__


def live_rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def check_optimizer(optimizer: Optimizer, messages: Messages, scheduler_fix: str) -> None:
    """`scheduler_fix` tells the user how to take another scheduler off the optimizer."""
    if not optimizer.param_groups or any(group.get("lr") is None for group in optimizer.param_groups):
        raise ConfigError("the optimizer must have a learning rate, lr, in each parameter group")
    if any("initial_lr" in group for group in optimizer.param_groups):
        raise second_scheduler_error("a scheduler (its groups have the key initial_lr)", messages, scheduler_fix)
    if isinstance(local_optimizer(optimizer), Rprop):
        messages.warn("Rprop reads its rate only at the first update, so the rest of the schedule has no effect.")
    if isinstance(local_optimizer(optimizer), ASGD):
        messages.warn("ASGD applies each rate one update late: update t gets the schedule's rate of step t - 1.")


def second_scheduler_error(scheduler: str, messages: Messages, fix: str) -> ConfigError:
    return ConfigError(f"the optimizer has {scheduler}, which would write the rate as {messages.owner} does. {fix}")
