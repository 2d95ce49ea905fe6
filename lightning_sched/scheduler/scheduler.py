"""`Scheduler`: the engine as a torch learning-rate scheduler."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_sched.config.errors import ConfigError, shown
from lightning_sched.config.readers import is_list
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.edits import Request
from lightning_sched.engine.groups import Snapshot
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizer_checks import check_optimizer
from lightning_sched.engine.options import Options
from lightning_sched.engine.planner import make_plan
from lightning_sched.engine.table import group_table
from lightning_sched.engine.updates import call_uncompiled
from lightning_sched.optim.flat import is_deepspeeds
from lightning_sched.scheduler.guard import UpdateGuard
from lightning_sched.scheduler.loader import Loader, write_ahead
from lightning_sched.scheduler.meter import StepMeter
from lightning_sched.scheduler.pace import PaceWatch
from lightning_sched.scheduler.saved import saved_form
from lightning_sched.scheduler.steering import Steering
from lightning_sched.schedules.base import LrSchedulerConfig, ScheduleLike
from lightning_sched.schedules.combinators import CooldownShape
from lightning_sched.schedules.phase import MissingLength
from lightning_sched.schedules.plateau import Plateau

_SUPERSEDED = "a newer Scheduler or ScheduleCallback has taken over this optimizer; use only that one"
_SCHEDULER_FIX = "Remove it. To resume its run, construct Scheduler first, and then load the checkpoint"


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
        on_resume: What to do if the settings differ from the checkpoint's. `"config"` applies the new ones,
            `"checkpoint"` keeps the saved ones, and `"error"` refuses to start.
        resume_ramp: After such a change, move from the saved rate to the new schedule over this duration.
        cooldown_from_checkpoint: Move from the saved rate to 0 over this duration. Then `finished` is true.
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

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: ScheduleLike,
        *,
        module: Module | None = None,
        total_steps: int | None = None,
        steps_per_epoch: int | None = None,
        budget: str | None = None,
        relative: bool = False,
        hyperparameters: Mapping[str, ScheduleLike] | None = None,
        values: Mapping[str, ScheduleLike] | None = None,
        plateau: Plateau | Mapping[str, Any] | None = None,
        on_resume: Literal["config", "checkpoint", "error"] = "config",
        resume_ramp: int | str = 0,
        cooldown_from_checkpoint: int | str | None = None,
        log_name: str | None = "lr",
        control: str | PathLike[str] | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        # The base class's constructor is left out: it would patch `optimizer.step` and add `initial_lr` to the groups.
        if not hasattr(optimizer, "param_groups"):
            raise ConfigError(f"expected one torch optimizer, got {shown(optimizer)}", "optimizer")
        if module is not None and not isinstance(module, Module):
            raise ConfigError(f"expected a torch module, got {shown(module)}", "module")
        if is_list(total_steps) or is_list(steps_per_epoch) or is_list(hyperparameters):
            raise ConfigError("a Scheduler has one optimizer, so it takes no lists; make one for each optimizer")
        options = Options(
            total_steps,
            steps_per_epoch,
            relative,
            hyperparameters,
            plateau,  # type: ignore[arg-type]
            on_resume,
            resume_ramp,
            cooldown_from_checkpoint,
            log_name,
            budget,
            values,
            control,  # type: ignore[arg-type]
        )
        is_distributed = dist.is_available() and dist.is_initialized()
        self.optimizer, self._log_name, self._process_group = optimizer, options.log_name, process_group
        self._messages = Messages("Scheduler", not is_distributed or dist.get_rank(process_group) == 0)
        self._step_count = 0  # Accelerate's wrapper adds to it
        self._may_have_observed = False

        check_optimizer(_unwrapped(optimizer), self._messages, _SCHEDULER_FIX)
        snapshot = Snapshot.take(_unwrapped(optimizer), module)
        with _naming_the_argument():
            parsed = LrSchedulerConfig.parse(schedule)
            plan = make_plan(parsed, options, options.given_lengths(), snapshot.plan_groups(), snapshot.own_rate)
        self._controller = Controller(snapshot, plan, options, self._messages)
        warnings = self._controller.check()
        if not options.cooldown_from_checkpoint:
            for warning in warnings:
                self._messages.warn(warning)
        self._loader = Loader(self._controller, snapshot, options, self._messages)
        pace = PaceWatch(self._messages, dist.get_world_size() if is_distributed else 1)
        self._guard = UpdateGuard(self._controller, self._loader, pace, self._messages)
        self._messages.inform(group_table({0: self._controller}))
        self._meter = StepMeter(process_group, {})
        self._steering = Steering(self._controller, options.control, process_group, self._messages)

    def step(self, *, tokens: Any = None, samples: Any = None) -> None:  # type: ignore[override]
        """Count one update, and set the rates of the next. With a time clock or `control`, call it on every rank.

        Args:
            tokens: The tokens of this update, summed over all ranks. Needed if a schedule or the budget is in tokens.
            samples: The samples of this update, in the same way.
        """
        if is_dynamo_compiling():
            call_uncompiled(lambda: self.step(tokens=tokens, samples=samples))
            return
        controller = self._controller
        if controller.claim.is_superseded:
            raise ConfigError(_SUPERSEDED)
        if self._loader.is_pending:
            self._loader.finish()
        was_finished = controller.is_finished
        if controller.consumed or tokens is not None or samples is not None:
            controller.consume(self._meter.measure(controller.plan.counted_clocks, tokens, samples))
        self._guard.count_call()
        controller.advance()
        if self._steering.is_due:
            self._steering.after_step()
        if was_finished and controller.is_finished:
            self._warn_past_the_end()
        elif controller.is_finished:
            write_ahead(controller)
            controller.check_in_hindsight()
            return
        if controller.plan.values:
            controller.set_attributes()
        controller.before_update()
        if controller.plateau and not self._may_have_observed and controller.is_past(3 / 4):
            self._warn_if_never_observed()

    def observe(self, value: float | torch.Tensor) -> None:
        """Give the plateau one value of its metric. A cut applies to the next update. Call it on every rank.

        Args:
            value: This rank's value. The plateau gets the mean over all ranks.
        """
        controller = self._controller
        if controller.claim.is_superseded:
            raise ConfigError(_SUPERSEDED)
        if controller.plateau is None:
            raise ConfigError("observe needs a plateau; construct Scheduler with plateau=Plateau(...)")
        try:
            values = [float(value.detach() if isinstance(value, torch.Tensor) else value)]
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(f"observe takes one number, got {shown(value)}") from None
        if dist.is_available() and dist.is_initialized():
            own, values = values[0], values * dist.get_world_size(self._process_group)
            dist.all_gather_object(values, own, self._process_group)
        scale, self._may_have_observed = controller.plateau.scale, True
        controller.observe(sum(values) / len(values))
        if controller.plateau.scale != scale:
            controller.before_update()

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

    def get_last_lr(self) -> list[float]:  # type: ignore[override]
        """Return each group's rate for the next update, as torch's schedulers do."""
        controller = self._controller
        if controller.has_changes():
            controller.before_update()
        return list(controller.values.groups)

    get_lr = get_last_lr  # type: ignore[assignment]
    _last_lr = property(get_last_lr)  # torch's attribute, which many loops read

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        """torch's name for the number of updates made."""
        return self._controller.step

    @property
    def metrics(self) -> dict[str, float]:
        """What the last update used, under the keys that `ScheduleCallback` logs. Empty before the first."""
        if self._guard.used is None or self._log_name is None:
            return {}
        return self._guard.used.metrics(self._log_name, self._controller.plan.group_names)

    @property
    def finished(self) -> bool:
        """Whether `total_steps`, the budget or the cooldown is used up."""
        return self._controller.is_finished

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save. Its keys are always `format`, `last_epoch` and `state`, which is a JSON string."""
        return saved_form(self._controller, self._meter.uncounted(self._controller.plan.counted_clocks))

    def load_state_dict(self, state_dict: dict[str, Any], step: int | None = None) -> None:
        """Resume from a saved state, as `on_resume` says.

        Args:
            state_dict: The state of a `Scheduler` or of a torch scheduler. With `step` it may be empty.
            step: The number of updates that were made, if the state's `last_epoch` is not that number.
        """
        if self._controller.claim.is_superseded:
            raise ConfigError(_SUPERSEDED)
        with _naming_the_argument():
            self._meter = StepMeter(self._process_group, self._loader.load(state_dict, step))
        self._guard.restart()
        self._steering.stop_watching()
        if self.finished and self._controller.plan.budget and not self._controller.plan.cooldown:
            self._messages.announce(f"The checkpoint has used up the budget of {self._controller.plan.budget}.")
        self._may_have_observed = True  # in the run that was saved
        for warning in self._controller.check():
            self._messages.warn(warning)

    def _edit(self, request: Request) -> None:
        if self._controller.claim.is_superseded:
            raise ConfigError(_SUPERSEDED)
        self._steering.edit(request, is_between_updates=self._guard.awaits_update)

    def _warn_past_the_end(self) -> None:
        plan = self._controller.plan
        if plan.cooldown:
            problem = f"The cooldown ended at {plan.cooldown.end_place}, and the run goes on at rate 0."
        elif plan.budget:
            problem = f"The schedule was planned for a budget of {plan.budget}, and the run has gone past it."
        else:
            problem = f"The schedule was planned for total_steps={plan.end} updates, and the run has gone past them."
        self._messages.warn(f"{problem} If that is not meant, stop when scheduler.finished is true.", "length")

    def _warn_if_never_observed(self) -> None:
        plateau = self._controller.plateau
        if plateau:
            self._messages.warn(
                "Three quarters of the run are over, and the plateau has had no value. Scheduler does not fetch "
                f"{shown(plateau.config.monitor)}: call scheduler.observe(value) after each validation."
            )


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """The optimizer within the wrappers of Fabric, Accelerate and DeepSpeed, which share its groups."""
    inner: Any = getattr(optimizer, "optimizer", None)
    has_its_own = "param_groups" in getattr(optimizer, "__dict__", ())
    holds_one = isinstance(inner, Optimizer) or is_deepspeeds(inner)
    is_wrapped = holds_one and inner.param_groups is optimizer.param_groups and not has_its_own
    return _unwrapped(inner) if is_wrapped else optimizer


@contextmanager
def _naming_the_argument() -> Iterator[None]:
    try:
        yield
    except MissingLength as error:
        error._extend(f"; pass {error.argument} to Scheduler")
        raise
