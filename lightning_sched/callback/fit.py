"""`Fit`: all that the callback knows of one call of `Trainer.fit`.

`Fits` keeps one for each Trainer that uses the callback, one after another or nested.
"""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule, Trainer

from lightning_sched import integrations
from lightning_sched.callback import internals
from lightning_sched.callback.budget import Counters
from lightning_sched.callback.internals import Interruption
from lightning_sched.callback.logs import ConfigsAsData, log_what_is_used
from lightning_sched.callback.run import Run
from lightning_sched.callback.start import FitStart, Origin, has_trained
from lightning_sched.config.errors import ConfigError
from lightning_sched.config.readers import leaves
from lightning_sched.engine.control import Control
from lightning_sched.plan.options import Options
from lightning_sched.plan.state import State, as_data, for_new_optimizers, read_state, write_state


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


class _LastFit(NamedTuple):
    outcome: Outcome
    fits: "weakref.ref[Fits]"  # of its callback
    rates: Sequence[Any]  # see `_rates_of`


# They are the Trainers' and not a callback's, since `configure_callbacks` makes a new one for each fit and each test.
_last_fits: WeakKeyDictionary[Trainer, _LastFit] = WeakKeyDictionary()


class Fit:
    """One call of `Trainer.fit`, from `setup` to `teardown` or an exception."""

    def __init__(self, trainer: Trainer, module: LightningModule, earlier: Outcome | None) -> None:
        """`earlier` is the outcome of this Trainer's last fit."""
        internals.probe(trainer)
        self._trainer, self._module = trainer, module
        self._origin, self._saved = _choose_origin(trainer, module, earlier)
        self._start: FitStart | None = None
        self._as_data: ConfigsAsData | None = None
        integrations.prepare_strategy(trainer.strategy)
        self.run: Run | None = None
        self.other_schedulers: Sequence[Mapping[str, Any]] = ()  # their states in the checkpoint

    def load(self, state: State) -> None:
        self._origin, self._saved = Origin.CHECKPOINT, state

    def prepare(self, schedules: Any, options: Options, counters: Counters) -> None:
        """Call it once the optimizers are constructed, and before their state is loaded."""
        self._start = FitStart(self._trainer, schedules, options, counters, lambda: self._saved)
        self._start.prepare_for_loading()
        self._restore_hparams()
        self._as_data = ConfigsAsData(self._trainer)
        finders = (internals.find_callback(self._trainer, name) for name in ("LearningRateFinder", "BatchSizeFinder"))
        if self._origin is Origin.CHECKPOINT and any(finders):
            raise ConfigError(
                "with LearningRateFinder or BatchSizeFinder, Lightning keeps only the checkpoint's weights, so the "
                "schedule would start over at step 0; remove the finder when you resume"
            )

    def start_training(self, control: Control | None, has_a_found_rate: bool) -> Run:
        assert self._start is not None
        engine = self._start.engine
        self._restore_hparams()
        if has_a_found_rate and not engine.options.relative:
            raise ConfigError(
                "the rate that lr_find picked would be unused, since the schedule sets another. Pass relative=True "
                "with a schedule that peaks at 1, or let the finder only suggest a rate, with update_attr=False"
            )
        self._start.begin(self._origin, self.other_schedulers)
        self.run = Run(self._trainer, self._start, self._saved)
        self.run.begin(control)
        if engine.options.log_name:
            log_what_is_used(self._trainer, engine.controllers)
        return self.run

    def state(self) -> State:
        return self.run.state() if self.run else self._saved

    def interruption(self) -> Interruption | None:
        return self.run.interruption() if self.run else None

    def end(self) -> Outcome:
        """Remove our hooks from the optimizers and the module, and return what is kept."""
        integrations.restore_strategy(self._trainer.strategy)
        self._restore_hparams()
        if self.run:
            self.run.detach()
        if self._start:
            self._start.engine.detach()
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
        return Origin.RESET, State(first_global_step=trainer.global_step, first_epoch=trainer.current_epoch)
    if not has_trained(trainer):
        return Origin.NOTHING, State(first_epoch=trainer.current_epoch)
    if earlier is None:
        return Origin.EARLIER_FIT, State()
    if earlier.module and earlier.module() is not module:
        began = earlier.state
        return Origin.ANOTHER_MODULE, State(first_global_step=began.first_global_step, first_epoch=began.first_epoch)
    return Origin.EARLIER_FIT, for_new_optimizers(earlier.state)


def _rates_of(schedules: Any) -> list[Any]:
    """The shapes and rates in this data, without the lengths. A function shows none, and then there are none."""
    every = schedules if isinstance(schedules, list) else [schedules]
    found = [] if any(isinstance(each, str) for each in every) else leaves(every)
    return [value for key, value in found if isinstance(value, float) or key.endswith(".type")]


class Fits:
    def __init__(self, schedules: Any, state: State) -> None:
        self._schedules = as_data(schedules)
        self.runs: dict[Trainer, Run] = {}  # of the fits that are training
        self._running: dict[Trainer, Fit] = {}
        self._evaluating: dict[Trainer, ConfigsAsData] = {}  # those in `validate`, `test` or `predict`
        self._loading: Fit | None = None
        self._last_state = state
        self._is_unclaimed = bool(state.optimizers)  # that state was loaded or copied, and awaits its Trainer

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the latest state. A Trainer that is copied together with the callback can continue from it."""
        return Fits, (self._schedules, self._last_state)

    def get_or_begin(self, trainer: Trainer) -> Fit:
        """Return the Trainer's fit. Begin one if the callback was added too late for `setup`."""
        if trainer not in self._running:
            earlier = Outcome(self._last_state) if self._is_unclaimed else self._earlier_outcome(trainer)
            self._running[trainer], self._is_unclaimed = Fit(trainer, trainer.lightning_module, earlier), False
        return self._running[trainer]

    def start_training(self, trainer: Trainer, control: Control | None, has_a_found_rate: bool) -> None:
        self.runs[trainer] = self.get_or_begin(trainer).start_training(control, has_a_found_rate)

    @property
    def _latest(self) -> Fit | None:
        return next(reversed(self._running.values()), None)

    def latest_run(self) -> Run | None:
        return self._latest.run if self._latest else None

    def is_evaluating(self, trainer: Trainer) -> bool:
        return trainer in self._evaluating

    def begin_fit(self, trainer: Trainer) -> None:
        for stale in [each for each in self._running if each is trainer or each.state.stopped]:
            self._end_fit(stale)  # its exception did not reach us, since another callback raised too
        self._end_evaluation(trainer)
        self.get_or_begin(trainer)

    def begin_evaluation(self, trainer: Trainer) -> None:
        self._end_evaluation(trainer)
        self._evaluating[trainer] = ConfigsAsData(trainer)
        for run in self.runs.values():
            run.before_another_evaluation()

    def leave(self, trainer: Trainer) -> None:
        """End the Trainer's innermost call, however it has ended."""
        if trainer in self._evaluating:
            self._end_evaluation(trainer)
        elif trainer in self._running:
            self._end_fit(trainer)

    def latest_state(self) -> State:
        return self._latest.state() if self._latest else self._last_state

    def complete_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any], key: str) -> None:
        """Put this Trainer's state into the checkpoint.

        `state_dict` is not told the Trainer, so it may have given another's.
        """
        if fit := self._running.get(trainer):
            is_there = fit is self._latest and "format" in checkpoint["callbacks"].get(key, ())
            interruption, state = fit.interruption(), None if is_there else fit.state()
        elif (last := _last_fits.get(trainer)) and not self._is_unclaimed:
            interruption, state = last.outcome.interruption, last.outcome.state
        else:
            return
        if interruption:
            interruption.record_in(checkpoint)
        if state:
            checkpoint["callbacks"].setdefault(key, {}).update(write_state(state))

    def begin_loading(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Note which Trainer is loading. `load` is called next, if the checkpoint holds our state."""
        self._loading = None if trainer in self._evaluating else self.get_or_begin(trainer)
        if self._loading:
            self._loading.load(State())
            self._loading.other_schedulers = checkpoint.get("lr_schedulers") or ()
            internals.forget_unfinished_batch(checkpoint)

    @property
    def takes_a_state(self) -> bool:
        """Whether to accept a loaded state. A checkpoint that is loaded only for evaluation is ignored."""
        return self._loading is not None or not (self._evaluating or self._running)

    def load(self, state: State) -> None:
        if self._loading:
            self._loading.load(state)
        else:  # the user has called `load_state_dict` directly
            self._last_state, self._is_unclaimed = state, True

    def _earlier_outcome(self, trainer: Trainer) -> Outcome | None:
        """Another callback's fit is continued only at the same rates, and unless it has cooled down."""
        if (last := _last_fits.get(trainer)) is None:
            return None
        saved, rates = last.outcome.state.first_optimizer, _rates_of(self._schedules)
        is_alike = rates and rates == last.rates and not (saved and saved.plan.cooldown)
        return last.outcome if last.fits() is self or is_alike else None

    def _end_evaluation(self, trainer: Trainer) -> None:
        if hparams := self._evaluating.pop(trainer, None):
            hparams.restore()

    def _end_fit(self, trainer: Trainer) -> None:
        self._loading = None
        self.runs.pop(trainer, None)
        outcome = self._running.pop(trainer).end()
        _last_fits[trainer] = _LastFit(outcome, weakref.ref(self), _rates_of(self._schedules))
        self._last_state = outcome.state
