"""`Driver` writes a plan's rates into one optimizer, and notices when something else does."""

import math
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_sched.callback.groups import Group, describe, follows_its_rate, parameter_names
from lightning_sched.callback.hyperparameters import write_hyperparameters
from lightning_sched.callback.messages import warn
from lightning_sched.callback.rates import RatePlan
from lightning_sched.config.errors import ConfigError

_RATE = itemgetter("lr")
_MEND = "Remove the other writer, or give the group an lr_scale or a schedule of its own."


class Driver:
    """It never keeps the group dicts, since loading a state and `BaseFinetuning` replace them."""

    def __init__(self, optimizer: Optimizer, module: Module, plan: RatePlan, step: int, built: list[Group]) -> None:
        self.optimizer, self.plan, self.step = optimizer, plan, step
        self.scale = 1.0  # the plateau multiplier
        self.has_stood_down = False  # another scheduler is in charge, and the rates are only read
        self.follows_added_groups = False  # take a rewritten rate of an added group as its new ratio
        self.main = math.nan
        self.rates: list[float] = []
        self.hyperparameters: dict[str, float] = {}
        self._module = module
        self._written: list[Any] = []
        self._tensors: dict[int, Tensor] = {}
        self._versions: list[int] = []
        self._has_warned = False
        for index, group in enumerate(built):
            self._keep_tensor(index, group["lr"])

    def before_update(self) -> None:
        """Write the rates of the coming update. What was changed since the last one can still be put right."""
        self.adopt_new_groups(self.main)
        for index in self._overwritten():
            if self.follows_added_groups and self.plan.groups[index].added and self.main:
                self.plan.set_ratio(index, float(self.optimizer.param_groups[index]["lr"]) / self.main)
            elif not self._has_warned:
                self._has_warned = True
                warn(f"{self._describe_overwrite(index)} The schedule's rate is put back. {_MEND}")
        self.write()

    def verify(self) -> None:
        """During an update, another writer's rate may already have been read."""
        for index in self._overwritten():
            raise ConfigError(f"{self._describe_overwrite(index)} {_MEND}")
        if self.adopt_new_groups(self.main):
            self.write()

    def write(self) -> None:
        groups = self.optimizer.param_groups
        if self.has_stood_down:
            self.rates = [float(group["lr"]) for group in groups]
            self.main, self.hyperparameters = max(self.rates), {}
            return
        self.main, self.rates = self.plan.at(self.step, self.scale)
        self._written = list(self.rates)
        for index, tensor in self._tensors.items():
            self._written[index] = tensor.fill_(self.rates[index])
        self._versions = [tensor._version for tensor in self._tensors.values()]
        for group, rate in zip(groups, self._written):
            group["lr"] = rate
        if self.plan.hyperparameters:
            self.hyperparameters = write_hyperparameters(self.plan, groups, self.step)

    def adopt_new_groups(self, live_rate: float) -> bool:
        """A group that was added keeps the ratio of its rate to `live_rate`."""
        groups, known = self.optimizer.param_groups, len(self.plan.groups)
        if len(groups) == known:
            return False
        if len(groups) < known:
            raise ConfigError("a parameter group was removed from the optimizer mid-run; freeze its parameters instead")
        for index, names in enumerate(parameter_names(self._module, groups)[known:], known):
            group, ratio = groups[index], 1.0
            if follows_its_rate(group) and group["lr"] is not self.optimizer.defaults.get("lr"):
                if not live_rate > 0:
                    raise ConfigError(
                        f"a group was added at step {self.step}, while the rate is 0, so its ratio is unknown; "
                        "give the group an lr_scale key"
                    )
                ratio = float(group["lr"]) / live_rate
            group_plan = describe(group, names, self.plan.main, self.plan.groups, ratio)
            group_plan.added = True
            self.plan.add(group_plan, self.step)
            self._keep_tensor(index, group["lr"])
        return True

    def _keep_tensor(self, index: int, rate: Any) -> None:
        """A tensor rate stays a tensor. torch lets groups share one, which would give them all one value."""
        if isinstance(rate, Tensor):
            is_shared = any(rate is other for other in self._tensors.values())
            self._tensors[index] = rate.clone() if is_shared else rate

    def _overwritten(self) -> list[int]:
        """Tensors are compared by identity and version, since reading one would wait for its device."""
        if self.has_stood_down:
            return []
        live = list(map(_RATE, self.optimizer.param_groups))
        if not self._tensors and live == self._written:
            return []
        filled = [
            i for (i, tensor), version in zip(self._tensors.items(), self._versions) if tensor._version != version
        ]
        return filled + [i for i, (now, ours) in enumerate(zip(live, self._written)) if now is not ours and now != ours]

    def _describe_overwrite(self, index: int) -> str:
        return (
            f"At step {self.step} something other than ScheduleCallback overwrote the rate of group "
            f"{self.plan.groups[index].name}: {self.rates[index]:g} became "
            f"{float(self.optimizer.param_groups[index]['lr']):g}."
        )
