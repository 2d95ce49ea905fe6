"""Stops a run on SIGTERM, or on Slurm's signal to requeue it."""

import signal
import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_sched.callback import internals
from lightning_sched.callback.hooks import EitherCallback
from lightning_sched.cli.commands.run_callbacks import KeepLatest


class Stopped(SystemExit):
    """A signal has stopped the run after a whole update. The exit status says which."""


class StopOnSignal(EitherCallback):
    """Lightning's handlers save or stop at any point of a batch. This one lets all ranks finish their update first."""

    def __init__(self, saver: KeepLatest | None) -> None:
        self._saver = saver
        self.received = self._step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if number := internals.requeue_signal(trainer):  # Lightning then installs no handler of its own
            signal.signal(number, self._note)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signal.signal(signal.SIGTERM, self._note)  # Lightning puts the earlier one back when the fit ends

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signal.signal(signal.SIGTERM, self._note)
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        def on_any_rank(decision: bool) -> bool:
            return trainer.strategy.reduce_boolean_decision(decision, all=False)

        has_updated, self._step = trainer.global_step != self._step, trainer.global_step
        received = self.received
        if not has_updated or not on_any_rank(received != 0) or on_any_rank(trainer.should_stop):
            return
        requeue = internals.requeue_signal(trainer)
        number = requeue if requeue and on_any_rank(received == requeue) else signal.SIGTERM
        if self._saver:
            self._saver.save_after_batch(trainer)
        if trainer.is_global_zero:
            print(f"\nStopped by {signal.Signals(number).name} after {self._step:,} updates.", file=sys.stderr)
        trainer.strategy.barrier()
        raise Stopped(128 + number)

    def _note(self, number: int, frame: object) -> None:
        self.received = self.received or number
