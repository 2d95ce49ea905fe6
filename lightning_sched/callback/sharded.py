"""Resuming from the sharded checkpoint of `ModelParallelStrategy`.

torch fills the live optimizer's state dict from it, and fails deep within on any key that was not saved.
"""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_sched.callback.internals import is_a
from lightning_sched.config.errors import ConfigError
from lightning_sched.optim.half import COMPENSATION


def loads_shards(trainer: Trainer) -> bool:
    return is_a(trainer.strategy, "ModelParallelStrategy")


def ask_only_for_saved_keys(trainer: Trainer, index: int, optimizer: Optimizer, wanted: dict[str, Any]) -> None:
    """A state dict hook that removes the keys that the checkpoint lacks. They are put back after the load."""
    if not trainer.ckpt_path or not Path(trainer.ckpt_path).is_dir():
        return
    from torch.distributed.checkpoint import FileSystemReader  # type: ignore[attr-defined]

    saved, prefix = FileSystemReader(trainer.ckpt_path).read_metadata().state_dict_metadata, f"optimizer_{index}"
    moments = {key.rpartition(".")[2] for key in saved if key.startswith(f"{prefix}.state.")}
    for state in [] if COMPENSATION in moments else wanted["state"].values():
        state.pop(COMPENSATION, None)  # it starts at zero
    if missing := {key for state in wanted["state"].values() for key in state} - moments:
        raise ConfigError(
            f"the optimizer needs the state {min(missing)}, which the checkpoint lacks; resume with the optimizer "
            "type and settings that it was saved with"
        )
    for number, group in enumerate(wanted["param_groups"]):
        if f"{prefix}.param_groups.{number}.params" not in saved:
            raise ConfigError(
                f"a sharded checkpoint of {number} parameter groups cannot be loaded into more; resume with the "
                "saved groups"
            )
        for key in [key for key in group if f"{prefix}.param_groups.{number}.{key}" not in saved]:
            del group[key]
