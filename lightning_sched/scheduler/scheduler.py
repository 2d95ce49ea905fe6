"""`Scheduler`: the engine as a torch learning-rate scheduler."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, cast

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, Messages, shown, within
from lightning_sched.config.readers import is_list
from lightning_sched.engine.control import Control
from lightning_sched.engine.engine import RANKS_DIFFER, Engine
from lightning_sched.engine.meter import read_amount
from lightning_sched.engine.optimizers import call_uncompiled, inner_optimizers, join_through_wrappers, unwrapped
from lightning_sched.engine.ranks import GroupRanks, Ranks
from lightning_sched.engine.state_dicts import Loader, naming_the_argument, no_lengths, saved_form
from lightning_sched.plan.edits import Request
from lightning_sched.plan.options import AnySchedule, Options, takes
from lightning_sched.scheduler.updates import Pace, Updates
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.combinators import CooldownShape
from lightning_sched.schedules.durations import Clock

_COMPARISONS = 4  # at the first calls of `step`
_NO_ARGUMENT = (
    "step() counts one update, and takes neither an epoch nor a metric. Give a plateau its metric with observe(value), "
    "and go on at update N with load_state_dict({}, step=N)"
)
_OTHER_MODELS = "If they train different models, pass each its own process_group="
_SUPERSEDED = "a newer Scheduler or ScheduleCallback has taken over this optimizer; use only that one"


def _read_optimizer(value: Any) -> Any:
    if not hasattr(value, "param_groups"):
        raise ConfigError(f"expected one torch optimizer, got {shown(value)}")
    return value


def _read_module(value: Any) -> Any:
    if value is not None and not isinstance(value, Module):
        raise ConfigError(f"expected a torch module, got {shown(value)}")
    return value


@dataclass(frozen=True)
class _SchedulerArguments(Options):
    optimizer: Annotated[Optimizer, _read_optimizer]
    schedule: Annotated[AnySchedule, LrSchedulerConfig._read_whole]
    _: KW_ONLY
    module: Annotated[Module | None, _read_module] = None
    process_group: Any = None

    def validate(self) -> None:
        if is_list(self.total_steps) or is_list(self.steps_per_epoch) or is_list(self.hyperparameters):
            raise ConfigError("a Scheduler has one optimizer, so it takes no lists; make one for each optimizer")
        super().validate()


class Scheduler(LRScheduler):
    """Sets the learning rate of every update in any training loop. Call `step` after each `optimizer.step()`.

    Args:
        optimizer: Any torch optimizer, or Fabric's or Accelerate's wrapper of one.
        schedule: A schedule, a number, a mapping with a `type`, or a function of the step.
        module: The model. It names the parameters for a resume, and holds the attributes of `values`.
        total_steps: The run's length in updates, for a schedule that needs it.
        steps_per_epoch: The updates in one epoch, for durations such as `"3ep"`.
        budget: The run's length in tokens, samples or time, such as `"10B tokens"` or `"4h"`.
        relative: Multiply the optimizer's own rate by the schedule.
        hyperparameters: Schedules for `momentum`, `weight_decay` or any other number in a parameter group.
        values: Schedules for attributes of `module`, by their dotted paths.
        plateau: A `Plateau`, which cuts all rates when the values given to `observe` stop improving.
        guard: A `GradientGuard`, which skips updates with bad gradients and clips the others.
        diagnostics_every: At every so many updates, log each group's `grad_norm`, `weight_rms` and `update_ratio`.
        on_resume: What to do if the settings differ from the checkpoint's. `"config"` applies the new ones,
            `"checkpoint"` keeps the saved ones, and `"error"` refuses to start.
        resume_ramp: After such a change, move from the saved rate to the new schedule over this duration.
        cooldown_from_checkpoint: Move from the saved rate to 0 over this duration. Then `finished` is true.
        cooldown_shape: That cooldown's shape: `"linear"`, `"cosine"` or `"sqrt"`.
        log_name: The rate's key in `metrics`. With `None`, `metrics` is empty.
        control: A folder to watch for the requests of `lightning-sched steer`.
        process_group: The ranks that train this model together. By default all of them.

    Example:
        >>> import torch
        >>> from lightning_sched import Linear
        >>> optimizer = torch.optim.SGD([torch.zeros(1)])
        >>> scheduler = Scheduler(optimizer, Linear(1.0, 0.0), total_steps=4)
        >>> optimizer.step()
        >>> scheduler.step()
        >>> scheduler.metrics, scheduler.get_last_lr()
        ({'lr': 1.0}, [0.75])
    """

    @takes(_SchedulerArguments)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The base class's constructor is left out: it would patch `optimizer.step` and add `initial_lr` to the groups.
        arguments, is_distributed = _SchedulerArguments(*args, **kwargs), dist.is_available() and dist.is_initialized()
        self.optimizer = arguments.optimizer
        self._step_count = 0  # Accelerate's wrapper adds to it
        self._has_watched = self._has_reached_the_end = False
        self._folder_to_watch = arguments.control  # from the next step on, when any checkpoint has been loaded

        ranks = GroupRanks(arguments.process_group) if is_distributed else Ranks()
        messages, (*wrappers, optimizer) = Messages("Scheduler", ranks.is_first), unwrapped(self.optimizer)
        holder = next(filter(integrations.is_sharding_wrapper, wrappers), None)
        engine = Engine(messages, arguments.shared(), arguments.schedule, [optimizer], arguments.module, ranks, holder)
        join_through_wrappers([*wrappers, *engine.snapshots[0].sharing_its_groups])
        engine.compares_edits = False  # without DDP, a loop's ranks may be idle, or have models of their own
        engine.snapshots[0].unfreezes_at_a_resume = False  # a loop skips none of its own code when it resumes
        with naming_the_argument("Scheduler"):
            engine.start(no_lengths)
        warnings = engine.check()
        for warning in [] if arguments.cooldown_from_checkpoint else warnings:
            messages.warn(warning)
        self._engine, self._loader = engine, Loader(engine)
        self._updates = Updates(engine, self._loader, Pace(messages, dist.get_world_size() if is_distributed else 1))
        for wrapper in wrappers if engine.monitors else ():
            integrations.follow_the_step(wrapper)
        self._comparisons_left, self._posted = _COMPARISONS * (ranks.size > 1), cast(Any, None)
        module, stack = arguments.module, [optimizer, *inner_optimizers(optimizer)]
        self._modes = None if module is None or holder else integrations.mode_switch([stack], module)
        if self._modes:
            engine.first.attachment.hooks += self._modes.follow(cast(Module, module))
        self._left_out = integrations.left_out_gradients(module, messages)
        if self._left_out:
            self._left_out.follow()
            engine.first.attachment.hooks.append(self._left_out)
        messages.inform(engine.group_table())

    def step(self, epoch: int | None = None, *, tokens: Any = None, samples: Any = None) -> None:
        """Count one update, and set the rates of the next. With a time clock or `control`, call it on every rank.

        Args:
            epoch: torch's argument, which is refused.
            tokens: The tokens of this update, summed over all ranks. Needed if a schedule or the budget is in tokens.
            samples: The samples of this update, in the same way.
        """
        if epoch is not None:
            raise TypeError(_NO_ARGUMENT)
        if is_dynamo_compiling():
            call_uncompiled(lambda: self.step(tokens=tokens, samples=samples))
            return
        engine, controller = self._engine, self._engine.first
        if controller.attachment.is_superseded:
            raise ConfigError(_SUPERSEDED)
        if self._loader.is_pending:
            if self._updates.takes_back_a_call():
                if tokens is not None or samples is not None:
                    self._loader.take_the_real_counts(self._read_counts(tokens=tokens, samples=samples))
                return
            self._loader.finish()
        if self._modes:
            self._modes.end_batch()
        if self._left_out:
            self._left_out.is_in_batch = False
        has_counts = controller.consumed or tokens is not None or samples is not None
        totals = self._read_counts(tokens=tokens, samples=samples) if has_counts else None
        if self._comparisons_left:
            self._compare_ranks(totals or {})
        self._updates.count_call()
        if self._folder_to_watch and not controller.is_finished:
            self._start_watching()
        engine.after_update(totals)
        if controller.is_finished:
            self._reach_the_end()
            return
        self._has_reached_the_end = False
        if controller.plan.values:
            engine.set_attributes()
        controller.before_update()
        if engine.plateau and not self._updates.may_have_observed and controller.is_past(3 / 4):
            self._updates.warn_if_never_observed()

    def observe(self, value: float | torch.Tensor) -> None:
        """Give the plateau one value of its metric. A cut applies to the next update. Call it on every rank.

        Args:
            value: This rank's value. The plateau gets the mean over all ranks.
        """
        engine = self._current_engine()
        if engine.plateau is None:
            raise ConfigError("observe needs a plateau; construct Scheduler with plateau=Plateau(...)")
        try:
            own = float(value.detach() if isinstance(value, torch.Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(f"observe takes one number, got {shown(value)}") from None
        scale, self._updates.may_have_observed = engine.plateau.scale, True
        engine.observe(cast(float, engine.ranks.mean(own)))
        if engine.plateau.scale != scale:
            engine.before_update()

    def scale(self, factor: float, over: int | str = 0) -> None:
        """Multiply the rate of every group by `factor`, from the next update on. Call it on every rank.

        Args:
            factor: A positive number. Several calls multiply.
            over: The duration over which the multiplier moves from 1 to `factor`, in a straight line.
        """
        self._edit(Request(scale=factor, over=over))

    def cool_down(self, length: int | str, shape: CooldownShape = "linear") -> None:
        """Bring all rates down to 0 from where they are now. Then `finished` is true. Call it on every rank.

        Args:
            length: The duration of the cooldown.
            shape: `"linear"`, `"cosine"` or `"sqrt"`, as for `Cooldown`.
        """
        self._edit(Request(cooldown=length, shape=shape))

    def release(self) -> None:
        """Hand the optimizer over, to another scheduler or to your own code. Call it on every rank.

        The groups keep their present values. Nothing is written or checked any more, also after a resume.
        """
        self._current_engine()
        if self._loader.is_pending:
            self._loader.finish()
        self._updates.release()

    def get_last_lr(self) -> list[float]:  # type: ignore[override]
        """Return each group's rate for the next update, as torch's schedulers do."""
        controller = self._engine.first
        if controller.has_changes() or not controller.is_in_charge:
            controller.before_update()
        return list(controller.values.groups)

    get_lr = get_last_lr  # type: ignore[assignment]
    _last_lr = property(get_last_lr)  # torch's attribute, which many loops read

    @property
    def last_epoch(self) -> int:
        """torch's name for the number of updates made."""
        return self._engine.first.step

    @last_epoch.setter
    def last_epoch(self, _: int) -> None:
        raise ConfigError(
            "cannot be set, as SequentialLR would. Chain schedules with Warmup or Sequential, and go on at update N "
            "with load_state_dict({}, step=N)",
            "last_epoch",
        )

    @property
    def metrics(self) -> dict[str, float]:
        """What the last update used, under the keys that `ScheduleCallback` logs. Empty before the first."""
        return {} if self._updates.used is None else self._engine.metrics(0, self._updates.used)

    @property
    def finished(self) -> bool:
        """Whether `total_steps`, the budget or the cooldown is used up."""
        return self._engine.first.is_finished

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save. Its keys are always `format`, `last_epoch` and `state`, which is a JSON string."""
        state = saved_form(self._engine, has_updated=self._updates.is_behind)
        self._updates.saved_at = self.last_epoch
        self._engine.note_checkpoint(state["last_epoch"])
        return state

    def load_state_dict(self, state_dict: dict[str, Any], step: int | None = None) -> None:
        """Resume from a saved state, as `on_resume` says.

        Args:
            state_dict: The state of a `Scheduler` or of a torch scheduler. With `step` it may be empty.
            step: The number of updates that were made, if the state's `last_epoch` is not that number.
        """
        engine = self._current_engine()
        is_behind = self._updates.is_behind  # then the loop's call for that update may still come
        with naming_the_argument("Scheduler"):
            has_counted_ahead = self._loader.load(state_dict, step, has_updated=is_behind)
        self._updates.restart(has_counted_ahead or is_behind)
        self._has_reached_the_end = self.finished
        self._folder_to_watch = engine.options.control
        engine.announce_a_spent_budget()

    def _compare_ranks(self, totals: dict[Clock, int | None]) -> None:
        """The gradients of an update bring the ranks together, so by the next call all have posted their plans."""
        engine, self._comparisons_left = self._engine, self._comparisons_left - 1
        ranks, names = cast(GroupRanks, engine.ranks), engine.first.snapshot.names
        if self._posted is None:
            counts = [totals.get(clock) for clock in sorted(engine.first.plan.counted_clocks)]
            self._posted = ranks.post(names, engine.summary()), ranks.post((names, "counts"), counts)
        elif not ranks.posts_agree(self._posted[0]):
            raise ConfigError(f"{RANKS_DIFFER}. {_OTHER_MODELS}")
        elif not ranks.posts_agree(self._posted[1]):
            problem = "the ranks give step() different counts, so their weights would drift apart"
            raise ConfigError(f"{problem}; sum the count over all ranks. {_OTHER_MODELS}")

    def _current_engine(self) -> Engine:
        if self._engine.first.attachment.is_superseded:
            raise ConfigError(_SUPERSEDED)
        return self._engine

    def _edit(self, request: Request) -> None:
        self._engine.compares_edits = bool(self._left_out and self._left_out.keeps_in_step(self._engine.ranks.size))
        self._current_engine().edit(request, is_too_late=not self._updates.is_awaited)
        if self._updates.is_awaited:
            self._engine.before_update()

    def _read_counts(self, **counts: Any) -> dict[Clock, int | None]:
        """A count that no schedule needs is kept too, since a resume may need it."""
        totals: dict[Any, int | None] = {}
        for clock, value in counts.items():
            if value is None and clock in self._engine.first.plan.counted_clocks:
                raise ConfigError(
                    f"the run is planned in {clock}, so each update must say how many it has consumed over all "
                    f"ranks: call scheduler.step({clock}=...)"
                )
            with within(f"step({clock}=)"):
                totals[clock] = None if value is None else read_amount(value)
        return totals

    def _start_watching(self) -> None:
        # After a rollback, the requests that it has undone are not made again.
        self._engine.watch(Control(str(self._folder_to_watch), replays_requests=False) if self._has_watched else None)
        self._folder_to_watch, self._has_watched = None, True

    def _reach_the_end(self) -> None:
        engine, plan = self._engine, self._engine.first.plan
        engine.stop_watching()
        if self._modes:
            self._modes.evaluate_if_followed()
        self._folder_to_watch = engine.options.control  # a cooldown from code can make the run go on
        was_finished, self._has_reached_the_end = self._has_reached_the_end, True
        if not was_finished or engine.is_released:
            engine.write()
            engine.first.check_at_the_end()
            return
        if plan.cooldown:
            problem = f"The cooldown ended at {plan.cooldown.end_place}, and the run goes on at rate 0."
        elif plan.budget:
            problem = f"The schedule was planned for a budget of {plan.budget}, and the run has gone past it."
        else:
            problem = f"The schedule was planned for total_steps={plan.end} updates, and the run has gone past them."
        engine.messages.warn(f"{problem} If that is not meant, stop when scheduler.finished is true.", "length")
        self._updates.goes_past_the_end = True
        engine.set_attributes()
        engine.before_update()
