"""`ScheduleCallback`: a list of hooks, each of which hands over to a part."""

from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch import LightningModule, Trainer

from lightning_sched.callback import internals
from lightning_sched.callback.budget import announce_if_out_of_time, lift_default_epoch_limit, refuse_skipped_cooldown
from lightning_sched.callback.fit import Fits
from lightning_sched.callback.run import Run
from lightning_sched.config.errors import ConfigError, Messages
from lightning_sched.engine.control import Control
from lightning_sched.engine.values import AttributeWriter
from lightning_sched.plan.edits import Request
from lightning_sched.plan.options import TrainerOptions, takes
from lightning_sched.plan.state import CALLBACK_KEY, State, read_state, write_state
from lightning_sched.schedules.combinators import CooldownShape

if TYPE_CHECKING:
    EitherCallback = lightning.pytorch.Callback
else:

    class EitherCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """The Trainers of the two packages each know only their own base class."""


class ScheduleCallback(EitherCallback):
    """Sets the learning rate of every update in a Lightning Trainer, logs it, and resumes it from checkpoints.

    A group's rate is `schedule.at(t) * the group's ratio * the plateau's multiplier * any scale()`.

    Args:
        schedule: A schedule, a number, a mapping with a `type`, or a function of the step. For several optimizers it
            may be a list with one for each, in which `None` leaves that optimizer alone.
        total_steps: The run's length in updates, or a list with one for each optimizer. By default the Trainer's.
        steps_per_epoch: The updates in one epoch, for durations such as `"3ep"`. By default the Trainer's.
        budget: The run's length in tokens, samples or time, such as `"10B tokens"` or `"4h"`. The run stops there.
        count_tokens: Returns the number of tokens in a batch. By default the module's method of that name.
        count_samples: Returns the number of samples in a batch. By default the module's method of that name, or else
            Lightning's batch size.
        relative: Multiply the optimizer's own rate by the schedule, such as the rate that `lr_find` has set.
        hyperparameters: Schedules for `momentum`, `weight_decay` or any other number in a parameter group.
            Or a list with such a mapping for each optimizer.
        values: Schedules for attributes of the module, by their dotted paths. They are set before each batch.
        plateau: A `Plateau`, which cuts all rates when a logged metric stops improving.
        guard: A `GradientGuard`, which skips updates with bad gradients and clips the others.
        diagnostics_every: At every so many updates, log each group's `grad_norm`, `weight_rms` and `update_ratio`.
        on_resume: What to do if the settings differ from the checkpoint's. `"config"` applies the new ones,
            `"checkpoint"` keeps the saved ones, and `"error"` refuses to start.
        resume_ramp: After such a change, move from the saved rate to the new schedule over this duration.
        cooldown_from_checkpoint: Move from the saved rate to 0 over this duration, then stop the run.
        cooldown_shape: That cooldown's shape: `"linear"`, `"cosine"` or `"sqrt"`.
        log_name: The rate's key in the logs and the progress bar. `None` logs nothing.
        control: A folder to watch for the requests of `lightning-sched steer`.

    Example:
        >>> import torch
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning_sched import Linear
        >>> class Model(BoringModel):
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters())
        >>> trainer = Trainer(max_steps=4, devices=1, barebones=True, callbacks=[ScheduleCallback(Linear(1.0, 0.0))])
        >>> trainer.fit(Model())
        >>> trainer.progress_bar_metrics["lr"]  # of the last update
        '0.25'
    """

    _control: Control | None = None  # set by the command, which knows whether its run goes on or starts anew

    @takes(TrainerOptions)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = TrainerOptions(*args, **kwargs)
        self._schedules: Any = arguments.schedule
        self._options = arguments.shared()
        self._counters = arguments.counters
        self._fits = Fits(self._schedules, State())
        self._finder_has_run = False

    def scale(self, factor: float, over: int | str = 0) -> None:
        """Multiply the rate of every group by `factor`, from the next update on. Call it on every rank, during a fit.

        Args:
            factor: A positive number. Several calls multiply.
            over: The duration over which the multiplier moves from 1 to `factor`, in a straight line.
        """
        self._live_run().edit(Request(scale=factor, over=over))

    def cool_down(self, length: int | str, shape: CooldownShape = "linear") -> None:
        """Bring all rates down to 0 from where they are now, then stop the run. Call it on every rank, during a fit.

        Args:
            length: The duration of the cooldown.
            shape: `"linear"`, `"cosine"` or `"sqrt"`, as for `Cooldown`.
        """
        self._live_run().edit(Request(cooldown=length, shape=shape))

    def release(self) -> None:
        """Hand the optimizers over, to another scheduler or to your own code. Call it on every rank, during a fit.

        The groups keep their present values. Nothing is written or checked any more, also after a resume. The rates
        are still logged, and a budget still ends the run.
        """
        self._live_run().engine.release()

    def _live_run(self) -> Run:
        run = self._fits.latest_run()
        if run is None:
            problem = "only a run that is training can be steered or released"
            raise ConfigError(f"{problem}; call it from on_train_start or a later hook")
        return run

    @property
    def state_key(self) -> str:
        return CALLBACK_KEY

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            self._fits.begin_evaluation(trainer)
            return
        others = [callback for callback in trainer.callbacks if callback is not self]  # type: ignore[attr-defined]
        if any(isinstance(callback, ScheduleCallback) for callback in others):
            raise ConfigError("a Trainer takes one ScheduleCallback; give it a list with a schedule for each optimizer")
        # Going first, we see the optimizer as it was constructed, and the others see the rate that is used.
        trainer.callbacks = [self, *others]  # type: ignore[attr-defined]
        self._fits.begin_fit(trainer)
        if self._options.budget:  # before a checkpoint from a later epoch is loaded
            lift_default_epoch_limit(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fits.get_or_begin(trainer).prepare(self._schedules, self._options, self._counters)
        finder = internals.find_callback(trainer, "LearningRateFinder")
        self._finder_has_run |= finder is not None and internals.sets_the_rate(finder)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_a_found_rate, self._finder_has_run = self._finder_has_run, False
        self._fits.start_training(trainer, self._control, has_a_found_rate)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._fits.runs.get(trainer):
            run.before_epoch()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if run := self._fits.runs.get(trainer):
            run.before_batch(batch, trainer.fit_loop.batch_idx)  # the argument lags if the step takes `dataloader_iter`

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._fits.runs.get(trainer):
            run.after_backward()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if run := self._fits.runs.get(trainer):
            run.during_update(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if run := self._fits.runs.get(trainer):
            run.after_batch(trainer.fit_loop.batch_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._fits.runs.get(trainer):
            run.pause()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._fits.runs.get(trainer)) and not self._fits.is_evaluating(trainer):
            run.after_validation()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._fits.runs.get(trainer):
            run.after_epoch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._fits.runs.get(trainer):
            run.finish()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fits.runs.get(trainer):
            return
        if self._options.cooldown_from_checkpoint:
            refuse_skipped_cooldown(self._fits.get_or_begin(trainer).state())
        announce_if_out_of_time(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Lightning calls no `teardown` after an exception or Ctrl-C."""
        self._fits.leave(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._fits.leave(trainer)

    def on_after_optimizer_step(self, **_: Any) -> None:
        """Only Fabric calls this hook, and it calls none of those that would set a rate."""
        raise ConfigError(
            "ScheduleCallback needs a Trainer, and schedules nothing under Fabric. Use lightning_sched.Scheduler("
            "optimizer, schedule) instead, and call its step() after each optimizer.step()"
        )

    def state_dict(self) -> dict[str, Any]:
        return write_state(self._fits.latest_state())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._fits.takes_a_state:
            self._fits.load(read_state(state_dict))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._fits.complete_checkpoint(trainer, checkpoint, self.state_key)
        if run := self._fits.runs.get(trainer):
            run.engine.note_checkpoint()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._fits.begin_loading(trainer, checkpoint)
        state = checkpoint.get("callbacks", {}).get(self.state_key)
        if state and self._options.values and self._fits.is_evaluating(trainer):
            saved = read_state(state).first_optimizer
            AttributeWriter(pl_module, Messages()).restore(saved.last_values() if saved else {}, self._options.values)
