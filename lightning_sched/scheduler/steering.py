"""A `Scheduler`'s edits, and its control folder."""

from functools import partial

import torch.distributed as dist

from lightning_sched.engine.controller import Controller
from lightning_sched.engine.editor import Editor
from lightning_sched.engine.edits import Request
from lightning_sched.engine.measuring import from_first_rank
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.watch import Control, Watch, is_restarted


class Steering:
    def __init__(
        self, controller: Controller, folder: str | None, group: "dist.ProcessGroup | None", messages: Messages
    ) -> None:
        self._controller, self._folder, self._group, self._messages = controller, folder, group, messages
        self._editor = Editor([controller], messages)
        self._watch: Watch | None = None
        self._has_watched = False
        self.is_due = folder is not None  # whether `after_step` has anything to do

    def edit(self, request: Request, is_between_updates: bool) -> None:
        self._editor.check(request)
        if is_between_updates:
            self._editor.apply(request)
            self._controller.before_update()
        else:
            self._editor.postponed.append(request)
            self.is_due = True

    def stop_watching(self) -> None:
        """Close the folder, after a load or at the run's end. A later step opens it again."""
        self._editor.postponed.clear()
        if self._watch:
            self._watch.close()
        self._watch = None

    def after_step(self) -> None:
        """Take requests. The folder is opened at the first step, when any checkpoint has been loaded."""
        self._editor.apply_postponed()
        if self._folder is None:
            self.is_due = False
        elif not self._controller.is_finished:
            self._watch = self._watch or self._open(self._folder)
            self._watch.after_update()
        elif self._watch:
            self.stop_watching()

    def _open(self, folder: str) -> Watch:
        control = Control(folder, goes_on=is_restarted() and not self._has_watched)
        self._has_watched = True
        has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size(self._group) > 1
        broadcast = partial(from_first_rank, group=self._group) if has_ranks else None
        return Watch(control, self._editor, self._messages, broadcast)
