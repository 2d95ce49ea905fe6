"""Switches optimizers like `schedulefree`'s between their training and their evaluation weights."""

from typing import Any

from torch.nn import Module
from torch.optim import Optimizer


class ModeSwitch:
    """They train only from the start of a batch, so whatever else looks at the weights sees those to keep."""

    def __init__(self, optimizers: list[Optimizer], module: Module) -> None:
        self._optimizers: list[Any] = [
            each for each in optimizers if all(callable(getattr(each, mode, None)) for mode in ("train", "eval"))
        ]
        self._is_in_batch = False
        # A checkpoint of the weights alone calls no callback, but it does ask for the module's state.
        self._hook = module.register_state_dict_pre_hook(self._before_state_dict) if self._optimizers else None

    def start_batch(self) -> None:
        self._is_in_batch = True
        for optimizer in self._optimizers:
            optimizer.train()

    def end_batch(self) -> None:
        self._is_in_batch = False

    def evaluate(self) -> None:
        for optimizer in self._optimizers:
            optimizer.eval()

    def detach(self) -> None:
        if self._hook:
            self._hook.remove()

    def _before_state_dict(self, *_: Any) -> None:
        if not self._is_in_batch:
            self.evaluate()
