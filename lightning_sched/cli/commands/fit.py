"""Builds a job's model, data and Trainer, and runs them."""

import importlib
import warnings
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import lightning.pytorch
import pytorch_lightning
from lightning_utilities.core.overrides import is_overridden

from lightning_sched.cli.commands.checkpoints import read_checkpoint
from lightning_sched.cli.commands.optimizers import configure_optimizers
from lightning_sched.cli.commands.run_callbacks import KeepLatest, ValidateAtEnd
from lightning_sched.cli.hydra_glue.targets import instantiate
from lightning_sched.cli.job.job import Job
from lightning_sched.cli.job.selection import given_under
from lightning_sched.cli.job.settings import BUILT_IN_DATA
from lightning_sched.config.base import field_values
from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import printable

_NEWER_OPTIONS = ("budget", "values")


def fit(job: Job, folder: Path) -> float | None:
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
    if job.ckpt_path and "://" not in job.ckpt_path:
        read_checkpoint(job.ckpt_path)

    checkpoint = folder / "last.ckpt"
    trainer = _make_trainer(job, folder, checkpoint, pl)
    try:
        trainer.fit(model, data, ckpt_path=job.ckpt_path, weights_only=True)
    except Exception as error:
        # Lightning can tell some mistakes only once it has the data.
        if type(error).__name__ == "MisconfigurationException" or "`val_check_interval`" in str(error):
            raise ConfigError(printable(" ".join(str(error).split())), "trainer") from None
        raise
    for child in getattr(trainer.strategy.launcher, "procs", []):
        if hasattr(child, "wait"):
            child.wait()

    loss = trainer.callback_metrics.get("val_loss")
    if trainer.is_global_zero:
        print("\nDone." if loss is None else f"\nDone, with val_loss {float(loss):.4f}.")
        written = {
            "metrics": "metrics.csv",
            "checkpoint": checkpoint.name,
            "config": "config.yaml",
            "tensorboard": "tensorboard",
        }
        for label, name in written.items():
            if (folder / name).exists():
                print(f"  {label + ':':12} {printable(str(folder / name))}")
    return None if loss is None else float(loss)


def _give_optimizer(job: Job, model: Any, pl: ModuleType) -> None:
    if not is_overridden("configure_optimizers", model, pl.LightningModule):
        model.configure_optimizers = partial(configure_optimizers, model, job.optimizer, job.groups)
        return
    others = {"optimizer_file": job.config["optimizer_file"], "groups": job.groups}
    if unused := given_under("optimizer", job.given) + [key for key, value in others.items() if value]:
        problem = f"has no effect, since {type(model).__name__} has its own configure_optimizers"
        raise ConfigError(f"{problem}; remove one of the two", unused[0])


def _make_trainer(job: Job, folder: Path, checkpoint: Path, pl: ModuleType) -> Any:
    arguments = {"default_root_dir": folder} | instantiate(job.trainer, "trainer")
    if "logger" not in arguments:
        arguments["logger"] = _make_loggers(job, folder, pl)
    elif job.logger != "csv":
        raise ConfigError("has no effect beside trainer.logger or trainer.barebones; keep one of the two", "logger")
    schedule = instantiate({"_target_": job.callback_target, "_partial_": True}, "callback")
    # A subclass that was written for the first release may not take these two.
    options = {key: value for key, value in field_values(job.options).items() if value or key not in _NEWER_OPTIONS}
    callback = schedule(job.schedule, **options)
    arguments["callbacks"] = [callback, *arguments.get("callbacks", []), ValidateAtEnd()]
    if arguments.get("enable_checkpointing", True) and not arguments.get("fast_dev_run"):
        arguments["callbacks"].append(KeepLatest(checkpoint, job.checkpoint_every))
    has_bar = any(isinstance(callback, pl.callbacks.ProgressBar) for callback in arguments["callbacks"])
    if arguments.get("enable_progress_bar", True) and not has_bar:
        # The Rich bar, which Lightning picks if it can, shows nothing in a log file until the end.
        arguments["callbacks"].append(pl.callbacks.TQDMProgressBar(refresh_rate=5))
    try:
        return pl.Trainer(**arguments)
    except Exception as error:  # of many types, and all of them about these arguments
        raise ConfigError(printable(" ".join(str(error).split())), "trainer") from None


def _make_loggers(job: Job, folder: Path, pl: ModuleType) -> list[Any]:
    classes = importlib.import_module(f"{pl.__name__}.loggers")
    loggers = [classes.CSVLogger(folder, name="", version="")]
    if job.logger == "tensorboard":
        loggers.append(classes.TensorBoardLogger(folder, name="tensorboard", version=""))
    elif isinstance(job.logger, dict):
        loggers.append(instantiate(job.logger, "logger"))
    return loggers
