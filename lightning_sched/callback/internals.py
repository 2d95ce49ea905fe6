"""Every private name of Lightning that we read, and the repairs of its loops. `probe` checks that they all exist.

Each repair says what Lightning 2.6 does without it.
"""

import math
import os
import subprocess
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.core.saving import save_hparams_to_yaml
from torch.utils.data import DataLoader, IterableDataset

from lightning_sched.config.errors import ConfigError
from lightning_sched.integrations import is_a
from lightning_sched.plan.plateau import EpochValue

_COUNTS = ("ready", "started", "processed", "completed")
_NEWEST_TESTED = "2.6"
_PRIVATE_NAMES = {
    "_accelerator_connector": "cluster_environment",
    "_logger_connector": "should_update_logs _progress_bar_metrics metrics",
    "fit_loop": "_combined_loader _data_fetcher _should_accumulate restarted_mid_epoch reset_restart_stage",
    "fit_loop.epoch_progress.current": "ready processed",
    "fit_loop.epoch_loop": "_batches_that_stepped _num_ready_batches_reached _results _should_check_val_fx "
    "_should_check_val_epoch restarting restarted_on_train_batch_end",
    "fit_loop.epoch_loop.batch_progress": "is_last_batch total",
    "fit_loop.epoch_loop.batch_progress.current": " ".join(_COUNTS),
    "fit_loop.epoch_loop.val_loop": "_results restarted_mid_evaluation",
    "fit_loop.epoch_loop.val_loop.batch_progress.total": "reset_on_restart",
}
_OF_A_METRIC = "has_reset is_tensor value cumulated_batch_size _forward_cache _computed"
_OF_ITS_META = "name on_epoch is_mean_reduction forked_name"
_OF_CLASSES = {
    "Timer": "_duration _offset _start_time _end_time",
    "LearningRateFinder": "_update_attr",
    "_SubprocessScriptLauncher": "_call_children_scripts procs num_processes num_nodes cluster_environment",
}


def probe(trainer: Any) -> None:
    """Refuse a Lightning that lacks a name which we use. A guess in its place could give wrong rates."""
    try:
        results = type(trainer.fit_loop.epoch_loop._results)(training=True)
        results.log("training_step", "probe", torch.zeros(()), batch_size=1)
        (metric,) = results.values()
        owners = [(attrgetter(path)(trainer), names) for path, names in _PRIVATE_NAMES.items()]
        owners += [(sys.modules[type(trainer.fit_loop).__module__]._DataFetcher(), "length")]
        owners += [(metric, _OF_A_METRIC), (metric.meta, _OF_ITS_META)]
        parts = [*trainer.callbacks, trainer.strategy.launcher]
        owners += [(each, names) for each in parts for kind, names in _OF_CLASSES.items() if is_a(each, kind)]
        for owner, names in owners:
            if missing := set(names.split()).difference(dir(owner)):
                raise AttributeError(f"{type(owner).__name__}.{min(missing)}")
        _default_epoch_limit(type(trainer.fit_loop).__module__)
    except (AttributeError, KeyError, TypeError) as error:
        raise ConfigError(
            f"Lightning {lightning.__version__} lacks something that lightning_sched relies on ({error}). Upgrade "
            f'lightning_sched, or go back to the newest that it was tested with: "lightning=={_NEWEST_TESTED}.*"'
        ) from None


def find_timer(trainer: Any) -> Any:
    """The `Timer` that `max_time` has added, if there is one."""
    return next((each for each in trainer.callbacks if is_a(each, "Timer") and each.time_remaining() is not None), None)


def is_out_of_time(trainer: Trainer) -> bool:
    timer = find_timer(trainer)
    return timer is not None and timer.time_remaining() <= 0


def limit_reached(trainer: Trainer) -> str | None:
    limits = {
        "max_time": is_out_of_time(trainer),
        "max_steps": 0 <= trainer.max_steps <= trainer.global_step,
        "max_epochs": 0 <= (trainer.max_epochs or 0) <= epochs_done(trainer) and not trainer.should_stop,
    }
    return next((name for name, is_reached in limits.items() if is_reached), None)


def find_callback(trainer: Any, class_name: str) -> Any:
    return next((callback for callback in trainer.callbacks if is_a(callback, class_name)), None)


def finetuning_callbacks(trainer: Any) -> list[Any]:
    """Those that leave a group alone once they have added it."""
    return [each for each in trainer.callbacks if is_a(each, "BaseFinetuning") and not is_a(each, "BackboneFinetuning")]


def logging_step(trainer: Trainer) -> int:
    """The x-axis of `self.log`, which is not `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def logs_this_batch(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs or is_dev_run(trainer)


def is_dev_run(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


def epochs_done(trainer: Any) -> int:
    """The count that Lightning compares with `max_epochs`. After some resumes `current_epoch` is one lower."""
    return int(trainer.fit_loop.epoch_progress.current.processed)


def has_begun_an_epoch(trainer: Any) -> bool:
    """Whether an epoch has begun since the Trainer was made, or since its count of epochs was reset."""
    return bool(trainer.fit_loop.epoch_progress.current.ready or epochs_done(trainer))


def is_between_epochs(trainer: Any) -> bool:
    """Whether Lightning has put away the last epoch's metrics, which it does after all hooks of that epoch."""
    return all(result.has_reset for result in trainer.fit_loop.epoch_loop._results.values())


def training_loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def trains_on_a_stream(trainer: Any) -> bool:
    """Whether the training data is an `IterableDataset`, whose `__len__` may be wrong."""
    return any(isinstance(getattr(each, "dataset", each), IterableDataset) for each in training_loaders(trainer))


def epochs_may_vary(trainer: Any) -> bool:
    """Only torch's own samplers are known to give every epoch the batches that the first one has."""
    samplers = [
        getattr(each, name, None) for each in training_loaders(trainer) for name in ("sampler", "batch_sampler")
    ]
    has_another = any(not type(each).__module__.startswith("torch.") for each in samplers if each is not None)
    return has_another or trainer.reload_dataloaders_every_n_epochs > 0


def starts_its_stream_over(trainer: Any, has_gone_past_its_end: bool) -> bool:
    """Whether a resumed epoch gets all of a stream's batches once more, while Lightning goes on counting them.

    A dataset or a data module that loads a state is trusted to keep its place, until the epoch shows otherwise.
    """
    loaders = training_loaders(trainer)
    is_a_stream = trains_on_a_stream(trainer) or trainer.num_training_batches == math.inf
    if not is_a_stream or all(hasattr(each, "load_state_dict") for each in loaders):
        return False
    holders: list[Any] = [trainer.datamodule, *(getattr(each, "dataset", None) for each in loaders)]
    loads = {each.load_state_dict.__qualname__ for each in holders if hasattr(each, "load_state_dict")}
    return has_gone_past_its_end or loads <= {"LightningDataModule.load_state_dict"}


def batches_of_this_epoch(trainer: Any) -> int | None:
    """Lightning counts the batches once. A sampler may have fewer in a later epoch, and then that epoch ends sooner."""
    length: int | None = trainer.fit_loop._data_fetcher.length
    return length if length and length < trainer.num_training_batches and not trains_on_a_stream(trainer) else None


def is_last_batch(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop._should_accumulate()


def progress_bar_metrics(trainer: Trainer) -> dict[str, Any]:
    """The progress bar's dict. The public property also reads the module's metrics, which waits for the device."""
    return trainer._logger_connector._progress_bar_metrics


def training_logs(trainer: Trainer, name: str) -> bool:
    """Whether `self.log` has been called with this name in the training loop."""
    return bool(_results_named(trainer.fit_loop.epoch_loop._results, name))


def validation_logs(trainer: Trainer, name: str) -> bool:
    return bool(_results_named(trainer.fit_loop.epoch_loop.val_loop._results, name))


def training_value(trainer: Trainer, name: str) -> EpochValue | None:
    """This rank's value of a metric that has been logged in this epoch. Nothing is computed or synchronised."""
    results = [each for each in _results_named(trainer.fit_loop.epoch_loop._results, name) if not each.has_reset]
    if not results:
        return None
    result, meta = results[-1], results[-1].meta
    if not meta.on_epoch or name == f"{meta.name}_step":
        return EpochValue(None if result._forward_cache is None else float(result._forward_cache))
    if result.is_tensor and meta.is_mean_reduction:
        return EpochValue(float(result.value / result.cumulated_batch_size), float(result.cumulated_batch_size))
    return EpochValue(None if result._computed is None else float(result._computed))


def _results_named(results: Any, name: str) -> list[Any]:
    name = name.partition("/dataloader_idx_")[0]
    return [each for each in results.values() if name in (each.meta.name, *map(each.meta.forked_name, (True, False)))]


def sets_the_rate(finder: Any) -> bool:
    return bool(finder._update_attr)


def has_default_epoch_limit(trainer: Trainer) -> bool:
    """Whether `max_epochs` is the 1000 that Lightning fills in, before any hook, when no limit is given.

    It keeps no record of that. So we ask it for its default, and see if the Trainer holds that very object.
    """
    return trainer.max_epochs == 1000 and trainer.max_epochs is _default_epoch_limit(type(trainer.fit_loop).__module__)


@cache
def _default_epoch_limit(fit_loop_module: str) -> object:
    fill_in = sys.modules[fit_loop_module.replace("fit_loop", "utilities")]._parse_loop_limits
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return fill_in(None, -1, None, None, SimpleNamespace(callbacks=[]))[1]


def validation_is_due(trainer: Trainer) -> bool:
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)


def resumes_in_validation(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop.val_loop.restarted_mid_evaluation


def validation_is_due_by_count(trainer: Trainer) -> bool:
    """Whether a validation is due by the count of batches.

    An interval in time is left out, since ranks disagree on it.
    """
    return trainer.val_check_batch is not None and validation_is_due(trainer)


def validation_interval(trainer: Trainer) -> float:
    """The batches between two validations, or 0 if the interval is a time."""
    return (trainer.val_check_batch or 0) if trainer.enable_validation else math.inf


def epoch_should_validate(trainer: Trainer) -> bool:
    """Whether the Trainer's arguments ask for a validation at a certain batch of this epoch."""
    is_by_batches = trainer.check_val_every_n_epoch is not None and trainer.val_check_batch is not None
    return is_by_batches and trainer.fit_loop.epoch_loop._should_check_val_epoch()


def first_batch(trainer: Trainer) -> int | None:
    """At `on_train_start`: the index at which Lightning enters its first epoch, or `None` if it runs no batch.

    A resume from an epoch's end can go through that epoch once more, with no batch or with a stray one.
    """
    loop, batches = trainer.fit_loop.epoch_loop, trainer.num_training_batches
    done = loop.batch_progress.current.completed
    if not loop.restarting:
        return 0
    done += loop.restarted_on_train_batch_end
    if done == batches and _restores_a_used_up_loader(trainer):
        return None
    if loop.restarted_on_train_batch_end:
        return done if done < batches else 0
    is_at_end = done == batches or loop.batch_progress.is_last_batch
    return None if is_at_end and validation_is_due(trainer) else done


def _restores_a_used_up_loader(trainer: Any) -> bool:
    return any(
        isinstance(loader, DataLoader)
        and hasattr(loader, "load_state_dict")
        and sized_len(loader) == trainer.num_training_batches
        for loader in training_loaders(trainer)
    )


def fetches_its_own_batches(trainer: Trainer) -> bool:
    return is_a(trainer.fit_loop._data_fetcher, "_DataLoaderIterDataFetcher")


def duration_of(timer: Any) -> float:
    return float(timer._duration)


def set_timer(timer: Any, seconds: float) -> None:
    """Set the timer's elapsed time, before its `on_train_start`.

    Otherwise it would keep the end time of an earlier fit, and stand still.
    """
    timer._offset = seconds
    timer._start_time["train"] = timer._end_time["train"] = None


def requeue_signal(trainer: Any) -> int | None:
    """The signal on which Slurm's job is requeued, or `None`."""
    environment = trainer._accelerator_connector.cluster_environment
    return environment.requeue_signal if getattr(environment, "auto_requeue", False) else None


def metrics_of_this_batch(trainer: Trainer) -> dict[str, Any]:
    """What Lightning will log after `on_train_batch_end`."""
    return {"epoch": trainer.current_epoch, **trainer._logger_connector.metrics["log"]}


def set_writer(csv_logger: Any, writer: object) -> None:
    csv_logger._experiment = writer


def initial_hparams(module: Any) -> Any:
    """The hyperparameters that Lightning logs. Checkpoints hold `hparams` instead."""
    return getattr(module, "_hparams_initial", None)


def set_initial_hparams(module: Any, hparams: Any) -> None:
    module._hparams_initial = hparams


def add_to_hparams_file(tensorboard_logger: Any, more: dict[str, str]) -> None:
    """Rewrite `hparams.yaml` with more entries. TensorBoard's logger writes that file only once."""
    path = f"{tensorboard_logger.log_dir}/hparams.yaml"
    if type(tensorboard_logger.hparams) is dict and get_filesystem(path).isfile(path):
        tensorboard_logger.hparams.update(more)
        save_hparams_to_yaml(path, tensorboard_logger.hparams)


def set_logging_step(trainer: Trainer, step: int) -> None:
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def spawns_its_ranks(trainer: Trainer) -> bool:
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")


def start_ranks_with(trainer: Any, command: Sequence[str]) -> None:
    """Let Lightning start this machine's other ranks with `command`. By itself it would repeat our command line."""
    launcher = trainer.strategy.launcher

    def start() -> None:
        cluster = launcher.cluster_environment
        os.environ.update(
            MASTER_ADDR=cluster.main_address,
            MASTER_PORT=str(cluster.main_port),
            NODE_RANK=str(cluster.node_rank()),
            LOCAL_RANK=str(cluster.local_rank()),
            WORLD_SIZE=str(launcher.num_processes * launcher.num_nodes),
        )
        shared = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        ranks = range(1, launcher.num_processes)
        launcher.procs = [subprocess.Popen(command, env=shared | {"LOCAL_RANK": str(rank)}) for rank in ranks]

    if is_a(launcher, "_SubprocessScriptLauncher"):
        probe(trainer)
        launcher._call_children_scripts = start


@dataclass(frozen=True)
class Interruption:
    """Where in a batch a checkpoint was saved, as far as Lightning's own loop state does not show it."""

    has_made_its_update: bool  # the batch that is under way
    awaits_validation: bool  # which is due, and which a plateau has yet to count

    def record_in(self, checkpoint: dict[str, Any]) -> None:
        if self.has_made_its_update:
            _finish_batch(checkpoint)
        if self.awaits_validation:
            _keep_validation_due(checkpoint)


def _finish_batch(checkpoint: dict[str, Any]) -> None:
    """Lightning repeats a batch that was under way, even if its update had been made."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    if progress["current"]["processed"] < progress["current"]["started"]:
        for scope in ("total", "current"):
            progress[scope]["processed"] += 1


def forget_unfinished_batch(checkpoint: dict[str, Any]) -> None:
    """Lightning repeats a batch that was under way, but counts it twice in all and may take the epoch for finished.

    That moves validations by a batch, and misreads every later checkpoint of the run.
    """
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    if progress is None or progress["current"]["processed"] > progress["current"]["started"]:  # a skipped batch
        return
    total, current = progress["total"], progress["current"]
    before_this_epoch = total["ready"] - current["ready"]
    if current["processed"] < current["ready"]:
        current.update(dict.fromkeys(_COUNTS, current["completed"]))
        progress["is_last_batch"] = False
    total.update({name: before_this_epoch + current[name] for name in _COUNTS})


def _keep_validation_due(checkpoint: dict[str, Any]) -> None:
    """From a checkpoint between a batch and the end of its validation, Lightning skips all or part of that validation.

    A plateau would miss it. Lightning runs it whole if the saved loops say that it had just begun.
    """
    loops = checkpoint["loops"]["fit_loop"]
    for counts in (loops["epoch_loop.batch_progress"][scope] for scope in ("total", "current")):
        counts["completed"] = counts["processed"]
    validation = loops["epoch_loop.val_loop.batch_progress"]
    done = validation["total"]["completed"]
    validation["total"] = {"ready": done + 1, "started": done + 1, "processed": done, "completed": done}
    validation["current"] = dict.fromkeys(validation["current"], 0)
    validation["is_last_batch"] = False


def reset_validation_count(trainer: Trainer) -> None:
    """Lightning keeps an unfinished validation's count, and would resume later checkpoints in mid-validation."""
    trainer.fit_loop.epoch_loop.val_loop.batch_progress.total.reset_on_restart()


def start_next_epoch(trainer: Trainer) -> None:
    """From a checkpoint of an epoch's last batch, Lightning enters the next epoch without counting it or calling hooks.

    A job that is requeued twice would repeat an epoch.
    """
    fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    if fit_loop.restarted_mid_epoch and loop.restarted_on_train_batch_end and loop.batch_progress.is_last_batch:
        fit_loop.reset_restart_stage()


def restore_accumulation(trainer: Trainer) -> None:
    """In mid-epoch, Lightning skips the hook in which `GradientAccumulationScheduler` sets the accumulation."""
    if scheduler := find_callback(trainer, "GradientAccumulationScheduler"):
        trainer.accumulate_grad_batches = scheduler.get_accumulate_grad_batches(trainer.current_epoch)
