"""Starts Python processes by forking one that has done its imports, which take seconds. They are real processes.

`python -m support.forks ADDRESS MODULE...` is that server. It ends with the tests that have started it.
"""

import atexit
import gc
import importlib
import json
import os
import random
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from functools import cache, partial
from pathlib import Path

WITH_TORCH = ("lightning.pytorch", "pytorch_lightning", "torch._dynamo", "lightning_sched.cli.commands.fit", "pytest")
WITHOUT_TORCH = ("lightning_sched.cli.main",)
_Popen = subprocess.Popen


@cache
def server(imports, locale=()):
    """Return its address. `locale` holds variables that Python reads only at its start."""
    address = str(Path(tempfile.mkdtemp(), "socket"))
    line = [sys.executable, "-m", __name__, address, *imports]
    process = _Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | dict(locale))
    assert process.stdout.readline() == b"ready\n"
    atexit.register(process.communicate)
    return address


class Fork:
    """Like `subprocess.Popen`, for a line that begins with `sys.executable`."""

    def __init__(self, address, line, env=None, cwd=None, stdout=None, stderr=None):
        self.returncode, self._lock = None, threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(address)
        self.args = line
        job = {
            "arguments": [os.fsencode(str(each)).hex() for each in line[1:]],
            "env": dict(env or os.environ),
            "cwd": str(cwd or Path.cwd()),
            "parent": os.getpid(),
        }
        streams = [each.fileno() if each else number for number, each in ((1, stdout), (2, stderr))]
        socket.send_fds(self._socket, [b"."], streams)
        self._socket.sendall(json.dumps(job).encode() + b"\n")
        self._answers = self._socket.makefile("rb", buffering=0)
        self.pid = int(self._answers.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()

    def communicate(self, *_, **__):
        self.wait()
        return None, None

    def poll(self):
        with self._lock:  # Lightning polls its ranks from a thread
            if self.returncode is None and select.select([self._socket], [], [], 0)[0]:
                self.returncode = int(self._answers.readline())
                self._answers.close()
                self._socket.close()
        return self.returncode

    def wait(self, timeout=600):
        for _ in range(int(timeout * 200)):
            if self.poll() is not None:
                return self.returncode
            select.select([], [], [], 0.005)
        self.kill()
        raise TimeoutError(self.pid)

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
        self.wait()


def _serve(address, imports):
    for name in imports:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if not os.fork():
                _supervise(connection, address)
            connection.close()
    Path(address).unlink()
    Path(address).parent.rmdir()
    os._exit(0)


def _supervise(connection, address):
    """Start the process, and report its id and then its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(connection, 1, 2)[1]
    job = json.loads(connection.makefile().readline())
    if pid := os.fork():
        try:
            connection.sendall(b"%d\n" % pid)
            connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    connection.close()
    for number, stream in enumerate([os.open(os.devnull, os.O_RDONLY), *streams]):
        os.dup2(stream, number)
    _take_on(job["env"], job["cwd"], address)
    os.getppid = partial(_if_alive, job["parent"])
    status = _execute([os.fsdecode(bytes.fromhex(each)) for each in job["arguments"]])
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _if_alive(parent):
    """What `getppid` would give, if the process that has asked for this one had started it."""
    try:
        os.kill(parent, 0)
    except OSError:
        return 1
    return parent


def _take_on(environment, folder, address):
    """Set what a new interpreter would have read at its start. The ranks and commands that it starts are forks too."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:1] = [str(Path(each).absolute()) for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each]
    importlib.invalidate_caches()
    random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].seed()
        sys.modules["lightning_utilities.core.rank_zero"].rank_zero_only.rank = int(environment.get("LOCAL_RANK", 0))

    class Popen(_Popen):
        def __new__(cls, line, *more, **options):
            is_ours = "LOCAL_RANK" in (options.get("env") or ()) or "lightning_sched" in line
            return Fork(address, line, **options) if line[0] == sys.executable and is_ours else super().__new__(cls)

    subprocess.Popen = Popen


def _execute(arguments):
    """Do what `python` does with these arguments, and return the exit status."""
    first, *rest = arguments
    sys.argv = rest if first == "-m" else [first, *rest[1:]] if first == "-c" else arguments
    sys.path.insert(0, str(Path.cwd() if first in ("-m", "-c") else Path(first).absolute().parent))
    try:
        if first == "-m":
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        elif first == "-c":
            exec(rest[0], {"__name__": "__main__"})
        else:
            runpy.run_path(first, run_name="__main__")
    except SystemExit as stop:
        return exit_status(stop)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def exit_status(stop):
    if isinstance(stop.code, int | None):
        return stop.code or 0
    print(stop.code, file=sys.stderr)
    return 1


if __name__ == "__main__":
    _serve(sys.argv[1], sys.argv[2:])
