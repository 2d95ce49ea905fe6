"""A requeued Slurm job runs the same command again. This finds the folder that it had."""

import hashlib
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.config import files

_FOLDERS = Path("outputs", ".slurm")  # by key, since the default output folder is named by the time
_OWNER = ".slurm_job"  # the key of the job that last ran in a folder


def job_id() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def key_of(arguments: Sequence[str]) -> str | None:
    """One for each command within a job, and `None` outside Slurm."""
    digest = hashlib.sha256(repr([job_id(), *arguments]).encode(errors="backslashreplace"))
    return digest.hexdigest()[:24] if job_id() else None


def remember(key: str, folder: RunFolder) -> None:
    with files.replacing(folder.path / _OWNER) as scratch:
        scratch.write_text(key, encoding="ascii")
    with suppress(OSError):  # if the working folder is read-only, the run's is not the default one
        _FOLDERS.mkdir(parents=True, exist_ok=True)
        with files.replacing(_FOLDERS / key) as scratch:
            scratch.write_bytes(os.fsencode(folder.path))


def folder_before_the_requeue(key: str | None, default: RunFolder) -> RunFolder | None:
    if key is None or os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return None
    pointer = _FOLDERS / key
    folder = RunFolder(os.fsdecode(pointer.read_bytes())) if pointer.exists() else default
    owner = folder.path / _OWNER
    return folder if owner.exists() and owner.read_bytes() == key.encode() else None


def requeue() -> str:
    """Return what to tell the user."""
    try:
        subprocess.run(["scontrol", "requeue", str(job_id())], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"The job could not be requeued: {error}"
    return f"Job {job_id()} is requeued."
