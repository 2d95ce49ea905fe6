"""`AppCallback`: the command's keys in a user's own Hydra app. `conf/lightning_sched_callback.yaml` names it."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_sched.callback.hooks import ScheduleCallback
from lightning_sched.cli.app_keys import MODEL_LR, AppKeys
from lightning_sched.cli.app_module import ModulePatch
from lightning_sched.cli.hydra_glue.origins import Origins
from lightning_sched.config.base import field_names
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.groups import Snapshot
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.options import Options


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
        self._keys = AppKeys(config, model, preset, Origins.of_this_job())
        self._patch: ModulePatch | None = None
        arguments = {name: getattr(self._keys.options, name) for name in field_names(Options)}
        super().__init__(self._keys.schedule(), **arguments)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        messages = Messages("ScheduleCallback", trainer.is_global_zero)
        for note in self._keys.notes:
            messages.announce(note)
        if self._options.budget or self._options.cooldown_from_checkpoint:
            self._lift_least_length(trainer, messages)
        self._patch = ModulePatch(pl_module, self._keys.optimizer, self._keys.groups, self._keys.model_rate)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        snapshots = [Snapshot.take(optimizer, pl_module) for optimizer in trainer.optimizers]
        if self._keys.inherits_its_peak:
            self._take_peaks_from_the_optimizers(trainer, snapshots)
        elif any(0 < each.default_rate < each.top_rate for each in snapshots):
            Messages("ScheduleCallback", trainer.is_global_zero).announce(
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
            Messages("ScheduleCallback", trainer.is_global_zero).announce(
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
