"""Gives the plateau the result of each validation."""

from collections.abc import Sequence

from lightning.pytorch import Trainer

from lightning_sched.callback.ranks import mean_over_ranks
from lightning_sched.config.errors import ConfigError, shown, suggest
from lightning_sched.engine.controller import Controller


class ValidationFeed:
    """The first optimizer's controller decides on each cut, and the others share it."""

    def __init__(
        self, trainer: Trainer, controllers: Sequence[Controller], monitor: str, last_batch: int | None
    ) -> None:
        if not trainer.enable_validation:
            problem = f"{shown(monitor)} is read after each validation, and this run has none"
            raise ConfigError(f"{problem}; add a validation_step and its data", "plateau.monitor")
        self._trainer, self._controllers, self._monitor = trainer, controllers, monitor
        self.last_batch = last_batch  # after which a validation was counted; a resume can repeat that validation

    @property
    def has_counted_this_batch(self) -> bool:
        return self.last_batch == self._trainer.fit_loop.total_batch_idx

    def after_validation(self) -> None:
        monitor, metrics = self._monitor, self._trainer.callback_metrics
        value = mean_over_ranks(self._trainer, metrics.get(monitor))
        if value is None:
            fix = suggest(monitor, metrics) if metrics else "log it in validation_step"
            raise ConfigError(f"{shown(monitor)} was not logged by the end of a validation; {fix}", "plateau.monitor")
        if not self.has_counted_this_batch:
            first, *others = self._controllers
            first.observe(value)
            for controller in others:
                controller.share_plateau_of(first)
        self.last_batch = self._trainer.fit_loop.total_batch_idx
