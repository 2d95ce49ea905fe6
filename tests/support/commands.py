"""Runs the command and other programs. A warning of ours that the test has not named in `warns` fails it."""

import io
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from hydra.core.hydra_config import HydraConfig

from lightning_sched.cli.main import main
from lightning_sched.config.base import _FAMILIES

from support import forks

COMMAND = [sys.executable, "-m", "lightning_sched"]
TINY = "model.width=8 model.depth=1 model.heads=1 data.batch_size=2 data.context=8 trainer.limit_val_batches=2"


def checked(status, stdout, stderr, check, warns):
    assert not check or status == 0, stdout[-3000:] + stderr[-3000:]
    told = re.findall(r"(?:^warning|ScheduleWarning): (.*)", stderr, re.MULTILINE)
    unexpected = [each for each in told if not (warns and re.search(warns, each))]
    assert not unexpected, unexpected
    assert told or not warns, stderr
    return subprocess.CompletedProcess((), status, stdout, stderr)


def run(*line, check=True, warns=None, **options):
    """Run any program. For Python, `fork` is faster unless the test is about a new interpreter."""
    result = subprocess.run(list(map(str, line)), capture_output=True, text=True, timeout=600, **options)
    return checked(result.returncode, result.stdout, result.stderr, check, warns)


def start(*line, imports=forks.WITH_TORCH, locale=(), **options):
    return forks.Fork(forks.server(imports, locale), line, **options)


def fork(*line, check=True, warns=None, **options):
    """Run Python in a process of its own."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as stdout,
        tempfile.TemporaryFile("w+", errors="replace") as stderr,
    ):
        status = start(*line, stdout=stdout, stderr=stderr, **options).wait()
        stdout.seek(0)
        stderr.seek(0)
        return checked(status, stdout.read(), stderr.read(), check, warns)


def command(line, *more, check=True, warns=None, **options):
    """Run `lightning-sched` with arguments that hold no spaces. With `options` or two devices it gets a process."""
    arguments = [*line.split(), *more]
    if options or "trainer.devices=2" in arguments:
        return fork(*COMMAND, *arguments, check=check, warns=warns, **options)
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    with _like_a_new_process(), redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            main(arguments)
        except SystemExit as stop:
            status = forks.exit_status(stop)
        except Exception:
            traceback.print_exc()
            status = 1
    return checked(status, stdout.getvalue(), stderr.getvalue(), check, warns)


def command_without_torch(line, **options):
    """It fails if it imports torch or Lightning."""
    with tempfile.TemporaryDirectory() as traps:
        for heavy in ("torch", "lightning"):
            Path(traps, f"{heavy}.py").write_text("raise SystemExit('imported too early')")
        return command(line, imports=forks.WITHOUT_TORCH, env=os.environ | {"PYTHONPATH": traps}, **options)


def with_the_command_on_the_path():
    """An environment for a shell script, in which `lightning-sched` is a fork."""
    script = Path(tempfile.mkdtemp(dir="."), "lightning-sched").absolute()
    line = f"Fork({forks.server(forks.WITH_TORCH, ())!r}, {COMMAND!r} + sys.argv[1:])"
    script.write_text(f"#!{sys.executable}\nimport sys\nfrom support.forks import Fork\nsys.exit({line}.wait())\n")
    script.chmod(0o755)
    return os.environ | {"PATH": os.pathsep.join([str(script.parent), os.environ["PATH"]])}


def train(line, folder="run", **options):
    """A small and quiet run of the built-in task."""
    where = f"hydra.run.dir={folder} hydra.sweep.dir={folder}"
    return command(f"train {TINY} {where} trainer.enable_progress_bar=false trainer.accelerator=cpu {line}", **options)


def own_config_classes():
    """Within it, the config classes that are defined are kept apart."""
    copies = {family: {tag: dict(classes) for tag, classes in tags.items()} for family, tags in _FAMILIES.items()}
    return patch.dict(_FAMILIES, copies)


@contextmanager
def _like_a_new_process():
    """Undo what a command does to its process."""
    root, here = logging.getLogger(), str(Path.cwd())
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("default", UserWarning)
        stack.enter_context(patch.dict(os.environ))
        stack.enter_context(patch.object(sys, "path", [*sys.path]))
        stack.enter_context(patch.object(HydraConfig.instance(), "cfg", None))
        stack.enter_context(patch.object(root, "handlers", []))
        stack.callback(lambda: [handler.close() for handler in root.handlers])
        stack.callback(root.setLevel, root.level)
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.enter_context(own_config_classes())
        known = set(sys.modules)
        yield
        for name in sys.modules.keys() - known:
            if (vars(sys.modules[name]).get("__file__") or "").startswith(here):
                del sys.modules[name]
