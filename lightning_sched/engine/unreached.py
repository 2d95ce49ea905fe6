"""Warns of an optimizer inside a wrapper that has groups of its own, and that the wrapper passes no rate on to."""

from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_sched.engine.inner import InnerOptimizers, Unreached
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizers import live_rates, takes_step_hooks


class UnreachedWatch:
    def __init__(self, wrapper: Optimizer, inner: InnerOptimizers, messages: Messages) -> None:
        self._wrapper, self._inner, self._messages = wrapper, inner, messages
        self._stuck_steps: dict[tuple[int, int], int] = {}  # in a row, for each group that is watched

    def new_hooks(self) -> list[Any]:
        """Step hooks for the groups that have turned up since the last call."""
        hooks = []
        for optimizer, group in self._inner.unreached():
            if (id(optimizer), group.index) not in self._stuck_steps and takes_step_hooks(optimizer):
                self._stuck_steps[id(optimizer), group.index] = 0
                hooks.append(optimizer.register_step_pre_hook(partial(self._check, group)))
        return hooks

    def _check(self, group: Unreached, optimizer: Optimizer, *_: Any) -> None:
        key, rate = (id(optimizer), group.index), float(optimizer.param_groups[group.index]["lr"])
        wrapper_rates = live_rates(self._wrapper)
        is_stuck = rate == group.first_rate and wrapper_rates != group.first_wrapper_rates and rate not in wrapper_rates
        self._stuck_steps[key] = self._stuck_steps[key] + 1 if is_stuck else 0
        if self._stuck_steps[key] == 2:  # a multiple of the wrapper's rate can equal the first rate once
            self._messages.warn(
                f"The {type(optimizer).__name__} inside {type(self._wrapper).__name__} still steps at its own rate, "
                f"{rate:g}. Unless the wrapper scales those steps, the schedule does not reach it: put its groups "
                "into the wrapper's param_groups."
            )
