"""`Values`: what one update uses, and the keys under which that is logged."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache


@dataclass  # not frozen, which would double the cost of making one at each step
class Values:
    main: float  # the main schedule's learning rate
    groups: Sequence[float]  # each parameter group's
    hyperparameters: Sequence[tuple[str, float]] = ()
    attributes: Sequence[tuple[str, float]] = ()  # the module's, which `values=` schedules
    consumed: Sequence[tuple[str, float]] = ()  # before this update

    def metrics(self, name: str, group_names: tuple[str, ...], optimizer_index: int = 0) -> dict[str, float]:
        """`name` for the main rate, `name/<group>` if there are several groups, and each other value's key."""
        name = numbered(name, optimizer_index)
        metrics = {name: self.main}
        if len(self.groups) > 1:
            metrics.update(zip(_group_keys(name, group_names), self.groups))
        for key, value in self.hyperparameters:
            setting, slash, group = key.partition("/")
            metrics[numbered(setting, optimizer_index) + slash + group] = value
        for path, value in self.attributes:
            metrics[f"values/{path}" if path in metrics else path] = value
        metrics.update(self.consumed)
        return metrics


def numbered(name: str, optimizer_index: int) -> str:
    """The second optimizer's `lr` is `lr-1`."""
    return f"{name}-{optimizer_index}" if optimizer_index else name


@lru_cache(maxsize=16)
def _group_keys(name: str, group_names: tuple[str, ...]) -> list[str]:
    return [f"{name}/{group}" for group in group_names]
