"""Repairs of Lightning's loops. Each says what Lightning 2.6 does without it."""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_sched.callback.fallback import or_else
from lightning_sched.callback.internals import find_callback
from lightning_sched.engine.updates import UpdateWatcher

_COUNTS = ("ready", "started", "processed", "completed")


@dataclass(frozen=True)
class Interruption:
    """Where in a batch a checkpoint was saved, as far as Lightning's own loop state does not show it."""

    has_made_its_update: bool  # the batch that is under way
    awaits_validation: bool  # which is due, and which a plateau has yet to count

    def record_in(self, checkpoint: dict[str, Any]) -> None:
        if self.has_made_its_update:
            _finish_batch(checkpoint)
        if self.awaits_validation:
            _keep_validation_due(checkpoint)


@or_else(None)
def _finish_batch(checkpoint: dict[str, Any]) -> None:
    """Lightning repeats a batch that was under way, even if its update had been made."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    if progress["current"]["processed"] < progress["current"]["started"]:
        for scope in ("total", "current"):
            progress[scope]["processed"] += 1


@or_else(None)
def forget_unfinished_batch(checkpoint: dict[str, Any]) -> None:
    """Lightning repeats a batch that was under way, but counts it twice in all and may take the epoch for finished.

    That moves validations by a batch, and misreads every later checkpoint of the run.
    """
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    if progress is None or progress["current"]["processed"] > progress["current"]["started"]:  # a skipped batch
        return
    total, current = progress["total"], progress["current"]
    before_this_epoch = total["ready"] - current["ready"]
    if current["processed"] < current["ready"]:
        current.update(dict.fromkeys(_COUNTS, current["completed"]))
        progress["is_last_batch"] = False
    total.update({name: before_this_epoch + current[name] for name in _COUNTS})


@or_else(None)
def _keep_validation_due(checkpoint: dict[str, Any]) -> None:
    """From a checkpoint between a batch and the end of its validation, Lightning skips all or part of that validation.

    A plateau would miss it. Lightning runs it whole if the saved loops say that it had just begun.
    """
    loops = checkpoint["loops"]["fit_loop"]
    for counts in (loops["epoch_loop.batch_progress"][scope] for scope in ("total", "current")):
        counts["completed"] = counts["processed"]
    validation = loops["epoch_loop.val_loop.batch_progress"]
    done = validation["total"]["completed"]
    validation["total"] = {"ready": done + 1, "started": done + 1, "processed": done, "completed": done}
    validation["current"] = dict.fromkeys(validation["current"], 0)
    validation["is_last_batch"] = False


@or_else(None)
def reset_validation_count(trainer: Trainer) -> None:
    """Lightning keeps an unfinished validation's count, and would resume later checkpoints in mid-validation."""
    trainer.fit_loop.epoch_loop.val_loop.batch_progress.total.reset_on_restart()


@or_else(None)
def start_next_epoch(trainer: Trainer) -> None:
    """From a checkpoint of an epoch's last batch, Lightning enters the next epoch without counting it or calling hooks.

    A job that is requeued twice would repeat an epoch.
    """
    fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    if fit_loop.restarted_mid_epoch and loop.restarted_on_train_batch_end and loop.batch_progress.is_last_batch:
        fit_loop.reset_restart_stage()


def restore_accumulation(trainer: Trainer) -> None:
    """In mid-epoch, Lightning skips the hook in which `GradientAccumulationScheduler` sets the accumulation."""
    if scheduler := find_callback(trainer, "GradientAccumulationScheduler"):
        trainer.accumulate_grad_batches = scheduler.get_accumulate_grad_batches(trainer.current_epoch)


class StepBracket:
    """Lightning has no hook around a manual `step()`, and torch's do not fire for many wrappers of optimizers.

    Only for such an optimizer, this wraps the `step` of Lightning's `LightningOptimizer`, which lasts for one fit.
    """

    def __init__(self, trainer: Trainer, optimizer: Optimizer, watcher: UpdateWatcher) -> None:
        wrappers = trainer.lightning_module.optimizers()
        self._wrapper: Any = wrappers[trainer.optimizers.index(optimizer)] if isinstance(wrappers, list) else wrappers
        step = self._wrapper.step

        def watched_step(*args: Any, **kwargs: Any) -> Any:
            watcher.enter()
            result = step(*args, **kwargs)
            watcher.leave()
            return result

        self._wrapper.step = watched_step  # type: ignore[method-assign]

    def remove(self) -> None:
        del self._wrapper.step
