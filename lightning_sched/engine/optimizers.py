"""What the engine has to know of optimizer classes: their wrappers, their hooks and their quirks."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import ASGD, Optimizer, Rprop

from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.messages import Messages
from lightning_sched.optim import keys


def takes_hooks(optimizer: Optimizer) -> bool:
    """Wrappers that skip `Optimizer.__init__` do not."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def fires_step_hooks(optimizer: Optimizer) -> bool:
    """Some wrappers take hooks and never call them. torch marks each `step` that does."""
    return takes_hooks(optimizer) and hasattr(type(optimizer).step, "hooked")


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


def constructor_settings(optimizer: Optimizer, group: Mapping[str, Any]) -> set[str]:
    """The keys of a group that its constructor takes. Others may be running state, such as a count of steps."""
    arguments = inspect.signature(type(local_optimizer(optimizer))).parameters
    takes_any = keys.RULE in group or any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    return {key for key in group if takes_any or key in arguments}


def type_name(optimizer: Optimizer) -> str:
    return type(local_optimizer(optimizer)).__name__


def live_rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def has_torch_scheduler(optimizer: Optimizer) -> bool:
    return any("initial_lr" in group for group in optimizer.param_groups)


def check_optimizer(optimizer: Optimizer, messages: Messages, scheduler_fix: str) -> None:
    """`scheduler_fix` tells the user how to take another scheduler off the optimizer."""
    if not optimizer.param_groups or any(group.get("lr") is None for group in optimizer.param_groups):
        raise ConfigError("the optimizer must have a learning rate, lr, in each parameter group")
    for dtype in {group["lr"].dtype for group in optimizer.param_groups if isinstance(group["lr"], Tensor)}:
        problem = f"the optimizer's lr is a tensor of {dtype}, which rounds the scheduled rates; make it float32"
        if not dtype.is_floating_point:
            raise ConfigError(problem)
        if dtype.itemsize < 4:
            messages.warn(problem)
    if has_torch_scheduler(optimizer):
        raise second_scheduler_error("a scheduler (its groups have the key initial_lr)", messages, scheduler_fix)
    if isinstance(local_optimizer(optimizer), Rprop):
        messages.warn("Rprop reads its rate only at the first update, so the rest of the schedule has no effect.")
    if isinstance(local_optimizer(optimizer), ASGD):
        messages.warn("ASGD applies each rate one update late: update t gets the schedule's rate of step t - 1.")


def second_scheduler_error(scheduler: str, messages: Messages, fix: str) -> ConfigError:
    return ConfigError(f"the optimizer has {scheduler}, which would write the rate as {messages.owner} does. {fix}")
