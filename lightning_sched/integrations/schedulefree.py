"""Switches optimizers like `schedulefree`'s between their training and their evaluation weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.nn import Module


class ModeSwitch:
    """Puts the optimizers in train mode only when a batch starts, so everything else sees the evaluation weights."""

    def __init__(self, optimizers: list[Any], module: Module) -> None:
        self._optimizers = optimizers
        self._is_in_batch = False
        # A checkpoint of the weights alone calls no callback, but it does ask for the module's state.
        self._hook = module.register_state_dict_pre_hook(self.evaluate_between_batches)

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
        self._hook.remove()
