"""Switches optimizers like `schedulefree`'s between their training and their evaluation weights."""

from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from lightning_sched.engine.wrappers import inner_optimizers


class ModeSwitch:
    """Puts the optimizers in train mode only when a batch starts, so everything else sees the evaluation weights."""

    def __init__(self, optimizers: list[Optimizer], module: Module) -> None:
        self._optimizers: list[Any] = [each for optimizer in optimizers for each in with_modes(optimizer)]
        self._is_in_batch = False
        # A checkpoint of the weights alone calls no callback, but it does ask for the module's state.
        self._hook = module.register_state_dict_pre_hook(self.evaluate_between_batches) if self._optimizers else None

    def start_batch(self) -> None:
        self._is_in_batch = True
        for optimizer in self._optimizers:
            optimizer.train()

    def end_batch(self) -> None:
        self._is_in_batch = False

    def evaluate(self) -> None:
        for optimizer in self._optimizers:
            optimizer.eval()

    def evaluate_between_batches(self, *_: Any) -> None:
        if not self._is_in_batch:
            self.evaluate()

    def detach(self) -> None:
        self.evaluate()
        if self._hook:
            self._hook.remove()


def with_modes(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizer if it has `train` and `eval`, or else the optimizers inside it that do."""
    candidates = [optimizer, *inner_optimizers(optimizer)]
    found = [each for each in candidates if all(callable(getattr(each, mode, None)) for mode in ("train", "eval"))]
    return found[:1] if found[:1] == [optimizer] else found
