"""Reports the rates: the table at the start, the loggers and the progress bar."""

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_sched.callback import internals
from lightning_sched.callback.loggers import as_file_names, keeps_keys_as_files
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.table import group_table
from lightning_sched.engine.values import numbered


class RateLog:
    """Sends the rates straight to the loggers. `self.log` is slow, rounds to float32 and waits for the device."""

    def __init__(self, trainer: Trainer, name: str | None, messages: Messages) -> None:
        self._trainer, self._name = trainer, name if trainer.is_global_zero else None
        self._unlogged: tuple[int, dict[int, Controller]] | None = None
        self._has_logged = False
        self._warn = messages.warn
        self._file_stores = list(filter(keeps_keys_as_files, trainer.loggers)) if self._name else []

    def after_updates(self, controllers: dict[int, Controller]) -> None:
        """`controllers` are those that updated in this batch, by their optimizer's index."""
        if self._name is None or not controllers:
            return
        bar = internals.progress_bar_metrics(self._trainer)
        for index, controller in controllers.items():
            bar[numbered(self._name, index)] = f"{controller.values.main:.3g}"  # as a number, 1e-5 would show as 0.000
        self._unlogged = (internals.logging_step(self._trainer), controllers)
        if internals.logs_this_batch(self._trainer):
            self._log(self._name, *self._unlogged)

    def catch_up(self) -> None:
        """Log the last batch's rates if a later callback stopped the run, since Lightning logs that batch too."""
        if self._unlogged and self._name and self._trainer.should_stop:
            self._log(self._name, *self._unlogged)

    def forget(self) -> None:
        self._unlogged = None

    def _log(self, name: str, step: int, controllers: dict[int, Controller]) -> None:
        self._unlogged = None
        if not self._has_logged and internals.training_logs(self._trainer, name):
            self._warn(
                f"The module logs {name} too, so its values will mix with the rates. "
                "Remove its self.log, or set log_name."
            )
        self._has_logged = True
        metrics, *others = (each.values.metrics(name, each.plan.group_names, i) for i, each in controllers.items())
        for other in others:
            metrics.update(other)
        for logger in self._trainer.loggers:
            logger.log_metrics(as_file_names(metrics) if logger in self._file_stores else metrics, step=step)


def show_groups(controllers: dict[int, Controller]) -> None:
    rank_zero_info(group_table(controllers))
