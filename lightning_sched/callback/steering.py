"""Edits of a run under a Trainer, which has limits of its own, and its control folder."""

from collections.abc import Callable, Sequence
from pathlib import Path

from lightning.pytorch import Trainer

from lightning_sched.callback import budget
from lightning_sched.callback.length import remaining_run
from lightning_sched.callback.limits import refuse_hindered_cooldown
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.editor import Editor
from lightning_sched.engine.edits import Request
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.transition import Transition
from lightning_sched.engine.watch import Control, Watch, is_restarted


def control_of(trainer: Trainer, folder: str) -> Control:
    """Return the control folder, and whether this fit continues a stopped run.

    It does after a requeue, and from a checkpoint that `ckpt_path="last"` or `"hpc"` would find.
    """
    is_newest = Path(trainer.ckpt_path or "").name.startswith(("last.", "last-v", "hpc_ckpt_"))
    return Control(folder, goes_on=is_restarted() or is_newest)


class Steering:
    def __init__(
        self,
        trainer: Trainer,
        controllers: Sequence[Controller],
        next_batch: Callable[[], int | None],
        messages: Messages,
    ) -> None:
        """`next_batch` gives the index of the first batch of this epoch that has yet to make its update."""
        self._trainer, self._controllers, self._next_batch, self._messages = trainer, controllers, next_batch, messages
        self._editor = Editor(controllers, messages, self._check_cooldown)
        self._watch: Watch | None = None
        self._has_stopped_the_run = False

    def begin(self, control: Control | None) -> None:
        if control:
            broadcast = self._trainer.strategy.broadcast if self._trainer.world_size > 1 else None
            self._watch = Watch(control, self._editor, self._messages, broadcast)
        self._stop_if_finished()

    def edit(self, request: Request, is_too_late: bool) -> None:
        """Make an edit.

        With `is_too_late`, the current update has its rates already, so the edit waits for the next.
        """
        self._editor.check(request)
        if is_too_late:
            self._editor.postponed.append(request)
        else:
            self._editor.apply(request)
            self._stop_if_finished()

    def after_update(self) -> None:
        trainer = self._trainer
        if self._editor.postponed:
            self._editor.apply_postponed()
        if self._watch and not (self._is_finished() or 0 <= trainer.max_steps <= trainer.global_step):
            self._watch.after_update()
        elif self._watch:
            self._watch.set_aside_those_of_other_runs()
        self._stop_if_finished()

    def close(self) -> None:
        if self._watch:
            self._watch.close()

    def _is_finished(self) -> bool:
        """Whether the run is over. In a cooldown every optimizer must reach its end, while a budget is shared."""
        if self._controllers[0].plan.cooldown:
            return all(each.is_finished for each in self._controllers)
        return any(each.plan.budget and each.is_finished for each in self._controllers)

    def _stop_if_finished(self) -> None:
        is_finished = self._is_finished()
        if is_finished or self._has_stopped_the_run:  # a later cooldown can undo our own stop
            self._trainer.should_stop = self._has_stopped_the_run = is_finished
        if self._controllers[0].plan.cooldown:
            budget.lift_default_epoch_limit(self._trainer)

    def _check_cooldown(self, controller: Controller, cooldown: Transition) -> None:
        if self._trainer.should_stop and not self._has_stopped_the_run:
            raise ConfigError("the Trainer has been told to stop, so no update is left for a cooldown", "cooldown")
        remaining = remaining_run(self._trainer, self._next_batch())
        refuse_hindered_cooldown(self._trainer, controller, cooldown, remaining, "cooldown")
