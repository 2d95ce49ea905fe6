"""Counts an optimizer's updates in manual optimization, where `global_step` sums over all optimizers."""

from collections.abc import Callable

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_sched.engine.controller import Controller
from lightning_sched.engine.state import OptimizerState
from lightning_sched.engine.updates import UpdateWatcher


def updates_in_checkpoint(trainer: Trainer, optimizer: Optimizer, saved: OptimizerState | None) -> int:
    if saved:
        return saved.step
    counts = [int(state["step"]) for state in optimizer.state.values() if state and "step" in state]
    return max(counts, default=trainer.global_step // len(trainer.optimizers))


class UpdateCounter:
    """Gives each `step()` its rate, and counts it.

    torch's hooks see every step that is made. Lightning's `on_before_optimizer_step` adds those that a gradient
    scaler skips.
    """

    def __init__(self, controller: Controller, write: Callable[[], None], log: Callable[[], None]) -> None:
        """`write` prepares an update. `log` is called after one that is made between batches."""
        self._controller, self._log = controller, log
        self._watcher = UpdateWatcher(controller, write, self._count)
        self._batch_began_at: int | None = None
        self._global_step: int | None = None

    def start_batch(self) -> None:
        self._watcher.settle()
        self._batch_began_at = self._controller.step

    def during_update(self, global_step: int) -> None:
        """Lightning calls its hook each time that a closure runs, and raises `global_step` once the step is over."""
        self._watcher.begin(may_be_open=global_step == self._global_step)
        self._global_step = global_step

    def end_batch(self) -> int:
        """Return the number of updates in the batch."""
        self._watcher.settle()
        began_at, self._batch_began_at = self._batch_began_at, None
        return 0 if began_at is None else self._controller.step - began_at

    def detach(self) -> None:
        self._watcher.detach()

    def _count(self) -> None:
        self._controller.verify()
        self._controller.advance()
        if self._batch_began_at is None:
            self._log()
