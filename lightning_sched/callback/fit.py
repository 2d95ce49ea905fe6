"""`Fit`: all that the callback knows of one call of `Trainer.fit`, and `Outcome`: what it keeps of it afterwards."""

import weakref
from contextlib import suppress
from dataclasses import dataclass

from lightning.pytorch import LightningModule, Trainer

from lightning_sched.callback import internals, tuner
from lightning_sched.callback.counting import Counters
from lightning_sched.callback.deepspeed import TrialStepUndo
from lightning_sched.callback.loggers import ConfigsAsData, log_what_is_used
from lightning_sched.callback.repairs import Interruption
from lightning_sched.callback.run import Run
from lightning_sched.callback.start import FitStart, Origin, has_trained
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.added_groups import without_added_groups
from lightning_sched.engine.options import Options, PerOptimizer
from lightning_sched.engine.state import State, read_state, write_state
from lightning_sched.engine.watch import Control
from lightning_sched.schedules.base import LrSchedulerConfig


@dataclass(frozen=True)
class Outcome:
    """What is kept of a finished fit, for later checkpoints and the Trainer's next fit.

    It keeps neither the Trainer nor the module alive.
    """

    state: State
    module: "weakref.ref[LightningModule] | None" = None  # `None` if the callback has been pickled since
    epochs_done: int = 0
    global_step: int = 0
    interruption: Interruption | None = None


class Fit:
    """One call of `Trainer.fit`, from `setup` to `teardown` or an exception."""

    def __init__(self, trainer: Trainer, module: LightningModule, earlier: Outcome | None) -> None:
        """`earlier` is the outcome of this Trainer's last fit."""
        self._trainer, self._module = trainer, module
        self._origin, self._saved = _choose_origin(trainer, module, earlier)
        self._start: FitStart | None = None
        self._as_data: ConfigsAsData | None = None
        self._trial_step = TrialStepUndo(trainer)
        self.run: Run | None = None

    def load(self, state: State) -> None:
        self._origin, self._saved = Origin.CHECKPOINT, state

    def prepare(self, schedules: PerOptimizer[LrSchedulerConfig], options: Options, counters: Counters) -> None:
        """Call it once the optimizers are constructed, and before their state is loaded."""
        self._trial_step.remove()
        self._start = FitStart(self._trainer, self._module, schedules, options, counters, lambda: self._saved)
        self._restore_hparams()
        self._as_data = ConfigsAsData(self._trainer)
        if self._origin is Origin.CHECKPOINT:
            tuner.warn_of_lost_progress(self._trainer, self._start.messages)

    def start_training(self, options: Options, control: Control | None, has_a_found_rate: bool) -> None:
        assert self._start is not None
        self._restore_hparams()
        if has_a_found_rate and not options.relative:
            self._start.messages.warn(tuner.UNUSED_RATE)
        controllers = self._start.make_controllers(self._origin)
        meter = self._start.make_meter(controllers)
        self.run = Run(self._trainer, controllers, meter, options, self._saved, self._start.messages)
        self.run.begin(control)
        if options.log_name:
            log_what_is_used(self._trainer, controllers)

    def state(self) -> State:
        return self.run.state() if self.run else self._saved

    def interruption(self) -> Interruption | None:
        return self.run.interruption() if self.run else None

    def end(self) -> Outcome:
        """Remove our hooks from the optimizers and the module, and return what is kept."""
        self._trial_step.remove()
        self._restore_hparams()
        if self.run:
            self.run.detach()
        elif self._start:
            self._start.abandon()
        state = self._saved
        with suppress(ConfigError):  # a function's bad value, which has ended the fit
            state = read_state(write_state(self.state()))  # without functions, which may refer to the module
        progress = internals.epochs_done(self._trainer), self._trainer.global_step
        return Outcome(state, weakref.ref(self._module), *progress, self.interruption())

    def _restore_hparams(self) -> None:
        if self._as_data:
            self._as_data.restore()


def _choose_origin(trainer: Trainer, module: LightningModule, earlier: Outcome | None) -> tuple[Origin, State]:
    """Decide where a fit without a checkpoint continues from, and with which state."""
    was_set_back = earlier is not None and (
        internals.epochs_done(trainer) < earlier.epochs_done or trainer.global_step < earlier.global_step
    )
    if was_set_back or (has_trained(trainer) and not internals.has_begun_an_epoch(trainer)):  # as between folds
        return Origin.RESET, State(first_global_step=trainer.global_step)
    if not has_trained(trainer):
        return Origin.NOTHING, State()
    if earlier is None:
        return Origin.EARLIER_FIT, State()
    if earlier.module and earlier.module() is not module:
        return Origin.ANOTHER_MODULE, State(first_global_step=earlier.state.first_global_step)
    return Origin.EARLIER_FIT, without_added_groups(earlier.state)  # its optimizers are built anew
