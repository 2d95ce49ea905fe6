"""`AppCallback`: the command's keys in a user's own Hydra app. `conf/lightning_sched_callback.yaml` names it."""

from collections.abc import Collection, Mapping
from typing import Any

from hydra.core.hydra_config import HydraConfig
from lightning.pytorch import LightningModule, Trainer

from lightning_sched.callback.hooks import ScheduleCallback
from lightning_sched.cli.app_optimizer import OptimizerSwap
from lightning_sched.cli.hydra_glue.running import overridden_keys
from lightning_sched.cli.job.selection import (
    given_under,
    peak_of,
    select_groups,
    select_optimizer,
    select_options,
    select_schedule,
    with_wsd_unwrapped,
    wrap_schedule,
)
from lightning_sched.config.base import field_names
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.options import Options
from lightning_sched.optim.configs import OptimizerConfig
from lightning_sched.schedules.base import LrSchedulerConfig

_MODEL_LR = "model.optimizer.lr"


class AppCallback(ScheduleCallback):
    """`config` holds our keys. `preset` is the option that `schedule=` has selected."""

    def __init__(
        self,
        config: dict[str, Any],
        preset: str | None,
        model_optimizer: dict[str, Any],
        model_scheduler: object,
        **unknown: object,
    ) -> None:
        if unknown:
            raise ConfigError(f"has no effect here; write callback.{min(unknown)}", "callbacks.schedule", min(unknown))
        if model_scheduler is not None:
            fix = "remove it, and use schedule= or callback.plateau.monitor="
            raise ConfigError(f"has no effect, since lightning_sched sets the rate; {fix}", "model.scheduler")
        self._given = overridden_keys() if HydraConfig.initialized() else []
        if preset == "wsd":
            config = with_wsd_unwrapped(config, [key for key in ("warmup", "cooldown") if config[key] is not None])
        selected, file_groups = select_schedule(config, self._given)
        options = select_options(config["callback"], config["budget"])
        if options.relative:
            raise ConfigError(f"is not needed, since {_MODEL_LR} sets the peak; remove it", "callback.relative")
        _refuse_unused_rate(selected, model_optimizer, config, self._given)
        arguments = {name: getattr(options, name) for name in field_names(Options)}
        super().__init__(wrap_schedule(selected, config)[0], **arguments)

        self._has_own_rates = peak_of(selected) is None
        self._optimizer = _select_optimizer(config, self._given)
        self._groups = (*file_groups, *select_groups(config["groups"]))
        self._swap: OptimizerSwap | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        messages = Messages("ScheduleCallback", trainer.is_global_zero)
        if self._has_own_rates:
            messages.announce(f"This schedule has no single peak, so it has its own rates, and {_MODEL_LR} is unused.")
        if self._options.budget or self._options.cooldown_from_checkpoint:
            self._lift_least_length(trainer, messages)
        if self._optimizer or self._groups:
            self._swap = OptimizerSwap(pl_module, self._optimizer, self._groups)

    def _lift_least_length(self, trainer: Trainer, messages: Messages) -> None:
        """The template sets `min_epochs: 1`. One that is given on the command line stays, and is refused later."""
        limits = {"min_epochs": trainer.fit_loop, "min_steps": trainer.fit_loop.epoch_loop}
        for name, loop in limits.items():
            if getattr(loop, name) and f"trainer.{name}" not in self._given:
                messages.announce(f"trainer.{name}={getattr(loop, name)} is ignored, so that the run can end on time.")
                setattr(loop, name, None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._undo_swap()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_end(trainer, pl_module)
        self._undo_swap()

    def _undo_swap(self) -> None:
        if self._swap:
            self._swap.undo()
        self._swap = None


def _refuse_unused_rate(
    schedule: LrSchedulerConfig, model_optimizer: Mapping[str, Any], config: Mapping[str, Any], given: Collection[str]
) -> None:
    if _MODEL_LR not in given or peak_of(schedule) == model_optimizer.get("lr"):
        return
    rival = next((key for key in ("lr", "schedule_file") if config[key] is not None), None)
    reason = f"{rival} sets the rate" if rival else "the schedule has its own rates"
    raise ConfigError(f"has no effect, since {reason}; keep one of the two", _MODEL_LR)


def _select_optimizer(config: Mapping[str, Any], given: Collection[str]) -> OptimizerConfig | None:
    """`None` if the app keeps its own."""
    if config["optimizer"] is None and config["optimizer_file"] is None:
        return None
    if unused := set(given_under("model.optimizer", given)) - {_MODEL_LR}:
        raise ConfigError("has no effect, since optimizer= replaces the app's; set optimizer.FIELD=", min(unused))
    if config["optimizer"] is None:
        config = {**config, "optimizer": {"type": "adamw"}}  # as in the command, for a file without a tag
    else:
        given = [*given, "optimizer"]  # perhaps by an experiment
    optimizer = select_optimizer(config, given)
    if not isinstance(optimizer, OptimizerConfig):
        raise ConfigError("takes one of ours; for another class, set model.optimizer._target_", "optimizer")
    return optimizer
