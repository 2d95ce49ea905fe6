"""Makes sure that what is written into a wrapper's parameter groups reaches the optimizers that really step.

A wrapper shows them in its `param_groups`, or holds them in an attribute, or in a list or dict there. Most wrappers
share their groups with the optimizer inside, until `load_state_dict` gives one side new groups. Others have groups of
their own, and must pass their rates on. That goes for a hidden optimizer too, which shows itself when it steps.
"""

import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.optimizers import attributes_of, inner_optimizers, live_rates
from lightning_sched.integrations import Group
from lightning_sched.optim.groups.frozen import takes_step_hooks
from lightning_sched.optim.keys import SCHEDULE
from lightning_sched.optim.lookout import Lookout

_Place = tuple[int, int]  # the index of an inner optimizer, and of a group within it


@dataclass
class _Link:
    """Ties one group of an inner optimizer to the wrapper's group that has its parameters."""

    outer: int  # the index of that group
    group: Group  # the inner one, as it was last seen
    is_shared: bool  # the two are one dict. Otherwise one is a copy of the other


@dataclass
class _OwnGroup:
    """An inner group that is left to the wrapper, with the rates at which it was first seen."""

    index: int
    first_rate: float
    first_wrapper_rates: list[float]
    stuck_steps: int = 0  # in a row
    is_watched: bool = False


class Wrapper:
    """The optimizers inside one that may wrap others. Construct it before any state is loaded."""

    def __init__(self, wrapper: Optimizer) -> None:
        self._wrapper, self._first_groups = wrapper, list(wrapper.param_groups)
        self._attributes: list[str] = []  # only these are searched at each update, since others can be large
        self.all: list[Optimizer] = []
        self._links: dict[_Place, _Link] = {}
        self._others: dict[_Place, _OwnGroup | None] = {}  # `None` for a group whose own rate is meant
        self._with_the_same_list: list[int] = []
        self.is_scheduled = True  # until it is handed over
        self._constructed_rates = live_rates(wrapper)
        self.lookout: Lookout | None = None
        self.search_all_attributes()

    def search_all_attributes(self) -> None:
        """Search the wrapper for optimizers.

        Call it again after the first update, in which some wrappers build theirs.
        """
        wrapper = self._wrapper
        self._attributes = [name for name in attributes_of(wrapper) if inner_optimizers(wrapper, [name])]
        known, self.all = len(self.all), self._find()
        if not known:
            self._with_the_same_list = [
                i for i, each in enumerate(self.all) if each.param_groups is wrapper.param_groups
            ]
        self._link_new_groups()

    @property
    def reached(self) -> list[Optimizer]:
        """The inner optimizers that get the wrapper's rates."""
        numbers = {number for number, _ in self._links}
        return [each for number, each in enumerate(self.all) if number in numbers]

    @property
    def with_the_same_groups(self) -> list[Optimizer]:
        return [each for number, each in enumerate(self.all) if number in self._with_the_same_list]

    def refuse_a_hidden_optimizer(self) -> None:
        for each in (self._wrapper, *self.all):
            if not (takes_step_hooks(each) or inner_optimizers(each) or _saves_the_groups_that_it_shows(each)):
                raise ConfigError(
                    f"{type(each).__name__} steps an optimizer that the schedule does not reach. Hold that optimizer "
                    "in an attribute of the wrapper, or in a list or dict there, and not in a closure or another object"
                )

    def _new_hooks(self) -> list[Any]:
        """Step hooks for the inner groups that are left to the wrapper, if they are new since the last call."""
        hooks = []
        for (number, _), group in self._others.items():
            if group and not group.is_watched and self._has(number) and takes_step_hooks(self.all[number]):
                group.is_watched = True
                hooks.append(self.all[number].register_step_pre_hook(partial(self._refuse_if_stuck, group)))
        return hooks

    def attach(self) -> list[Any]:
        """Return the hooks for a run that takes charge."""
        for group in filter(None, self._others.values()):
            group.is_watched = False
        self.lookout = Lookout(self._watch_if_hidden)
        return [self.lookout, *self._new_hooks()]

    def follow(self, step: int) -> list[Any]:
        """Call it before each update. Return any new hooks."""
        if self.lookout and not self.lookout.goes_on_at(step):
            self.lookout = None
        if self.all:
            self.reconnect()
        return self._new_hooks()

    def reconnect(self) -> None:
        """Where either side's groups have been replaced or added to, give the other side the same."""
        if not self._attributes:
            self._keep_the_first_groups()
        self.all = self._find()
        outer, linked = self._wrapper.param_groups, list(self._linked())
        # If a load has replaced a shared group on both sides, the inner one wins, since it is the one that steps.
        replaced = {
            link.outer: groups[index]
            for link, groups, index in linked
            if link.is_shared and groups[index] is not link.group
        }
        for link, groups, index in linked:
            if link.is_shared:
                groups[index] = outer[link.outer] = replaced.get(link.outer, outer[link.outer])
            elif groups[index] is not link.group:
                groups[index]["lr"] = outer[link.outer]["lr"]
            link.group = groups[index]
        self._share_added_groups()
        self._link_new_groups()

    def copy(self, keys: Collection[str]) -> None:
        """Give these settings of the wrapper's groups to the inner groups that are only copies of them."""
        for link, groups, index in self._linked():
            if not link.is_shared:
                outer, inner = self._wrapper.param_groups[link.outer], groups[index]
                inner.update({key: outer[key] for key in keys if key in outer and key in inner})

    def _watch_if_hidden(self, inner: Optimizer) -> list[Any]:
        if inner in (self._wrapper, *self._find()) or not _is_called_by(self._wrapper):
            return []
        hooks = []
        for index, group in enumerate(inner.param_groups):
            if _must_follow(group):
                rate, constructed = float(group["lr"]), self._constructed_rates
                own = _OwnGroup(index, rate, constructed if rate in constructed else live_rates(self._wrapper))
                hooks.append(inner.register_step_pre_hook(partial(self._refuse_if_stuck, own)))
        return hooks

    def _refuse_if_stuck(self, group: _OwnGroup, inner: Optimizer, *_: Any) -> None:
        rate, wrapper_rates = float(inner.param_groups[group.index]["lr"]), live_rates(self._wrapper)
        is_stuck = rate == group.first_rate and wrapper_rates != group.first_wrapper_rates and rate not in wrapper_rates
        group.stuck_steps = group.stuck_steps + 1 if is_stuck else 0
        # A multiple of the wrapper's rate can equal the first one once.
        if group.stuck_steps == 2 and self.is_scheduled:
            raise ConfigError(
                f"the {type(inner).__name__} inside {type(self._wrapper).__name__} still steps at its own rate, "
                f"{rate:g}, so the schedule does not reach it. Put its groups into the wrapper's param_groups. If that "
                f'rate is meant, as when the wrapper scales those steps, give its groups "{SCHEDULE}": {rate:g}'
            )

    def _keep_the_first_groups(self) -> None:
        """A load has replaced the dicts, and an optimizer that we cannot see may share the first ones."""
        groups = self._wrapper.param_groups
        for index, (first, loaded) in enumerate(zip(self._first_groups, groups)):
            if loaded is not first and takes_step_hooks(self._wrapper):
                first.clear()
                first.update(loaded)
                groups[index] = first

    def _find(self) -> list[Optimizer]:
        return inner_optimizers(self._wrapper, self._attributes)

    def _has(self, number: int) -> bool:
        return number < len(self.all)

    def _linked(self) -> Iterator[tuple[_Link, list[Group], int]]:
        """Each link, with the list that holds its inner group and the index in that list."""
        for (number, index), link in self._links.items():
            groups = self.all[number].param_groups if self._has(number) else []
            if index < len(groups) and link.outer < len(self._wrapper.param_groups):
                yield link, groups, index

    def _unseen_groups(self) -> dict[_Place, Group]:
        groups = {(n, i): group for n, each in enumerate(self.all) for i, group in enumerate(each.param_groups)}
        return {
            place: group for place, group in groups.items() if place not in self._links and place not in self._others
        }

    def _share_added_groups(self) -> None:
        outer = self._wrapper.param_groups
        for inner in self.with_the_same_groups:
            if inner.param_groups is not outer:
                outer += inner.param_groups[len(outer) :]
                # One list again, so that a group that is added to either is in both at once.
                with suppress(AttributeError):  # a wrapper that only shows the list of the optimizer inside it
                    inner.param_groups = outer
        # A wrapper around several optimizers lists all of their groups.
        for (number, _), group in self._unseen_groups().items():
            shares_others = any(link.is_shared for (n, _), link in self._links.items() if n == number)
            if shares_others and self._outer_index(group) is None:
                outer.append(group)

    def _link_new_groups(self) -> None:
        if not (unseen := self._unseen_groups()):
            return
        outer = self._wrapper.param_groups
        shared = {id(group): index for index, group in enumerate(outer)}
        for place, group in unseen.items():
            if id(group) in shared:
                self._links[place] = _Link(shared[id(group)], group, is_shared=True)
        for place, group in self._unseen_groups().items():
            index = self._outer_index(group)
            if any(link.outer == index and link.is_shared for link in self._links.values()):
                self._others[place] = None  # a second stage, like DiLoCo's outer optimizer
            elif index is not None and _is_a_copy(group, outer[index]):
                self._links[place] = _Link(index, group, is_shared=False)
            elif _must_follow(group):
                self._others[place] = _OwnGroup(place[1], float(group["lr"]), live_rates(self._wrapper))
            else:
                self._others[place] = None

    def _outer_index(self, group: Group) -> int | None:
        """The wrapper's group that holds the first parameter of this one."""
        first = next(iter(group["params"]), None)
        groups = enumerate(self._wrapper.param_groups)
        return next((i for i, outer in groups if outer is group or any(p is first for p in outer["params"])), None)


def _is_called_by(wrapper: Optimizer) -> bool:
    """Whether the wrapper's `step` has led here, and not through a closure, which would have the model at hand."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    for depth, frame in enumerate(frames):
        # Reading a frame's variables keeps them alive, so the loop's own frames are left alone.
        if frame.f_code.co_name == "step" and frame.f_locals.get("self") is wrapper:
            return not any(isinstance(each, Module) for inner in frames[:depth] for each in inner.f_locals.values())
    return False


def _must_follow(inner: Group) -> bool:
    """Whether an inner group's rate must move with the wrapper's. A schedule of its own says that it need not."""
    return bool(inner["params"]) and inner.get("lr") is not None and SCHEDULE not in inner


def _is_a_copy(inner: Group, outer: Group) -> bool:
    """Whether the inner group is a copy of the wrapper's.

    An equal rate is not enough, since the wrapper may multiply the inner steps by its own rate.
    """
    has_its_parameters = set(map(id, inner["params"])) <= set(map(id, outer["params"]))
    settings = inner.keys() - {"params"}
    return has_its_parameters and all(key in outer and repr(inner[key]) == repr(outer[key]) for key in settings)


def _saves_the_groups_that_it_shows(wrapper: Optimizer) -> bool:
    """Write a mark into its groups, and look for that in its saved state, which comes from the optimizer that steps."""
    if getattr(type(wrapper), "state_dict", Optimizer.state_dict) is Optimizer.state_dict:
        return True
    group, mark = wrapper.param_groups[0], 0.123456789
    rate, group["lr"] = group["lr"], mark
    try:
        return bool((wrapper.state_dict().get("param_groups") or [group])[0].get("lr", mark) == mark)
    finally:
        group["lr"] = rate
