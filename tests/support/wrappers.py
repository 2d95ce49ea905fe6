"""Optimizer wrappers as people write them. None changes the update, and each holds its optimizer in another way."""

import pytorch_optimizer
from torch.optim import SGD, Optimizer


class Plain(Optimizer):
    """It skips torch's constructor, and keeps the list of groups that loading then replaces."""

    def __init__(self, inner):
        self.hold(inner)
        self.param_groups, self.defaults = inner.param_groups, inner.defaults

    def hold(self, inner):
        self.held = inner

    @property
    def inner(self):
        return self.held

    @property
    def state(self):
        return self.inner.state

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class InContainers(Plain):
    def hold(self, inner):
        self.held = {"all": [inner]}

    inner = property(lambda self: self.held["all"][0])


class InClosure(Plain):
    def hold(self, inner):
        self.held = lambda: inner

    inner = property(lambda self: self.held())


class AddsToTheInner(Plain):
    def add_param_group(self, group):
        self.inner.add_param_group(group)


class Rebuilds(Plain):
    def load_state_dict(self, state):
        self.held = SGD([{"params": group["params"]} for group in self.param_groups], **self.defaults)
        self.held.load_state_dict(state)


class Subclass(Optimizer):
    """As SAM was first written. torch's own `load_state_dict` replaces the wrapper's groups, and not the inner ones."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.base, self.param_groups = inner, inner.param_groups

    def step(self, closure=None):
        return self.base.step(closure)


class SharesWithAClosure(Optimizer):
    """Like `Subclass`, with the inner optimizer out of sight."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.run, self.param_groups = lambda closure: inner.step(closure), inner.param_groups

    def step(self, closure=None):
        return self.run(closure)


class Copies(Subclass):
    """It has groups of its own, and passes no rate on."""

    def __init__(self, inner):
        Optimizer.__init__(
            self, [{**group, "params": [*group["params"]]} for group in inner.param_groups], inner.defaults
        )
        self.base = inner

    def add_param_group(self, group):
        if hasattr(self, "base"):
            self.base.add_param_group(dict(group))
        super().add_param_group(group)


class Chain(Plain):
    """One optimizer for each group, stepped in turn."""

    def __init__(self, inner):
        self.held, self.defaults = [SGD([group], **inner.defaults) for group in inner.param_groups], inner.defaults
        self.param_groups = [group for each in self.held for group in each.param_groups]

    inner = property(lambda self: self.held[0])

    def step(self, closure=None):
        loss = closure() if closure else None
        for each in self.held:
            each.step()
        return loss

    def zero_grad(self, set_to_none=True):
        for each in self.held:
            each.zero_grad(set_to_none)

    def add_param_group(self, group):
        self.held[-1].add_param_group(group)

    def state_dict(self):
        return {"all": [each.state_dict() for each in self.held]}

    def load_state_dict(self, state):
        for each, own in zip(self.held, state["all"]):
            each.load_state_dict(own)


WRAPPERS = {
    **{
        cls.__name__: cls
        for cls in (Plain, InContainers, SharesWithAClosure, AddsToTheInner, Rebuilds, Subclass, Copies, Chain)
    },
    "Nested": lambda inner: Plain(InContainers(inner)),
    "Lookahead": lambda inner: pytorch_optimizer.Lookahead(inner, alpha=0.5, k=1000),
}
