"""Makes sure that what is written into a wrapper's parameter groups reaches the optimizers that really step.

Most wrappers share their groups with the optimizer inside, until `load_state_dict` gives that one new groups. Others
have groups of their own, and may or may not pass their rates on.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizers import takes_step_hooks
from lightning_sched.engine.wrappers import attributes_of, search

Group = dict[str, Any]


@dataclass
class _Link:
    """Ties one group of an inner optimizer to the wrapper's group that has its parameters."""

    outer: int  # the index of that group
    group: Group  # the inner one, as it was last seen
    copied_keys: Collection[str] | None = None  # `None` if the two are one dict


class InnerOptimizers:
    """Construct it before any state is loaded. It does nothing for a plain optimizer."""

    def __init__(self, wrapper: Optimizer) -> None:
        self._wrapper = wrapper
        # Only these attributes are searched at each update, since others can be large.
        self._attributes = [name for name, value in attributes_of(wrapper).items() if search(wrapper, [value])]
        self.all = self._find()
        self._with_the_same_list = [i for i, each in enumerate(self.all) if each.param_groups is wrapper.param_groups]
        self._links: dict[tuple[int, int], _Link | None] = {}  # by the index of the optimizer, and of its group
        self._link_new_groups()

    @property
    def reached(self) -> list[Optimizer]:
        """Those that get the wrapper's rates."""
        numbers = {number for (number, _), link in self._links.items() if link}
        return [each for number, each in enumerate(self.all) if number in numbers]

    @property
    def with_the_same_groups(self) -> list[Optimizer]:
        return [each for number, each in enumerate(self.all) if number in self._with_the_same_list]

    def reconnect(self) -> None:
        """Where either side's groups have been replaced or added to, give the other side the same."""
        self.all = self._find()
        outer, newest = self._wrapper.param_groups, {}
        linked = list(self._linked())
        for link, groups, index in linked:
            if link.copied_keys is not None:
                if groups[index] is not link.group:
                    link.group = groups[index]
                    link.group["lr"] = outer[link.outer]["lr"]
            elif groups[index] is not link.group:
                newest[link.outer] = groups[index]
        for link, groups, index in linked:
            if link.copied_keys is None:
                link.group = groups[index] = outer[link.outer] = newest.get(link.outer, outer[link.outer])
        self._share_added_groups()
        self._link_new_groups()

    def copy(self, keys: Collection[str]) -> None:
        """Give these settings of the wrapper's groups to the inner groups that are only copies of them."""
        outer = self._wrapper.param_groups
        for link, groups, index in self._linked():
            groups[index].update({key: outer[link.outer][key] for key in link.copied_keys or () if key in keys})

    def watch_unreached(self, messages: Messages) -> list[RemovableHandle]:
        """Hooks that warn if an inner optimizer with a rate of its own steps at it, though the wrapper's has moved."""
        reached = {id(p) for link, _, _ in self._linked() for p in link.group["params"]}
        hooks = []
        for (number, index), link in self._links.items():
            inner = self.all[number]
            group = inner.param_groups[index]
            # Beside one that is reached, it is a second stage with a rate of its own, like DiLoCo's outer optimizer.
            if not link and group["params"] and id(group["params"][0]) not in reached and takes_step_hooks(inner):
                check = partial(self._warn_if_stuck, messages, index, group.get("lr"), self._rates())
                hooks.append(inner.register_step_pre_hook(check))
        return hooks

    def _warn_if_stuck(
        self, messages: Messages, index: int, first_rate: Any, first_rates: list[Any], inner: Optimizer, *_: Any
    ) -> None:
        rate, rates = inner.param_groups[index].get("lr"), self._rates()
        if type(rate) is float and rate == first_rate and rates != first_rates and rate not in rates:
            messages.warn(
                f"The {type(inner).__name__} inside {type(self._wrapper).__name__} still steps at its own rate, "
                f"{rate:g}, so the schedule does not reach it. Put its groups into the wrapper's param_groups.",
                topic=f"the rate of {id(inner)}",
            )

    def _rates(self) -> list[Any]:
        return [group["lr"] for group in self._wrapper.param_groups]

    def _find(self) -> list[Optimizer]:
        return search(self._wrapper, [getattr(self._wrapper, name, None) for name in self._attributes])

    def _linked(self) -> Iterator[tuple[_Link, list[Group], int]]:
        """Each link, with the list that holds its inner group and the index in that list."""
        for (number, index), link in self._links.items():
            groups = self.all[number].param_groups if number < len(self.all) else []
            if link and index < len(groups) and link.outer < len(self._wrapper.param_groups):
                yield link, groups, index

    def _share_added_groups(self) -> None:
        outer = self._wrapper.param_groups
        for inner in self.with_the_same_groups:
            if inner.param_groups is not outer:
                outer += inner.param_groups[len(outer) :]
                # One list again, so that a group that is added to either is in both at once.
                with suppress(AttributeError):  # a wrapper that only shows the list of the optimizer inside it
                    inner.param_groups = outer
        # A wrapper around several optimizers lists all of their groups.
        for number in {number for (number, _), link in self._links.items() if link and link.copied_keys is None}:
            for index, group in enumerate(self.all[number].param_groups if number < len(self.all) else []):
                if (number, index) not in self._links and self._outer_index(group) is None:
                    outer.append(group)

    def _link_new_groups(self) -> None:
        for number, inner in enumerate(self.all):
            for index, group in enumerate(inner.param_groups):
                if (number, index) not in self._links:
                    is_shared = number in self._with_the_same_list
                    self._links[number, index] = _Link(index, group) if is_shared else self._link(group)

    def _link(self, group: Group) -> _Link | None:
        """A group that is not the wrapper's own is taken for a copy if it starts with the same rate."""
        index = self._outer_index(group)
        if index is None:
            return None
        outer = self._wrapper.param_groups[index]
        if group is outer:
            return _Link(index, group)
        alike = {key for key in group.keys() & outer.keys() if key != "params" and repr(group[key]) == repr(outer[key])}
        return _Link(index, group, alike | {"lr"}) if "lr" in alike or group["params"] is outer["params"] else None

    def _outer_index(self, group: Group) -> int | None:
        first = next(iter(group["params"]), None)
        groups = enumerate(self._wrapper.param_groups)
        return next((i for i, outer in groups if outer is group or any(p is first for p in outer["params"])), None)
