"""An optimizer may serve several runs. A later run must not mistake scheduled values for the constructed ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from lightning_sched.engine.optimizers import constructor_settings, live_rates
from lightning_sched.engine.plan import GroupPlan


@dataclass
class Claim:
    """One run's hooks on an optimizer, and what the optimizer was constructed with. It keeps no parameter alive."""

    settings: Sequence[Mapping[str, Any]]  # for each group, as it was constructed
    rates: Sequence[float]  # likewise
    last_rates: Sequence[float] = ()
    last_hyperparameters: Sequence[Mapping[str, Any]] = ()
    groups: Sequence[GroupPlan] = ()  # not the whole plan, whose schedule may be a method of the model
    hooks: list[Any] = field(default_factory=list)  # each has a method `remove`
    is_superseded: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"hooks": []}  # a copy of the optimizer has none of them

    def take(self, optimizer: Optimizer) -> None:
        """Replace the optimizer's earlier run, and restore the hyperparameters that it had scheduled."""
        earlier, _claims[optimizer] = _claims.get(optimizer), self
        self.note_rates(optimizer)
        if earlier and earlier is not self:
            earlier.is_superseded = True
            earlier.remove_hooks()
            earlier.undo_hyperparameters(optimizer.param_groups)

    def release(self, optimizer: Optimizer) -> None:
        self.note_rates(optimizer)
        self.remove_hooks()

    def note_rates(self, optimizer: Optimizer) -> None:
        self.last_rates = live_rates(optimizer)

    def undo_hyperparameters(self, groups: Sequence[dict[str, Any]]) -> None:
        """Restore the constructed hyperparameters. A value that the user has set since the last update stays."""
        for group, settings, last in zip(groups, self.settings, self.last_hyperparameters):
            group.update({key: settings[key] for key in last if key in settings and group.get(key) == last[key]})

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()


_claims: WeakKeyDictionary[Optimizer, Claim] = WeakKeyDictionary()


def constructed_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Copies of the groups, without an earlier run's scheduled hyperparameters and running state."""
    groups, earlier = [dict(group) for group in optimizer.param_groups], _claims.get(optimizer)
    if earlier:
        earlier.undo_hyperparameters(groups)
        for group, settings in zip(groups, earlier.settings):
            running_state = set(getattr(optimizer, "defaults", ())) - constructor_settings(optimizer, group)
            group.update({key: settings[key] for key in running_state if key in settings})
    return groups


def constructed_rates(optimizer: Optimizer) -> list[float]:
    """Return the groups' rates. A rate that an earlier run has written is replaced by the rate from before that run."""
    rates, earlier = live_rates(optimizer), _claims.get(optimizer)
    if earlier is None:
        return rates
    before = list(earlier.rates)
    if len(earlier.groups) > len(before):  # only a ratio is known of an added group
        unit = max(before) if max(before) > 0 else 1.0
        before = [group.ratio * unit for group in earlier.groups]
    for index, (rate, left, first) in enumerate(zip(rates, earlier.last_rates, before)):
        if math.isclose(rate, left, rel_tol=1e-6):  # a float32 tensor rounds it
            rates[index] = first
    return rates
