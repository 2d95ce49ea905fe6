"""`lightning-sched train`, up to the point at which Lightning is needed."""

import importlib.util
import itertools
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from lightning_sched.cli.hydra_glue.running import as_plain, overridden_keys, reporting_mistakes, selected_option
from lightning_sched.cli.job.job import CONFIG_FILE, Job, refuse_missing_module
from lightning_sched.cli.job.settings import max_time_as_budget
from lightning_sched.config import files
from lightning_sched.config.errors import ConfigError
from lightning_sched.schedules.checks import check_schedule
from lightning_sched.schedules.phase import MissingLength
from lightning_sched.schedules.planned import PlannedSchedule, RunLength


@reporting_mistakes()
def train(config: DictConfig) -> float | None:
    """Return the last `val_loss`, for a sweeper to minimise."""
    job = Job(as_plain(config), overridden_keys(), selected_option("schedule"))
    with job.terms.reporting():
        _refuse_early(job)
        folder = Path(HydraConfig.get().runtime.output_dir)
        with files.replacing(folder / CONFIG_FILE) as scratch:
            scratch.write_text(files.encode(job.resolved(), "yaml"), encoding="utf-8")
        _keep_earlier_metrics(folder / "metrics.csv")

        from lightning_sched.cli.commands.fit import fit
        from lightning_sched.cli.commands.rank import launching_ranks

        with launching_ranks(folder):
            return fit(job, folder)


def _refuse_early(job: Job) -> None:
    for key in ("model", "data", "optimizer", "logger"):
        if isinstance(node := getattr(job, key), dict):
            refuse_missing_module(node["_target_"], key, "_target_")
    if job.logger == "tensorboard" and not any(map(importlib.util.find_spec, ("tensorboard", "tensorboardX"))):
        raise ConfigError("tensorboard is not installed: pip install tensorboard", "logger")
    steps, has_epochs = job.trainer.get("max_steps", -1), job.trainer.get("max_epochs", -1) != -1
    budget = job.options.budget
    if job.ckpt_path or job.options.total_steps or (not budget and (has_epochs or max_time_as_budget(job.trainer))):
        return  # the length is for the callback to settle
    run = RunLength(budget=budget) if budget else RunLength(None if steps == -1 else steps)
    try:
        check_schedule(PlannedSchedule(job.schedule, run).resolved)  # the callback gives the warnings
    except MissingLength as error:
        fixes = {"total_steps": "trainer.max_steps, trainer.max_epochs or callback.total_steps", "budget": "budget="}
        if error.argument in fixes:
            error._extend(f"; set {fixes[error.argument]}")
            raise


def _keep_earlier_metrics(path: Path) -> None:
    """Lightning would delete them when a run is resumed into its own folder."""
    if path.exists():
        names = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))
