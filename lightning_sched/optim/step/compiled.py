"""Runs a rule's formula through `torch.compile`, which makes one pass over memory of it."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_sched.config.errors import ConfigError
from lightning_sched.optim.step import half
from lightning_sched.optim.step.batch import Batch, Group, flat
from lightning_sched.optim.step.rule import Scalar, UpdateRule

_MOST_GRAPHS = 256  # all rules, flags and dtypes share one function, for which torch's limit of 8 is too low

_RECOMPILE_LIMIT = "cache_size_limit" if torch.__version__ < "2.7" else "recompile_limit"  # in torch._dynamo.config


def update_compiled(rule: UpdateRule, batch: Batch, group: Group, lr: Scalar) -> None:
    first, constants = batch.params[0], rule.constants(group, batch)
    names = tuple(name for name, value in constants.items() if isinstance(value, float))
    flags = {name: value for name, value in constants.items() if name not in names}
    # The floats travel in one tensor, after the rate and the noise. A change of a flag compiles another graph.
    values = [0.0 if isinstance(lr, Tensor) else lr, half.noise_for(batch.count), *(constants[name] for name in names)]
    numbers = torch.tensor(values, dtype=torch.promote_types(first.dtype, torch.float32), device="cpu")
    numbers = numbers.to(first.device, non_blocking=first.is_cuda)  # MPS would read them after they are freed
    if isinstance(lr, Tensor):
        numbers[0] = lr

    def detached(tensor: Tensor) -> Tensor:
        """Flatten a tensor, so that one graph serves all shapes.

        It is detached, or the compiler would inspect its base.
        """
        return (flat(tensor) if rule.is_elementwise else tensor).detach()

    # The largest goes first, since the compiler picks its threads by the first size that it sees.
    rows = sorted(batch.rows(), key=lambda row: -row[0].numel())
    with torch._dynamo.config.patch(_RECOMPILE_LIMIT, _MOST_GRAPHS):
        for param, grad, state in rows:
            run = _compiled_update() if param.numel() > 1 else _update  # sizes 0 and 1 would get graphs of their own
            state = {name: detached(moment) for name, moment in state.items()}
            try:
                run(rule.formula, detached(param), detached(grad), state, numbers, names, flags)
            except torch._dynamo.exc.BackendCompilerFailed as error:
                raise ConfigError(
                    "torch.compile has failed. It needs a C++ compiler, and Triton for a GPU; install these, or set "
                    f"compiled=False. It says: {str(error.inner_exception).splitlines()[0]}",
                    "optimizer",
                    "compiled",
                ) from error


@cache
def _compiled_update() -> Callable[..., None]:
    # Without emulating casts, the compiler would skip the rounding whose remainder `half.narrow` keeps.
    options: dict[str, Any] = {"cpp.dynamic_threads": True, "emulate_precision_casts": True}
    if not options.keys() <= set(torch._inductor.list_options()):
        raise ConfigError(f"needs torch 2.5 or newer, and this is {torch.__version__}", "optimizer", "compiled")
    return torch.compile(_update, dynamic=True, fullgraph=True, options=options)


def _update(
    formula: Callable[..., None],
    param: Tensor,
    grad: Tensor,
    state: Mapping[str, Tensor],
    numbers: Tensor,
    names: tuple[str, ...],
    flags: Mapping[str, Any],
) -> None:
    lr, noise = numbers[0], numbers[1].int()
    constants = {name: numbers[index] for index, name in enumerate(names, 2)}
    if param.dtype in half.HALF:
        weight, grad, moments = half.widen(param, grad, state)
        formula(weight, grad, lr, **moments, **constants, **flags)
        half.narrow(param, state, weight, moments, noise)
    else:
        formula(param, grad, lr, **state, **constants, **flags)
