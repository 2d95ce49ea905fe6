"""`Monitor`: looks at each update of one optimizer, for the guard and the diagnostics."""

import inspect
import math
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, Messages
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.norms import Diagnosis, Norms
from lightning_sched.engine.optimizers import StepHooks, call_uncompiled
from lightning_sched.engine.ranks import Ranks
from lightning_sched.optim.groups.frozen import takes_step_hooks
from lightning_sched.plan.guard import GuardProgress, read_guard
from lightning_sched.plan.options import Options
from lightning_sched.plan.plan import numbered

_MOST_HALVINGS = 128  # after which any loss scale is below 1


class _Skip(BaseException):
    """Leaves `optimizer.step` from within its closure, with the loss."""


def _raise(problem: str) -> None:
    raise ConfigError(problem)


def _outside_graphs(function: Callable[[], None]) -> None:
    if torch.compiler.is_dynamo_compiling():
        call_uncompiled(function)
    else:
        function()


def _trained(params: list[Any]) -> list[Any]:
    """A master copy requires no gradient, and gets one by hand."""
    return [each for each in params if each.grad is not None or (each.requires_grad and not is_lazy(each))]


def _multiply(gradients: list[Any], factor: float) -> None:
    if parts := [each if type(each) is torch.Tensor else integrations.local_part(each) for each in gradients]:
        is_plain = parts[0].is_cpu and parts[0].dtype == torch.float32  # where a number is made a tensor for each part
        torch._foreach_mul_(parts, torch.tensor(factor) if is_plain else factor)


class Monitor:
    """It stands in for the optimizer's `step`. Only a step that is never made leaves every optimizer as it was."""

    def __init__(self, controller: Controller, options: Options, ranks: Ranks, messages: Messages) -> None:
        self._controller, self._ranks, self._messages = controller, ranks, messages
        self._guard, self._every = read_guard(options.guard), options.diagnostics_every
        self.steps: StepHooks | None = None  # of an adapter that counts updates by hooks, which a skip would not call
        self.give_up: Callable[[str], None] = _raise
        self.metrics: dict[str, float] = {}  # of the last update
        self.is_notable = False  # whether that was skipped or diagnosed
        self._verdict: GuardProgress | None = None  # on the update that is under way
        self._diagnosis: Diagnosis | None = None
        self.has_looked = False  # at the gradients of an update that is not settled yet
        self._is_stepping = self._has_announced = False
        self._loss_scale: Callable[[], float] | None = None  # while a step is expected
        self._missed = 0  # the updates in a row that never came to `step`
        self._statistics = _RunningStatistics(controller.snapshot.module if self._guard else None)
        optimizer, holder = controller.optimizer, controller.snapshot.holder
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        is_like_sam = any(hasattr(each, "first_step") for each in controller.snapshot.reached)
        if integrations.is_sharding_wrapper(holder) or integrations.steps_copies(optimizer):
            self.cannot_watch(integrations.STEPS_BY_ITSELF)
        elif isinstance(optimizer, LBFGS) or (closure and closure.default is closure.empty) or is_like_sam:
            self._cannot_guard(f"{type(optimizer).__name__} moves the weights before it has all of its gradients")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"steps": None}

    def attach(self) -> list[Any]:
        """Return the hooks."""
        if not (self._guard or self._every):
            return []
        reached = filter(takes_step_hooks, self._controller.snapshot.reached)
        checks = [each.register_step_pre_hook(self._refuse_a_bypass) for each in reached]
        return [_StandIn(self._controller.optimizer, self._step), *checks]

    @torch.no_grad()
    def look(self, scale: Any = None) -> None:
        """Judge and clip the gradients. `step` does that, unless the adapter has, to come before its own clipping.

        If the gradients still have a gradient scaler's scale, `scale` holds that as a tensor.
        """
        if self._is_stepping and self.has_looked:  # the step has called its closure again
            return
        controller, guard, self.has_looked = self._controller, self._guard, True
        self.metrics, self.is_notable, self._verdict, self._diagnosis = {}, False, None, None
        is_due = self._every is not None and (controller.step + 1) % self._every == 0
        if not (guard or is_due):
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self.cannot_watch("a CUDA graph replays its updates unseen; call optimizer.step() outside the graph")
            return
        if integrations.steps_copies(controller.optimizer):  # it has been wrapped since
            self.cannot_watch(integrations.STEPS_BY_ITSELF)
            return
        groups = [_trained(group["params"]) for group in controller.optimizer.param_groups]
        norms = Norms(controller.optimizer, self._ranks, controller.snapshot.module)
        scale = getattr(controller.optimizer, "grad_scale", scale)  # a scaler leaves the unscaling to a fused optimizer
        if is_due:
            self._diagnosis = Diagnosis(groups, norms, 1 if scale is None else scale)
        if guard:
            params = [each for group in groups for each in group]
            total = self._ranks.sum_on_device(norms.of_gradients(params)).sqrt()
            norm = (total if scale is None else total / scale).item()
            loss_scale = self._loss_scale if scale is None else scale.item
            self._judge(norm, is_excused=not math.isfinite(norm) and loss_scale is not None and loss_scale() > 1)
            if guard.max_norm and not self._skips and (factor := guard.max_norm / (norm + 1e-6)) < 1:
                _multiply([grad for each in params if (grad := each.grad) is not None], factor)

    def settle(self) -> None:
        """The update is over, whether it was made or not."""
        controller, diagnosis, self._diagnosis = self._controller, self._diagnosis, None
        if self._skips:
            self._statistics.restore()
        elif self._verdict:
            self._statistics.keep()
        if self._verdict:
            controller.guard_progress, self._verdict = self._verdict, None
        if diagnosis:
            self.metrics, self.is_notable = self.metrics | diagnosis.finish(controller.plan.group_names), True
        self.has_looked, self._loss_scale = False, None

    def expect_step(self, loss_scale: Callable[[], float]) -> None:
        """A gradient scaler, whose scale this reads, is about to make the step or to leave it out."""
        self.end_batch()
        self._loss_scale = loss_scale

    def end_batch(self) -> None:
        self._verdict = self._diagnosis = None  # of gradients that no step has used
        if self._loss_scale and self._guard:
            self._judge(math.nan, is_excused=self._loss_scale() >= 1)  # it has halved the scale by now
        self.settle()

    def logged(self, index: int) -> dict[str, float]:
        """`index` is that of the optimizer."""
        keys = (key.partition("/") for key in self.metrics)
        return dict(zip((numbered(name, index) + slash + group for name, slash, group in keys), self.metrics.values()))

    def note_call(self, has_stepped: bool) -> None:
        """For a loop that shows no gradient scaler. An update that never came to `step` is taken for an overflow."""
        if self.has_looked:  # then it is judged already
            has_stepped = True
            self.settle()
        self._missed = 0 if has_stepped else self._missed + 1
        if self._missed and self._guard:
            self._judge(math.nan, is_excused=self._missed <= _MOST_HALVINGS)
            self.settle()

    @property
    def _skips(self) -> bool:
        return self._verdict is not None and self._verdict.skipped > self._controller.guard_progress.skipped

    def _judge(self, norm: float, is_excused: bool) -> None:
        assert self._guard is not None
        step, verdict = self._controller.step, self._controller.guard_progress.after(norm, self._guard, is_excused)
        if verdict.failures >= self._guard.patience:
            self._statistics.restore()
            problem = f"the gradient was not finite in {verdict.failures} updates in a row"
            if self._missed:
                problem = (
                    f"Scheduler.step() came {self._missed} times without an update, as if a scaler skipped them all"
                )
            self.give_up(
                f"{problem}, up to step {step}. None of them has changed the weights. Look at the data, or go back to "
                "an earlier checkpoint with a lower rate"
            )
        self._verdict, self.metrics = verdict, {"grad_norm": norm, "skipped": verdict.skipped}
        self.is_notable = self._skips
        if self._skips and not (is_excused or self._has_announced):
            self._has_announced, why = True, "far above the recent ones" if math.isfinite(norm) else "not finite"
            self._messages.announce(
                f"The update at step {step} is skipped, since its gradient's norm, {norm:.3g}, is {why}. The metric "
                "skipped counts further ones."
            )

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        steps, closure = self.steps, args[0] if args else kwargs.get("closure")
        if steps:
            steps.enter()
        depth, self._is_stepping, self._missed = steps.depth if steps else 0, True, 0
        try:
            if not callable(closure):
                self._pass_or_skip(None)
            elif args:
                args = (self._watched(closure), *args[1:])
            else:
                kwargs["closure"] = self._watched(closure)
            loss = step(*args, **kwargs)
        except _Skip as skip:
            (loss,) = skip.args
        except BaseException:  # the loop may try this update again
            self._verdict = self._diagnosis = None
            self.settle()
            raise
        finally:
            self._is_stepping = False
        _outside_graphs(self.settle)
        if steps:
            steps.depth = depth
            steps.leave()
        return loss

    def _watched(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        calls = 0

        def watched() -> Any:
            nonlocal calls
            if (calls := calls + 1) > 1:
                self._cannot_guard(f"{type(self._controller.optimizer).__name__} takes several gradients in one step")
                return closure()
            return self._pass_or_skip(closure())

        return watched

    def _pass_or_skip(self, loss: Any) -> Any:
        if not self.has_looked:
            _outside_graphs(self.look)
        if self._skips:
            raise _Skip(loss)
        return loss

    def _refuse_a_bypass(self, *_: Any) -> None:
        if not self._is_stepping:
            self.cannot_watch("this update has bypassed optimizer.step; look that method up anew for each update")

    def cannot_watch(self, why: str) -> None:
        if self._every:
            raise ConfigError(f"cannot work, since {why}", "diagnostics_every")
        self._cannot_guard(why)

    def _cannot_guard(self, why: str) -> None:
        if self._guard and self._guard._is_required:
            raise ConfigError(f"cannot work, since {why}", "guard")
        self._guard = None


class _StandIn:
    """Replaces one optimizer's `step` until `remove`. Like torch's handles, it does not keep the optimizer alive."""

    def __init__(self, optimizer: Optimizer, around: Callable[..., Any]) -> None:
        own, is_on = optimizer.step, [True]

        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return around(own, *args, **kwargs) if is_on else own(*args, **kwargs)

        vars(step)["replaced"] = {"step": own} if "step" in vars(optimizer) else {}
        self._optimizer, self._step, self._is_on = weakref.ref(optimizer), weakref.ref(step), is_on
        vars(optimizer)["step"] = MethodType(step, optimizer)

    def remove(self) -> None:
        self._is_on.clear()  # which is enough if something else has wrapped it since
        optimizer, step = self._optimizer(), self._step()
        if optimizer and step and getattr(optimizer.step, "__func__", None) is step:
            del vars(optimizer)["step"]
            vars(optimizer).update(vars(step)["replaced"])


class _RunningStatistics:
    """A bad batch has reached the batch norms in its forward pass, so a skip mends what is not finite there."""

    def __init__(self, module: Any) -> None:
        layers = () if module is None else module.modules()
        self._layers = [each for each in layers if "running_mean" in each._buffers]
        self._kept: list[torch.Tensor] = []
        self.keep()

    def keep(self) -> None:
        live = self._live()
        if [(each.shape, each.device) for each in live] != [(each.shape, each.device) for each in self._kept]:
            self._kept = [each.clone() for each in live]
        elif live:
            torch._foreach_copy_(self._kept, live)

    def restore(self) -> None:
        for live, kept in zip(self._live(), self._kept):
            live.copy_(live.where(live.isfinite(), kept))

    def _live(self) -> list[torch.Tensor]:
        """Through `data`, since another optimizer's backward pass may still need them to look unchanged."""
        buffers = (each._buffers.get(name) for each in self._layers for name in ("running_mean", "running_var"))
        return [each.data for each in buffers if each is not None and not is_lazy(each)]
