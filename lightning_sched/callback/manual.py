"""The clock of an optimizer in manual optimization, where `global_step` sums over all of them."""

from typing import Any

import torch

from lightning_sched.callback.driver import Driver


def takes_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Wrappers that skip `Optimizer.__init__` do not."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


class ManualClock:
    """Gives each `step()` within a batch its rate, and counts it.

    Lightning's wrapper of the optimizer is the witness, since it also sees an update that a gradient scaler
    skips. torch's hooks add the steps that bypass it. Only the outermost of nested calls counts.
    """

    def __init__(self, driver: Driver, lightning_optimizer: Any) -> None:
        self._driver, self._wrapper = driver, lightning_optimizer
        self._depth = 0
        self._updates: int | None = None  # in this batch; `None` between batches
        self._step = lightning_optimizer.step
        lightning_optimizer.step = self._counted_step
        self._hooks = []
        if takes_hooks(driver.optimizer):
            self._hooks.append(driver.optimizer.register_step_pre_hook(self._enter))
            self._hooks.append(driver.optimizer.register_step_post_hook(self._leave))

    def start_batch(self) -> None:
        self._updates = self._depth = 0

    def end_batch(self) -> int:
        """Return the number of updates in the batch."""
        updates, self._updates = self._updates, None
        return updates or 0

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
    def _enter(self, *_: Any) -> None:
        self._depth += 1
        if self._depth == 1 and self._updates is not None:
            self._driver.before_update()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0 and self._updates is not None:
            self._driver.verify()
            self._driver.step += 1
            self._updates += 1
