"""`Fits`: a separate state for each Trainer that uses one callback, one after another or nested."""

from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer

from lightning_sched.callback import repairs
from lightning_sched.callback.fit import Fit, Outcome
from lightning_sched.callback.loggers import ConfigsAsData
from lightning_sched.callback.run import Run
from lightning_sched.engine.state import State, write_state


class Fits:
    def __init__(self, state: State) -> None:
        self._running: dict[Trainer, Fit] = {}
        self._outcomes: WeakKeyDictionary[Trainer, Outcome] = WeakKeyDictionary()
        self._evaluating: dict[Trainer, ConfigsAsData] = {}  # those in `validate`, `test` or `predict`
        self._loading: Fit | None = None
        self._last_state = state
        self._is_claimed = False  # whether that state is known to be a certain Trainer's

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the latest state. A Trainer that is copied together with the callback can continue from it."""
        return Fits, (self._last_state,)

    def get_or_begin(self, trainer: Trainer) -> Fit:
        """Return the Trainer's fit. Begin one if the callback was added too late for `setup`."""
        if trainer not in self._running:
            earlier = self._outcomes.pop(trainer, None if self._is_claimed else Outcome(self._last_state))
            self._running[trainer], self._is_claimed = Fit(trainer, trainer.lightning_module, earlier), True
        return self._running[trainer]

    def run_of(self, trainer: Trainer) -> Run | None:
        fit = self._running.get(trainer)
        return fit.run if fit else None

    def latest_run(self) -> Run | None:
        latest = next(reversed(self._running.values()), None)
        return latest.run if latest else None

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
        for run in filter(None, map(self.run_of, self._running)):
            run.before_another_evaluation()

    def leave(self, trainer: Trainer) -> None:
        """End the Trainer's innermost call, however it has ended."""
        if trainer in self._evaluating:
            self._end_evaluation(trainer)
        elif trainer in self._running:
            self._end_fit(trainer)

    def latest_state(self) -> State:
        latest = next(reversed(self._running.values()), None)
        return latest.state() if latest else self._last_state

    def complete_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any], key: str) -> None:
        """Put this Trainer's state into the checkpoint.

        `state_dict` is not told the Trainer, so it may have given another's.
        """
        fit, outcome = self._running.get(trainer), self._outcomes.get(trainer)
        if interruption := fit.interruption() if fit else outcome and outcome.interruption:
            interruption.record_in(checkpoint)
        if (fit or outcome) and len(self._running) + len(self._outcomes) > 1:
            state = fit.state() if fit else self._outcomes[trainer].state
            checkpoint["callbacks"].setdefault(key, {}).update(write_state(state))

    def begin_loading(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Note which Trainer is loading. `load` is called next, if the checkpoint holds our state."""
        self._loading = None if trainer in self._evaluating else self.get_or_begin(trainer)
        if self._loading:
            self._loading.load(State())
            repairs.forget_unfinished_batch(checkpoint)

    @property
    def takes_a_state(self) -> bool:
        """Whether to accept a loaded state. A checkpoint that is loaded only for evaluation is ignored."""
        return self._loading is not None or not (self._evaluating or self._running)

    def load(self, state: State) -> None:
        if self._loading:
            self._loading.load(state)
        else:  # the user has called `load_state_dict` directly
            self._last_state, self._is_claimed = state, False
            self._outcomes.clear()

    def _end_evaluation(self, trainer: Trainer) -> None:
        if hparams := self._evaluating.pop(trainer, None):
            hparams.restore()

    def _end_fit(self, trainer: Trainer) -> None:
        self._loading = None
        self._outcomes[trainer] = self._running.pop(trainer).end()
        self._last_state = self._outcomes[trainer].state
