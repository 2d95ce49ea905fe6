"""Gives the plateau its values: a validation's metric after each validation, or a training metric once an epoch."""

from collections.abc import Sequence

from lightning.pytorch import Trainer

from lightning_sched.callback import internals
from lightning_sched.callback.ranks import EpochAgreement, mean_over_ranks
from lightning_sched.config.errors import ConfigError, shown, suggest
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.plateau import EpochValue
from lightning_sched.engine.state import State


class PlateauFeed:
    """The first optimizer's controller decides on each cut, and the others share it.

    Where a metric comes from shows only once it has been logged. If both loops log it, the validation's counts.
    """

    def __init__(
        self, trainer: Trainer, controllers: Sequence[Controller], monitor: str, saved: State, messages: Messages
    ) -> None:
        self._trainer, self._controllers, self._monitor, self._messages = trainer, controllers, monitor, messages
        self._ranks = EpochAgreement(trainer)
        self.last_validated_batch = saved.last_validated_batch  # a resume can repeat that validation
        self._is_from_validation: bool | None = None if trainer.enable_validation else False
        self._has_validated = False
        # An epoch is open from its first batch until its value is counted.
        self._before_resume = saved.epoch_value
        self._is_open = saved.epoch_value is not None
        self._has_ended = self._has_missed_an_epoch = False
        self._cut_short: EpochValue | None = None

    @property
    def has_validated_this_batch(self) -> bool:
        return self.last_validated_batch == self._trainer.fit_loop.total_batch_idx

    def before_epoch(self) -> None:
        self._close_epoch()

    def before_batch(self, batch_idx: int) -> None:
        if batch_idx == 0 or self._is_stray(batch_idx):  # a resume may skip the hooks between two epochs
            self._close_epoch()

    def after_batch(self, batch_idx: int) -> None:
        self._is_open |= not self._is_stray(batch_idx)
        if self._ranks.is_needed:
            reads_the_epoch = internals.is_last_batch(self._trainer) and self._may_read_epochs()
            self._ranks.check(reads_the_epoch or internals.validation_is_due_by_count(self._trainer))
        first = self._controllers[0]
        if first.plan.end and first.step == first.plan.end // 2 + 1:
            self._warn_if_never_read()

    def after_validation(self) -> None:
        trainer, monitor = self._trainer, self._monitor
        is_repeated, self._has_validated = self.has_validated_this_batch, True
        self.last_validated_batch = trainer.fit_loop.total_batch_idx
        is_from_training = self._is_from_validation is False or internals.training_logs(trainer, monitor)
        if is_from_training and self._may_read_epochs():
            return
        value = mean_over_ranks(trainer, trainer.callback_metrics.get(monitor))
        if value is None and not self._may_read_epochs():
            raise self._missing_metric()
        if value is not None:  # or else the end of the epoch may log it
            self._is_from_validation = True
            if not is_repeated:
                self._observe(value)

    def at_epoch_end(self, is_cut_short: bool) -> None:
        if is_cut_short:
            self._cut_short = self.epoch_value()
            if self._controllers[0].plan.end is None:
                self._warn_if_never_read()
        elif internals.training_value(self._trainer, self._monitor):
            self._close_epoch()
        else:  # the module's own hook comes after ours, and may log the metric
            self._has_ended = True

    def at_end(self) -> None:
        if self._has_ended:
            self._close_epoch()

    def epoch_value(self) -> EpochValue | None:
        """For a checkpoint, since Lightning saves no metrics. It asks no other rank: they may not be saving."""
        trainer, monitor = self._trainer, self._monitor
        if not (self._is_open and self._may_read_epochs()):
            return None
        value = internals.training_value(trainer, monitor)
        if value is None and self._has_ended and internals.is_between_epochs(trainer):
            last = trainer.callback_metrics.get(monitor)
            value = None if last is None else EpochValue(float(last))
        return self._cut_short or _joined(self._before_resume, value or EpochValue(None))

    def _close_epoch(self) -> None:
        trainer, earlier, was_open = self._trainer, self._cut_short or self._before_resume, self._is_open
        self._is_open, self._has_ended, self._before_resume, self._cut_short = False, False, None, None
        if not (was_open and self._may_read_epochs()):
            return
        logged, so_far = trainer.callback_metrics.get(self._monitor), internals.training_value(trainer, self._monitor)
        whole = _joined(earlier, None if logged is None else EpochValue(float(logged), so_far.weight if so_far else 0))
        value = mean_over_ranks(trainer, whole and whole.value)
        if value is not None:
            self._is_from_validation = False
            self._observe(value)
            if earlier and earlier.value is None and so_far:
                self._messages.announce(f"The plateau has {shown(self._monitor)} only of the batches since the resume.")
        elif earlier:
            self._has_missed_an_epoch = True
        elif self._has_validated or not trainer.enable_validation:
            raise self._missing_metric()
        if self._has_missed_an_epoch and self._is_from_validation is False:
            self._messages.warn(
                f"The checkpoint was saved before {shown(self._monitor)} was known for its epoch, so the plateau has "
                "skipped that epoch. A checkpoint from on_train_epoch_end resumes exactly."
            )

    def _is_stray(self, batch_idx: int) -> bool:
        """From a checkpoint of an epoch's end, Lightning may run one more batch of that epoch."""
        return batch_idx >= self._trainer.num_training_batches

    def _may_read_epochs(self) -> bool:
        is_from_validation = self._is_from_validation or internals.validation_logs(self._trainer, self._monitor)
        return not is_from_validation and not internals.validates_within_epochs(self._trainer)

    def _observe(self, value: float) -> None:
        first, *others = self._controllers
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

    def _missing_metric(self) -> ConfigError:
        monitor, metrics = self._monitor, self._trainer.callback_metrics
        fix = suggest(monitor, metrics) if metrics else "log it with self.log"
        if self._trainer.enable_validation:
            return ConfigError(
                f"{shown(monitor)} was not logged by the end of a validation; {fix}", "plateau", "monitor"
            )
        problem = f"{shown(monitor)} was not logged in the last epoch. If it is a validation's, this run has none"
        return ConfigError(f"{problem}: add a validation_step and its data. Otherwise, {fix}", "plateau", "monitor")


def _joined(earlier: EpochValue | None, later: EpochValue | None) -> EpochValue | None:
    return earlier.followed_by(later) if earlier and later else earlier or later
