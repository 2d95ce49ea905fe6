"""Finds the optimizers inside a wrapper, such as Lookahead or SAM, however the wrapper holds them."""

from collections import deque
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

_DEPTH = 8
_MOST_OBJECTS = 10_000
_PLAIN = (Tensor, Module, ModuleType, type, str, int, float, type(None))
# A Trainer and its like know every optimizer of the run, and none of those is inside the wrapper.
_FRAMEWORKS = (
    "torch",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "lightning_sched",
    "accelerate",
    "logging",
)


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers inside a wrapper, outermost first. A plain optimizer has none."""
    return search(optimizer, attributes_of(optimizer).values())


def attributes_of(holder: object) -> dict[str, Any]:
    """Return the attributes to search. An optimizer's state and groups are too large, and its hooks lead anywhere."""
    slots = [name for cls in type(holder).__mro__ for name in getattr(cls, "__slots__", ())]
    attributes = {name: getattr(holder, name, None) for name in slots} | getattr(holder, "__dict__", {})
    return {
        name: value
        for name, value in attributes.items()
        if name not in ("state", "param_groups", "defaults") and not name.endswith("_hooks")
    }


def search(wrapper: Optimizer, values: Iterable[Any]) -> list[Optimizer]:
    """The optimizers that can be reached from these `values` of the wrapper's attributes."""
    if type(wrapper).__module__.startswith("torch.optim."):  # it steps no other, whatever has been attached to it
        return []
    found, seen = [], {id(wrapper)}
    pending = deque((value, 1) for value in values)
    while pending and len(seen) < _MOST_OBJECTS:
        value, depth = pending.popleft()
        if isinstance(value, _PLAIN) or id(value) in seen:
            continue
        seen.add(id(value))
        if _is_optimizer(value):
            found.append(value)
        if depth < _DEPTH:
            pending += [(item, depth + 1) for item in _contents(value)]
    return found


def _is_optimizer(value: object) -> bool:
    """Recognise an optimizer by its members, since not every wrapper inherits from torch's class."""
    return hasattr(type(value), "step") and isinstance(getattr(value, "param_groups", None), list)


def _contents(value: Any) -> Iterable[Any]:
    match value:
        case dict():
            return value.values()
        case list() | tuple() | set() | frozenset() | deque():
            return value
        case MethodType():
            return [value.__self__]
        case partial():
            return [value.func, *value.args, *value.keywords.values()]
        case FunctionType():
            return [*(value.__defaults__ or ()), *map(_cell_value, value.__closure__ or ())]
    is_of_a_framework = type(value).__module__.partition(".")[0] in _FRAMEWORKS
    return () if is_of_a_framework and not _is_optimizer(value) else attributes_of(value).values()


def _cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None
