"""Counts an optimizer's updates in manual optimization, where `global_step` sums over all optimizers."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_sched.engine.engine import Engine
from lightning_sched.engine.optimizers import StepHooks, fires_step_hooks
from lightning_sched.engine.weights import WeightCheck
from lightning_sched.optim.groups.frozen import is_dummy_step

_LOOKS = 5
_SAME_OPTIMIZER = "Step those of self.optimizers(), or call release() before you change over to another"


class UpdateCounter:
    """Gives each `step()` its rate, and counts it. torch's hooks show the steps, but not those that a scaler skips."""

    def __init__(self, trainer: Trainer, engine: Engine, index: int, log: Callable[[Sequence[int]], None]) -> None:
        """`log` is called after an update that is made between batches."""
        self._engine, self._index, self._controller, self._log = engine, index, engine.controllers[index], log
        self._is_updating = False
        self._batch_began_at: int | None = None
        self._pause = self._longest_pause = 0  # in batches, in which none of the Trainer's optimizers has stepped
        self._weights: WeightCheck | None = None
        optimizer, hooks = self._controller.optimizer, self._controller.attachment.hooks
        self._steps = StepHooks(self._controller.snapshot.reached, self._begin, self._end)
        hooks += self._steps.hooks
        if index in engine.monitors:
            engine.monitors[index].steps = self._steps
        if not fires_step_hooks(optimizer):
            hooks.append(_StepBracket(trainer, optimizer, self._steps))

    def start_batch(self) -> None:
        self._steps.reset()
        self._batch_began_at, self._is_updating = self._controller.step, False

    def before_optimizer_step(self) -> None:
        """Handle Lightning's hook. It normally comes within the step.

        Under a gradient scaler it comes before the step, and the step may then be skipped.
        """
        if self._steps.depth == 0:
            self._end()
            self._begin()
        elif self._is_updating:
            self._controller.verify()

    @property
    def has_updated_in_this_batch(self) -> bool:
        return self._batch_began_at is not None and self._controller.step > self._batch_began_at

    def end_batch(self) -> int:
        """Return the number of updates in the batch."""
        if self._steps.depth == 0:
            self._end()
        began_at, self._batch_began_at = self._batch_began_at, None
        return 0 if began_at is None else self._controller.step - began_at

    def refuse_a_stand_in(self, has_any_stepped: bool) -> None:
        """Call it after each batch. If a pause outlasts all earlier ones, another optimizer may have taken over."""
        if has_any_stepped:
            self._pause, self._longest_pause = 0, max(self._pause, self._longest_pause)
            return
        self._pause += 1
        controller, excess = self._controller, self._pause - self._longest_pause
        is_scheduled = controller.is_in_charge and not controller.is_finished
        if 0 < excess <= _LOOKS and is_scheduled and not controller.snapshot.wraps_others:
            self._weights = self._weights or WeightCheck()
            self._weights.look(controller.optimizer, excess == 1, _SAME_OPTIMIZER)

    def _begin(self) -> None:
        if self._batch_began_at is not None or not is_dummy_step(self._controller.optimizer):
            self._is_updating = True
            self._engine.before_update(self._index)

    def _end(self) -> None:
        if self._is_updating:
            self._is_updating = False
            self._controller.after_update()
            self._engine.count_update(self._index)
            if self._batch_began_at is None:
                self._log([self._index])


class _StepBracket:
    """Lightning has no hook around a manual `step()`, and torch's do not fire for many wrappers of optimizers.

    Only for such an optimizer, this wraps the `step` of Lightning's `LightningOptimizer`, which lasts for one fit.
    """

    def __init__(self, trainer: Trainer, optimizer: Optimizer, steps: StepHooks) -> None:
        wrappers = trainer.lightning_module.optimizers()
        self._wrapper: Any = wrappers[trainer.optimizers.index(optimizer)] if isinstance(wrappers, list) else wrappers
        step = self._wrapper.step

        def watched_step(*args: Any, **kwargs: Any) -> Any:
            steps.enter()
            result = step(*args, **kwargs)
            steps.leave()
            return result

        self._wrapper.step = watched_step  # type: ignore[method-assign]

    def remove(self) -> None:
        del self._wrapper.step
