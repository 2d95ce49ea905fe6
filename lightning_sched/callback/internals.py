"""Every private name of Lightning that the callback relies on, each with a fallback in case it is removed."""

import math
import sys
import warnings
from functools import cache
from types import SimpleNamespace
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.core.saving import save_hparams_to_yaml
from torch.utils.data import DataLoader, IterableDataset

from lightning_sched.callback.fallback import or_else
from lightning_sched.engine.plateau import EpochValue


def is_a(value: object, class_name: str) -> bool:
    """`isinstance` by class name, because `lightning.pytorch` and `pytorch_lightning` each have their own classes."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def find_callback(trainer: Any, class_name: str) -> Any:
    return next((callback for callback in trainer.callbacks if is_a(callback, class_name)), None)


@or_else(lambda trainer: max(trainer.global_step - 1, 0))
def logging_step(trainer: Trainer) -> int:
    """The x-axis of `self.log`, which is not `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


@or_else(lambda trainer: trainer.global_step % max(trainer.log_every_n_steps, 1) == 0)
def logs_this_batch(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs or is_dev_run(trainer)


def is_dev_run(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


@or_else(lambda trainer: trainer.current_epoch)
def epochs_done(trainer: Any) -> int:
    """The count that Lightning compares with `max_epochs`. After some resumes `current_epoch` is one lower."""
    return int(trainer.fit_loop.epoch_progress.current.processed)


@or_else(True)
def has_begun_an_epoch(trainer: Any) -> bool:
    """Whether an epoch has begun since the Trainer was made, or since its count of epochs was reset."""
    return bool(trainer.fit_loop.epoch_progress.current.ready or epochs_done(trainer))


@or_else(False)
def is_between_epochs(trainer: Any) -> bool:
    """Whether Lightning has put away the last epoch's metrics, which it does after all hooks of that epoch."""
    return all(result.has_reset for result in trainer.fit_loop.epoch_loop._results.values())


def reloads_its_data(trainer: Any) -> bool:
    return bool(trainer.reload_dataloaders_every_n_epochs)


@or_else(False)
def trains_on_a_stream(trainer: Any) -> bool:
    """Whether the training data is an `IterableDataset`, whose `__len__` may be wrong."""
    loaders = trainer.fit_loop._combined_loader.flattened
    return any(isinstance(getattr(loader, "dataset", loader), IterableDataset) for loader in loaders)


@or_else(lambda trainer: trainer.is_last_batch)
def is_last_batch(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


@or_else(
    lambda trainer: not trainer.is_last_batch and (trainer.fit_loop.batch_idx + 1) % trainer.accumulate_grad_batches > 0
)
def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop._should_accumulate()


@or_else(lambda trainer: {})
def progress_bar_metrics(trainer: Trainer) -> dict[str, Any]:
    """The progress bar's dict. The public property also reads the module's metrics, which waits for the device."""
    return trainer._logger_connector._progress_bar_metrics


@or_else(False)
def training_logs(trainer: Trainer, name: str) -> bool:
    """Whether `self.log` has been called with this name in the training loop."""
    return bool(_results_named(trainer.fit_loop.epoch_loop._results, name))


@or_else(False)
def validation_logs(trainer: Trainer, name: str) -> bool:
    return bool(_results_named(trainer.fit_loop.epoch_loop.val_loop._results, name))


@or_else(None)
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


@or_else(True)
def sets_the_rate(finder: Any) -> bool:
    return bool(finder._update_attr)


@or_else(False)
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


@or_else(False)
def validation_is_due(trainer: Trainer) -> bool:
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)


@or_else(False)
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


@or_else(False)
def epoch_should_validate(trainer: Trainer) -> bool:
    """Whether the Trainer's arguments ask for a validation at a certain batch of this epoch."""
    is_by_batches = trainer.check_val_every_n_epoch is not None and trainer.val_check_batch is not None
    return is_by_batches and trainer.fit_loop.epoch_loop._should_check_val_epoch()


@or_else(0)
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
        for loader in trainer.fit_loop._combined_loader.flattened
    )


@or_else(False)
def fetches_its_own_batches(trainer: Trainer) -> bool:
    return is_a(trainer.fit_loop._data_fetcher, "_DataLoaderIterDataFetcher")


@or_else(lambda timer: timer.time_elapsed() + timer.time_remaining())
def duration_of(timer: Any) -> float:
    return float(timer._duration)


@or_else(None)
def set_timer(timer: Any, seconds: float) -> None:
    """Set the timer's elapsed time, before its `on_train_start`.

    Otherwise it would keep the end time of an earlier fit, and stand still.
    """
    timer._offset = seconds
    timer._start_time["train"] = timer._end_time["train"] = None


@or_else(None)
def requeue_signal(trainer: Any) -> int | None:
    """The signal on which Slurm's job is requeued, or `None`."""
    environment = trainer._accelerator_connector.cluster_environment
    return environment.requeue_signal if getattr(environment, "auto_requeue", False) else None


@or_else(lambda trainer: {})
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


@or_else(None)
def set_logging_step(trainer: Trainer, step: int) -> None:
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def spawns_its_ranks(trainer: Trainer) -> bool:
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")
