"""Finds optimizers that we have not been given, by a hook of torch's on every step in the process."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

_FIRST_UPDATES = 32  # a gradient scaler may skip most of them


class Lookout:
    """Until it is stopped, shows `on_step` each optimizer of the process, at its first step."""

    # They share one hook. A dropped run cannot remove its own, since torch may be going through the hooks just then.
    _active: ClassVar[weakref.WeakSet["Lookout"]] = weakref.WeakSet()
    _shared_hook: ClassVar[Any] = None

    def __init__(self, on_step: Callable[[Optimizer], list[Any]]) -> None:
        self._on_step, self._seen, self._steps = weakref.WeakMethod(on_step), weakref.WeakSet[Optimizer](), set[int]()
        self._hooks: list[Any] = []  # those that `on_step` has registered
        self._active.add(self)
        Lookout._shared_hook = Lookout._shared_hook or register_optimizer_step_pre_hook(self._before_any_step)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def goes_on_at(self, step: int) -> bool:
        self._steps.add(step)
        if len(self._steps) > _FIRST_UPDATES:
            self.stop()
        return self in self._active

    def remove(self) -> None:
        self.stop()
        for hook in self._hooks:
            hook.remove()

    def stop(self) -> None:
        """Look for no more optimizers. Unlike `remove`, this may be called from a hook after a step."""
        self._active.discard(self)
        if Lookout._shared_hook and not self._active:
            Lookout._shared_hook.remove()
            Lookout._shared_hook = None

    @staticmethod
    def _before_any_step(optimizer: Optimizer, *_: Any) -> None:
        for lookout in () if is_dynamo_compiling() else list(Lookout._active):
            if optimizer not in lookout._seen and (on_step := lookout._on_step()):
                lookout._seen.add(optimizer)
                lookout._hooks += on_step(optimizer)
