"""A call of `Scheduler.step` without an update is right if a gradient scaler has skipped that. These tell if not."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError

_SAMPLED_TENSORS, _SAMPLED_WEIGHTS = 8, 256
_MOST_FOREIGN_UPDATES = 3
RULE = "Call it once after each optimizer.step()."


def _sample(optimizer: Optimizer) -> list[Tensor]:
    trained = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
    return trained[:: -max(len(trained) // _SAMPLED_TENSORS, 1)]


class Order:
    """Up to the first update, tells a call that comes before its update from one whose update was skipped."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, passes = optimizer, [0]
        self._passes = passes  # of backward, times the tensors that each has reached

        def count(_: Tensor) -> None:
            passes[0] += 1

        leaves = [each for each in _sample(optimizer) if type(each) is Parameter]
        for hook in (each.register_post_accumulate_grad_hook(count) for each in leaves):
            weakref.finalize(self, hook.remove)
        self._calls_before_backward = 0
        self._at_the_call: list[Any] | None = None  # the gradients' mark
        self._was_ready = False  # then, for an update that no scaler would have skipped

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @property
    def has_seen_backward(self) -> bool:
        return self._passes[0] > 0

    @property
    def has_seen_gradients(self) -> bool:
        return self._mark() != [0]

    def note_call(self) -> None:
        self._calls_before_backward += not self.has_seen_gradients
        is_repeated, self._at_the_call = self._mark() == self._at_the_call, self._mark()
        gradients = (each.grad for group in self._optimizer.param_groups for each in group["params"])
        parts = (integrations.local_part(each) for each in gradients if each is not None and not each.is_sparse)
        # Calls without new gradients in between preview the rates, or skip ahead.
        self._was_ready = self.has_seen_gradients and not is_repeated and all(each.isfinite().all() for each in parts)

    def check_first_update(self, is_a_new_run: bool) -> None:
        """A loop may skip a batch before its backward pass. Only the first call of a new run is not taken for that."""
        uses_those_gradients = self._was_ready and self._mark() == self._at_the_call
        if uses_those_gradients or (is_a_new_run and self._calls_before_backward == 1 and self.has_seen_backward):
            raise ConfigError(
                f"Scheduler.step() came before optimizer.step(), so each update would get the next one's rate. {RULE}"
            )

    def _mark(self) -> list[Any]:
        """Something that changes with each new gradient. One that is set by hand is told by its identity."""
        by_hand = [] if self._passes[0] else [each.grad for each in _sample(self._optimizer) if each.grad is not None]
        return [self._passes[0], *((id(each), each._version) for each in by_hand)]


class WeightCheck:
    """Between calls that had no update, looks whether another optimizer moves the weights."""

    def __init__(self) -> None:
        self._weights: list[Tensor] = []
        self._moves = 0  # in a row

    def note_call(self, optimizer: Optimizer, is_first: bool) -> None:
        parts = [each for each in map(integrations.local_part, _sample(optimizer)) if type(each) is Tensor]
        weights = [each.flatten()[-_SAMPLED_WEIGHTS:].clone() for each in parts if not (each.is_meta or each.is_sparse)]
        pairs = [(old, new) for old, new in zip(self._weights, weights) if _kind(old) == _kind(new)]
        has_moved = not all(torch.allclose(*pair, rtol=1e-6, atol=0, equal_nan=True) for pair in pairs)
        self._weights, self._moves = weights, self._moves + 1 if has_moved and not is_first else 0
        if self._moves == _MOST_FOREIGN_UPDATES:
            raise ConfigError(
                "the weights move, and this Scheduler's optimizer makes no update. Construct the Scheduler with the "
                "optimizer that the loop steps, and again whenever you replace that"
            )


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
