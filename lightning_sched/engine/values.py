"""Writes the scheduled values other than the rate: the settings of groups, and the attributes of the module."""

import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DataParallel, DistributedDataParallel

from lightning_sched.config.errors import ConfigError, Key, Messages, about, misspelt, printable, shown, within
from lightning_sched.integrations import WRAPPED_MODULES
from lightning_sched.plan.plan import BETAS, Plan
from lightning_sched.plan.planner import check_beta
from lightning_sched.schedules.durations import Position
from lightning_sched.schedules.planned import PlannedSchedule

_BATCHES_BETWEEN_READINGS = 100
OwnTensors = dict[tuple[int, str], Tensor]  # the settings that are filled in place, by their group's index and name


def write_hyperparameters(
    plan: Plan, groups: Sequence[dict[str, Any]], position: Position, tensors: OwnTensors
) -> list[tuple[str, float]]:
    """Return the schedules' values, by their keys in a log. A decay for all groups keeps the ratios between them."""
    values = {place: schedule.at(position) for place, schedule in plan.hyperparameter_schedules.items()}
    logged = []
    for (name, index), value in values.items():  # those of single groups come last, and so win
        if name in BETAS:
            schedule = plan.hyperparameter_schedules[name, index]
            check_beta(value, schedule, position[schedule.clock])
        for each in range(len(groups)) if index is None else [index]:
            is_shared_decay = name == "weight_decay" and index is None
            share = (plan.groups[each].settings.get(name) or 0) / plan.top_decay if is_shared_decay else 1
            _write(groups[each], (each, name), value * share, tensors)
        logged.append((name if index is None else f"{name}/{plan.groups[index].name}", value))
    return logged


def _write(group: dict[str, Any], place: tuple[int, str], value: float, tensors: OwnTensors) -> None:
    def like(old: Any, new: float) -> Any:
        """A tensor is filled, for a compiled or captured step. Each group gets its own, since they may share one."""
        if not isinstance(old, Tensor):
            return new
        if place not in tensors:
            tensors[place] = old.detach().clone()
        return tensors[place].fill_(new)

    _, name = place
    if name in group:
        is_without_buffer = name == "momentum" and "centered" in group and value == 0
        # At a momentum of exactly 0, RMSprop would keep no buffer for later.
        group[name] = like(group[name], sys.float_info.min if is_without_buffer else value)
    if name in BETAS and len(group.get("betas", ())) > BETAS[name]:
        group["betas"] = tuple(like(old, value) if i == BETAS[name] else old for i, old in enumerate(group["betas"]))


class AttributeWriter:
    """Looks each path up again at every write, since a submodule or a buffer may have been replaced."""

    def __init__(self, module: Module | None, messages: Messages) -> None:
        self._module, self._messages = module, messages
        self.written: list[tuple[str, float]] = []
        self._numbers: dict[str, Any] = {}  # as they were read back
        self._batches = self._next_reading = 0  # of the tensors, which waits for their device
        self._has_been_right = False  # at the last reading

    def check(self, paths: Collection[str]) -> None:
        """Raise `ConfigError` for an attribute that cannot be scheduled."""
        tensors: dict[int, str] = {}
        for path in paths:
            with within("values", path):
                value = self._read(path)
                if isinstance(value, bool) or not isinstance(value, Real | Tensor | None):
                    raise ConfigError(f"is {shown(value)}; only a number or a tensor can be scheduled")
                if not isinstance(value, Tensor):
                    continue
                if not value.is_floating_point() or value.element_size() < 4:
                    problem = f"is a tensor of {value.dtype}, which rounds its values"
                    raise ConfigError(f"{problem}; make it float32, or a plain number")
                if self._read(path) is not value:
                    raise ConfigError("is computed anew each time, so it cannot be filled; schedule what it comes from")
                if (other := tensors.setdefault(id(value), path)) != path:
                    raise ConfigError(printable(f"is the same tensor as {other}; schedule only one of the two"))

    def write(self, schedules: Mapping[str, PlannedSchedule], position: Position) -> None:
        written = []
        for path, schedule in schedules.items():
            try:
                written.append((path, schedule.at(position)))
                self._set(*written[-1])
            except ConfigError as error:
                raise ConfigError(error.problem, "values", path) from None
        self.written = written

    def put_back(self) -> None:
        """Write the last values again."""
        for path, value in self.written:
            if isinstance(now := self._read(path), Tensor):
                now.data.fill_(value)  # past autograd, since a hook may have put it into a graph
            else:
                self._set(path, value)

    def refuse_another_writer(self) -> None:
        """Call it when a batch has used the values. It is then too late to put one back."""
        reads_tensors, self._batches = self._batches >= self._next_reading, self._batches + 1
        is_right = True
        for path, value in self.written:
            now = self._read(path)
            is_tensor = isinstance(now, Tensor)
            if is_tensor and (now.requires_grad or not reads_tensors):  # a trained one moves anyway
                continue
            if not (_holds(now, value) if is_tensor else now in (value, self._numbers.get(path, value))):
                is_right = False
                if not (is_tensor and self._has_been_right):  # a load may have set a buffer, for this batch alone
                    problem = f"something else has set it to {shown(now)} for a batch that was to get {value:g}"
                    hint = ". If a load did that, load the module before the schedule" if is_tensor else ""
                    raise ConfigError(f"{problem}; remove that code, or call release() first{hint}", "values", path)
        if reads_tensors:
            self._has_been_right = is_right
            self._next_reading += _BATCHES_BETWEEN_READINGS if is_right else 1

    def present(self, paths: Collection[str]) -> dict[str, float]:
        """What these attributes hold now, if that is one number."""
        found = {}
        for path in paths:
            with suppress(ConfigError, TypeError, ValueError):
                (found[path],) = torch.as_tensor(self._read(path), dtype=torch.float64, device="cpu").unique().tolist()
        return found

    def restore(self, values: Mapping[str, float], paths: Collection[str]) -> None:
        for path in values.keys() & paths:
            with within("values", path):
                self._set(path, values[path])

    def are_on_cuda(self, paths: Collection[str]) -> bool:
        return all(getattr(self._read(path), "is_cuda", False) for path in paths)

    def _read(self, path: str) -> Any:
        return getattr(*self._place_of(path))

    def _place_of(self, path: str) -> tuple[Any, str]:
        if self._module is None:
            raise ConfigError("is an attribute of the module; pass module= too")
        return _owner_and_name(self._module, path)

    def _set(self, path: str, value: float) -> None:
        owner, name = self._place_of(path)
        old = getattr(owner, name)
        if isinstance(old, Tensor):  # it is not read, which would wait for its device
            with torch.no_grad():
                old.fill_(value)
            return
        if old != self._numbers.get(path, old):
            problem = f"something else has set it to {shown(old)}. It is put back before the next batch"
            self._messages.warn(about(Key(("values", path)), f"{problem}. Remove that code."), f"values.{path}")
        try:
            setattr(owner, name, value)
        except Exception as error:  # each kind of read-only object has its own
            raise ConfigError(printable(f"cannot be set: {str(error).splitlines()[0]}")) from None
        self._numbers[path] = getattr(owner, name)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # each new value would compile it again
def _holds(tensor: Tensor, value: float) -> bool:
    return bool(((tensor == value) | (tensor.float() == value)).all())  # it may have been cast since


def _owner_and_name(module: Module, path: str) -> tuple[Any, str]:
    *parents, name = path.split(".")
    owner = module
    for parent in parents:
        owner = getattr(_holder_of(parent, owner), parent)
    return _holder_of(name, owner), name


def _holder_of(name: str, owner: Any) -> Any:
    """Return the object on which to set the attribute.

    A wrapper forwards reads but may keep writes to itself, so the module inside it is preferred.
    """
    children = owner._modules if isinstance(owner, Module) else {}
    keys = ("module",) if isinstance(owner, DistributedDataParallel | DataParallel) else WRAPPED_MODULES
    for key in keys:
        if key in children and name != key and name not in vars(owner):
            return _holder_of(name, children[key])
    if not hasattr(owner, name):
        near = misspelt(name, [*dir(owner), *children])
        fix = f"did you mean {near}?" if near else "give it a first value when the module is constructed"
        if isinstance(owner, dict | list) or "[" in name:
            fix = "a path has only attributes and submodules, as in layers.0.p, and no entries of a dict or a list"
        raise ConfigError(printable(f"{type(owner).__name__} has no attribute {name}; {fix}"))
    return owner
