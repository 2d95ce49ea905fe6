"""The other processes of a distributed job, which run the resolved config that the first hands them.

Lightning would start them with our own command line, and under `--multirun` each would replay the sweep.
"""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import yaml

from lightning_sched.cli.commands.fit import fit
from lightning_sched.cli.job import Job, search_the_current_folder
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.cli.runs.start import Start, StartKind
from lightning_sched.cli.selection import given_under
from lightning_sched.config import files
from lightning_sched.config.errors import ConfigError

_SECONDS_BETWEEN_LOOKS = 0.2


@contextmanager
def rank_command(job: Job, folder: RunFolder) -> Iterator[list[str]]:
    """Yield the command that runs another rank. Afterwards, leave this process fit for the next job."""
    environment, threads = dict(os.environ), torch.get_num_threads()
    if dist.is_available() and dist.is_initialized():
        raise ConfigError("an earlier job of this sweep has failed, and its processes cannot be used again")
    has_failed = True
    try:
        with tempfile.TemporaryDirectory() as scratch:
            config = Path(scratch, "job.yaml")
            handed = {"config": job.resolved(), "given": given_under("trainer", job.given)}  # a typed limit stays
            config.write_text(files.encode(handed, "yaml"), encoding="utf-8")
            yield [sys.executable, "-m", __name__, str(folder.path), str(config), str(os.getpid())]
        has_failed = False
    finally:
        # After a failure NCCL would wait here for the other ranks, and hide the error.
        if dist.is_available() and dist.is_initialized() and (not has_failed or dist.get_backend() == "gloo"):
            dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(environment)
        torch.set_num_threads(threads)


def _end_with(parent: int) -> None:
    """A rank that outlived the first one would wait at its address, and join the next run there."""
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os._exit(1)


if __name__ == "__main__":
    if os.name == "posix":  # on Windows, an orphan keeps its parent's id
        threading.Thread(target=_end_with, args=[int(sys.argv[3])], daemon=True).start()
    search_the_current_folder()
    try:
        # Only rank 0 writes to the folder, so the kind of its start does not matter here.
        fit(Job(**yaml.safe_load(Path(sys.argv[2]).read_bytes())), Start(RunFolder(sys.argv[1]), StartKind.NEW, {}))
    except ConfigError:
        sys.exit(1)  # rank 0 reports it
    # A gloo thread can abort the interpreter's shutdown, and Lightning would then kill the whole sweep.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
