"""Stops a run on SIGTERM, or on Slurm's signal to requeue it."""

import signal
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_sched.callback import internals
from lightning_sched.callback.hooks import EitherCallback
from lightning_sched.cli.commands.run_callbacks import KeepLatest


class Stopped(BaseException):
    """A signal has stopped the run after a whole update."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(number, step)
        self.signal, self.step = signal.Signals(number), step


class StopOnSignal(EitherCallback):
    """Lightning's handlers save or stop at any point of a batch. This one lets all ranks finish their update first."""

    def __init__(self, saver: KeepLatest | None) -> None:
        self._saver = saver
        self._received = self._step = 0

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_over_the_handlers(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_over_the_handlers(trainer)
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        has_updated, self._step = trainer.global_step != self._step, trainer.global_step
        if not has_updated:
            return
        received, on_any_rank = self._received, partial(trainer.strategy.reduce_boolean_decision, all=False)
        if not on_any_rank(bool(received)) or on_any_rank(trainer.should_stop):
            return
        is_a_requeue = on_any_rank(received not in (0, signal.SIGTERM))
        if self._saver:
            self._saver.save_after_batch(trainer)
        raise Stopped(
            (internals.requeue_signal(trainer) if is_a_requeue else None) or signal.SIGTERM, trainer.global_step
        )

    def _take_over_the_handlers(self, trainer: Trainer) -> None:
        """Lightning puts the earlier ones back when the fit ends."""
        for number in filter(None, (signal.SIGTERM, internals.requeue_signal(trainer))):
            signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        self._received = self._received or number
