"""Counts an optimizer's updates in manual optimization, where `global_step` sums over all optimizers."""

from collections.abc import Callable

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_sched.callback import repairs
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.optimizers import fires_step_hooks
from lightning_sched.engine.state import OptimizerState
from lightning_sched.engine.updates import UpdateWatcher, is_dummy_step


def updates_in_checkpoint(optimizer: Optimizer, saved: OptimizerState | None, estimate: int) -> int:
    if saved:
        return saved.step
    counts = [int(state["step"]) for state in optimizer.state.values() if state and "step" in state]
    return max(counts, default=estimate)


class UpdateCounter:
    """Gives each `step()` its rate, and counts it. torch's hooks show the steps, but not those that a scaler skips."""

    def __init__(
        self, trainer: Trainer, controller: Controller, write: Callable[[], None], log: Callable[[], None]
    ) -> None:
        """`write` prepares an update. `log` is called after one that is made between batches."""
        self._controller, self._write, self._log = controller, write, log
        self._is_updating = False
        self._batch_began_at: int | None = None
        self._watcher = UpdateWatcher(controller, self._begin, self._end)
        controller.claim.hooks += self._watcher.hooks
        if not fires_step_hooks(controller.optimizer):
            controller.claim.hooks.append(repairs.StepBracket(trainer, controller.optimizer, self._watcher))

    def start_batch(self) -> None:
        self._watcher.reset()
        self._batch_began_at, self._is_updating = self._controller.step, False

    def before_optimizer_step(self) -> None:
        """Handle Lightning's hook. It normally comes within the step.

        Under a gradient scaler it comes before the step, and the step may then be skipped.
        """
        if self._watcher.depth == 0:
            self._end()
            self._begin()

    @property
    def has_updated_in_this_batch(self) -> bool:
        return self._batch_began_at is not None and self._controller.step > self._batch_began_at

    def end_batch(self) -> int:
        """Return the number of updates in the batch."""
        if self._watcher.depth == 0:
            self._end()
        began_at, self._batch_began_at = self._batch_began_at, None
        return 0 if began_at is None else self._controller.step - began_at

    def _begin(self) -> None:
        if self._batch_began_at is not None or not is_dummy_step(self._controller.optimizer):
            self._is_updating = True
            self._write()

    def _end(self) -> None:
        if self._is_updating:
            self._is_updating = False
            self._controller.after_update()
            self._controller.advance()
            if self._batch_began_at is None:
                self._log()
