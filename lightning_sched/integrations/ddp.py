"""DDP averages only the gradients of what was trainable when it wrapped the model."""

from typing import Any, cast

from lightning_sched.config.errors import ConfigError, Messages, printable


def note_frozen(wrapper: Any) -> dict[str, Any]:
    """Return the parameters that were frozen at the first call, which must come before anything is unfrozen."""
    if "_frozen_when_wrapped" not in vars(wrapper):
        named, ignored = wrapper.module.named_parameters(), wrapper.parameters_to_ignore
        frozen = {name: each for name, each in named if not (each.requires_grad or name in ignored)}
        wrapper._frozen_when_wrapped = frozen
    return cast(dict[str, Any], wrapper._frozen_when_wrapped)


def set_up_optimizers(strategy: Any, trainer: Any) -> None:
    if hasattr(strategy.model, "parameters_to_ignore"):
        note_frozen(strategy.model)
    type(strategy).setup_optimizers(strategy, trainer)


class LeftOutGradients:
    """Averages those of the parameters that are unfrozen later, or else the ranks' weights would drift apart."""

    def __init__(self, wrapper: Any, messages: Messages) -> None:
        self._wrapper, self._messages, self._left_out = wrapper, messages, note_frozen(wrapper)
        self._has_announced = self._watches_gradients = False
        self.is_in_batch = False  # outside of one, a rank may make a backward pass of its own
        self._hooks: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hooks": []}

    def keeps_in_step(self, ranks: int) -> bool:
        """Whether so many ranks make each update together. Under `Join`, one that has run out of data does not."""
        return bool(self._wrapper.process_group.size() == ranks and not self._wrapper._join_config.enable)

    def follow(self) -> None:
        """For a loop that has no hooks of its own: average at the end of each backward pass, until `remove`."""
        wrapper = self._wrapper
        known = {*self._left_out, *wrapper.parameters_to_ignore}
        trained = sum(each.requires_grad and name not in known for name, each in wrapper.module.named_parameters())
        if trained > wrapper._get_ddp_logging_data().get("num_parameter_tensors", trained):
            raise ConfigError(
                "parameters have been unfrozen or added since DDP wrapped the model, so it does not average their "
                "gradients, and the ranks would drift apart; wrap the model again"
            )
        if self._left_out:
            self._hooks = [wrapper.register_forward_pre_hook(self._before_forward)]

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _before_forward(self, *_: Any) -> None:
        import torch

        self.is_in_batch = self.is_in_batch or torch.is_grad_enabled()
        # The hooks on the gradients take time, so they wait until there is something to average.
        if not self._watches_gradients and any(each.requires_grad for each in self._left_out.values()):
            torch.compiler.disable(self._watch_gradients)()

    def _watch_gradients(self) -> None:
        import torch

        def average_afterwards(_: Any) -> None:
            if self.is_in_batch:
                torch.autograd.Variable._execution_engine.queue_callback(self.average)

        trained, self._watches_gradients = [each for each in self._wrapper.parameters() if each.requires_grad], True
        self._hooks.append(torch.autograd.graph.register_multi_grad_hook(trained, average_afterwards, mode="any"))

    def average(self) -> None:
        """Call it after each backward pass, before any unscaling or clipping."""
        import torch
        import torch.distributed as dist

        unfrozen = {name: each for name, each in self._left_out.items() if each.requires_grad}
        if not (unfrozen and self._wrapper.require_backward_grad_sync):
            return
        if not self._has_announced:
            self._has_announced = True
            self._messages.announce(
                f"{printable(min(unfrozen))} was frozen when DDP wrapped the model, so {self._messages.owner} averages "
                "its gradients over the ranks, and those of any other such parameter."
            )
        params, group = list(unfrozen.values()), self._wrapper.process_group
        # A rank whose batch has not used a parameter must still take part.
        users = torch.tensor([int(each.grad is not None) for each in params], device=params[0].device)
        dist.all_reduce(users, group=group)
        used = [each for each, count in zip(params, users.tolist()) if count]
        for each in used:
            each.grad = torch.zeros_like(each) if each.grad is None else each.grad.detach().div_(group.size())
        for work in [dist.all_reduce(each.grad, group=group, async_op=True) for each in used]:
            work.wait()
