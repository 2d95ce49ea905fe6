"""DeepSpeed. Its wrappers give the optimizer flat copies of the parameters, and its engine decides when to update."""

import math
import os
import pickle
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

from lightning_sched.config.errors import ConfigError

MODEL_STATES = "checkpoint/*model_states.pt"
_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
_SAVED_CLASSES = (
    "runtime.fp16.loss_scaler:LossScaler",
    "runtime.fp16.loss_scaler:DynamicLossScaler",
    "runtime.zero.config:ZeroStageEnum",
    "utils.tensor_fragment:fragment_address",
)


def with_the_models_parameters(wrapper: object, groups: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The groups hold flat copies, or nothing. The wrapper keeps the parameters that they stand for."""
    own = vars(wrapper)
    if "trainable_param_groups" in own:  # stage 3
        held = [group["params"] for group in own["trainable_param_groups"]]
    else:
        held = next((own[name] for name in ("bit16_groups", "bf16_groups", "fp16_groups") if name in own), [])
    if len(held) != len(groups):
        return list(groups)
    return [group | {"params": params} for group, params in zip(groups, held)]


def has_replaced_the_parameters(optimizer: Any) -> bool:
    """An optimizer does not know its wrapper. The copies show it, since they are plain tensors."""
    if "deepspeed" not in sys.modules:
        return False
    from torch.nn import Parameter

    return not any(isinstance(each, Parameter) for group in optimizer.param_groups for each in group["params"])


def cannot_switch_weights() -> ConfigError:
    return ConfigError(
        "a schedulefree optimizer switches its weights for validation, and under DeepSpeed it holds only copies of "
        "them, so the model would not follow. Use DDP, or another optimizer"
    )


class Loop:
    """`DeepSpeedStrategy`'s engine. It carries the remainder of an accumulation into the next epoch."""

    name = "DeepSpeed"

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def updates_made(self) -> int:
        return int(self._strategy.deepspeed_engine.global_steps)

    def batches_carried(self) -> int:
        """The batches of the unfinished accumulation. A resume forgets them."""
        engine = self._strategy.deepspeed_engine
        return int(engine.micro_steps % engine.gradient_accumulation_steps())


class Pieces:
    """Tells a plain loop's updates from the steps that a wrapper makes: one for each piece, and perhaps a trial."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._was_wrapped = optimizer, has_replaced_the_parameters(optimizer)
        self.all_groups = optimizer.param_groups  # as they were between two updates
        self._first: Any = None
        self._rates: list[Any] = []  # while a trial step is under way

    def is_at_the_first(self) -> bool:
        piece = next((each for group in self._optimizer.param_groups for each in group["params"]), None)
        self._first = piece if self._first is None else self._first
        return piece is self._first

    @contextmanager
    def showing_all_groups(self) -> Iterator[None]:
        shown, self._optimizer.param_groups = self._optimizer.param_groups, self.all_groups
        try:
            yield
        finally:
            self._optimizer.param_groups = shown

    def begin_trial(self) -> bool:
        """If this step is the one that `set_up_at_rate_0` tells of, let it have no effect."""
        groups = self._optimizer.param_groups
        gradients = (each.grad for group in groups for each in group["params"])
        if self._was_wrapped or self._optimizer.state or any(each is not None and each.any() for each in gradients):
            return False
        self._rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * 0
        return True

    def end_trial(self) -> None:
        if self._rates:
            for group, rate in zip(self._optimizer.param_groups, self._rates):
                group["lr"] = rate
            self._optimizer.state.clear()
            self._rates = []


def set_up_at_rate_0(strategy: Any, model: Any, optimizer: Any, *others: Any) -> Any:
    """With 16-bit weights and no ZeRO, DeepSpeed steps the optimizer on zero gradients while it sets up.

    That would decay the weights at the constructor's rate. So it is set up at the rate 0, and keeps no state.
    """
    # Without an optimizer of the module's, DeepSpeed builds one from its config.
    settings = optimizer.param_groups if optimizer else [strategy.config["optimizer"].get("params", {})]
    rates = [each.get("lr") for each in settings]
    is_set = [rate is not None and not math.isnan(rate) for rate in rates]  # without a rate, ours skip the step
    had_state = bool(optimizer and optimizer.state)
    for each in compress(settings, is_set):
        each["lr"] = each["lr"] * 0
    try:
        engine, wrapper = type(strategy)._setup_model_and_optimizer(strategy, model, optimizer, *others)
    finally:
        for each, rate in compress(zip(settings, rates), is_set):
            each["lr"] = rate
    built = engine.basic_optimizer
    if not optimizer and is_set[0]:
        for each in (built.defaults, *built.param_groups):
            each["lr"] = rates[0]
    if not had_state and not engine.zero_optimization():
        built.state.clear()
    return engine, wrapper


def load_weights_only(strategy: Any, *arguments: Any, **keywords: Any) -> Any:
    """DeepSpeed unpickles whatever its files hold. torch's switch overrules that."""
    import torch

    torch.serialization.add_safe_globals([pkgutil.resolve_name(f"deepspeed.{name}") for name in _SAVED_CLASSES])
    earlier, os.environ[_WEIGHTS_ONLY] = os.environ.get(_WEIGHTS_ONLY, "0"), "1"
    try:
        return type(strategy).load_checkpoint(strategy, *arguments, **keywords)
    except pickle.UnpicklingError:
        raise ConfigError("holds an object which is not loaded, since that could run code", "ckpt_path") from None
    finally:
        os.environ[_WEIGHTS_ONLY] = earlier
