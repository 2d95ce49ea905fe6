"""The command's own callbacks: one closes a run with a validation, and one keeps its checkpoint."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch import LightningModule, Trainer

from lightning_sched.callback.hooks import EitherCallback

if TYPE_CHECKING:
    _Checkpoint = lightning.pytorch.callbacks.Checkpoint
else:

    class _Checkpoint(lightning.pytorch.callbacks.Checkpoint, pytorch_lightning.callbacks.Checkpoint):
        """For the Trainers of both packages."""


class ValidateAtEnd(EitherCallback):
    """Lightning validates and logs a last time when it is told to stop, but not at `max_steps`."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True


class KeepLatest(_Checkpoint):
    """Keeps one checkpoint, which is whole whenever the process is killed."""

    def __init__(self, path: Path, every: int) -> None:
        self._path, self._every = path, every
        self._seen = self._saved = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen = self._saved = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        is_due = trainer.global_step // self._every > self._seen // self._every
        self._seen = trainer.global_step
        # A stop is saved here and not at the end, from where Lightning would skip the rest of the epoch.
        if is_due or (trainer.should_stop and self._saved != trainer.global_step):
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saved != trainer.global_step:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        self._saved, scratch = trainer.global_step, self._path.with_suffix(".partial")
        trainer.save_checkpoint(scratch, weights_only=False)
        if trainer.is_global_zero:
            if self._path.is_dir():  # as a sharded checkpoint is
                shutil.rmtree(self._path)
            scratch.replace(self._path)
        trainer.strategy.barrier()
