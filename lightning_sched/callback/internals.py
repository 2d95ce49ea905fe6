"""Every private name of Lightning that the callback relies on."""

import sys
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader


def logging_step(trainer: Trainer) -> int:
    """The x-axis of `self.log`, which is not `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def logs_this_batch(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs or is_dev_run(trainer)


def is_dev_run(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


def epochs_done(trainer: Any) -> int:
    """What `max_epochs` is compared with. After some resumes `current_epoch` is one behind it."""
    return int(trainer.fit_loop.epoch_progress.current.processed)


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop._should_accumulate()


def progress_bar_metrics(trainer: Trainer) -> dict[str, Any]:
    """The public property reads the module's metrics too, which waits for the device."""
    return trainer._logger_connector._progress_bar_metrics


def module_logs(trainer: Trainer, name: str) -> bool:
    return any(result.meta.name == name for result in trainer.fit_loop.epoch_loop._results.values())


def sets_the_rate(finder: Any) -> bool:
    return bool(finder._update_attr)


def has_default_epoch_limit(trainer: Trainer) -> bool:
    """Whether `max_epochs` is the very 1000 that Lightning fills in. Only its identity shows that."""
    fill_in = sys.modules[type(trainer.fit_loop).__module__.replace("fit_loop", "utilities")]._parse_loop_limits
    return trainer.max_epochs == 1000 and any(trainer.max_epochs is c for c in fill_in.__code__.co_consts)


def _validation_is_due(trainer: Trainer) -> bool:
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)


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
    return None if is_at_end and _validation_is_due(trainer) else done


def _restores_a_used_up_loader(trainer: Any) -> bool:
    return any(
        isinstance(loader, DataLoader)
        and hasattr(loader, "load_state_dict")
        and sized_len(loader) == trainer.num_training_batches
        for loader in trainer.fit_loop._combined_loader.flattened
    )


def keep_validation_due(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Make a checkpoint from between a batch and the end of its validation resume with that validation.

    Lightning would skip it, or run only a part. It runs it whole if the loops say that it had just begun.
    """
    if not _validation_is_due(trainer):
        return
    loops = checkpoint["loops"]["fit_loop"]
    for counts in (loops["epoch_loop.batch_progress"][scope] for scope in ("total", "current")):
        counts["completed"] = counts["processed"]
    validation = loops["epoch_loop.val_loop.batch_progress"]
    done = validation["total"]["completed"]
    validation["total"] = {"ready": done + 1, "started": done + 1, "processed": done, "completed": done}
    validation["current"] = dict.fromkeys(validation["current"], 0)
    validation["is_last_batch"] = False


def mend_resumed_loops(trainer: Trainer) -> None:
    """At `on_train_start`: straighten counters that would mislead the next resume, and so change the run's length."""
    fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    loop.val_loop.batch_progress.total.reset_on_restart()
    if fit_loop.restarted_mid_epoch and loop.restarted_on_train_batch_end and loop.batch_progress.is_last_batch:
        # Lightning has moved on to the next epoch, but would neither count its start nor call its hooks.
        fit_loop.reset_restart_stage()
