"""Builds a job's model, data and Trainer, runs them, and says how that has ended."""

import importlib
import inspect
import logging
import math
import shlex
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import lightning.pytorch
import pytorch_lightning
from lightning_utilities.core.overrides import is_overridden
from torch import nn
from torch.multiprocessing.spawn import ProcessExitedException

from lightning_sched import integrations
from lightning_sched.callback import internals
from lightning_sched.callback.hooks import ScheduleCallback
from lightning_sched.cli.commands.callbacks import (
    DIVERGED,
    CompareSettings,
    KeepLatest,
    RefuseLostRate,
    StopIfDiverged,
    StopOnSignal,
    Stopped,
    ValidateAtEnd,
    WriteToFolder,
)
from lightning_sched.cli.hydra_job import instantiate, is_in_a_sweep
from lightning_sched.cli.job import Job
from lightning_sched.cli.runs import slurm
from lightning_sched.cli.runs.checkpoints import read_checkpoint
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.cli.runs.metrics import MetricsFile
from lightning_sched.cli.runs.start import Start, StartKind
from lightning_sched.cli.selection import beside_muon, given_under
from lightning_sched.cli.settings import BUILT_IN_DATA
from lightning_sched.config.base import field_values
from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.engine.control import Control
from lightning_sched.engine.optimizers import with_frozen
from lightning_sched.integrations import is_a
from lightning_sched.optim.configs import MuonConfig, OptimizerConfig
from lightning_sched.optim.groups.assignment import make_groups, members_of
from lightning_sched.optim.groups.rules import GroupRule
from lightning_sched.plan.state import position_at

_WITHOUT_LIMITS = {"max_steps": -1, "max_epochs": -1, "min_steps": None, "min_epochs": None}
_STOPS = (signal.SIGTERM, signal.SIGINT)


def fit(job: Job, start: Start, rank_command: Sequence[str] = ()) -> float | None:
    """`rank_command` starts each other process of this machine, if the Trainer wants any."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.FileHandler) and handler.stream:  # Hydra's, in the locale's encoding
            handler.stream.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "Experiment logs directory")  # Hydra has made it
    warnings.filterwarnings("ignore", ".*(LeafSpec|does not have many workers)")
    lightning.pytorch.seed_everything(job.seed, workers=True, verbose=False)
    model, data = instantiate(job.model, "model"), instantiate(job.data, "data")
    pl: ModuleType = pytorch_lightning if isinstance(model, pytorch_lightning.LightningModule) else lightning.pytorch
    if not isinstance(model, pl.LightningModule):
        raise ConfigError(f"{type(model).__name__} is not a LightningModule", "model._target_")
    has_no_data_given = job.data and job.data["_target_"] == BUILT_IN_DATA and job.data["path"] is None
    if has_no_data_given and is_overridden("train_dataloader", model, pl.LightningModule):
        if unused := given_under("data", job.given):
            raise ConfigError(f"has no effect, since {type(model).__name__} has its own train_dataloader", unused[0])
        data = None
    _give_optimizer(job, model, pl)
    trainer = _make_trainer(job, start, pl)
    internals.start_ranks_with(trainer, rank_command)
    integrations.load_no_code(trainer)
    if job.ckpt_path and "://" not in job.ckpt_path and not integrations.own_loop(trainer):  # which has its own classes
        read_checkpoint(job.ckpt_path)
    takes_weights_only = "weights_only" in inspect.signature(trainer.fit).parameters  # from Lightning 2.6 on
    safely = {"weights_only": True} if takes_weights_only else {}
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    if internals.spawns_its_ranks(trainer):  # this process only waits for them. The terminal sends them Ctrl-C too
        signal.signal(signal.SIGTERM, lambda number, _: trainer.strategy.launcher.kill(number))
        signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, on_ctrl_c))
    try:
        with _reporting_lightnings_errors():
            trainer.fit(model, data, ckpt_path=job.ckpt_path, **safely)
    except (Stopped, ProcessExitedException) as stop:
        status = stop.code if isinstance(stop, Stopped) else stop.exit_code
        by_signals = [128 + each for each in (*_STOPS, internals.requeue_signal(trainer)) if each]
        if status not in (DIVERGED, *by_signals):
            raise
        _wait_for_the_other_ranks(trainer)
        if status != DIVERGED:
            _report_stop(trainer, int(status), start.folder)
            return None
        if trainer.is_global_zero and not is_in_a_sweep():
            sys.exit(DIVERGED)
        return math.nan  # a sweep over rates expects some runs to diverge, and goes on
    except SystemExit as stop:  # Lightning's own answer to a SIGTERM that came before training has the status 0
        sys.exit(128 + signal.SIGTERM if trainer.received_sigterm else stop.code)
    finally:
        signal.signal(signal.SIGINT, on_ctrl_c)
    _wait_for_the_other_ranks(trainer)
    loss = trainer.callback_metrics.get("val_loss")
    if trainer.is_global_zero:
        _report_end(trainer, loss, start.folder)
        if (received := internals.find_callback(trainer, "StopOnSignal").received) in _STOPS:  # a sweep must not go on
            sys.exit(128 + received)
    return None if loss is None else float(loss)


@contextmanager
def _reporting_lightnings_errors() -> Iterator[None]:
    """Lightning can tell some mistakes only once it has the data, or the checkpoint."""
    try:
        yield
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        package, function = frame.f_globals["__name__"].partition(".")[0], frame.f_code.co_name
        text = printable(" ".join(str(error).split()))
        is_about_the_data = package in ("lightning", "pytorch_lightning") and function == "setup_data"
        if is_a(error, "MisconfigurationException") or is_about_the_data:
            raise ConfigError(text, "trainer") from None
        if frame.f_code is nn.Module.load_state_dict.__code__:
            problem = f"the checkpoint is of another model; give the model keys of its run. {text[:350]}"
            raise ConfigError(problem, "model") from None
        raise


def _wait_for_the_other_ranks(trainer: Any) -> None:
    for child in getattr(trainer.strategy.launcher, "procs", []):
        if hasattr(child, "wait"):
            child.wait()


def _give_optimizer(job: Job, model: Any, pl: ModuleType) -> None:
    if not is_overridden("configure_optimizers", model, pl.LightningModule):
        model.configure_optimizers = partial(_configure_optimizers, model, job.optimizer, job.groups)
        return
    others = {"optimizer_file": job.config["optimizer_file"], "groups": job.groups}
    if unused := given_under("optimizer", job.given) + [key for key, value in others.items() if value]:
        problem = f"has no effect, since {type(model).__name__} has its own configure_optimizers"
        raise ConfigError(f"{problem}; remove one of the two", unused[0])


def _make_trainer(job: Job, start: Start, pl: ModuleType) -> Any:
    folder, metrics = start.folder, MetricsFile(start.folder.metrics)
    arguments = {"default_root_dir": folder.path} | instantiate(job.trainer, "trainer")
    if job.options.cooldown_from_checkpoint:  # it ends the run, wherever the trunk was to end
        arguments |= {key: value for key, value in _WITHOUT_LIMITS.items() if f"trainer.{key}" not in job.given}
    if "logger" not in arguments:
        arguments["logger"] = _make_loggers(job, folder.path, pl)
    elif job.logger != "csv":
        raise ConfigError("has no effect beside trainer.logger or trainer.barebones; keep one of the two", "logger")
    loggers = arguments["logger"] if isinstance(arguments["logger"], list) else [arguments["logger"]]
    into_the_folder = [
        each for each in loggers if is_a(each, "CSVLogger") and Path(each.log_dir).resolve() == folder.path
    ]
    for logger in into_the_folder:  # the user's own too, which would delete the rows so far
        internals.set_writer(logger, metrics)
    saves = arguments.get("enable_checkpointing", True) and not arguments.get("fast_dev_run")
    periods = job.checkpoint_every, job.keep_checkpoints
    saver = KeepLatest(folder, *periods, metrics if into_the_folder else None) if saves else None
    ours = [WriteToFolder(start, metrics), ValidateAtEnd(), StopIfDiverged(folder), StopOnSignal(saver)]
    ours += [RefuseLostRate(job.default_peak, job.to_set_the_rate), CompareSettings(job.resolved())]
    ours += [saver] if saver else []
    arguments["callbacks"] = [_make_schedule_callback(job, start), *arguments.get("callbacks", []), *ours]
    has_bar = any(isinstance(callback, pl.callbacks.ProgressBar) for callback in arguments["callbacks"])
    if arguments.get("enable_progress_bar", True) and not has_bar:
        # The Rich bar, which Lightning picks if it can, shows nothing in a log file until the end.
        arguments["callbacks"].append(pl.callbacks.TQDMProgressBar(refresh_rate=5))
    try:
        return pl.Trainer(**arguments)
    except Exception as error:  # of many types, and all of them about these arguments
        raise ConfigError(printable(" ".join(str(error).split())), "trainer") from None


def _make_schedule_callback(job: Job, start: Start) -> Any:
    make = instantiate({"_target_": job.callback_target, "_partial_": True}, "callback")
    options = field_values(job.options)
    try:
        inspect.signature(make).bind(job.schedule, **options)
    except TypeError as error:
        problem = f"{error}; let its __init__ take **options, and pass them on to ScheduleCallback"
        raise ConfigError(printable(problem), "callback", "_target_") from None
    callback = make(job.schedule, **options)
    if isinstance(callback, ScheduleCallback):
        watched = Path(job.options.control or start.folder.path)
        is_locked = watched.resolve() == start.folder.path.resolve()
        callback._control = Control(str(watched), replays_requests=start.kind is StartKind.RESUME, is_locked=is_locked)
    return callback


def _make_loggers(job: Job, folder: Path, pl: ModuleType) -> list[Any]:
    classes = importlib.import_module(f"{pl.__name__}.loggers")
    loggers = [classes.CSVLogger(folder, name="", version="")]
    if job.logger == "tensorboard":
        loggers.append(classes.TensorBoardLogger(folder, name="tensorboard", version=""))
    elif isinstance(job.logger, dict):
        loggers.append(instantiate(job.logger, "logger"))
    return loggers


def _configure_optimizers(
    module: nn.Module, optimizer: OptimizerConfig | dict[str, Any], groups: Sequence[GroupRule]
) -> Any:
    if isinstance(optimizer, MuonConfig):
        return optimizer.init(module, groups=[*beside_muon(module, module), *groups])
    if isinstance(optimizer, OptimizerConfig):
        return optimizer.init(module, groups=groups)
    make, members = instantiate(optimizer | {"_partial_": True}, "optimizer"), members_of(module)
    torch_groups = make_groups(members, groups, None, module)
    try:
        return with_frozen(make(torch_groups), members)
    except (TypeError, ValueError) as error:
        raise ConfigError(printable(str(error)), "optimizer") from None


def _report_stop(trainer: Any, status: int, folder: RunFolder) -> None:
    """Report a stop by a signal, on rank 0. The other ranks end quietly, since Lightning kills rank 0 if one fails."""
    if not trainer.is_global_zero:
        return
    if status - 128 not in _STOPS:
        print(printable(slurm.requeue()), file=sys.stderr)
    elif folder.newest_checkpoint():
        print(
            printable(f"To go on, run: {shlex.join(['lightning-sched', 'resume', str(folder.path)])}"), file=sys.stderr
        )
    sys.exit(status)


def _report_end(trainer: Any, loss: Any, folder: RunFolder) -> None:
    has_trained = trainer.global_step > 0 and (
        internals.spawns_its_ranks(trainer)  # so its callbacks ran in other processes
        or internals.find_callback(trainer, "WriteToFolder").has_trained
    )
    if trainer.global_step > 0 and not has_trained:
        print(f"\nNo update was made: {_why_no_update(trainer)}.")
        return
    print("\nDone." if loss is None else f"\nDone, with val_loss {float(loss):.4f}.")
    written = {
        "metrics": folder.metrics,
        "checkpoint": folder.checkpoint,
        "config": folder.config,
        "tensorboard": folder.path / "tensorboard",
    }
    for label, path in written.items():
        if path.exists():
            print(f"  {label + ':':12} {printable(str(path))}")


def _why_no_update(trainer: Any) -> str:
    state = internals.find_callback(trainer, "ScheduleCallback")._fits.latest_state().first_optimizer
    cooldown = state and state.plan.cooldown
    if cooldown and cooldown.is_over(position_at(state.step, state.consumed)):
        return "the run has cooled down to 0. To go on, branch from an earlier checkpoint with ckpt_path="
    name = internals.limit_reached(trainer)
    used_up = {"max_time": "time, summed over its resumes", "max_steps": "updates", "max_epochs": "epochs"}
    what, key = (used_up[name], f"trainer.{name}") if name else ("budget", "budget")
    return f"the run has used up its {what}. A larger {key}= gives more"
