"""Sets the module's attributes that `values` schedules."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DataParallel, DistributedDataParallel

from lightning_sched.config.errors import ConfigError, misspelt, shown, within
from lightning_sched.config.phrases import Key, about, printable
from lightning_sched.optim.keys import WRAPPED_MODULES


def check_attribute(module: Module | None, path: str) -> list[str]:
    """Return the warnings, and raise `ConfigError` for an attribute that cannot be scheduled."""
    if module is None:
        raise ConfigError("sets attributes of the module; pass module= too", "values")
    with within("values", path):
        value = getattr(*_owner_and_name(module, path))
        if isinstance(value, Tensor) and not value.is_floating_point():
            raise ConfigError(f"is a tensor of {value.dtype}, which would drop the fractions; make it float32")
        if isinstance(value, bool) or not isinstance(value, Real | Tensor | None):
            raise ConfigError(f"is {shown(value)}; only a number or a tensor can be scheduled")
    if isinstance(value, Tensor) and value.element_size() < 4:
        problem = f"is a tensor of {value.dtype}, which rounds its values; make it a plain number"
        return [about(Key(("values", path)), problem)]
    return []


def set_attribute(module: Module, path: str, value: float) -> None:
    """The path is followed anew each time, since a submodule or a buffer may have been replaced."""
    try:
        owner, name = _owner_and_name(module, path)
        old = getattr(owner, name)
        if isinstance(old, Tensor):
            with torch.no_grad():
                old.fill_(value)
        else:
            setattr(owner, name, value)
    except ConfigError as error:
        raise ConfigError(error.problem, "values", path) from None
    except AttributeError as error:
        raise ConfigError(printable(f"cannot be set: {error}"), "values", path) from None


def _owner_and_name(module: Module, path: str) -> tuple[Any, str]:
    *parents, name = path.split(".")
    owner = module
    for parent in parents:
        owner = getattr(_holder_of(parent, owner), parent)
    return _holder_of(name, owner), name


def _holder_of(name: str, owner: Any) -> Any:
    """A wrapper passes on what is read from it, but may keep what is set on it. So the module within it comes first."""
    children = owner._modules if isinstance(owner, Module) else {}
    keys = ("module",) if isinstance(owner, DistributedDataParallel | DataParallel) else WRAPPED_MODULES
    for key in keys:
        if key in children and name != key and name not in vars(owner):
            return _holder_of(name, children[key])
    if not hasattr(owner, name):
        near = misspelt(name, [*dir(owner), *children])
        fix = f"did you mean {near}?" if near else "give it a first value when the module is constructed"
        raise ConfigError(printable(f"{type(owner).__name__} has no attribute {name}; {fix}"))
    return owner
