"""Sees an optimizer's updates through torch's step hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from lightning_sched.engine.controller import Controller
from lightning_sched.engine.optimizers import fires_step_hooks, takes_step_hooks


@torch.compiler.disable  # type: ignore[untyped-decorator]
def call_uncompiled(function: Callable[[], None]) -> None:
    """Call a function outside `torch.compile`, which would compile it again for each step.

    This is slow, so callers check `is_dynamo_compiling` first.
    """
    function()


def is_dummy_step(optimizer: Optimizer) -> bool:
    """Whether this is the step at rate 0 with which torch's distributed checkpoints create an optimizer's state."""
    return not getattr(optimizer, "state", None) and not any(group["lr"] for group in optimizer.param_groups)


class UpdateWatcher:
    """Calls `on_begin` and `on_end` around the outermost of nested steps, such as a subclass or a wrapper makes."""

    def __init__(self, controller: Controller, on_begin: Callable[[], None], on_end: Callable[[], None]) -> None:
        self.depth = 0
        self.hooks = []
        self._on_begin, self._on_end = on_begin, on_end
        # A wrapper such as SAM steps only its inner optimizer. If it has several, the first stands for all.
        inner = [each for each in controller.inner.reached if fires_step_hooks(each)]
        for each in filter(takes_step_hooks, [controller.optimizer, *inner[:1]]):
            self.hooks += [each.register_step_pre_hook(self.enter), each.register_step_post_hook(self.leave)]

    def enter(self, *_: Any) -> None:
        if is_dynamo_compiling():
            call_uncompiled(self.enter)
            return
        if self.depth == 0:
            self._on_begin()
        self.depth += 1

    def leave(self, *_: Any) -> None:
        if is_dynamo_compiling():
            call_uncompiled(self.leave)
            return
        self.depth -= 1
        if self.depth == 0:
            self._on_end()

    def reset(self) -> None:
        """Forget a step that raised an exception, and so never ended."""
        self.depth = 0
