"""`lightning-sched train` and `resume`, up to the point at which Lightning is needed."""

import importlib.util
import os
from contextlib import nullcontext
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from lightning_sched.cli.hydra_glue.running import (
    as_plain,
    overridden_keys,
    overrides,
    reporting_mistakes,
    selected_option,
)
from lightning_sched.cli.job.job import Job, refuse_missing_module
from lightning_sched.cli.job.settings import max_time_as_budget
from lightning_sched.cli.runs import slurm
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.cli.runs.start import Kind, Start
from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import printable
from lightning_sched.engine.requests import RequestFolder
from lightning_sched.schedules.checks import check_schedule
from lightning_sched.schedules.phase import MissingLength
from lightning_sched.schedules.planned import PlannedSchedule, RunLength

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID")


@reporting_mistakes()
def train(config: DictConfig, resumed: RunFolder | None = None) -> float | None:
    """Return the last `val_loss`, for a sweeper to minimise. If a folder is `resumed`, the config is its run's."""
    settings, given = as_plain(config), overridden_keys()
    folder = resumed or RunFolder(HydraConfig.get().runtime.output_dir)
    key = slurm.key_of([str(resumed and resumed.path), *overrides()])
    kind = Kind.NEW
    if resumed:
        kind = Kind.ROLLBACK if "ckpt_path" in given else Kind.GOES_ON
    if requeued := slurm.folder_before_the_requeue(key, folder):
        folder, kind = requeued, Kind.GOES_ON

    is_first_process = all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES)
    with RequestFolder(folder.path).locked() if is_first_process else nullcontext():
        began_from = folder.starting_checkpoint() if kind is Kind.GOES_ON else settings.get("ckpt_path")
        if kind is Kind.GOES_ON:
            settings["ckpt_path"] = folder.checkpoint_to_resume()
        job = Job(settings, given, selected_option("schedule"))
        with job.terms.reporting():
            _refuse_early(job)
            start = Start(folder, kind, job.resolved() | {"ckpt_path": _absolute(began_from)}, key)
            if is_first_process:
                start.claim_if_empty()
            if is_first_process and kind is Kind.GOES_ON:
                origin = job.ckpt_path or "its start, since it has no checkpoint yet"
                print(printable(f"The run in {folder.path} goes on from {origin}."), flush=True)

            from lightning_sched.cli.commands.fit import fit
            from lightning_sched.cli.commands.rank import launching_ranks

            with launching_ranks(job, folder):
                return fit(job, start)


def _absolute(checkpoint: str | None) -> str | None:
    return checkpoint if checkpoint is None or "://" in checkpoint else str(Path(checkpoint).resolve())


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
