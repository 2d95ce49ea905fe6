"""`lightning-sched steer`: leaves a request in a run's folder, and waits for the answer."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.config.errors import ConfigError, printable, shown, within
from lightning_sched.config.readers import read_non_negative
from lightning_sched.plan.edits import Request
from lightning_sched.plan.requests import LEFT_BEFORE_THE_START, RequestFolder

# All in seconds.
_DEFAULT_WAIT = 600  # for a live run, which may be validating or saving
_WAIT_FOR_A_DEAD_RUN = 3  # its lock may only seem free, from another machine
_WAIT_ONCE_TAKEN = 10
_PAUSE = 0.05


def steer(path: str, arguments: Sequence[str]) -> None:
    keys = _read_keys(arguments)
    with within("wait"):
        wait = read_non_negative(keys.pop("wait")) if "wait" in keys else None
    request, folder = Request._read(keys), RunFolder(path).requests()
    if not folder.exists():
        raise ConfigError(f"no run watches {shown(path)}; name the folder of train, or the one given as control=")
    began, answer = time.monotonic(), _ask(folder, request, wait)
    while answer.get("reason") == LEFT_BEFORE_THE_START:  # the run was starting up, and has only now begun to watch
        answer = _ask(folder, request, wait)
    if "summary" not in answer:
        raise ConfigError(printable(f"the run has refused the request: {answer.get('reason')}"))
    while "file" in answer and not Path(answer["file"]).exists():
        if not folder.has_a_live_run() and not Path(answer["file"]).exists() and wait is None:
            raise ConfigError("the run has ended before it could save")
        if time.monotonic() > began + (_DEFAULT_WAIT if wait is None else wait) + _WAIT_ONCE_TAKEN:
            raise ConfigError(printable(f"the run has not finished saving {answer['file']} yet"))
        time.sleep(_PAUSE)
    print(printable(f"Accepted: {answer['summary']}."))


def _read_keys(arguments: Sequence[str]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or key in keys:
            raise ConfigError(f"expected each key once, like scale=0.5 over=100 or cooldown=500, got {shown(argument)}")
        keys["shape" if key == "cooldown.shape" else key] = value
    return keys


def _ask(folder: RequestFolder, request: Request, wait: float | None) -> dict[str, Any]:
    request_id = folder.submit(request)
    try:
        if answer := _await_answer(folder, request_id, wait):
            return answer
        why = (
            "the run has not answered in time; a longer wait= may help" if folder.has_a_live_run() else "no run answers"
        )
    except KeyboardInterrupt:
        why = "interrupted"
    if folder.withdraw(request_id):
        raise ConfigError(f"{why}. The request is withdrawn, and nothing has changed")
    if answer := _await_answer(folder, request_id, _WAIT_ONCE_TAKEN):
        return answer
    raise ConfigError("the run has taken the request and given no answer. If it has died, a resume will not make it")


def _await_answer(folder: RequestFolder, request_id: str, wait: float | None) -> dict[str, Any] | None:
    """Without a `wait`, it gives up soon after the run is last seen alive."""
    began = last_alive = last_probed = time.monotonic()
    has_explained = False
    while (answer := folder.answer_to(request_id)) is None:
        now = time.monotonic()
        if now > last_probed + 1:
            last_probed, last_alive = now, now if folder.has_a_live_run() else last_alive
        deadline = min(began + _DEFAULT_WAIT, last_alive + _WAIT_FOR_A_DEAD_RUN) if wait is None else began + wait
        if now > deadline:
            return None
        if now > began + 2 * _WAIT_FOR_A_DEAD_RUN and not has_explained:
            print("Waiting for the run's next updates. Ctrl-C withdraws the request.", file=sys.stderr)
            has_explained = True
        time.sleep(_PAUSE)
    return answer
