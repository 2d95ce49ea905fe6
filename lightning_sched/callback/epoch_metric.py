"""Follows a metric of the training loop through an epoch, and across a resume, since Lightning saves no metrics."""

from dataclasses import dataclass

from lightning.pytorch import Trainer

from lightning_sched.callback import internals
from lightning_sched.engine.plateau import EpochValue


@dataclass(frozen=True)
class Reading:
    """This rank's value of one epoch."""

    value: float | None
    lacks_earlier_batches: bool  # those before a resume
    was_lost: bool  # the checkpoint is from before the value was known, and the resume has skipped the rest


class EpochMetric:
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

    def take(self) -> Reading | None:
        """Close the epoch, if one is open."""
        reading = self._read() if self._is_open else None
        self._last_taken = self._trainer.callback_metrics.get(self._name) if reading else self._last_taken
        self.drop()
        return reading

    def drop(self) -> None:
        self._earlier = None
        self._is_open = self._has_batches = self._is_stopped = self.has_ended = False

    def _read(self) -> Reading:
        earlier, gathered = self._earlier, internals.training_value(self._trainer, self._name)
        whole = _joined(earlier, EpochValue(self._newly_logged(), gathered.weight if gathered else 0))
        is_unknown = earlier is not None and earlier.value is None
        has_run_to_its_end = self._has_batches and self.has_ended
        return Reading(whole.value, is_unknown and gathered is not None, is_unknown and not has_run_to_its_end)

    def _newly_logged(self) -> float | None:
        logged = self._trainer.callback_metrics.get(self._name)
        return None if logged is None or logged is self._last_taken else float(logged)


def _joined(earlier: EpochValue | None, later: EpochValue) -> EpochValue:
    return earlier.followed_by(later) if earlier else later
