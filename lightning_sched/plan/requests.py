"""The files by which `steer` talks to a run. Each moves between the folders below by a rename, so it has one owner.

requests/new        left by `steer`, which withdraws one by deleting it
requests/taken      the run is deciding on it
requests/accepted   with the step at which it took effect, so that it can be made again after a kill
requests/refused    with the reason
requests/set_aside  accepted once, and never made again: it was to save, or is on a branch that the run has left

Beside them, `requests/saved` has the step of the run's newest checkpoint. A start from an earlier one is a rollback.
"""

import errno
import json
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from lightning_sched.config import files
from lightning_sched.config.base import field_values
from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.config.readers import read_count, read_mapping, read_text
from lightning_sched.plan.edits import Request
from lightning_sched.plan.plan import Edit

LEFT_BEFORE_THE_START = "it was left before this run started"

_WITHOUT_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)  # as on some network file systems
_MOST_BYTES = 4096
_MOST_AT_ONCE = 16
_LOCK_PATIENCE = 3.0  # seconds. `steer` holds the lock for a moment, and a killed run's workers for a while


@dataclass(frozen=True)
class Accepted:
    id: str
    step: int
    number: int  # among the run's edits
    request: Request
    summary: str


class RequestFolder:
    def __init__(self, folder: files.FilePath) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._root = self.folder / "requests"

    # For the run

    def lock(self) -> BaseFileLock:
        """Take the folder's lock, which shows that the run is alive. The system frees it however the process ends."""
        for name in ("new", "taken", "accepted", "refused", "set_aside"):
            (self._root / name).mkdir(parents=True, exist_ok=True)
        lock = self._new_lock()
        try:
            lock.acquire(timeout=_LOCK_PATIENCE)
        except Timeout:
            problem = printable(f"the run in {self.folder} is still alive")
            raise ConfigError(f"{problem}; stop it first, or use another folder") from None
        except OSError as error:
            if error.errno not in _WITHOUT_LOCKS:
                raise
        return lock

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = self.lock()
        try:
            yield
        finally:
            lock.release()

    def waiting(self) -> list[str]:
        """The ids of new requests, oldest first. A name with a leading dot is a file that is being written."""
        return sorted(path.name for path in (self._root / "new").iterdir() if path.name[0] != ".")[:_MOST_AT_ONCE]

    def take(self, request_id: str) -> Request | None:
        """Take a request, or return `None` if it was withdrawn.

        Raise `ConfigError` for a file that is not a request.
        """
        try:
            taken = self._path("new", request_id).replace(self._path("taken", request_id))
        except FileNotFoundError:
            return None
        return Request._read(_read(taken))

    def accept(self, request_id: str, request: Request, edit: Edit, number: int) -> None:
        record = {"step": edit.step, "number": number, "request": field_values(request), "summary": str(edit)}
        self._answer("accepted", request_id, record)

    def promise(self, request_id: str, checkpoint: Path) -> None:
        """Answer a request to save. It changes no rate, so it is never made again."""
        self._answer("set_aside", request_id, {"summary": f"the run is saved as {checkpoint}", "file": str(checkpoint)})

    def refuse(self, request_id: str, reason: str) -> None:
        self._answer("refused", request_id, {"reason": reason})

    def refuse_leftovers(self) -> None:
        for path in [*(self._root / "new").glob("[!.]*"), *(self._root / "taken").iterdir()]:
            with suppress(OSError):
                self.refuse(path.name, LEFT_BEFORE_THE_START)
                path.unlink(missing_ok=True)

    def accepted(self) -> tuple[list[Accepted], list[str]]:
        """Return the accepted requests in the order in which they were made, and the ids of the damaged ones."""
        found, damaged = [], []
        for path in (self._root / "accepted").glob("[!.]*"):
            try:
                record = _read(path)
                step, number, summary = read_count(record["step"]), read_count(record["number"]), record["summary"]
                found.append(Accepted(path.name, step, number, Request._read(record["request"]), read_text(summary)))
            except (ConfigError, KeyError):
                damaged.append(path.name)
        return sorted(found, key=lambda each: (each.step, each.number)), damaged

    def set_aside(self, request_id: str) -> None:
        self._path("accepted", request_id).replace(self._path("set_aside", request_id))

    def note_checkpoint(self, step: int) -> None:
        self._write(self._root / "saved", {"step": step})

    def newest_checkpoint(self) -> int:
        with suppress(ConfigError, KeyError):
            return int(read_count(_read(self._root / "saved")["step"]))
        return 0

    # For `steer`

    def exists(self) -> bool:
        return (self._root / "new").is_dir()

    def has_a_live_run(self) -> bool:
        try:
            with self._new_lock().acquire(blocking=False):
                return False
        except OSError:  # it is held, or we cannot tell
            return True

    def submit(self, request: Request) -> str:
        request_id = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        self._write(self._path("new", request_id), field_values(request))
        return request_id

    def withdraw(self, request_id: str) -> bool:
        """Withdraw a request. Return `False` if the run has taken it already."""
        try:
            self._path("new", request_id).unlink()
        except FileNotFoundError:
            return False
        return True

    def answer_to(self, request_id: str) -> dict[str, Any] | None:
        """Return the answer. It has a `summary` if the request was accepted, and otherwise a `reason`."""
        paths = (self._path(answer, request_id) for answer in ("accepted", "set_aside", "refused"))
        return next((_read(path) for path in paths if path.exists()), None)

    def _new_lock(self) -> BaseFileLock:
        """A marker file in the place of the lock would outlast a run that was killed on another machine."""
        return FileLock(self._root / "lock", thread_local=False, fallback_to_soft=False)

    def _path(self, stage: str, request_id: str) -> Path:
        return self._root / stage / request_id

    def _answer(self, answer: str, request_id: str, record: dict[str, Any]) -> None:
        self._write(self._path(answer, request_id), record)
        with suppress(OSError):
            self._path("taken", request_id).unlink()

    def _write(self, path: Path, record: dict[str, Any]) -> None:
        with files.replacing(path) as scratch:
            scratch.write_text(json.dumps(record), encoding="utf-8")


def _read(path: Path) -> dict[str, Any]:
    """Read a request's file with care. It could be anything, such as a pipe that never ends."""
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MOST_BYTES:
            raise ConfigError(f"expected a file of at most {_MOST_BYTES} bytes")
        return read_mapping(files.decode(path.read_bytes(), "json"))
    except OSError as error:
        raise ConfigError(f"it cannot be read: {error.strerror}") from None
