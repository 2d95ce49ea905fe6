"""`lightning-sched train` and `resume`, up to the point at which Lightning is needed."""

import importlib.util
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from lightning_sched.cli.hydra_job import (
    is_from_a_folder,
    job_settings,
    overridden_keys,
    overrides,
    reporting_mistakes,
    save_hydras_files,
    selected_option,
)
from lightning_sched.cli.job import Job, refuse_missing_module, search_the_current_folder
from lightning_sched.cli.runs import slurm
from lightning_sched.cli.runs.checkpoints import saved_plan
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.cli.runs.start import Start, StartKind
from lightning_sched.cli.selection import SCHEDULE_KEYS, peak_of
from lightning_sched.cli.settings import max_time_as_budget
from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.plan.requests import RequestFolder
from lightning_sched.schedules.checks import check_schedule
from lightning_sched.schedules.durations import MissingLength
from lightning_sched.schedules.planned import PlannedSchedule
from lightning_sched.schedules.resolved import RunLength

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID")


@reporting_mistakes()
def train(config: DictConfig, resumed: RunFolder | None = None) -> float | None:
    """Return the last `val_loss`, for a sweeper to minimise. If a folder is `resumed`, the config is its run's."""
    search_the_current_folder()
    settings, given = job_settings(config), overridden_keys()
    folder = resumed or RunFolder(HydraConfig.get().runtime.output_dir)
    key = slurm.job_key([str(resumed and resumed.path), *overrides()])
    kind = StartKind.NEW
    if resumed:
        kind = StartKind.ROLLBACK if "ckpt_path" in given else StartKind.RESUME
    if requeued := slurm.folder_before_the_requeue(key, folder):
        folder, kind = requeued, StartKind.RESUME

    is_first_process = all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES)
    with RequestFolder(folder.path).locked() if is_first_process else nullcontext():
        if is_first_process:
            folder.finish_change()
        if is_first_process and kind is StartKind.NEW:
            save_hydras_files(config, folder.path)
        began_from = folder.starting_checkpoint() if kind is StartKind.RESUME else settings.get("ckpt_path")
        if kind is StartKind.RESUME:
            settings["ckpt_path"] = folder.checkpoint_to_resume()
            folder.refuse_a_wrong_start()
        job = Job(settings, given, selected_option("schedule"))
        with job.terms.reporting():
            _refuse_early(job)
            if is_from_a_folder() and not requeued:
                _refuse_an_unused_schedule(job)
            saved: dict[str, Any] = job.resolved() | {"ckpt_path": _absolute(began_from)}
            if job.options.control:  # `steer` has another working folder
                saved["callback"] = saved["callback"] | {
                    "control": str(Path(job.options.control).expanduser().resolve())
                }
            start = Start(folder, kind, saved, key)
            if is_first_process:
                start.claim_if_empty()
            if is_first_process and kind is StartKind.RESUME:
                origin = job.ckpt_path or "its start, since it has no checkpoint yet"
                print(printable(f"The run in {folder.path} goes on from {origin}."), flush=True)

            from lightning_sched.cli.commands.fit import fit
            from lightning_sched.cli.commands.rank import rank_command

            with rank_command(job, folder) as command:
                return fit(job, start, command)


def _absolute(checkpoint: str | None) -> str | None:
    return checkpoint if checkpoint is None or "://" in checkpoint else str(Path(checkpoint).resolve())


def _refuse_an_unused_schedule(job: Job) -> None:
    """A folder's config has the run's schedule, so whoever types one of its keys wants other rates."""
    typed = [key for key in job.given if key.partition(".")[0] in SCHEDULE_KEYS]
    if not (typed and job.ckpt_path):
        return
    if job.options.on_resume == "checkpoint" and "callback.on_resume" not in job.given:
        raise ConfigError("has no effect, since the run's config has callback.on_resume=checkpoint", typed[0])
    plan = saved_plan(job.ckpt_path)
    if job.options.cooldown_from_checkpoint or (plan and plan.cooldown and plan.cooldown.is_an_edit):
        fix = "To go on otherwise, name a checkpoint from before it with ckpt_path="
        raise ConfigError(f"has no effect, since the run cools down from its checkpoint's rate. {fix}", typed[0])
    if job.default_peak and plan and (peak := peak_of(plan.schedule)) not in (None, job.default_peak):
        problem = f"would replace the run's peak of {peak:g} by the default of {job.default_peak:g}"
        raise ConfigError(f"{problem}; {'set lr=' if peak_of(job.schedule) else job.to_set_the_rate}", "schedule")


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
