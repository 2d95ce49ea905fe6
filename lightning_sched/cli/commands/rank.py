"""The other processes of a distributed job, which run the resolved config that the first has saved.

Lightning would start them with our own command line, and under `--multirun` each would replay the sweep.
"""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import yaml

from lightning_sched.cli.commands.fit import fit
from lightning_sched.cli.job.job import CONFIG_FILE, Job
from lightning_sched.config.errors import ConfigError


@contextmanager
def launching_ranks(folder: Path) -> Iterator[None]:
    """Point Lightning's launcher at this module, and leave the process fit for the next job."""
    program = sys.modules["__main__"]
    spec, argv, environment, threads = program.__spec__, sys.argv, dict(os.environ), torch.get_num_threads()
    program.__spec__, sys.argv = importlib.util.find_spec(__name__), [argv[0], str(folder), str(Path.cwd())]
    try:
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
        fit(Job(yaml.safe_load(Path(sys.argv[1], CONFIG_FILE).read_bytes())), Path(sys.argv[1]))
    except ConfigError:
        sys.exit(1)  # rank 0 reports it
    # A gloo thread can abort the interpreter's shutdown, and Lightning would then kill the whole sweep.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
