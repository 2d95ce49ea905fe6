"""A call of `Scheduler.step` without an update is right if a gradient scaler has skipped that. This tells if not."""

import weakref
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.weights import has_overflowed, sample

RULE = "Call it once after each optimizer.step()."


class Order:
    """Up to the first update, tells a call that comes before its update from one whose update was skipped."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._sampled, this = optimizer, sample(optimizer), weakref.ref(self)
        self.has_seen_backward = self._has_accumulated = False
        self._calls_before_gradients = 0
        self._at_the_call: list[tuple[weakref.ref[Tensor], int]] = []  # the gradients, with their versions
        self._is_due = False  # the last call had gradients that no scaler would skip, and they have not been dropped
        self._filled: set[int] = set()  # the parameters whose gradients were not 0 then

        def before_a_gradient(index: int, _: Tensor) -> None:
            if order := this():
                order._note_backward(index)

        def after_a_gradient(_: Tensor) -> None:  # which `autograd.grad` does not call
            if order := this():
                order._has_accumulated = True

        for index, leaf in ((index, each) for index, each in enumerate(self._sampled) if type(each) is Parameter):
            before = leaf.register_hook(unserializable_hook(partial(before_a_gradient, index)))
            for hook in (before, leaf.register_post_accumulate_grad_hook(after_a_gradient)):
                weakref.finalize(self, hook.remove)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def note_call(self) -> None:
        sampled = self._gradients()
        self._calls_before_gradients += not (sampled or self.has_seen_backward)
        is_new = not self._has_the_same_gradients(may_differ=False)  # or else the calls preview rates, or skip ahead
        self._filled = set(filter(self._is_filled, range(len(self._sampled)))) if is_new else set()
        self._is_due = bool(self._filled) and not has_overflowed(self._optimizer)
        self._at_the_call = [(weakref.ref(each), each._version) for each in sampled]

    def check_first_update(self, is_a_new_run: bool) -> None:
        """A loop may skip a batch before its backward pass. Only the first call of a new run is not taken for that."""
        came_first = is_a_new_run and self._calls_before_gradients == 1 and self.has_seen_backward
        # Clipping and accumulation change gradients in place. So may a loop that sets new ones by hand.
        if came_first or (self._is_due and self._has_the_same_gradients(may_differ=self._has_accumulated)):
            raise ConfigError(
                f"Scheduler.step() came before optimizer.step(), so each update would get the next one's rate. {RULE} "
                "A batch that the loop leaves out, or only accumulates, needs no call."
            )

    def _note_backward(self, index: int) -> None:
        self.has_seen_backward = True
        if self._is_due and index in self._filled and not self._is_filled(index):
            self._is_due = False

    def _is_filled(self, index: int) -> bool:
        grad = self._sampled[index].grad
        return grad is not None and (grad.is_sparse or bool(integrations.local_part(grad).any()))

    def _gradients(self) -> list[Tensor]:
        return [each.grad for each in self._sampled if each.grad is not None]

    def _has_the_same_gradients(self, may_differ: bool) -> bool:
        """Whether they are the tensors of the last call. Their values `may_differ` or not."""
        now = self._gradients()
        pairs = zip(now, self._at_the_call)
        are_kept = (then() is each and (may_differ or each._version == version) for each, (then, version) in pairs)
        return len(now) == len(self._at_the_call) and all(are_kept)
