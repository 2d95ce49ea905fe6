"""Changes what an app's `configure_optimizers` builds: no scheduler, and the selected optimizer and groups."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any

from lightning_sched.cli.commands.optimizers import beside_muon
from lightning_sched.config.errors import ConfigError
from lightning_sched.optim.assignment import make_groups, members_of
from lightning_sched.optim.configs import MuonConfig, OptimizerConfig
from lightning_sched.optim.groups import GroupRule


class ModulePatch:
    """The module calls `self.hparams.optimizer(params=...)`, and `self.hparams.scheduler` unless that is `None`.

    It may keep the two as plain attributes instead. They are replaced only during `configure_optimizers`, so its
    checkpoints and its logged hyperparameters stay as the app wrote them.
    """

    def __init__(
        self, module: Any, optimizer: OptimizerConfig | None, groups: Sequence[GroupRule], model_rate: float | None
    ) -> None:
        self._module, self._optimizer, self._groups, self._model_rate = module, optimizer, groups, model_rate
        self._configure = module.configure_optimizers
        self._own: Callable[..., Any] = module.hparams.get("optimizer") or vars(module).get("optimizer")
        self._was_called = False
        module.configure_optimizers = self.configure_optimizers

    def undo(self) -> None:
        vars(self._module).pop("configure_optimizers", None)

    def configure_optimizers(self) -> Any:
        replaces_the_optimizer = bool(self._optimizer or self._groups)
        stand_ins = {"scheduler": None, "optimizer": self._build} if replaces_the_optimizer else {"scheduler": None}
        places = product([self._module.hparams, vars(self._module)], stand_ins)
        originals = [(holder, name, holder[name]) for holder, name in places if callable(holder.get(name))]
        for holder, name, _ in originals:
            holder[name] = stand_ins[name]
        try:
            configured = self._configure()
        except TypeError as error:
            if "'NoneType' object is not callable" not in str(error):
                raise
            fix = "let configure_optimizers return only the optimizer if its scheduler is None"
            raise ConfigError(
                f"is switched off, since lightning_sched sets the rate; {fix}", "model.scheduler"
            ) from error
        finally:
            for holder, name, original in originals:
                holder[name] = original
        if replaces_the_optimizer and not self._was_called:
            problem = "has no effect, since configure_optimizers does not call self.hparams.optimizer(params=...)"
            raise ConfigError(problem, "optimizer" if self._optimizer else "groups")
        return configured

    def _build(self, params: Iterable[Any], **arguments: Any) -> Any:
        self._was_called = True
        params = self._with_names(list(params))
        if self._optimizer is None:
            return self._own(make_groups(members_of(params), self._groups, None), **arguments)
        rules = beside_muon(self._module, params) if isinstance(self._optimizer, MuonConfig) else []
        return self._optimizer.init(params, groups=[*rules, *self._groups], **{"lr": self._model_rate} | arguments)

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
