"""`ScheduleCallback`: a list of hooks, each of which hands over to a part."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch import LightningModule, Trainer

from lightning_sched.callback import repairs, tuner
from lightning_sched.callback.limits import refuse_skipped_cooldown
from lightning_sched.callback.run import Run
from lightning_sched.callback.start import FitStart, has_trained
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.added_groups import without_added_groups
from lightning_sched.engine.options import Options, read_schedules
from lightning_sched.engine.state import CALLBACK_KEY, State, read_state, write_state
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.plateau import Plateau
from lightning_sched.schedules.rate import LearningRate

if TYPE_CHECKING:
    EitherCallback = lightning.pytorch.Callback
    _Schedule = LrSchedulerConfig | float | Mapping[str, Any] | Callable[[int], float] | LearningRate
else:

    class EitherCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """The Trainers of the two packages each know only their own base class."""

    _Schedule = float | dict[str, Any]  # what LightningCLI can parse


class ScheduleCallback(EitherCallback):
    """Gives every update its scheduled rate, logs it, and resumes it from checkpoints.

    Args:
        schedule: Whatever `LrSchedulerConfig.parse` takes, or a list with one for each optimizer.
            `None` in the list leaves that optimizer alone.
        total_steps: The run's length in updates, or a list with one for each optimizer. By default the Trainer's.
        steps_per_epoch: Likewise, for durations in epochs.
        relative: The schedule multiplies the optimizer's own rate, such as the one that `lr_find` has set.
        hyperparameters: Schedules for `momentum`, `weight_decay` or any other number in a parameter group.
        plateau: Cuts all rates when a validation metric stops improving.
        on_resume: What wins if the run differs from its checkpoint: `config`, `checkpoint`, or neither (`error`).
        resume_ramp: After a change, go from the saved rate to the new curve over this many updates.
        cooldown_from_checkpoint: Go from the saved rate to 0 over this many updates, then stop the run.
        log_name: The rate's key in the logs and the progress bar. `None` logs nothing.
    """

    def __init__(
        self,
        schedule: _Schedule | Sequence[_Schedule | None],
        *,
        total_steps: int | Sequence[int | None] | None = None,
        steps_per_epoch: int | Sequence[int | None] | None = None,
        relative: bool = False,
        hyperparameters: Mapping[str, _Schedule] | None = None,
        plateau: Plateau | Mapping[str, Any] | None = None,
        on_resume: Literal["config", "checkpoint", "error"] = "config",
        resume_ramp: int | str = 0,
        cooldown_from_checkpoint: int | str | None = None,
        log_name: str | None = "lr",
    ) -> None:
        self._schedules = read_schedules(schedule)
        self._options = Options(
            total_steps,  # type: ignore[arg-type]
            steps_per_epoch,  # type: ignore[arg-type]
            relative,
            hyperparameters,
            plateau,  # type: ignore[arg-type]
            on_resume,
            resume_ramp,
            cooldown_from_checkpoint,
            log_name,
        )
        self._state = State()  # from a checkpoint, or from the last fit
        self._has_checkpoint = self._is_evaluating = self._finder_has_run = False
        self._start: FitStart | None = None
        self._run: Run | None = None

    @property
    def state_key(self) -> str:
        return CALLBACK_KEY

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release_fit()  # one that ended in an exception
        self._is_evaluating = stage != "fit"
        if self._is_evaluating:
            return
        others = [callback for callback in trainer.callbacks if callback is not self]  # type: ignore[attr-defined]
        if any(isinstance(callback, ScheduleCallback) for callback in others):
            raise ConfigError("a Trainer takes one ScheduleCallback; give it a list with a schedule for each optimizer")
        # Going first, we see the optimizer as it was constructed, and the others see the rate that is used.
        trainer.callbacks = [self, *others]  # type: ignore[attr-defined]
        self._has_checkpoint = False
        # A second fit of one Trainer goes on with the plan, but with optimizers that are built anew.
        self._state = without_added_groups(self._state) if has_trained(trainer) else State()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start = FitStart(trainer, pl_module, self._schedules, self._options, lambda: self._state)
        self._finder_has_run |= tuner.picks_the_rate(trainer)
        if self._has_checkpoint:
            tuner.warn_of_lost_progress(trainer, self._start.messages)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._start is not None
        if self._finder_has_run and not self._options.relative:
            self._start.messages.warn(tuner.UNUSED_RATE)
        self._finder_has_run = False
        controllers = self._start.make_controllers(self._has_checkpoint)
        self._run = Run(trainer, controllers, self._options, self._state, self._start.messages)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.before_epoch()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.before_batch(batch_idx)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if self._run:
            self._run.during_update(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run:
            self._run.after_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.pause()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.after_validation()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.pause()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.finish()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._options.cooldown_from_checkpoint and not self._run:
            refuse_skipped_cooldown(self._state)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release_fit()
        self._is_evaluating = False

    def state_dict(self) -> dict[str, Any]:
        return write_state(self._run.state() if self._run else self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._is_evaluating:
            self._state = read_state(state_dict)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._run and self._run.awaits_validation:
            repairs.keep_validation_due(trainer, checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if not self._is_evaluating:
            self._state, self._has_checkpoint = State(), True  # `load_state_dict` follows, if it holds our state

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        if not isinstance(self._state, State):  # pickled with format 1
            self._state = read_state(self._state) if self._state else State()

    def _release_fit(self) -> None:
        """Keep the state for later checkpoints, and nothing of the Trainer."""
        start, run, self._start, self._run = self._start, self._run, None, None
        if run:
            run.detach()
            with suppress(ConfigError):  # a function's bad value, which has ended the fit
                self._state = read_state(write_state(run.state()))  # without functions, so that it can be pickled
        elif start:
            start.abandon()
