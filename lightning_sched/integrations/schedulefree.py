"""Switches optimizers like `schedulefree`'s between their training and their evaluation weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.nn import Module


class ModeSwitch:
    """Puts the optimizers in train mode only when a batch starts, so everything else sees the evaluation weights."""

    def __init__(self, optimizers: list[Any], module: Module | None) -> None:
        self._optimizers = optimizers
        self._is_in_batch = self._is_followed = False
        # A checkpoint of the weights alone calls no callback, but it does ask for the module's state.
        self._hook: Any = None if module is None else module.register_state_dict_pre_hook(self.evaluate_between_batches)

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

    def follow(self, module: Module) -> list[Any]:
        """For a loop that has no hooks of its own: switch as `module` is called. Return the hooks."""
        self._hook.remove()
        hooks = [module.register_forward_pre_hook(self._before_forward)]
        for owner in (module, *self._optimizers):  # a saved optimizer says which weights are saved beside it
            hooks.append(owner.register_state_dict_pre_hook(self.evaluate_if_followed))
        return hooks + [each.register_step_post_hook(lambda *_: self.end_batch()) for each in self._optimizers]

    def __reduce__(self) -> tuple[Any, ...]:
        return ModeSwitch, ([], None)  # a copy of the module, as for an average of its weights, has our hooks too

    def evaluate_if_followed(self, *_: Any) -> None:
        """A loop that has never called the module's `forward` would not be switched back."""
        if self._is_followed:
            self.evaluate_between_batches()

    def _before_forward(self, module: Module, *_: Any) -> None:
        import torch

        if torch.compiler.is_compiling():
            return
        if module.training and torch.is_grad_enabled():
            self._is_followed = True
            self.start_batch()
        elif not (module.training or torch.is_grad_enabled()):
            self.evaluate_if_followed()

    def detach(self) -> None:
        self.evaluate()
        self._hook.remove()
