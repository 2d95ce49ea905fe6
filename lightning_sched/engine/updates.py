"""Sees an optimizer's updates through torch's step hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from lightning_sched.engine.controller import Controller
from lightning_sched.engine.optimizers import takes_hooks, wrapped_optimizers


@torch.compiler.disable  # type: ignore[untyped-decorator]
def call_uncompiled(function: Callable[..., None], *arguments: Any) -> None:
    """Each new step would be compiled again. Callers ask `is_dynamo_compiling` first, since this costs microseconds."""
    function(*arguments)


class UpdateWatcher:
    """Calls `on_begin` and `on_end` once for each update.

    One update can fire the hooks several times: twice for a subclass, and once more for each optimizer within a
    wrapper. So nested steps are one update, and so are steps of different inner optimizers in a row.
    """

    def __init__(
        self, controller: Controller, on_begin: Callable[[], None], on_end: Callable[[], None] | None = None
    ) -> None:
        self._controller, self._on_begin, self._on_end = controller, on_begin, on_end
        self.depth = 0  # of the steps under way
        self._is_open = False
        self._stepped: set[int] | None = None  # the ids of the optimizers that took part in the last update
        self._hooks = []
        for optimizer in filter(takes_hooks, [controller.optimizer, *wrapped_optimizers(controller.optimizer)]):
            self._hooks.append(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))

    @property
    def sees_steps(self) -> bool:
        return bool(self._hooks)

    def begin(self, may_be_open: bool = False) -> None:
        """An update begins, of which the hooks may see nothing, as when a gradient scaler skips it."""
        if not (self._is_open and (may_be_open or self.depth)):
            self._end()
            self._is_open, self._stepped = True, set()
            self._on_begin()

    def settle(self) -> None:
        """No update is under way: one that no hook has ended is over, and one that raised is forgotten."""
        if self._is_open and self.depth == 0:
            self._end()
        self.depth, self._is_open, self._stepped = 0, False, None

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if is_dynamo_compiling():
            call_uncompiled(self._before_step, optimizer)
            return
        if self.depth == 0 and not self._is_open:
            is_new = self._stepped is None or id(optimizer) in self._stepped or optimizer is self._controller.optimizer
            if is_new and not self._is_dummy_step(optimizer):
                self.begin()
        if self._stepped is not None:
            self._stepped.add(id(optimizer))
        self.depth += 1

    def _after_step(self, *_: Any) -> None:
        if is_dynamo_compiling():
            call_uncompiled(self._after_step)
            return
        self.depth -= 1
        if self.depth == 0:
            self._end()

    def _end(self) -> None:
        if self._is_open:
            self._is_open = False
            if self._on_end:
                self._on_end()

    def _is_dummy_step(self, optimizer: Optimizer) -> bool:
        """torch's distributed checkpoints step an optimizer that has no state, at rate 0 and with zero gradients."""
        if optimizer.state or (self._controller.values.main and self._controller.is_intact()):
            return False
        if any(group["lr"] for group in optimizer.param_groups):
            return False
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        return bool(grads) and not any((grad.to_local() if hasattr(grad, "to_local") else grad).any() for grad in grads)
