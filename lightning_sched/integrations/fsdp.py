"""torch's FSDP. The first version joins parameters into vectors and cuts those up. The second shards each tensor."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_sched.config.errors import ConfigError

if TYPE_CHECKING:
    from torch.nn import Module

METADATA = "meta.pt"

Names = Sequence[Sequence[str]]


def whole_shapes(tensors: Sequence[Any], module: Module | None) -> list[tuple[int, ...] | None]:
    _learn_from(module)
    is_cut = [hasattr(each, "_fsdp_flattened") and each.ndim == 1 for each in tensors]
    return [getattr(each, "_whole_shape", None) if cut else tuple(each.shape) for each, cut in zip(tensors, is_cut)]


def _learn_from(module: Module | None) -> None:
    """A LightningModule lies within the outermost FSDP module, which its Trainer holds."""
    for root in (module, getattr(getattr(module, "_trainer", None), "model", None)):
        if root is not None:
            _tell_shards_their_shapes(root)


def set_up_optimizers(strategy: Any, trainer: Any) -> None:
    """Stands in for the strategy's method, so that `configure_optimizers` may group bare parameters by their shapes."""
    _tell_shards_their_shapes(strategy.model)
    type(strategy).setup_optimizers(strategy, trainer)


def _tell_shards_their_shapes(root: Module) -> None:
    from torch.distributed.fsdp import FullyShardedDataParallel

    units: list[Any] = FullyShardedDataParallel.fsdp_modules(root)
    for unit in (each for each in units if each._flat_param is not None):
        vector = unit._flat_param
        vector._shards = 1 if unit.sharding_strategy.name == "NO_SHARD" else unit.world_size
        for shard, shape in zip(vector._params or (), vector._shapes):
            shard._whole_shape, shard._shards = tuple(shape), vector._shards


def learn_sharding(params: Sequence[Any], module: Module | None) -> None:
    def are_known() -> bool:
        return all(hasattr(each, "_shards") for each in params if hasattr(each, "_fsdp_flattened"))

    if are_known():
        return
    _learn_from(module)
    if not are_known():
        raise ConfigError(
            "only the module that FSDP has wrapped knows how the gradients are sharded; pass it as module="
        )


def shard_of(tensor: Any) -> tuple[Any, int]:
    if any(each.is_partial() for each in tensor.placements):  # its ranks hold terms of a sum
        return tensor.full_tensor(), 1
    sizes = (size for size, each in zip(tensor.device_mesh.shape, tensor.placements) if not each.is_replicate())
    return tensor.to_local(), math.prod(sizes)


def joined_in(vector: Any) -> list[tuple[str, int]]:
    return [(name, len(shape)) for name, shape in zip(vector._fqns, vector._shapes)]


def are_cut(tensors: Sequence[Any]) -> bool:
    """With `NO_SHARD` they keep their shapes."""
    return all(each.ndim == 1 for each in tensors if hasattr(each, "_fsdp_flattened"))


def renumbered(saved: Sequence[Any], names: tuple[Names, Names], positions: Names) -> tuple[Names, Names] | None:
    """`FSDP.optim_state_dict_to_load` keeps the saved groups, but numbers their parameters by their live places."""
    stored_names, live_names = names if all(names[1]) else ([], positions)
    by_number = dict(enumerate(chain(*live_names)))
    if any(number not in by_number for group in saved for number in group["params"]):
        return None
    saved_names = [[by_number[number] for number in group["params"]] for group in saved]
    # A state that a rank has saved by itself has the saved numbers, and then the stored names disagree.
    if any(stored and set(stored) != set(found) for stored, found in zip(stored_names, saved_names)):
        return None
    return saved_names, live_names


def ask_only_for_saved_keys(
    trainer: Any, index: int, optional: Collection[str], _: object, wanted: dict[str, Any]
) -> None:
    """A state dict hook that removes the keys that a sharded checkpoint lacks. They are put back after the load.

    torch fills the live optimizer's state dict from the checkpoint, and fails on any key that was not saved.
    """
    if not trainer.ckpt_path or not Path(trainer.ckpt_path).is_dir():
        return
    from torch.distributed.checkpoint import FileSystemReader  # type: ignore[attr-defined]

    saved, prefix = FileSystemReader(trainer.ckpt_path).read_metadata().state_dict_metadata, f"optimizer_{index}"
    moments = {key.rpartition(".")[2] for key in saved if key.startswith(f"{prefix}.state.")}
    for state in wanted["state"].values():
        for key in set(optional) - moments:
            state.pop(key, None)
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
