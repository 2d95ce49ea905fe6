"""Gives the plateau its values: a validation's metric after each validation, or a training metric once an epoch."""

import math
from collections.abc import Sequence
from enum import Enum, auto

from lightning.pytorch import Trainer

from lightning_sched.callback import internals
from lightning_sched.callback.epoch_metric import EpochMetric
from lightning_sched.callback.ranks import EpochAgreement, mean_over_ranks
from lightning_sched.config.errors import ConfigError, shown, suggest
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.plateau import EpochValue, scale_of
from lightning_sched.engine.state import State


class _Source(Enum):
    """The loop that logs the metric."""

    UNKNOWN = auto()
    TRAINING = auto()
    VALIDATION = auto()


class PlateauFeed:
    """Passes the metric to the first optimizer's controller, which decides on each cut for all of them.

    Which loop logs the metric is known only once it has been logged. If both do, the validation's value is used.
    """

    def __init__(
        self, trainer: Trainer, controllers: Sequence[Controller], monitor: str, saved: State, messages: Messages
    ) -> None:
        self._trainer, self._controllers, self._monitor, self._messages = trainer, controllers, monitor, messages
        self._ranks = EpochAgreement(trainer)
        self.last_validated_batch = saved.last_validated_batch  # a resume can repeat that validation
        self._source = _Source.UNKNOWN if trainer.enable_validation else _Source.TRAINING
        self._epoch = EpochMetric(trainer, monitor, saved.epoch_value)
        self._epoch_length = trainer.num_training_batches  # a stream's is known once it has ended
        # What has happened in this fit.
        self._has_begun_an_epoch = self._has_validated = self._has_had_a_value = self._has_lost_an_epoch = False

    @property
    def has_validated_this_batch(self) -> bool:
        return self.last_validated_batch == self._trainer.fit_loop.total_batch_idx

    def before_epoch(self) -> None:
        self._close_epoch()

    def before_batch(self, batch_idx: int) -> None:
        self._has_begun_an_epoch |= batch_idx == 0
        if batch_idx == 0 or self._is_stray(batch_idx):  # a resume may skip the hooks between two epochs
            self._close_epoch()

    def after_batch(self, batch_idx: int) -> None:
        if not self._is_stray(batch_idx):
            self._epoch.count_batch()
        if self._trainer.num_training_batches == math.inf and self._trainer.is_last_batch:
            self._epoch_length = batch_idx + 1
        if self._ranks.is_needed:
            reads_the_epoch = internals.is_last_batch(self._trainer) and self._may_read_epochs()
            self._ranks.check(reads_the_epoch or internals.validation_is_due_by_count(self._trainer))
        if self._controllers[0].is_past(1 / 2):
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
        value = mean_over_ranks(trainer, trainer.callback_metrics.get(monitor))
        if value is None and not self._may_read_epochs():
            raise self._missing_metric()
        if value is not None:  # or else the end of the epoch may log it
            self._source = _Source.VALIDATION
            if not is_repeated:
                self._observe(value)

    def at_epoch_end(self, is_cut_short: bool) -> None:
        if is_cut_short:
            self._epoch.stop()
            if self._controllers[0].plan.limit is None:
                self._warn_if_never_read()
        elif internals.training_value(self._trainer, self._monitor):
            self._close_epoch()
        else:  # the module's own hook comes after ours, and may log the metric
            self._epoch.has_ended = True
        if self._has_begun_an_epoch and not is_cut_short:
            self._warn_if_never_validated()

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
        value = mean_over_ranks(trainer, reading.value)
        if value is not None:
            self._source = _Source.TRAINING
            self._observe(value)
            if reading.lacks_earlier_batches:
                self._messages.announce(f"The plateau has {name} only of the batches since the resume.")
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
        plateau = self._controllers[0].plateau
        return self._has_had_a_value or (plateau is not None and plateau.best is not None)

    def _forget_the_training_values(self) -> None:
        """Undo what the training metric did, now that a validation has logged the same name."""
        if scale_of(self._controllers[0].plateau) != 1:
            self._messages.announce(
                f"Training and validation both log {shown(self._monitor)}. The plateau follows the validation's value "
                "from now on, and undoes the cuts that the training value has caused."
            )
        for controller in self._controllers:
            controller.restart_plateau()

    def _observe(self, value: float) -> None:
        first, *others = self._controllers
        self._has_had_a_value = True
        first.observe(value)
        for controller in others:
            controller.share_plateau_of(first)

    def _warn_if_never_read(self) -> None:
        trainer = self._trainer
        if not (trainer.enable_validation or trainer.current_epoch or internals.is_dev_run(trainer)):
            self._messages.warn(
                f"Without validation, the plateau reads {shown(self._monitor)} once an epoch, and most of this run "
                "lies within its first. Add a validation loop, or shorten the epochs with limit_train_batches."
            )

    def _warn_if_never_validated(self) -> None:
        trainer = self._trainer
        is_logged = self._has_had_a_value or self._monitor in trainer.callback_metrics
        if self.last_validated_batch is None and not is_logged and internals.epoch_should_validate(trainer):
            self._messages.warn(
                f"An epoch has ended before its validation was due, so the plateau has no {shown(self._monitor)}. Set "
                "val_check_interval to at most the number of batches that an epoch really has."
            )

    def _missing_metric(self) -> ConfigError:
        monitor, metrics = self._monitor, self._trainer.callback_metrics
        fix = suggest(monitor, metrics) if metrics else "log it with self.log"
        if internals.training_logs(self._trainer, monitor):
            fix = "with validations inside an epoch, a training metric is read at each, so log it with on_step=True"
        if self._trainer.enable_validation:
            return ConfigError(
                f"{shown(monitor)} was not logged by the end of a validation; {fix}", "plateau", "monitor"
            )
        problem = (
            f"{shown(monitor)} was not logged in the last epoch, and this run has no validation. If it is a "
            f"validation metric, add a validation_step and its data. Otherwise, {fix}"
        )
        return ConfigError(problem, "plateau", "monitor")
