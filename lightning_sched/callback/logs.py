"""Reports the rates: the table at the start, the loggers and the progress bar."""

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_sched.callback import internals
from lightning_sched.callback.driver import Driver
from lightning_sched.callback.messages import warn
from lightning_sched.config.errors import as_table
from lightning_sched.optim.realign import rule_of


class RateLog:
    """Talks to the loggers directly: `self.log` is slow, rounds to float32 and waits for the device."""

    def __init__(self, trainer: Trainer, name: str | None) -> None:
        self._trainer, self._name = trainer, name if trainer.is_global_zero else None
        self._unlogged: tuple[int, dict[int, Driver]] | None = None
        self._has_logged = False
        self._group_keys: dict[int, list[str]] = {}

    def after_updates(self, drivers: dict[int, Driver]) -> None:
        """`drivers` are those that updated in this batch, by their optimizer's index."""
        if self._name is None or not drivers:
            return
        bar = internals.progress_bar_metrics(self._trainer)
        for index, driver in drivers.items():
            bar[_numbered(self._name, index)] = f"{driver.main:.3g}"  # as a number, 1e-5 would show as 0.000
        self._unlogged = (internals.logging_step(self._trainer), drivers)
        if internals.logs_this_batch(self._trainer):
            self._log(self._name, *self._unlogged)

    def catch_up(self) -> None:
        """Lightning also logs a batch in which a later callback stopped the run."""
        if self._unlogged and self._name and self._trainer.should_stop:
            self._log(self._name, *self._unlogged)

    def forget(self) -> None:
        self._unlogged = None

    def _log(self, name: str, step: int, drivers: dict[int, Driver]) -> None:
        self._unlogged = None
        if not self._has_logged and internals.module_logs(self._trainer, name):
            warn(f"The module logs {name} too, so the two will mix. Remove its self.log, or set log_name.")
        self._has_logged = True
        metrics = {}
        for index, driver in drivers.items():
            prefix = _numbered(name, index)
            metrics[prefix] = driver.main
            if len(driver.rates) > 1:
                if len(self._group_keys.get(index, ())) != len(driver.rates):
                    self._group_keys[index] = [f"{prefix}/{group.name}" for group in driver.plan.groups]
                metrics.update(zip(self._group_keys[index], driver.rates))
            for key, value in driver.hyperparameters.items():
                metrics[_numbered(key, index)] = value
        for logger in self._trainer.loggers:
            logger.log_metrics(metrics, step=step)


def _numbered(name: str, index: int) -> str:
    return f"{name}-{index}" if index else name


def show_groups(drivers: dict[int, Driver]) -> None:
    rows = [("group", "optimizer", "parameters", "follows", "first rate", "decay")]
    for index, driver in drivers.items():
        for group, plan, rate in zip(driver.optimizer.param_groups, driver.plan.groups, driver.rates):
            schedule = "own schedule" if plan.own else "schedule"
            rows.append(
                (
                    plan.name,
                    _numbered(rule_of(group) or type(driver.optimizer).__name__, index),
                    f"{sum(tensor.numel() for tensor in group['params']):,}",
                    schedule if plan.ratio == 1 else f"{schedule} x {plan.ratio:.4g}",
                    f"{rate:.4g}",
                    f"{float(group.get('weight_decay') or 0):g}",
                )
            )
    rank_zero_info(as_table(rows))
