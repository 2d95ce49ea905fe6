"""Takes requests from a control folder between updates. Rank 0 decides, and all ranks make the edit."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from filelock import BaseFileLock

from lightning_sched.config.errors import ConfigError, printable, with_details
from lightning_sched.plan.edits import Request
from lightning_sched.plan.requests import Accepted, RequestFolder

if TYPE_CHECKING:
    from lightning_sched.engine.engine import Engine

# Together these answer a request within ten updates or a second, whichever is longer.
_UPDATES_BETWEEN_BROADCASTS = 5
_SECONDS_BETWEEN_LOOKS = 0.1


def _is_restarted() -> bool:
    """Whether Slurm has requeued this job, or torchrun has restarted it."""
    return any(os.environ.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))


@dataclass(frozen=True)
class Control:
    folder: str
    # Those since its checkpoint, because the run takes up where it was stopped. `None`: if that is the newest one.
    replays_requests: bool | None = field(default_factory=lambda: _is_restarted() or None)
    is_locked: bool = False  # by whoever has started the run


_readers: WeakValueDictionary[Path, RequestReader] = WeakValueDictionary()  # this process's, by folder


class RequestReader:
    """Construct it and call it on every rank. It does not keep the engine, so that a dropped run frees its folder."""

    def __init__(self, control: Control, engine: Engine) -> None:
        self._folder, self._messages, self._ranks = RequestFolder(control.folder), engine.messages, engine.ranks
        self._lock: BaseFileLock | None = None
        self._is_closed = False
        self._updates, self._next_look = 0, 0.0
        self._to_set_aside: list[str] = []
        self.saved_at: int | None = engine.resumed_at or 0  # the step of a checkpoint that the folder is yet to know
        error, self._replays = self._from_rank_zero(lambda: self._open(control, engine))
        if error:
            raise ConfigError(error, "control")
        self._make_those_due_again(engine)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a run does not watch the original's folder

    def after_update(self, engine: Engine, takes_requests: bool) -> None:
        # This has waited for the first update, so that a failed start leaves an earlier run's requests alone.
        while self._to_set_aside:
            with suppress(OSError):
                self._folder.set_aside(self._to_set_aside.pop())
        self._note_checkpoint()
        if not takes_requests:
            return
        self._make_those_due_again(engine)
        self._updates += 1
        if self._ranks.size == 1:
            self._take_requests(engine)
        elif self._updates % _UPDATES_BETWEEN_BROADCASTS == 0:
            made = self._from_rank_zero(lambda: self._take_requests(engine))
            for request_id, request in [] if self._ranks.is_first else made:
                if request.save:
                    _promise(engine)
                else:
                    engine.apply_edit(request, request_id)

    def close(self) -> None:
        if self._updates:
            self._note_checkpoint()
        self._is_closed = True
        if self._lock:
            self._lock.release()

    def _note_checkpoint(self) -> None:
        """This waits until the run has gone on, since a kill could still lose the checkpoint."""
        if self.saved_at is not None and self._ranks.is_first and not self._is_closed:
            with suppress(OSError):
                self._folder.note_checkpoint(self.saved_at)
        self.saved_at = None

    def _from_rank_zero(self, compute: Callable[[], Any]) -> Any:
        return self._ranks.broadcast(compute() if self._ranks.is_first else None)

    def _open(self, control: Control, engine: Engine) -> tuple[str | None, list[Accepted]]:
        """Open the folder.

        Return the requests to make again, and return any error too, since the other ranks are waiting.
        """
        try:
            if earlier := _readers.get(self._folder.folder):
                earlier.close()
            self._lock = None if control.is_locked else self._folder.lock()
            _readers[self._folder.folder] = self
            self._folder.refuse_leftovers()
            return None, self._sort_out_accepted(engine, control.replays_requests)
        except ConfigError as error:
            return str(error), []
        except OSError as error:
            return printable(f"{self._folder.folder} cannot be written: {error.strerror}"), []

    def _sort_out_accepted(self, engine: Engine, replays_requests: bool | None) -> list[Accepted]:
        controller, (accepted, damaged) = engine.first, self._folder.accepted()
        if replays_requests is None:
            replays_requests = engine.resumed_at is not None and engine.resumed_at >= self._folder.newest_checkpoint()
        made = {edit.request_id for edit in controller.plan.edits}
        missing = [each for each in accepted if each.id not in made]
        replays = [each for each in missing if replays_requests and each.step >= controller.step]
        dropped = [each for each in missing if each not in replays]
        self._to_set_aside = [*(each.id for each in dropped), *(set(damaged) - made)]
        for request_id in sorted(set(damaged) - made):
            self._messages.warn(printable(f"The accepted request {request_id} is damaged, so it is set aside."))
        self._list(replays, f"These requests came after step {controller.step}, and will be made again:")
        self._list(dropped, f"These requests are not part of the run from step {controller.step}, and are set aside:")
        return replays

    def _list(self, requests: list[Accepted], heading: str) -> None:
        if requests:
            lines = [f"{each.request.as_overrides()} at step {each.step}" for each in requests]
            self._messages.announce(with_details(heading, lines))

    def _make_those_due_again(self, engine: Engine) -> None:
        while self._replays and self._replays[0].step <= engine.first.step:
            self._make_again(engine, self._replays.pop(0))

    def _make_again(self, engine: Engine, accepted: Accepted) -> None:
        def can_be_made() -> bool:
            cooldowns = [edit.request_id or "" for edit in engine.first.plan.edits if edit.kind == "cooldown"]
            if accepted.request.cooldown and max(cooldowns, default="") > accepted.id:  # an id begins with its time
                with suppress(OSError):
                    self._folder.set_aside(accepted.id)
                self._messages.announce(f"A newer cooldown has replaced {accepted.request.as_overrides()}.")
                return False
            try:
                engine.check_edit(accepted.request)
            except ConfigError as error:
                with suppress(OSError):
                    self._folder.set_aside(accepted.id)
                self._messages.warn(f"The request {accepted.request.as_overrides()} is set aside: {error}")
                return False
            return True

        if self._from_rank_zero(can_be_made):
            engine.apply_edit(accepted.request, accepted.id)

    def _take_requests(self, engine: Engine) -> list[tuple[str, Request]]:
        """On rank 0: answer the new requests, and make and return those that are accepted."""
        if (now := time.monotonic()) < self._next_look:
            return []
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        name = printable(str(self._folder.folder))
        if self._is_closed:
            self._messages.warn(f"A newer run watches {name}, so this one cannot be steered. Give each its own folder.")
            return []
        made = []
        try:
            for request_id in self._folder.waiting():
                if request := self._answer(engine, request_id):
                    made.append((request_id, request))
        except OSError as error:
            self._messages.warn(f"Requests in {name} cannot be taken: {error.strerror}. The run goes on.", "control")
        return made

    def _answer(self, engine: Engine, request_id: str) -> Request | None:
        """Write the answer before any update uses the edit, so that a kill cannot lose an edit that took effect."""
        edits = engine.first.plan.edits
        try:
            if (request := self._folder.take(request_id)) is None:
                return None
            if request.save:
                self._folder.promise(request_id, _promise(engine))
                return request
            if request_id in [*(edit.request_id for edit in edits), *(each.id for each in self._replays)]:
                raise ConfigError("the run has applied it already")
            edit = engine.check_edit(request)
        except ConfigError as error:
            self._folder.refuse(request_id, str(error))
            self._messages.announce(printable(f"The request {request_id} is refused: {error}"))
            return None
        self._folder.accept(request_id, request, edit, len(edits))
        engine.apply_edit(request, request_id)
        return request


def _promise(engine: Engine) -> Path:
    if engine.promise_checkpoint is None:
        raise ConfigError("only a run of the command train, with its checkpoints on, can be asked to save", "save")
    return engine.promise_checkpoint()
