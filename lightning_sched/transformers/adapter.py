"""Tells the engine when things happen in a Trainer. Where that has no hook, one of its public methods is wrapped."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import has_length

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, Messages, shown, suggest
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.engine import Engine
from lightning_sched.engine.optimizers import second_scheduler_error, unwrapped
from lightning_sched.engine.state_dicts import Loader, naming_the_argument, saved_form
from lightning_sched.plan.edits import Request
from lightning_sched.plan.options import TrainerOptions
from lightning_sched.plan.plan import Transition
from lightning_sched.plan.planner import RemainingRun
from lightning_sched.plan.state import CALLBACK_KEY, RealEpoch
from lightning_sched.schedules.combinators import CooldownShape
from lightning_sched.schedules.durations import Clock
from lightning_sched.transformers import arguments


def attach(trainer: Trainer, schedule: Any, **options: Any) -> "Attached":
    """Set the learning rate of every update in transformers' Trainer. Call it before `trainer.train()`.

    Args:
        trainer: The Trainer. It gives the run's length, its batches and its evaluations.
        schedule: A schedule, a number, a mapping with a `type`, or a function of the step.
        options: Those of `ScheduleCallback`. With `relative=True`, the schedule multiplies `learning_rate`.

    Returns:
        An object with the callback's methods `scale`, `cool_down` and `release`.
    """
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"expected transformers' Trainer, got {shown(trainer)}; Lightning's takes a ScheduleCallback")
    if any(isinstance(each, Attached) for each in trainer.callback_handler.callbacks):
        raise ConfigError("this Trainer has a schedule attached already; for another one, make a new Trainer")
    return Attached(trainer, TrainerOptions(schedule, **options))


class _Run:
    """One start of the Trainer's loop. It is also its `lr_scheduler`, which is saved and asked for the rate."""

    def __init__(self, engine: Engine, loader: Loader, counters: dict[Clock, Callable[[Any], Any]]) -> None:
        self.engine, self.loader, self.counters = engine, loader, counters
        self.loaded: dict[str, Any] | None = None  # it is applied once the Trainer knows its step
        self.logs: dict[str, float] = {}  # of the last update
        self.left_out: integrations.LeftOutGradients | None = None
        self.is_training = self.has_updated = False
        self.epoch = self.epoch_began_at = self.observed_at = 0
        self.unread: set[str] | None = set()  # the metrics of the evaluations, until one has had the plateau's

    def step(self) -> None:
        """The Trainer leaves this out if a gradient scaler has skipped the update, so `on_step_end` counts."""

    def get_last_lr(self) -> list[float]:
        return [self.engine.first.values.main]

    def state_dict(self) -> dict[str, Any]:
        self.engine.note_checkpoint()
        return saved_form(self.engine, has_updated=False)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state


class Attached(TrainerCallback):
    def __init__(self, trainer: Any, options: TrainerOptions) -> None:
        self._trainer, self._options = trainer, options
        self._messages = Messages("attach", trainer.is_world_process_zero())
        self._stated = RemainingRun()  # as the Trainer expects it. An update's batches count as one
        self._current: _Run | None = None
        arguments.refuse_what_is_ignored(trainer, options)
        arguments.refuse_its_own_scheduler(trainer)
        trainer.create_scheduler = self._start
        for name in ("set_initial_training_values", "get_batch_samples", "save_model"):
            setattr(trainer, name, partial(getattr(self, f"_{name}"), getattr(trainer, name)))
        for name in ("backward", "clip_grad_norm_"):
            setattr(trainer.accelerator, name, partial(getattr(self, f"_{name}"), getattr(trainer.accelerator, name)))
        trainer.callback_handler.callbacks.insert(0, self)  # so that the others see the rate that is used

    def scale(self, factor: float, over: int | str = 0) -> None:
        """As `ScheduleCallback.scale`."""
        self._edit(Request(scale=factor, over=over))

    def cool_down(self, length: int | str, shape: CooldownShape = "linear") -> None:
        """As `ScheduleCallback.cool_down`."""
        self._edit(Request(cooldown=length, shape=shape))

    def release(self) -> None:
        """As `ScheduleCallback.release`."""
        self._run.engine.release()

    @property
    def _run(self) -> _Run:
        if not (self._current and self._current.is_training):
            raise ConfigError("only a run that is training can be steered or released; call it from a TrainerCallback")
        return self._current

    # The start

    def _set_initial_training_values(self, own: Callable[..., Any], args: Any, loader: Any, *more: Any) -> Any:
        values = own(arguments.for_a_budget(args, self._messages) if self._options.budget else args, loader, *more)
        epochs, per_epoch = values[:2] if has_length(loader) else (None, None)
        is_a_stream = isinstance(self._trainer.train_dataset, IterableDataset)
        self._stated = RemainingRun(batches=per_epoch, epochs_left=epochs, is_a_stream=is_a_stream)
        return values

    def _remaining(self, step: int, is_updating: bool = False) -> RemainingRun:
        """Only an update shows that an epoch goes on past its usual length."""
        run, stated = cast(_Run, self._current), self._stated
        batches, done = run.engine.epochs.length(stated.batches), step - run.epoch_began_at
        return replace(
            stated,
            batches=batches,
            batch=done if is_updating or done < (batches or 0) else None,
            epochs_left=stated.epochs_left and stated.epochs_left - run.epoch,
            steps_left=max(cast(int, stated.steps_left) - step, 0),
            epochs_done=None if self._trainer.args.ignore_data_skip else run.epoch,  # a resume repeats batches then
        )

    def _start(self, num_training_steps: int, optimizer: Any = None) -> _Run:
        trainer, options = self._trainer, self._options
        arguments.refuse_what_is_ignored(trainer, options)
        optimizer = unwrapped(optimizer or trainer.optimizer)[-1]
        arguments.refuse_a_layerwise_optimizer(optimizer)
        ranks = arguments.ranks_of(trainer)
        messages = Messages("attach", ranks.is_first)
        engine = Engine(messages, options.shared(), options.schedule, [optimizer], trainer.model, ranks)
        if math.isnan(engine.snapshots[0].top_rate):
            engine.snapshots[0].found_rate = trainer.args.learning_rate
        self._stated = replace(self._stated, steps_left=num_training_steps)
        with naming_the_argument("attach"):
            engine.start(self._stated.lengths, options.counters)
        arguments.refuse_an_ignored_rate(trainer.args, engine.first, options.relative)
        engine.take_charge()
        engine.check_cooldown = self._check_cooldown
        counters = arguments.counters_of(trainer) | options.counters
        self._current = run = _Run(engine, Loader(engine, lambda step: self._remaining(step).lengths(step)), counters)
        engine.first.attachment.hooks += run.loader.attach()
        trainer.lr_scheduler, trainer._created_lr_scheduler = run, True
        return run

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (run := self._current) is None or self._trainer.lr_scheduler is not run:
            raise second_scheduler_error(self._messages, type(self._trainer.lr_scheduler).__name__)
        engine, saved, step = run.engine, state.stateful_callbacks.pop(CALLBACK_KEY, {}), state.global_step
        # The Trainer finds its place by the stated length, whatever the real one is.
        run.epoch, done = divmod(step, self._stated.batches) if self._stated.batches else (0, step)
        run.epoch_began_at = step if args.ignore_data_skip else step - done
        run.left_out = integrations.left_out_gradients(self._trainer.model_wrapped, engine.messages)

        def begin() -> None:
            if step:
                run.loader.load(run.loaded or saved, step, has_updated=False)
            else:
                for warning in engine.check():
                    engine.messages.warn(warning)
            run.loader.finish("pass resume_from_checkpoint")
            if cooldown := engine.first.plan.cooldown:
                self._check_cooldown(engine.first, cooldown)

        engine.in_agreement(begin)
        engine.epochs.resumed_at = step - run.epoch_began_at if engine.epochs.real else 0  # or else that place is right
        for wrapper in unwrapped(self._trainer.optimizer)[:-1] if engine.monitors else ():
            integrations.follow_the_step(wrapper)
        engine.announce_a_spent_budget()
        engine.watch()
        if engine.messages.is_rank_zero:
            print(engine.group_table())
        run.is_training, run.observed_at = True, step
        if engine.plateau and step and not done and (args.eval_strategy, args.save_strategy) == ("epoch", "steps"):
            # Such a checkpoint is from before its epoch's evaluation, which the Trainer leaves out.
            run.observed_at -= 1
            self._trainer.evaluate()
        self._stop_if_over()

    # One update

    def _get_batch_samples(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run, state = self._run, self._trainer.state
        is_over = run.engine.has_stopped or state.global_step >= state.max_steps  # which it sees only after an update
        batches, size = ([], None) if is_over else own(*args, **kwargs)
        if run.engine.meter:
            run.engine.meter.end_batch()  # transformers 4 carries a stream's last batches into the next update
            clocks = sorted(run.engine.first.consumed.keys() & run.counters)
            run.engine.meter.start_batch({clock: sum(map(run.counters[clock], batches)) for clock in clocks})
        return batches, size

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (run := self._run).unread and run.engine.plateau:
            monitor = run.engine.plateau.config.monitor
            raise ConfigError(
                f"{shown(monitor)} is no metric of the evaluation; {suggest(monitor, run.unread)}", "plateau"
            )
        run.engine.set_attributes()
        run.engine.before_update()

    def _backward(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        own(*args, **kwargs)
        if (run := self._current) and run.is_training and run.left_out:
            run.left_out.average()

    def _clip_grad_norm_(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The guard comes before the Trainer's clipping, and so before its unscaling."""
        run, scaler = self._current, self._trainer.accelerator.scaler
        if run and run.is_training and (monitor := run.engine.monitors.get(0)) and not monitor.has_looked:
            monitor.look(scale=scaler and scaler.scale(torch.ones((), device=self._trainer.args.device)))
        return own(*args, **kwargs)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run, engine = self._run, self._run.engine
        engine.epochs.reach(state.global_step - run.epoch_began_at)
        engine.look_ahead(self._remaining(state.global_step, is_updating=True))
        engine.before_update()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run.has_updated = True
        self._run.engine.first.after_update()
        self._run.engine.first.check_attributes()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run, engine = self._run, self._run.engine
        for monitor in engine.monitors.values():
            monitor.note_call(has_stepped=not self._trainer.accelerator.optimizer_step_was_skipped)
            control.should_log |= monitor.is_notable and bool(self._options.log_name)
        run.logs, run.has_updated = engine.metrics(0), False
        if engine.meter:
            engine.meter.end_batch()
        engine.count_update(0, state.global_step)
        engine.after_update(is_the_last=state.global_step >= state.max_steps)
        engine.notice_an_overrun(0)
        self._stop_if_over()

    # Between updates

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._current and "learning_rate" in logs:
            for row in (logs, state.log_history[-1]):
                row.update(self._current.logs | row)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        """With several sets of data this is called for each. An evaluation at the start is not read."""
        run = self._current
        if run and run.is_training and run.engine.plateau and state.global_step > run.observed_at:
            monitor = run.engine.plateau.config.monitor
            if (value := metrics.get(monitor, metrics.get(f"eval_{monitor}"))) is not None:
                run.observed_at, run.unread = state.global_step, None
                run.engine.observe(run.engine.ranks.mean(value) or 0.0)
            elif run.unread is not None and run.engine.plateau.best is None:
                run.unread |= set(metrics)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run, step = self._run, state.global_step
        made, run.epoch, run.epoch_began_at = step - run.epoch_began_at, run.epoch + 1, step
        epoch = RealEpoch(made, made, self._stated.batches)
        if run.engine.epochs.end(epoch, control.should_training_stop, is_cut=control.should_epoch_stop):
            run.engine.look_ahead(self._remaining(step))  # so that the epoch's checkpoint has it

    def _save_model(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """With `save_only_model` the Trainer saves no scheduler, so our state goes into its own."""
        if self._trainer.args.save_only_model and self._current and self._current.is_training:
            self._trainer.state.stateful_callbacks[CALLBACK_KEY] = self._current.state_dict()
        return own(*args, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        engine, self._run.is_training = self._run.engine, False
        engine.detach()
        limit = "max_steps" if state.global_step == args.max_steps else "num_train_epochs"
        engine.finish(None if control.should_training_stop and state.global_step < state.max_steps else limit)

    def _edit(self, request: Request) -> None:
        self._run.engine.edit(request, is_too_late=self._run.has_updated)
        self._stop_if_over()

    def _stop_if_over(self) -> None:
        """It ends as it would at `max_steps`, with an evaluation and a checkpoint."""
        engine, args, control = self._run.engine, self._trainer.args, self._trainer.control
        control.should_training_stop = engine.should_stop(control.should_training_stop)
        if engine.has_stopped and engine.first.step != engine.resumed_at:
            control.should_save |= args.save_strategy == "steps"
            control.should_evaluate |= args.eval_strategy == "steps"

    def _check_cooldown(self, controller: Controller, cooldown: Transition) -> None:
        left = cast(int, self._remaining(controller.step).updates_left)
        controller.refuse_a_cut_cooldown(cooldown, left, "max_steps or num_train_epochs")
