"""`AppCallback`: the command's keys in a user's own Hydra app. `conf/lightning_sched_callback.yaml` names it."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_sched.callback.hooks import ScheduleCallback
from lightning_sched.cli.app_keys import MODEL_LR, AppKeys
from lightning_sched.cli.selection import beside_muon
from lightning_sched.config.base import field_values
from lightning_sched.config.errors import ConfigError, Messages
from lightning_sched.engine.groups import Snapshot
from lightning_sched.engine.optimizers import with_frozen
from lightning_sched.optim.configs import MuonConfig, OptimizerConfig
from lightning_sched.optim.groups.assignment import make_groups, members_of
from lightning_sched.optim.groups.rules import GroupRule
from lightning_sched.optim.optimizer import build_optimizer


class AppCallback(ScheduleCallback):
    def __init__(
        self,
        config: dict[str, Any],
        model: dict[str, Any],
        preset: str | None,
        list_lightning_sched_callback_last_in_the_defaults: object,
        **unknown: object,
    ) -> None:
        """The long name is there only for `lightning_sched_keys.yaml`, which refers to it."""
        if unknown:
            raise ConfigError(f"has no effect here; write callback.{min(unknown)}", "callbacks.schedule", min(unknown))
        self._keys = AppKeys(config, model, preset)
        self._patch: _ModulePatch | None = None
        super().__init__(self._keys.schedule(), **field_values(self._keys.options))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        messages = Messages(is_rank_zero=trainer.is_global_zero)
        for note in self._keys.notes:
            messages.announce(note)
        if self._options.budget or self._options.cooldown_from_checkpoint:
            self._lift_least_length(trainer, messages)
        self._patch = _ModulePatch(pl_module, self._keys.optimizer, self._keys.groups, self._keys.model_rate)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        snapshots = [Snapshot(optimizer, pl_module) for optimizer in trainer.optimizers]
        if self._keys.inherits_its_peak:
            self._take_peaks_from_the_optimizers(trainer, snapshots)
        elif any(0 < each.default_rate < each.top_rate for each in snapshots):
            Messages(is_rank_zero=trainer.is_global_zero).announce(
                "The module gives some groups a higher rate than the optimizer's default. The schedule sets the rate "
                "of the highest group, and the others keep their ratio to it."
            )
        super().on_fit_start(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_end(trainer, pl_module)
        self._undo_patch()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._undo_patch()

    def _take_peaks_from_the_optimizers(self, trainer: Trainer, snapshots: list[Snapshot]) -> None:
        """A module may give its groups other rates than `model.optimizer.lr`. Each group peaks at its own."""
        if self._keys.model_rate is None and not all(each.top_rate > 0 for each in snapshots):
            raise ConfigError("is needed, since the module builds its optimizer without a rate", "lr")
        schedules = tuple(self._keys.schedule(each.top_rate if each.top_rate > 0 else None) for each in snapshots)
        self._schedules = schedules[0] if len(set(schedules)) == 1 else schedules
        rates = {rate for each in snapshots for rate in (each.default_rate, *each.rates) if rate > 0}
        if rates and self._keys.model_rate not in (None, *rates):
            Messages(is_rank_zero=trainer.is_global_zero).announce(
                f"The module builds its optimizer with other rates than {MODEL_LR}, so the schedule peaks at its "
                f"{max(rates):g}. To change the peak, set lr=."
            )

    def _lift_least_length(self, trainer: Trainer, messages: Messages) -> None:
        """The template sets `min_epochs: 1`. One that is given on the command line stays, and is refused later."""
        limits = {"min_epochs": trainer.fit_loop, "min_steps": trainer.fit_loop.epoch_loop}
        for name, loop in limits.items():
            if getattr(loop, name) and f"trainer.{name}" not in self._keys.typed_keys:
                messages.announce(f"trainer.{name}={getattr(loop, name)} is ignored, so that the run can end on time.")
                setattr(loop, name, None)

    def _undo_patch(self) -> None:
        if self._patch:
            self._patch.undo()
        self._patch = None


class _ModulePatch:
    """Changes what an app's `configure_optimizers` builds: no scheduler, and the selected optimizer and groups.

    The module calls `self.hparams.optimizer(params=...)`, and `self.hparams.scheduler` unless that is `None`.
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
        stand_ins = {"optimizer": self._build} if replaces_the_optimizer else {}
        try:
            configured = self._configure_with(scheduler=None, **stand_ins)
        except TypeError:  # it may have called that `None`. A second try shows whether it would
            self._configure_with(scheduler=_refuse_the_scheduler, **stand_ins)
            raise
        if replaces_the_optimizer and not self._was_called:
            problem = "has no effect, since configure_optimizers does not call self.hparams.optimizer(params=...)"
            raise ConfigError(problem, "optimizer" if self._optimizer else "groups")
        return configured

    def _configure_with(self, **stand_ins: Any) -> Any:
        places = product([self._module.hparams, vars(self._module)], stand_ins)
        originals = [(holder, name, holder[name]) for holder, name in places if callable(holder.get(name))]
        for holder, name, _ in originals:
            holder[name] = stand_ins[name]
        try:
            return self._configure()
        finally:
            for holder, name, original in originals:
                holder[name] = original

    def _build(self, params: Iterable[Any], **arguments: Any) -> Any:
        self._was_called = True
        params = self._with_names(list(params))
        if self._optimizer is None:
            members = members_of(params, self._module)
            return with_frozen(self._own(make_groups(members, self._groups, None, self._module), **arguments), members)
        rules = beside_muon(self._module, params) if isinstance(self._optimizer, MuonConfig) else []
        rate = arguments.pop("lr", self._model_rate)
        return build_optimizer(self._optimizer, params, rate, [*rules, *self._groups], self._module, **arguments)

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


def _refuse_the_scheduler(*_: Any, **__: Any) -> None:
    fix = "let configure_optimizers return only the optimizer if its scheduler is None"
    raise ConfigError(f"is switched off, since lightning_sched sets the rate; {fix}", "model.scheduler")
