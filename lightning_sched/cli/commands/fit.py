"""Builds a job's model, data and Trainer, and runs them."""

import importlib
import inspect
import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import lightning.pytorch
import pytorch_lightning
from lightning_utilities.core.overrides import is_overridden
from torch.multiprocessing.spawn import ProcessExitedException

from lightning_sched.callback import internals
from lightning_sched.callback.hooks import ScheduleCallback
from lightning_sched.cli.commands.endings import report_end, report_stop
from lightning_sched.cli.commands.optimizers import configure_optimizers
from lightning_sched.cli.commands.run_callbacks import KeepLatest, TakeUpFolder, ValidateAtEnd
from lightning_sched.cli.commands.signals import StopOnSignal, Stopped
from lightning_sched.cli.hydra_glue.targets import instantiate
from lightning_sched.cli.job.job import Job
from lightning_sched.cli.job.selection import given_under
from lightning_sched.cli.job.settings import BUILT_IN_DATA
from lightning_sched.cli.runs.checkpoints import read_checkpoint
from lightning_sched.cli.runs.metrics import MetricsFile
from lightning_sched.cli.runs.start import Kind, Start
from lightning_sched.config.base import field_values
from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import printable
from lightning_sched.engine.watch import Control

_NEWER_OPTIONS = ("budget", "values", "control")


def fit(job: Job, start: Start) -> float | None:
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
    # DeepSpeed's checkpoints hold its own classes, and it loads them by itself.
    if job.ckpt_path and "://" not in job.ckpt_path and not internals.is_a(trainer.strategy, "DeepSpeedStrategy"):
        read_checkpoint(job.ckpt_path)
    takes_weights_only = "weights_only" in inspect.signature(trainer.fit).parameters  # from Lightning 2.6 on
    safely = {"weights_only": True} if takes_weights_only else {}
    if internals.spawns_its_ranks(trainer):  # this process only waits for them
        signal.signal(signal.SIGTERM, lambda number, _: trainer.strategy.launcher.kill(number))
    try:
        with _reporting_lightnings_errors():
            trainer.fit(model, data, ckpt_path=job.ckpt_path, **safely)
    except (Stopped, ProcessExitedException) as stop:
        status = stop.code if isinstance(stop, Stopped) else stop.exit_code
        if status not in (128 + signal.SIGTERM, 128 + (internals.requeue_signal(trainer) or signal.SIGTERM)):
            raise
        _wait_for_the_other_ranks(trainer)
        report_stop(trainer, int(status), start.folder)
        return None
    except SystemExit as stop:  # Lightning's own answer to a SIGTERM that came before training has the status 0
        sys.exit(128 + signal.SIGTERM if trainer.received_sigterm else stop.code)
    _wait_for_the_other_ranks(trainer)
    loss = trainer.callback_metrics.get("val_loss")
    if trainer.is_global_zero:
        report_end(trainer, loss, start.folder)
        if internals.find_callback(trainer, "StopOnSignal").received == signal.SIGTERM:  # a sweep must not go on
            sys.exit(128 + signal.SIGTERM)
    return None if loss is None else float(loss)


@contextmanager
def _reporting_lightnings_errors() -> Iterator[None]:
    """Lightning can tell some mistakes only once it has the data, or the checkpoint."""
    try:
        yield
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines()]
        if type(error).__name__ == "MisconfigurationException" or "`val_check_interval`" in str(error):
            raise ConfigError(printable(" ".join(lines)), "trainer") from None
        if len(lines) > 1 and lines[0].startswith("Error(s) in loading state_dict"):
            problem = f"the checkpoint is of another model; give the model keys of its run. {lines[1][:300]}"
            raise ConfigError(printable(problem), "model") from None
        raise


def _wait_for_the_other_ranks(trainer: Any) -> None:
    for child in getattr(trainer.strategy.launcher, "procs", []):
        if hasattr(child, "wait"):
            child.wait()


def _give_optimizer(job: Job, model: Any, pl: ModuleType) -> None:
    if not is_overridden("configure_optimizers", model, pl.LightningModule):
        model.configure_optimizers = partial(configure_optimizers, model, job.optimizer, job.groups)
        return
    others = {"optimizer_file": job.config["optimizer_file"], "groups": job.groups}
    if unused := given_under("optimizer", job.given) + [key for key, value in others.items() if value]:
        problem = f"has no effect, since {type(model).__name__} has its own configure_optimizers"
        raise ConfigError(f"{problem}; remove one of the two", unused[0])


def _make_trainer(job: Job, start: Start, pl: ModuleType) -> Any:
    folder, metrics = start.folder, MetricsFile(start.folder.metrics)
    arguments = {"default_root_dir": folder.path} | instantiate(job.trainer, "trainer")
    if "logger" not in arguments:
        arguments["logger"] = _make_loggers(job, folder.path, pl)
    elif job.logger != "csv":
        raise ConfigError("has no effect beside trainer.logger or trainer.barebones; keep one of the two", "logger")
    loggers = arguments["logger"] if isinstance(arguments["logger"], list) else [arguments["logger"]]
    into_the_folder = [
        each for each in loggers if internals.is_a(each, "CSVLogger") and Path(each.log_dir).resolve() == folder.path
    ]
    for logger in into_the_folder:  # the user's own too, which would delete the rows so far
        internals.set_writer(logger, metrics)
    saves = arguments.get("enable_checkpointing", True) and not arguments.get("fast_dev_run")
    saver = KeepLatest(folder, job.checkpoint_every, metrics if into_the_folder else None) if saves else None
    ours = [TakeUpFolder(start, metrics), ValidateAtEnd(), StopOnSignal(saver), *filter(None, [saver])]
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
    # A subclass that was written for the first release may not take the newer options.
    options = {key: value for key, value in field_values(job.options).items() if value or key not in _NEWER_OPTIONS}
    callback = make(job.schedule, **options)
    if isinstance(callback, ScheduleCallback):
        watched = Path(job.options.control or start.folder.path)
        is_locked = watched.resolve() == start.folder.path.resolve()
        callback._control = Control(str(watched), goes_on=start.kind is Kind.GOES_ON, is_locked=is_locked)
    return callback


def _make_loggers(job: Job, folder: Path, pl: ModuleType) -> list[Any]:
    classes = importlib.import_module(f"{pl.__name__}.loggers")
    loggers = [classes.CSVLogger(folder, name="", version="")]
    if job.logger == "tensorboard":
        loggers.append(classes.TensorBoardLogger(folder, name="tensorboard", version=""))
    elif isinstance(job.logger, dict):
        loggers.append(instantiate(job.logger, "logger"))
    return loggers
