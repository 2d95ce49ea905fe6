"""The command's own callbacks: they keep the run's folder, validate at the end, and stop the run in time."""

import atexit
import errno
import hashlib
import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, strided
from torch.nn import Module
from torch.nn.parameter import Parameter, is_lazy

from lightning_sched import integrations
from lightning_sched.callback import internals
from lightning_sched.callback.hooks import EitherCallback, ScheduleCallback
from lightning_sched.callback.internals import Interruption
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.cli.runs.metrics import MetricsFile
from lightning_sched.cli.runs.start import Start
from lightning_sched.cli.show.logs import has_diverged, read_ends
from lightning_sched.config import files
from lightning_sched.config.errors import ConfigError, Messages, printable, with_details
from lightning_sched.config.readers import leaves
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.engine import Engine
from lightning_sched.plan.state import CALLBACK_KEY, as_data

DIVERGED = 3  # an exit status
_FAILURES_AT_THE_END = 5  # a run that ends with so many has met more than a bad batch
_SECONDS_FOR_GLOO = 0.5
_SETTINGS = "lightning_sched.settings"  # in a checkpoint

if TYPE_CHECKING:
    _Checkpoint = lightning.pytorch.callbacks.Checkpoint
else:

    class _Checkpoint(lightning.pytorch.callbacks.Checkpoint, pytorch_lightning.callbacks.Checkpoint):
        """For the Trainers of both packages. Lightning calls these after all other callbacks."""


class ValidateAtEnd(EitherCallback):
    """Validates at `max_steps`. By itself Lightning validates a last time only when it is told to stop."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True


class RefuseLostRate(EitherCallback):
    """The rate that an optimizer was given must not give way to a peak that nobody has typed."""

    def __init__(self, default_peak: float | None, fix: str) -> None:
        self._peak, self._fix = default_peak, fix  # only the first rank knows them

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rates = [each.snapshot.top_rate for each in _controllers(trainer) if each.snapshot.has_the_users_rate]
        lost = [rate for rate in rates if self._peak and not math.isclose(rate, self._peak, rel_tol=1e-6)]
        if rate := trainer.strategy.broadcast(max(lost, default=None)):
            problem = f"the schedule's default peak would replace the optimizer's rate of {rate:g}"
            raise ConfigError(f"{problem}; {self._fix}")


class WriteToFolder(EitherCallback):
    """Starts writing to the run's folder after the first update, when the job has passed every check."""

    def __init__(self, start: Start, metrics: MetricsFile) -> None:
        self._start, self._metrics = start, metrics
        self.has_trained = False

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if not self.has_trained and trainer.lightning_module.automatic_optimization:
            internals.set_logging_step(trainer, trainer.global_step)  # some resumes would skip a number

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.has_trained or internals.is_accumulating(trainer):
            return
        self.has_trained = True
        if trainer.is_global_zero and not internals.is_dev_run(trainer):
            self._start.commit(internals.logging_step(trainer))
            self._metrics.open()


class KeepLatest(_Checkpoint):
    """Keeps the newest checkpoints, which are whole whenever the process is killed, and a cooldown's first one."""

    def __init__(self, folder: RunFolder, every: int, keep: int, metrics: MetricsFile | None) -> None:
        self._folder, self._every, self._keep, self._metrics = folder, every, keep, metrics
        self._step_of_last: int | None = None  # of `last.ckpt`, if that is known
        self._seen = self._saved = 0
        self._promised: Path | None = None  # to `steer`
        self._has_kept_the_start = False  # of the run's cooldown
        self._is_in_a_planned_cooldown = self._last_is_its_start = False  # that is the schedule's own
        # Of the checkpoint that is being saved.
        self._awaits_validation = self._leaves_out_the_cooldown = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen = self._saved = trainer.global_step
        if trainer.ckpt_path and Path(trainer.ckpt_path).resolve() == self._folder.checkpoint:
            self._step_of_last = trainer.global_step
        for engine in _engines(trainer):
            engine.promise_checkpoint = partial(self._promise, trainer)
        reached = _into_the_planned_cooldown(trainer)
        self._is_in_a_planned_cooldown = reached >= 0
        self._last_is_its_start = reached == 0 and self._step_of_last is not None
        self._has_kept_the_start = any(
            each.plan.cooldown and each.position[each.plan.cooldown.clock] > each.plan.cooldown.start
            for each in _controllers(trainer)
        )

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._save_if_a_cooldown_starts(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._save_if_a_cooldown_starts(trainer)
        if not self._is_in_a_planned_cooldown and _into_the_planned_cooldown(trainer) >= 0:
            self._is_in_a_planned_cooldown = True
            self._save_before_the_cooldown(trainer)
        is_due = trainer.global_step // self._every > self._seen // self._every
        if self._promised:
            self._keep_the_promise(trainer, self._promised)
        if not trainer.should_stop and _failures(trainer):  # the weights may be the cause, so keep the earlier ones
            return
        self._seen = trainer.global_step
        # A stop is saved here and not at the end, from where Lightning would skip the rest of the epoch.
        if is_due or trainer.should_stop:
            self.save_after_batch(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def save_after_batch(self, trainer: Trainer) -> None:
        """Write the batch's row of metrics, and then save. Lightning would log the row only after the checkpoint."""
        if self._saved != trainer.global_step and self._metrics and internals.logs_this_batch(trainer):
            metrics = internals.metrics_of_this_batch(trainer)
            if trainer.is_global_zero:
                self._metrics.log_metrics(metrics, internals.logging_step(trainer))
        self._awaits_validation = not trainer.should_stop and internals.validation_is_due_by_count(trainer)
        self._save(trainer)
        self._awaits_validation = False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        Interruption(has_made_its_update=False, awaits_validation=self._awaits_validation).record_in(checkpoint)
        for index, controller in enumerate(_controllers(trainer) if self._leaves_out_the_cooldown else ()):
            saved = checkpoint["callbacks"][CALLBACK_KEY]["optimizers"]
            saved[[i for i, each in enumerate(saved) if each][index]] = as_data(controller.before_cooldown)

    def _promise(self, trainer: Trainer) -> Path:
        self._promised = self._folder.checkpoint_at(trainer.global_step, "saved")
        return self._promised

    def _keep_the_promise(self, trainer: Trainer, path: Path) -> None:
        self._promised = None
        self.save_after_batch(trainer)
        if trainer.is_global_zero and (newest := self._folder.newest_checkpoint()):
            _remove(scratch := path.with_suffix(".partial"))
            (shutil.copytree if newest.is_dir() else shutil.copyfile)(newest, scratch)
            files.sync(scratch)
            self._folder.change([*self._folder.keeping(path), (scratch, path)])

    def _save_if_a_cooldown_starts(self, trainer: Trainer) -> None:
        starts = [each.before_cooldown and each.before_cooldown.step == each.step for each in _controllers(trainer)]
        if any(starts) and not self._has_kept_the_start:
            self._has_kept_the_start = self._leaves_out_the_cooldown = True
            self._save_before_the_cooldown(trainer)
            self._leaves_out_the_cooldown = False

    def _save_before_the_cooldown(self, trainer: Trainer) -> None:
        scratch, kept = self._write(trainer), self._folder.before_cooldown
        if trainer.is_global_zero:
            self._folder.change([*self._folder.keeping(kept), (scratch, kept)])
        trainer.strategy.barrier()

    def _save(self, trainer: Trainer) -> None:
        if self._saved == trainer.global_step:
            return
        self._saved, scratch = trainer.global_step, self._write(trainer)
        is_cooling = any(each.plan.cooldown for each in _controllers(trainer))
        keep = sys.maxsize if _failures(trainer) else self._keep  # the weights may be the cause
        keeps_the_last = (is_cooling and not self._has_kept_the_start) or self._last_is_its_start
        if trainer.is_global_zero:
            try:
                self._replace(scratch, keep, keeps_the_last)
            except PermissionError:  # as on Windows, while another process reads it
                _remove(self._folder.next_checkpoint)
                scratch.replace(self._folder.next_checkpoint)
        self._has_kept_the_start, self._last_is_its_start, self._step_of_last = is_cooling, False, self._saved
        trainer.strategy.barrier()

    def _write(self, trainer: Trainer) -> Path:
        scratch = self._folder.checkpoint.with_suffix(".partial")
        if trainer.is_global_zero:
            _remove(scratch)  # which a kill has left
        trainer.strategy.barrier()
        trainer.save_checkpoint(scratch, weights_only=False)
        if trainer.is_global_zero:
            if not scratch.exists():  # Lightning swallows the error
                raise PermissionError(errno.EACCES, "the checkpoint could not be written there", str(scratch))
            files.sync(scratch)
        return scratch

    def _replace(self, scratch: Path, keep: int, keeps_the_last: bool) -> None:
        """A cooldown from the last checkpoint, or one that began within a batch, has that one as its start."""
        folder, last, previous = self._folder, self._folder.checkpoint, self._folder.previous_checkpoint
        if keeps_the_last and last.exists():
            folder.change([*folder.keeping(folder.before_cooldown), (last, folder.before_cooldown), (scratch, last)])
        elif keep > 1 and self._step_of_last is not None and last.exists():
            _remove(earlier := folder.checkpoint_at(self._step_of_last))
            try:
                earlier.hardlink_to(last)  # so that there is no moment without `last.ckpt`
                scratch.replace(last)
            except OSError:  # it is a folder, or the file system has no links
                _remove(earlier)
                folder.change([(last, earlier), (scratch, last)])
        elif last.is_dir() or (last.exists() and scratch.is_dir()):  # one move cannot replace a sharded checkpoint
            _remove(previous)
            folder.change([(last, previous), (scratch, last)])
        else:
            scratch.replace(last)
        too_old = folder.checkpoints_by_step()[::-1][keep - 1 :]
        if too_old and _has_blown_up(folder):
            too_old.pop()  # the oldest is the one to go back to
        for stale in (previous, folder.next_checkpoint, *too_old):
            _remove(stale)


def _has_blown_up(folder: RunFolder) -> bool:
    """By the training loss, since a validation may be older. Some losses rise by design, so the run goes on."""
    with suppress(ConfigError):  # it logs elsewhere
        return has_diverged(folder, *read_ends(folder, validates=False)[1:])
    return False


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _engines(trainer: Any) -> list[Engine]:
    runs = (each._fits.latest_run() for each in trainer.callbacks if isinstance(each, ScheduleCallback))
    return [run.engine for run in runs if run]


def _controllers(trainer: Trainer) -> list[Controller]:
    return [controller for engine in _engines(trainer) for controller in engine.controllers.values()]


def _into_the_planned_cooldown(trainer: Trainer) -> float:
    """How far the run is past the start of its schedule's own cooldown. Before that, negative."""
    following = [(each.position, each.plan.main) for each in _controllers(trainer) if not each.plan.cooldown]
    return max((position[main.clock] - main.cooldown_start for position, main in following), default=-math.inf)


def _failures(trainer: Trainer) -> int:
    """The latest updates in a row that the guard has skipped as not finite."""
    return max((each.guard_progress.failures for each in _controllers(trainer)), default=0)


class CompareSettings(EitherCallback):
    """Announces the keys of the task and the Trainer that differ from the checkpoint's."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._settings = _task_settings(config)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_SETTINGS] = _sealed(self._settings)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        old, beside = checkpoint.get(_SETTINGS, {}), RunFolder(Path(trainer.ckpt_path or "").parent)
        if not old and beside.holds_a_run:  # before format 3, only the run's folder has them
            with suppress(ConfigError):
                old = _sealed(_task_settings(beside.read_config()))
        new, lines = _sealed(self._settings), []
        for key in [key for key in old | new if old.get(key) != new.get(key)] if old else ():
            before = "" if isinstance(old.get(key), str) else f"{old.get(key)} "
            lines.append(
                printable(f"{key}: {before}-> {'another text' if isinstance(new.get(key), str) else new.get(key)}")
            )
        if lines:
            heading = "These settings differ from those of the checkpoint's run:"
            Messages(is_rank_zero=trainer.is_global_zero).announce(with_details(heading, lines))


def _task_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return dict(leaves({name: config.get(name) for name in ("model", "data", "trainer", "seed")}))


def _sealed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A text may be a secret, and checkpoints are passed around. So only its hash is kept."""
    return {
        key: value if isinstance(value, int | float | None) else hashlib.sha256(ascii(value).encode()).hexdigest()
        for key, value in settings.items()
    }


class Stopped(SystemExit):
    """The run has stopped on all ranks after a whole update. The exit status says why: `DIVERGED`, or a signal."""


def _stop_every_rank(trainer: Trainer, status: int) -> NoReturn:
    if internals.spawns_its_ranks(trainer):  # a gloo thread that frees its tensors during Python's shutdown aborts it
        atexit.register(time.sleep, _SECONDS_FOR_GLOO)
    trainer.strategy.barrier()
    raise Stopped(status)


class StopIfDiverged(EitherCallback):
    """Checks the weights whenever anything saves them, and at the end. In between, the guard sees the gradients."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._exempt: set[str] = set()  # such as a learned mask that starts with -inf

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._exempt = set(_not_finite(pl_module))
        for monitor in (monitor for engine in _engines(trainer) for monitor in engine.monitors.values()):
            monitor.give_up = partial(self._stop, trainer)
        with_nan = [name for name, weights in _numbers_of(pl_module.named_parameters()) if weights.isnan().any()]
        if trainer.ckpt_path and (problem := _weights_problem(with_nan, trainer)):
            fix = "Name an earlier checkpoint with ckpt_path="
            self._stop(trainer, f"{problem}, so there is nothing to go on from. {fix}", marks_the_folder=False)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        problem = _weights_problem([name for name in _not_finite(pl_module) if name not in self._exempt], trainer)
        if problem:
            fix = "Any earlier checkpoint stays; try a lower lr= or a warmup="
            self._stop(trainer, f"{problem}, so it is not saved. {fix}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_save_checkpoint(trainer, pl_module, {})

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A run may end before the guard has lost its patience. It is saved by now, in case the data was at fault."""
        failures, loss = _failures(trainer), float(trainer.callback_metrics.get("val_loss", 0))
        is_lasting = failures >= _FAILURES_AT_THE_END or not math.isfinite(loss)
        if failures and trainer.strategy.reduce_boolean_decision(is_lasting, all=False):
            self._stop(
                trainer, f"the gradient was not finite in its last {failures} updates; try a lower lr= or a warmup="
            )

    def _stop(self, trainer: Trainer, problem: str, marks_the_folder: bool = True) -> None:
        if trainer.is_global_zero:
            print(f"\nerror: the run has diverged: {printable(problem)}", file=sys.stderr)
            if marks_the_folder:
                self._folder.diverged.write_text(f"{printable(problem)}\n", encoding="utf-8")
        _stop_every_rank(trainer, DIVERGED)


def _not_finite(module: Module) -> list[str]:
    """A buffer may well hold infinities, as a mask does."""
    parameters = [name for name, each in _numbers_of(module.named_parameters()) if not each.isfinite().all()]
    return parameters + [name for name, each in _numbers_of(module.named_buffers()) if each.isnan().any()]


def _numbers_of(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """This rank's part of those that training can change. Quantized and frozen weights are left out."""
    for name, tensor in tensors:
        if not is_lazy(tensor) and (tensor.requires_grad or not isinstance(tensor, Parameter)):
            part = integrations.local_part(tensor)
            if type(part) is Tensor and part.element_size() > 1 and part.layout is strided and not part.is_meta:
                yield name, part


def _weights_problem(names: Sequence[str], trainer: Trainer) -> str | None:
    """`names` holds this rank's weights that are not finite. All ranks get a problem, or none."""
    if not trainer.strategy.reduce_boolean_decision(bool(names), all=False):
        return None
    return f"after {trainer.global_step:,} updates, {names[0] if names else 'a weight'} is not finite"


class StopOnSignal(EitherCallback):
    """Lightning's handlers save or stop at any point of a batch. This one lets all ranks finish their update first."""

    def __init__(self, saver: KeepLatest | None) -> None:
        self._saver = saver
        self.received = self._step = 0
        self._is_training, self._pid = False, 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._pid = os.getpid()
        signal.signal(signal.SIGINT, self._note_ctrl_c)  # before the loaders' workers start, which must outlast it
        if number := internals.requeue_signal(trainer):  # Lightning then installs no handler of its own
            signal.signal(number, self._note)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signal.signal(signal.SIGTERM, self._note)  # Lightning puts the earlier one back when the fit ends

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signal.signal(signal.SIGTERM, self._note)
        self._step, self._is_training = trainer.global_step, True

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        def on_any_rank(decision: bool) -> bool:
            return trainer.strategy.reduce_boolean_decision(decision, all=False)

        has_updated, self._step = trainer.global_step != self._step, trainer.global_step
        received = self.received
        if not has_updated or not on_any_rank(received != 0) or on_any_rank(trainer.should_stop):
            return
        others = filter(None, (internals.requeue_signal(trainer), signal.SIGINT))
        number = next((each for each in others if on_any_rank(received == each)), signal.SIGTERM)
        if self._saver:
            self._saver.save_after_batch(trainer)
        if trainer.is_global_zero:
            print(f"\nStopped by {signal.Signals(number).name} after {self._step:,} updates.", file=sys.stderr)
        _stop_every_rank(trainer, 128 + number)

    def _note_ctrl_c(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:
            return
        if self.received == number or not self._is_training:
            raise KeyboardInterrupt
        self.received = number
        os.write(2, b"\nStopping after this update, to save it. Press Ctrl-C again to leave at once.\n")

    def _note(self, number: int, frame: object) -> None:
        self.received = self.received or number
