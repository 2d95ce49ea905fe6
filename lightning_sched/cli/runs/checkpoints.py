"""Reads a checkpoint without running any code that it may hold."""

import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lightning_sched import integrations
from lightning_sched.config.base import allow_in_checkpoints
from lightning_sched.config.errors import ConfigError, in_file, printable


def read_checkpoint(path: str) -> dict[str, Any]:
    allow_in_checkpoints()
    file = integrations.main_file_of(Path(path)) if Path(path).is_dir() else Path(path)
    with in_file(path):
        if not file.exists():
            raise ConfigError("is a folder; name the checkpoint within it, such as last.ckpt")
        try:  # torch cannot map a file whose name the locale could not decode
            checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=str(file).isascii())
        except pickle.UnpicklingError:
            what = "an object"
            with suppress(AttributeError, ValueError, RuntimeError, pickle.UnpicklingError):  # torch 2.6 can name it
                what = printable(min(torch.serialization.get_unsafe_globals_in_checkpoint(file)))
            raise ConfigError(f"holds {what}, which is not loaded, since that could run code") from None
        except (OSError, RuntimeError, ValueError):
            raise ConfigError("is not a checkpoint, or is cut short") from None
        if not isinstance(checkpoint, dict) or "lr_schedulers" not in checkpoint:
            raise ConfigError("is not a Lightning checkpoint with the state of a run")
    return checkpoint
