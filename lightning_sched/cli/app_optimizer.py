"""Gives an app's module the optimizer and the groups that were selected, through its own `configure_optimizers`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lightning_sched.cli.commands.optimizers import beside_muon
from lightning_sched.config.errors import ConfigError
from lightning_sched.optim.assignment import make_groups, members_of
from lightning_sched.optim.configs import MuonConfig, OptimizerConfig
from lightning_sched.optim.groups import GroupRule


class OptimizerSwap:
    """The module calls `self.hparams.optimizer(params=...)`. Ours is there only during that call.

    So its checkpoints and its logged hyperparameters stay as the app wrote them.
    """

    def __init__(self, module: Any, optimizer: OptimizerConfig | None, groups: Sequence[GroupRule]) -> None:
        self._module, self._optimizer, self._groups = module, optimizer, groups
        self._configure = module.configure_optimizers
        self._own: Callable[..., Any] = module.hparams.get("optimizer")
        self._was_called = False
        module.configure_optimizers = self.configure_optimizers

    def undo(self) -> None:
        vars(self._module).pop("configure_optimizers", None)

    def configure_optimizers(self) -> Any:
        if self._own is not None:
            self._module.hparams["optimizer"] = self._build
            try:
                configured = self._configure()
            finally:
                self._module.hparams["optimizer"] = self._own
            if self._was_called:
                return configured
        problem = "has no effect, since configure_optimizers does not call self.hparams.optimizer(params=...)"
        raise ConfigError(problem, "optimizer" if self._optimizer else "groups")

    def _build(self, params: Iterable[Any], **arguments: Any) -> Any:
        self._was_called = True
        params = self._with_names(list(params))
        if self._optimizer is None:
            return self._own(make_groups(members_of(params), self._groups, None), **arguments)
        rules = beside_muon(self._module, params) if isinstance(self._optimizer, MuonConfig) else []
        return self._optimizer.init(params, groups=[*rules, *self._groups], **arguments)

    def _with_names(self, params: list[Any]) -> list[Any]:
        """The template passes bare parameters, and rules select by name."""
        if any(isinstance(each, dict) for each in params):
            if self._groups or isinstance(self._optimizer, MuonConfig):
                key = "groups" if self._groups else "optimizer"
                raise ConfigError("needs to group the parameters, and the module has done that already", key)
            return params
        tensors = {id(tensor): tensor for tensor in (each[1] if isinstance(each, tuple) else each for each in params)}
        named = [each for each in self._module.named_parameters(remove_duplicate=False) if id(each[1]) in tensors]
        if len({id(tensor) for _, tensor in named}) < len(tensors):
            raise ConfigError("the optimizer is given parameters that the module does not hold", "groups")
        order = {identity: index for index, identity in enumerate(tensors)}
        return sorted(named, key=lambda each: order[id(each[1])])  # an old checkpoint pairs its state by position
