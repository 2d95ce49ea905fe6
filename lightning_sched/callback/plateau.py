"""Gives the plateau its values: a validation's metric after each validation, or a training metric once an epoch.

Lightning saves no metrics, so a training metric is followed through its epoch, and across a resume.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, cast

from lightning.pytorch import Trainer

from lightning_sched.callback import internals
from lightning_sched.config.errors import ConfigError, shown, suggest
from lightning_sched.engine.engine import Engine
from lightning_sched.plan.plateau import EpochValue
from lightning_sched.plan.state import State, scale_of


class _Source(Enum):
    """The loop that logs the metric."""

    UNKNOWN = auto()
    TRAINING = auto()
    VALIDATION = auto()


class PlateauFeed:
    """Which loop logs the metric is known only once it has been logged. If both do, the validation's value is used."""

    def __init__(self, trainer: Trainer, engine: Engine, monitor: str, saved: State) -> None:
        self._trainer, self._engine, self._monitor, self._messages = trainer, engine, monitor, engine.messages
        batches = trainer.num_training_batches
        may_differ = batches == math.inf or bool(cast(Any, trainer).reload_dataloaders_every_n_epochs)
        self._compares_epochs = engine.ranks.size > 1 and (not engine.ranks.agree(batches) or may_differ)
        self.last_validated_batch = saved.last_validated_batch  # a resume can repeat that validation
        self._source = _Source.UNKNOWN if trainer.enable_validation else _Source.TRAINING
        self._epoch = _EpochMetric(trainer, monitor, saved.epoch_value)
        self._epoch_length = trainer.num_training_batches  # a stream's is known once it has ended
        # What has happened in this fit.
        self._last_read: object = None
        self._has_begun_an_epoch = self._has_validated = self._has_had_a_value = self._has_lost_an_epoch = False
        self._was_due_to_validate = False  # in the epoch that has ended last

    @property
    def has_validated_this_batch(self) -> bool:
        return bool(self.last_validated_batch == self._trainer.fit_loop.total_batch_idx)

    def before_epoch(self) -> None:
        self._close_epoch()
        self._refuse_if_never_validated()  # only now, since the module's own hook may have logged the metric

    def before_batch(self, batch_idx: int) -> None:
        self._has_begun_an_epoch |= batch_idx == 0
        if batch_idx == 0 or self._is_stray(batch_idx):  # a resume may skip the hooks between two epochs
            self._close_epoch()

    def after_batch(self, batch_idx: int) -> None:
        if not self._is_stray(batch_idx):
            self._epoch.count_batch()
        if self._trainer.num_training_batches == math.inf and self._trainer.is_last_batch:
            self._epoch_length = batch_idx + 1
        if self._compares_epochs:
            reads_the_epoch = internals.is_last_batch(self._trainer) and self._may_read_epochs()
            self._refuse_unequal_epochs(reads_the_epoch or internals.validation_is_due_by_count(self._trainer))
        if self._engine.first.is_past(1 / 2):
            self._warn_if_never_read()

    def after_validation(self) -> None:
        trainer, monitor = self._trainer, self._monitor
        is_repeated, self._has_validated = self.has_validated_this_batch, True
        is_first, self.last_validated_batch = self.last_validated_batch is None, trainer.fit_loop.total_batch_idx
        is_from_training = self._source is _Source.TRAINING or internals.training_logs(trainer, monitor)
        if is_from_training and self._may_read_epochs():
            return
        if is_from_training and is_first and internals.validation_logs(trainer, monitor):
            self._forget_the_training_values()
        logged = trainer.callback_metrics.get(monitor)  # Lightning keeps showing it until it is logged again
        is_stale, self._last_read = logged is self._last_read and internals.validation_logs(trainer, monitor), logged
        value = self._engine.ranks.mean(None if is_stale else logged)
        if value is None and not (self._may_read_epochs() or self._has_ever_been_logged()):
            raise self._missing_metric()
        if value is not None:  # or else the end of the epoch may log it
            self._source = _Source.VALIDATION
            if not is_repeated:
                self._observe(value)

    def at_epoch_end(self, is_cut_short: bool) -> None:
        if is_cut_short:
            self._epoch.stop()
            if self._engine.first.plan.limit is None:
                self._warn_if_never_read()
        elif internals.training_value(self._trainer, self._monitor):
            self._close_epoch()
        else:  # the module's own hook comes after ours, and may log the metric
            self._epoch.has_ended = True
        is_whole = self._has_begun_an_epoch and not is_cut_short
        self._was_due_to_validate = is_whole and internals.epoch_should_validate(self._trainer)

    def at_end(self) -> None:
        if self._epoch.has_ended:
            self._close_epoch()

    def epoch_value(self) -> EpochValue | None:
        return None if self._is_from_validation() else self._epoch.so_far()

    def _close_epoch(self) -> None:
        trainer, name = self._trainer, shown(self._monitor)
        if not self._may_read_epochs():
            self._epoch.drop()
        if (reading := self._epoch.take()) is None:
            return
        value = self._engine.ranks.mean(reading.value)
        if value is not None:
            self._source = _Source.TRAINING
            if reading.lacks_earlier_batches:  # a part of a sum would be a best value that is never beaten
                self._has_had_a_value = True
                problem = f"The plateau has {name} only of the batches since the resume"
                self._messages.announce(f"{problem}, so it leaves out this epoch.")
            else:
                self._observe(value)
        elif reading.was_lost:
            self._has_lost_an_epoch = True
        elif (self._has_validated or not trainer.enable_validation) and not self._has_ever_been_logged():
            raise self._missing_metric()
        if self._has_lost_an_epoch and self._source is _Source.TRAINING:
            self._messages.warn(
                f"The checkpoint was saved before {name} was known for its epoch, so the plateau has skipped that "
                "epoch. A checkpoint from on_train_epoch_end resumes exactly."
            )

    def _is_stray(self, batch_idx: int) -> bool:
        """Whether this is the extra batch that Lightning may run after a checkpoint from the end of an epoch."""
        return batch_idx >= self._trainer.num_training_batches

    def _is_from_validation(self) -> bool:
        return self._source is _Source.VALIDATION or internals.validation_logs(self._trainer, self._monitor)

    def _may_read_epochs(self) -> bool:
        return not self._is_from_validation() and internals.validation_interval(self._trainer) >= self._epoch_length

    def _has_ever_been_logged(self) -> bool:
        """Whether any rank has logged the metric, also before a resume.

        A costly one may be logged only in some epochs.
        """
        plateau = self._engine.plateau
        return self._has_had_a_value or (plateau is not None and plateau.best is not None)

    def _forget_the_training_values(self) -> None:
        """Undo what the training metric did, now that a validation has logged the same name."""
        if scale_of(self._engine.plateau) != 1:
            self._messages.announce(
                f"Training and validation both log {shown(self._monitor)}. The plateau follows the validation's value "
                "from now on, and undoes the cuts that the training value has caused."
            )
        self._engine.restart_plateau()

    def _observe(self, value: float) -> None:
        self._has_had_a_value = True
        self._engine.observe(value)

    def _refuse_unequal_epochs(self, reads_now: bool) -> None:
        """Ranks whose epochs end at different steps would wait forever for the plateau's mean."""
        if self._engine.ranks.mean(reads_now) not in (0, 1):
            raise ConfigError(
                f"the ranks' epochs differ in length, so only some of them would read the metric at step "
                f"{self._trainer.global_step}. Give them equal epochs with limit_train_batches, or validate by steps "
                "with val_check_interval=N and check_val_every_n_epoch=None",
                "plateau",
            )

    def _warn_if_never_read(self) -> None:
        trainer = self._trainer
        if not (trainer.enable_validation or trainer.current_epoch or internals.is_dev_run(trainer)):
            self._messages.warn(
                f"Without validation, the plateau reads {shown(self._monitor)} once an epoch, and most of this run "
                "lies within its first. Add a validation loop, or shorten the epochs with limit_train_batches."
            )

    def _refuse_if_never_validated(self) -> None:
        is_logged = self._has_had_a_value or self._monitor in self._trainer.callback_metrics
        if self._was_due_to_validate and self.last_validated_batch is None and not is_logged:
            raise ConfigError(
                f"an epoch has ended before its validation was due, so the plateau has no {shown(self._monitor)}. Set "
                "val_check_interval to at most the number of batches that an epoch really has"
            )

    def _missing_metric(self) -> ConfigError:
        monitor, metrics = self._monitor, self._trainer.callback_metrics
        fix = suggest(monitor, metrics) if metrics else "log it with self.log"
        if internals.training_logs(self._trainer, monitor):
            fix = "with validations inside an epoch, a training metric is read at each, so log it with on_step=True"
        if self._trainer.enable_validation:
            return ConfigError(
                f"{shown(monitor)} was not logged by the end of the first validation; {fix}", "plateau", "monitor"
            )
        problem = (
            f"{shown(monitor)} was not logged in the last epoch, and this run has no validation. If it is a "
            f"validation metric, add a validation_step and its data. Otherwise, {fix}"
        )
        return ConfigError(problem, "plateau", "monitor")


@dataclass(frozen=True)
class _Reading:
    """This rank's value of one epoch."""

    value: float | None
    lacks_earlier_batches: bool  # those before a resume
    was_lost: bool  # the checkpoint is from before the value was known, and the resume has skipped the rest


class _EpochMetric:
    """The metric's value in the current epoch. An epoch is open from its first batch until `take`."""

    def __init__(self, trainer: Trainer, name: str, saved: EpochValue | None) -> None:
        self._trainer, self._name = trainer, name
        self._earlier = saved  # of the open epoch: from before a resume, or a stop
        self._is_open = saved is not None
        self._has_batches = False  # in the open epoch, since the resume
        self._is_stopped = False
        self.has_ended = False  # the module's own hook may still log the metric after that
        self._last_taken: object = None  # Lightning keeps showing a metric until it is logged again

    def count_batch(self) -> None:
        self._is_open = self._has_batches = True

    def stop(self) -> None:
        """Keep the value so far. The run is ending in mid-epoch, and Lightning is about to drop it."""
        self._earlier, self._is_stopped = self.so_far(), True

    def so_far(self) -> EpochValue | None:
        """Return this rank's value so far, for a checkpoint.

        Other ranks are not asked, since they may not be saving.
        """
        if self._is_stopped or not self._is_open:
            return self._earlier
        value = internals.training_value(self._trainer, self._name)
        if value is None and self.has_ended and internals.is_between_epochs(self._trainer):
            value = EpochValue(self._newly_logged())
        return _joined(self._earlier, value or EpochValue(None))

    def take(self) -> _Reading | None:
        """Close the epoch, if one is open."""
        reading = self._read() if self._is_open else None
        self._last_taken = self._trainer.callback_metrics.get(self._name) if reading else self._last_taken
        self.drop()
        return reading

    def drop(self) -> None:
        self._earlier = None
        self._is_open = self._has_batches = self._is_stopped = self.has_ended = False

    def _read(self) -> _Reading:
        earlier, gathered = self._earlier, internals.training_value(self._trainer, self._name)
        whole = _joined(earlier, EpochValue(self._newly_logged(), gathered.weight if gathered else 0))
        is_unknown = earlier is not None and earlier.value is None
        has_run_to_its_end = self._has_batches and self.has_ended
        return _Reading(whole.value, is_unknown and gathered is not None, is_unknown and not has_run_to_its_end)

    def _newly_logged(self) -> float | None:
        logged = self._trainer.callback_metrics.get(self._name)
        return None if logged is None or logged is self._last_taken else float(logged)


def _joined(earlier: EpochValue | None, later: EpochValue) -> EpochValue:
    return earlier.followed_by(later) if earlier else later
