"""The other processes of a distributed job, which run the resolved config that the first hands them.

Lightning would start them with our own command line, and under `--multirun` each would replay the sweep.
"""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import yaml

from lightning_sched.cli.commands.fit import fit
from lightning_sched.cli.job.job import Job
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.cli.runs.start import Kind, Start
from lightning_sched.config import files
from lightning_sched.config.errors import ConfigError


@contextmanager
def launching_ranks(job: Job, folder: RunFolder) -> Iterator[None]:
    """Point Lightning's launcher at this module, and leave the process fit for the next job."""
    program = sys.modules["__main__"]
    spec, argv, environment, threads = program.__spec__, sys.argv, dict(os.environ), torch.get_num_threads()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            config = Path(scratch, "job.yaml")
            config.write_text(files.encode(job.resolved(), "yaml"), encoding="utf-8")
            program.__spec__ = importlib.util.find_spec(__name__)
            sys.argv = [argv[0], str(folder.path), str(Path.cwd()), str(config)]
            yield
    finally:
        program.__spec__, sys.argv = spec, argv
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        os.environ.clear()
        os.environ.update(environment)
        torch.set_num_threads(threads)


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    try:
        # Only rank 0 writes to the folder, so the kind of its start does not matter here.
        fit(Job(yaml.safe_load(Path(sys.argv[3]).read_bytes())), Start(RunFolder(sys.argv[1]), Kind.NEW, {}))
    except ConfigError:
        sys.exit(1)  # rank 0 reports it
    # A gloo thread can abort the interpreter's shutdown, and Lightning would then kill the whole sweep.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
