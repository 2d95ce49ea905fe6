"""Reads a checkpoint without running any code that it may hold."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch

from lightning_sched.config.base import allow_in_checkpoints
from lightning_sched.config.errors import ConfigError, in_file
from lightning_sched.config.phrases import printable


def is_deepspeeds(path: str) -> bool:
    return any(Path(path).glob("checkpoint/*model_states.pt"))


def read_checkpoint(path: str) -> dict[str, Any]:
    allow_in_checkpoints()
    file = Path(path)
    if is_deepspeeds(path):
        file = min(file.glob("checkpoint/*model_states.pt"))
    elif file.is_dir():  # a sharded one
        file /= "meta.pt"
    with in_file(path):
        if not file.exists():
            raise ConfigError("is a folder; name the checkpoint within it, such as last.ckpt")
        try:  # torch cannot map a file whose name the locale could not decode
            checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=str(file).isascii())
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            what = printable(found[1]) if found else "an object"
            raise ConfigError(f"holds {what}, which is not loaded, since that could run code") from None
        except (OSError, RuntimeError, ValueError):
            raise ConfigError("is not a checkpoint, or is cut short") from None
        if not isinstance(checkpoint, dict) or "lr_schedulers" not in checkpoint:
            raise ConfigError("is not a Lightning checkpoint with the state of a run")
    return checkpoint
