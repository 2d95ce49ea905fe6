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
_OWNER = ".slurm_job"  # the keys of the commands that have worked on a folder's run


def job_id() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def job_key(arguments: Sequence[str]) -> str | None:
    """One for each command within a job, and `None` outside Slurm."""
    digest = hashlib.sha256(repr([job_id(), *arguments]).encode(errors="backslashreplace"))
    return digest.hexdigest()[:24] if job_id() else None


def remember(key: str, folder: RunFolder, is_a_new_run: bool) -> None:
    keys = {key.encode()} if is_a_new_run else {key.encode(), *_keys_in(folder)}
    with files.replacing(folder.path / _OWNER) as scratch:
        scratch.write_bytes(b"\n".join(sorted(keys)))
    with suppress(OSError):  # if the working folder is read-only, the run's is not the default one
        _FOLDERS.mkdir(parents=True, exist_ok=True)
        with files.replacing(_FOLDERS / key) as scratch:
            scratch.write_bytes(os.fsencode(folder.path))


def folder_before_the_requeue(key: str | None, default: RunFolder) -> RunFolder | None:
    if key is None or os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return None
    pointer = _FOLDERS / key
    folder = RunFolder(os.fsdecode(pointer.read_bytes())) if pointer.exists() else default
    return folder if key.encode() in _keys_in(folder) else None


def _keys_in(folder: RunFolder) -> list[bytes]:
    owner = folder.path / _OWNER
    return owner.read_bytes().split() if owner.exists() else []


def requeue() -> str:
    """Return what to tell the user."""
    try:
        subprocess.run(["scontrol", "requeue", str(job_id())], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"The job could not be requeued: {error}"
    return f"Job {job_id()} is requeued."
