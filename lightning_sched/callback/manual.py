"""The clock of an optimizer in manual optimization, where `global_step` sums over all of them."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_sched.callback.driver import Driver


def takes_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Wrappers that skip `Optimizer.__init__` do not."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


class ManualClock:
    """Gives each `step()` its rate, and counts it.

    Lightning's wrapper of the optimizer is the witness, since it also sees an update that a gradient scaler
    skips. torch's hooks add the steps that bypass it, also those of an inner optimizer, such as SAM has.
    Only the outermost of nested calls counts.
    """

    def __init__(self, driver: Driver, lightning_optimizer: Any, after_stray_update: Callable[[], None]) -> None:
        """`after_stray_update` is called for an update between batches."""
        self._driver, self._wrapper, self._after_stray_update = driver, lightning_optimizer, after_stray_update
        self._depth = self._updates = 0
        self._is_in_batch = self._is_update = False
        self._step = lightning_optimizer.step
        lightning_optimizer.step = self._counted_step
        self._hooks = []
        for optimizer in (driver.optimizer, *vars(driver.optimizer).values()):
            if isinstance(optimizer, torch.optim.Optimizer) and takes_hooks(optimizer):
                self._hooks.append(optimizer.register_step_pre_hook(self._enter))
                self._hooks.append(optimizer.register_step_post_hook(self._leave))

    def start_batch(self) -> None:
        self._is_in_batch, self._updates, self._depth = True, 0, 0

    def end_batch(self) -> int:
        """Return the number of updates in the batch."""
        self._is_in_batch = False
        return self._updates

    def detach(self) -> None:
        vars(self._wrapper).pop("step", None)
        for hook in self._hooks:
            hook.remove()

    def _counted_step(self, *args: Any, **kwargs: Any) -> Any:
        self._enter()
        result = self._step(*args, **kwargs)
        self._leave()
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, raw_optimizer: Any = None, *_: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            # To save an optimizer that has no state yet, torch's distributed checkpoints step it at rate 0.
            may_be_dummy = raw_optimizer is not None and not self._is_in_batch and not raw_optimizer.state
            self._is_update = not (may_be_dummy and not any(group["lr"] for group in raw_optimizer.param_groups))
            if self._is_update:
                self._driver.before_update()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0 and self._is_update:
            self._driver.verify()
            self._driver.step += 1
            self._updates += 1
            if not self._is_in_batch:
                self._after_stray_update()
