"""What the engine has to know of optimizer classes: their wrappers, their hooks and their quirks."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from lightning_sched.engine.wrappers import inner_optimizers
from lightning_sched.optim import keys
from lightning_sched.optim.flat import deepspeeds_wrapper, real_shapes


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """Whether step hooks can be registered. Some wrappers skip `Optimizer.__init__`, which sets them up."""
    return "_optimizer_step_pre_hooks" in getattr(optimizer, "__dict__", ())


def takes_load_hooks(optimizer: Optimizer) -> bool:
    return "_optimizer_load_state_dict_pre_hooks" in getattr(optimizer, "__dict__", ())


def fires_step_hooks(optimizer: Optimizer) -> bool:
    """Whether `step` calls its hooks. Some wrappers accept hooks and never call them."""
    return takes_step_hooks(optimizer) and hasattr(type(optimizer).step, "hooked")


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """The one that `ZeroRedundancyOptimizer` keeps for this rank, or else `optimizer`."""
    return getattr(optimizer, "optim", optimizer)


def with_the_models_parameters(optimizer: Optimizer, groups: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """DeepSpeed's groups hold flat copies, or nothing. It keeps the parameters that they stand for beside them."""
    if (wrapper := deepspeeds_wrapper(optimizer)) is None:
        return list(groups)
    own = vars(wrapper)
    if "trainable_param_groups" in own:  # stage 3
        held = [group["params"] for group in own["trainable_param_groups"]]
    else:
        held = next((own[name] for name in ("bit16_groups", "bf16_groups", "fp16_groups") if name in own), [])
    if len(held) != len(groups):
        return list(groups)
    return [group | {"params": params} for group, params in zip(groups, held)]


def steps_flat_pieces(optimizer: Optimizer) -> bool:
    """Whether `FSDPStrategy` or DeepSpeed gives it tensors of other shapes than the model's."""
    groups = optimizer.param_groups
    parameters = [each for group in with_the_models_parameters(optimizer, groups) for each in group["params"]]
    return real_shapes(parameters) != [tuple(each.shape) for group in groups for each in group["params"]]


def loads_in_its_own_way(optimizer: Optimizer) -> bool:
    """Whether it is a wrapper whose saved state we cannot rearrange as it is loaded."""
    return not takes_load_hooks(optimizer) or optimizer is not local_optimizer(optimizer)


def constructor_settings(optimizer: Optimizer, group: Mapping[str, Any]) -> set[str]:
    """The keys of a group that its constructor takes. Others may be running state, such as a count of steps."""
    *wrappers, innermost = optimizer, *inner_optimizers(optimizer)
    arguments = inspect.signature(type(innermost)).parameters
    of_wrappers = {name for wrapper in wrappers for name in inspect.signature(type(wrapper)).parameters}
    takes_any = keys.RULE in group or any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    return {key for key in group if takes_any or key in arguments or key in of_wrappers}


def type_name(optimizer: Optimizer) -> str:
    return type(local_optimizer(optimizer)).__name__


def live_rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def has_torch_scheduler(optimizer: Optimizer) -> bool:
    return any("initial_lr" in group for group in optimizer.param_groups)
