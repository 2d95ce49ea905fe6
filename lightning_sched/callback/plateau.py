"""Feeds validation results to the plateau multiplier."""

from dataclasses import asdict
from typing import Any

from lightning.pytorch import Trainer

from lightning_sched.callback.driver import Driver
from lightning_sched.callback.ranks import mean_over_ranks
from lightning_sched.config.base import to_data
from lightning_sched.config.errors import ConfigError, shown, suggest
from lightning_sched.schedules.plateau import Plateau, PlateauProgress


class PlateauWatch:
    def __init__(self, trainer: Trainer, plateau: Plateau, saved: dict[str, Any] | None) -> None:
        if not trainer.enable_validation:
            raise ConfigError(
                f"{shown(plateau.monitor)} is read after each validation, and this run has none; add a "
                "validation_step and its data",
                "plateau.monitor",
            )
        self._trainer, self.plateau = trainer, plateau
        self.progress = PlateauProgress(**saved["progress"]) if saved else PlateauProgress()
        if saved and any(saved["config"][key] != getattr(plateau, key) for key in ("monitor", "mode")):
            self.progress = PlateauProgress(self.progress.scale)  # the best of another metric is no bar
        self.progress.scale = max(self.progress.scale, plateau.min_scale)
        self._last_batch: int | None = saved["last_batch"] if saved else None
        self._risen_to = 0  # the schedule is known to rise up to this step

    @property
    def has_seen_this_batch(self) -> bool:
        return self._last_batch == self._trainer.fit_loop.total_batch_idx

    def after_validation(self, driver: Driver) -> None:
        monitor, metrics = self.plateau.monitor, self._trainer.callback_metrics
        value = mean_over_ranks(self._trainer, metrics.get(monitor))
        if value is None:
            mend = suggest(monitor, metrics) if metrics else "log it in validation_step"
            raise ConfigError(f"{shown(monitor)} was not logged by the end of a validation; {mend}", "plateau.monitor")
        if not self.has_seen_this_batch and not self._is_opening_rise(driver) and not driver.plan.cooldown:
            self.progress.observe(value, self.plateau)
        self._last_batch = self._trainer.fit_loop.total_batch_idx

    def _is_opening_rise(self, driver: Driver) -> bool:
        """Whether every update so far, and the next, has a higher rate than the one before it."""
        main = driver.plan.main
        step = min(driver.step, (main.total_steps or driver.step + 1) - 1)
        while self._risen_to < step and main.rate.at(self._risen_to + 1) > main.rate.at(self._risen_to):
            self._risen_to += 1
        return self._risen_to == step > 0

    def to_state(self) -> dict[str, Any]:
        return {"config": to_data(self.plateau), "progress": asdict(self.progress), "last_batch": self._last_batch}
