"""Reads a checkpoint without running any code that it may hold."""

import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_sched import integrations
from lightning_sched.config.base import allow_in_checkpoints
from lightning_sched.config.errors import ConfigError, in_file, printable
from lightning_sched.plan.plan import Plan, Transition
from lightning_sched.plan.state import CALLBACK_KEY, read_state


def read_checkpoint(path: str) -> dict[str, Any]:
    import torch  # only now, since most mistakes are found without it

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
            raise ConfigError("is not a checkpoint, or is cut short; name another with ckpt_path=") from None
        if not isinstance(checkpoint, dict) or "lr_schedulers" not in checkpoint:
            raise ConfigError("is not a Lightning checkpoint with the state of a run")
    return checkpoint


def saved_plan(path: str) -> Plan | None:
    """A checkpoint that cannot be read is reported when it is loaded."""
    with suppress(ConfigError, KeyError):
        saved = read_state(read_checkpoint(path)["callbacks"][CALLBACK_KEY]).first_optimizer
        return saved.plan if saved else None
    return None


def saved_cooldown(path: str) -> Transition | None:
    plan = saved_plan(path)
    return plan.cooldown if plan else None
