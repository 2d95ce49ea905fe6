"""What other libraries do to a run's tensors and optimizers. The rest of the package asks here, and names none of them.

Each library has one module, which is entered only if the run shows its marks. None of them is imported unless the user
has imported it.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_sched.config.errors import ConfigError, Messages
from lightning_sched.integrations import ddp, deepspeed, fsdp, schedulefree

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

Group = dict[str, Any]
Shape = tuple[int, ...]
OwnLoop = deepspeed.Loop
Pieces = deepspeed.Pieces
LeftOutGradients = ddp.LeftOutGradients
ModeSwitch = schedulefree.ModeSwitch

# The names under which the wrappers of compiling, checkpointing and FSDP hold their module.
WRAPPED_MODULES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
FLAT_PIECES = (
    "needs whole tensors, and FSDPStrategy or DeepSpeed's ZeRO has made flat pieces of them. Shard with FSDP2 "
    "(ModelParallelStrategy) instead"
)
STEPS_BY_ITSELF = "DeepSpeed keeps the gradients to itself; use its own gradient_clipping, or another strategy"
JOINED = "the rules tell parameters apart that FSDP has joined into one vector; set its use_orig_params=True"
UNKNOWN_SHAPE = (
    "selects by shape, and FSDP has flattened these parameters. Only the module that FSDP has wrapped knows their "
    "shapes: pass that, or the LightningModule, and select its parts with match="
)


def is_a(value: object, class_name: str) -> bool:
    """`isinstance` by name. It imports nothing, and serves both `lightning.pytorch` and `pytorch_lightning`."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


# Tensors


def is_flattened(tensors: Sequence[Tensor]) -> bool:
    """Whether any of them lies within a vector that the ranks share."""
    return any(hasattr(each, "_fsdp_flattened") for each in tensors)


def whole_shapes(tensors: Sequence[Any], module: Module | None) -> list[Shape | None]:
    """The shapes as the model defines them, or `None` where the `module` does not tell."""
    if is_flattened(tensors):
        return fsdp.whole_shapes(tensors, module)
    return [tuple(getattr(each, "ds_shape", each.shape)) for each in tensors]


def local_part(tensor: Any) -> Tensor:
    """The numbers that this rank holds, as a plain tensor unless it is quantized."""
    part: Tensor = getattr(tensor, "ds_tensor", getattr(tensor, "_local_tensor", tensor))
    return part.detach()


def learn_sharding(params: Sequence[Any], module: Module | None) -> None:
    """Call it before `shard_of`."""
    if is_flattened(params):
        fsdp.learn_sharding(params, module)


def shard_of(tensor: Any, param: Tensor) -> tuple[Tensor, int]:
    """This rank's part of a parameter or of its gradient, and how many different parts there are."""
    return fsdp.shard_of(tensor) if hasattr(tensor, "placements") else (tensor, getattr(param, "_shards", 1))


def joined_in(tensor: Tensor) -> list[tuple[str, int]]:
    """If the tensor joins several parameters: their names within their module, and their numbers of dimensions."""
    return fsdp.joined_in(tensor) if hasattr(tensor, "_is_flat_param") else []


def are_flat_pieces(tensors: Sequence[Any]) -> bool:
    """Whether these, all the tensors of an optimizer, have been cut into vectors."""
    if is_flattened(tensors):
        return fsdp.are_cut(tensors)
    return any(getattr(each, "ds_shape", each.shape) != each.shape for each in tensors)


# Optimizers


def is_sharding_wrapper(optimizer: object) -> bool:
    """Whether it is a wrapper that gives the optimizer inside it copies of the parameters, and loads by itself."""
    return is_a(optimizer, "DeepSpeedOptimizer")


def steps_copies(optimizer: Any) -> bool:
    """Whether the optimizer lies within such a wrapper, which steps it once for each piece."""
    return deepspeed.has_replaced_the_parameters(optimizer)


def with_the_models_parameters(wrapper: object, groups: Sequence[Group]) -> list[Group]:
    """The groups, with the parameters that the copies in them stand for."""
    return deepspeed.with_the_models_parameters(wrapper, groups) if is_sharding_wrapper(wrapper) else list(groups)


def follow_the_step(wrapper: Any) -> None:
    """Beside a gradient scaler, Accelerate's wrapper keeps the `step` that it found, and puts that back each time."""
    if "_optimizer_original_step_method" in vars(wrapper):
        step = wrapper._optimizer_original_step_method = wrapper.optimizer.step
        wrapper._optimizer_patched_step_method = sys.modules["accelerate.optimizer"].patch_optimizer_step(wrapper, step)


def renumbered(saved: Sequence[Any], live: Sequence[Any], names: Any, positions: Any) -> Any:
    """The saved and the live names of a state whose parameters have been numbered anew, or `None` for any other."""
    is_held = is_flattened([tensor for group in live for tensor in group["params"]])
    return fsdp.renumbered(saved, names, positions) if is_held else None


def mode_switch(stacks: Sequence[Sequence[Any]], module: Module) -> ModeSwitch | None:
    """A switch, if any optimizer has weights of its own for evaluation. A stack is one with those inside it."""
    switched = []
    for stack in stacks:
        found = [each for each in stack if all(callable(getattr(each, mode, None)) for mode in ("train", "eval"))]
        if found and is_sharding_wrapper(stack[0]):
            raise deepspeed.cannot_switch_weights()
        switched += found[:1] if found[:1] == [stack[0]] else found
    return ModeSwitch(switched, module) if switched else None


# Trainers


def prepare_strategy(strategy: Any) -> None:
    """Lightning has no hook between wrapping the model and building its optimizers, so one method is replaced."""
    if is_a(strategy, "DeepSpeedStrategy"):
        strategy._setup_model_and_optimizer = partial(deepspeed.set_up_at_rate_0, strategy)
    elif is_a(strategy, "FSDPStrategy"):
        strategy.setup_optimizers = partial(fsdp.set_up_optimizers, strategy)
    elif is_a(strategy, "DDPStrategy"):
        strategy.setup_optimizers = partial(ddp.set_up_optimizers, strategy)


def restore_strategy(strategy: Any) -> None:
    for name in ("_setup_model_and_optimizer", "setup_optimizers"):
        if isinstance(vars(strategy).get(name), partial):
            delattr(strategy, name)


def own_loop(trainer: Any) -> OwnLoop | None:
    """The strategy's own loop, if that and not Lightning decides when to update, and loads the checkpoints."""
    return OwnLoop(trainer.strategy) if is_a(trainer.strategy, "DeepSpeedStrategy") else None


def left_out_gradients(model: Any, messages: Messages) -> LeftOutGradients | None:
    """If DDP has wrapped the model, which may have been compiled since, and wrapped by Fabric."""
    model = getattr(model, "_forward_module", model)
    wrapper = getattr(model, "_orig_mod", model)
    return LeftOutGradients(wrapper, messages) if is_a(wrapper, "DistributedDataParallel") else None


def refuse_a_foreign_optimizer(trainer: Any) -> None:
    """For transformers' Trainer."""
    if trainer.is_deepspeed_enabled:
        raise ConfigError("attach cannot reach the optimizer that DeepSpeed builds; use DDP, or Lightning's Trainer")


def load_no_code(trainer: Any) -> None:
    """Keep a strategy that loads by itself from running the code that a checkpoint may hold."""
    if own_loop(trainer):
        trainer.strategy.load_checkpoint = partial(deepspeed.load_weights_only, trainer.strategy)


def hooks_for_loading(trainer: Any, index: int, optimizer: Any, optional: Collection[str]) -> list[Any]:
    """Register what the strategy needs to load this optimizer. A checkpoint may lack the `optional` moments."""
    if not is_a(trainer.strategy, "ModelParallelStrategy"):
        return []
    return [optimizer.register_state_dict_post_hook(partial(fsdp.ask_only_for_saved_keys, trainer, index, optional))]


def main_file_of(folder: Path) -> Path:
    """The file that holds Lightning's own part of a sharded checkpoint."""
    return min(folder.glob(deepspeed.MODEL_STATES), default=folder / fsdp.METADATA)
