"""Sees each update of a `Scheduler`'s optimizer from its step hooks, and checks that `Scheduler.step` follows it."""

import atexit
import math
import sys
import weakref
from statistics import median
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, Messages, shown
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.engine import Engine
from lightning_sched.engine.optimizers import StepHooks, fires_step_hooks, parameter_ids
from lightning_sched.engine.state_dicts import Loader
from lightning_sched.engine.weights import WeightCheck, gradients_of, has_overflowed
from lightning_sched.optim.groups.frozen import is_dummy_step
from lightning_sched.optim.lookout import Lookout
from lightning_sched.plan.plan import Values
from lightning_sched.scheduler.mistakes import RULE, Order
from lightning_sched.schedules.combinators import Repeat
from lightning_sched.schedules.durations import TIME, UPDATES
from lightning_sched.schedules.shapes import Cosine

# A gradient scaler skips updates too, up to about twenty in a row, so a mismatch has to last this long.
_WINDOW = 32
_FEWEST_UPDATES = 4
_FIRST_UPDATES = 10
_STEADY_GAPS = 7
_BEHIND = (
    f"so the schedule falls behind. Is it called once an epoch, left out after some updates, or never called? {RULE} "
    "If several updates are to share a rate, count them all in total_steps, and use Step or a function of t // k. "
    "To stop scheduling, call release()."
)
_COUNTED = (
    "The schedule counts such updates anyway, but without calls a Cosine or a function stays at its bottom. "
    f"{RULE} Count every update in total_steps. To stop scheduling, call release()."
)
_SAME_OPTIMIZER = "Construct the Scheduler with the optimizer that the loop steps, and again whenever you replace that"
_USED_UP = (
    "the schedule was at its end before the first update with gradients. After a preview, construct a new Scheduler. "
    "To go on with a run, give the length of the whole run, with what is done"
)
_SKIPPED_TWICE = (
    "the load has put the schedule at step {}, and calls of step() without any training have moved it on to {}. "
    "Leave those calls out"
)
_GO_ON = "The loop should go on until scheduler.finished is true."
_WHAT_COUNTS = (
    "Unless the loop was stopped early on purpose, check that total_steps counts updates, and not batches, and that "
    "step() is also called for one that a gradient scaler skips."
)


class Pace:
    """Watches the median number of calls between two updates, which a few skipped updates do not move."""

    def __init__(self, messages: Messages, world_size: int) -> None:
        self.was_ever_called = False
        self.is_active = True
        self._messages, self._world_size = messages, world_size
        self.calls = 0  # since the last update
        self._gaps: list[int] = []
        self._lapses = 0  # the updates that had no call, after the first call
        self._found_inf: Any = None  # a scaler's verdict on the last update, which a fused optimizer skips by itself
        self.has_started_well = False
        self.needs_the_calls = False  # for their counts of tokens or samples

    def count_call(self) -> None:
        self.was_ever_called = True
        self.calls += 1
        if self.calls == _WINDOW and self.is_active:  # it may be a loop that only previews the rates
            self._messages.warn(
                f"Scheduler.step() was called {_WINDOW} times while its optimizer made no update. Is it called for "
                "each micro-batch, does the loop step another optimizer, or does a gradient scaler skip every update? "
                f"{RULE} To skip ahead, use load_state_dict({{}}, step=N).",
                "pace",
            )

    def count_update(self, found_inf: Any = None) -> bool:
        """Return whether the last update lacks its call. A run that starts at a wrong pace is refused."""
        gaps, earlier, self._found_inf = self._gaps, self._found_inf, found_inf
        calls, self.calls = self.calls, 0
        if not calls and earlier is not None and earlier.item():  # a loop need not call for a skipped update
            return False
        gaps.append(calls)
        self._lapses += self.was_ever_called and not calls
        lags = len(gaps) == _FIRST_UPDATES and sum(gaps) <= 2
        leads = len(gaps) == _STEADY_GAPS + 1 and min(gaps[1:]) == max(gaps[1:]) > 1  # no scaler skips so evenly
        is_clear = (lags or leads) and not self.has_started_well
        if is_clear or (len(gaps) >= _FEWEST_UPDATES and max(len(gaps), sum(gaps)) >= _WINDOW):
            self._judge()
        return not calls

    def _judge(self) -> None:
        gaps, self._gaps = self._gaps, []
        usual, seen = median(gaps), f"Scheduler.step() was called {sum(gaps)} times in {len(gaps)} updates"
        if self.is_active and not self.has_started_well and (usual < 1 or usual >= 2 or self._lapses > 1):
            raise ConfigError(f"{seen}, {self._why_ahead(usual) if usual >= 2 else _BEHIND}")
        if self.is_active and usual < 1 and self.needs_the_calls:
            raise ConfigError(f"{seen}, so the run does not use up its budget. {RULE} To stop, call release().")
        if self.is_active and usual >= 2:  # each call counts, as the loop has asked
            self._messages.warn(f"{seen}, {self._why_ahead(usual)}", "pace")
        self.has_started_well = True

    def restart(self) -> None:
        """A load has undone the updates so far, which may have been trials."""
        self._gaps, self._lapses, self.calls = [], 0, max(self.calls, 1)

    def skip_update(self) -> None:
        """An update was made that says nothing about the pace."""
        self.calls = 0

    def _why_ahead(self, usual: float) -> str:
        if usual == self._world_size > 1:
            return (
                "so the schedule runs ahead. Is it called for each micro-batch, or once for each process, as after "
                f"Accelerate's prepare? {RULE} With Accelerate, use register_for_checkpointing instead."
            )
        return f"so the schedule runs ahead. Is it called for each micro-batch? {RULE}"


class Updates:
    """Makes sure that the update after each `Scheduler.step` gets the values that were written for it."""

    def __init__(self, engine: Engine, loader: Loader, pace: Pace) -> None:
        self._engine, self._loader, self._pace = engine, loader, pace
        self.used: Values | None = None  # by the last update
        self.is_awaited = True  # no update has been made since the last call
        self.goes_past_the_end = False  # the loop still calls `Scheduler.step`
        self.may_have_observed = False  # a value for the plateau
        self._is_checking = False
        self._steps_copies: bool | None = None  # known at the first update, since the optimizer may be wrapped later
        self._pieces = integrations.Pieces(engine.first.optimizer)
        self._has_been_called = False  # until then, updates may only try out the loop
        self._began_past_the_end = False  # the first update since the start or a load
        self._has_had_gradients = False  # steps without any may only preview the rates
        self._loads = 0  # of the optimizer, up to the last update
        self._owed_calls = 0  # for the updates that were counted without one. They may still come
        self._order: Order | None = Order(engine.first.optimizer)
        self._weights = WeightCheck()
        self._lookout: Lookout | None = None  # for the optimizer that the loop steps in the place of ours
        self._others: list[bool] = []  # for each optimizer that it has seen, whether that one replaces ours
        self._has_idled = False  # for many calls since the start or a load, in which nothing has trained
        self._has_counted_ahead = False  # an update whose call of `Scheduler.step` may still come after the resume
        self.saved_at = engine.first.step  # a run that ends there may be meant to go on
        own = parameter_ids(engine.first.optimizer)
        for earlier in _alive:  # each stage of a run may have an optimizer of its own
            if not own.isdisjoint(parameter_ids(earlier._engine.first.optimizer)):
                earlier.saved_at = earlier._engine.first.step
        self._attach()

    def __del__(self) -> None:
        self.warn_if_unfinished()

    def warn_if_unfinished(self) -> None:
        controller = self._engine.first
        step, plan = controller.step, controller.plan
        is_ours = not controller.attachment.is_superseded and sys.exc_info()[1] is None
        has_trained = self._order is None and step != self.saved_at and self.is_awaited
        reached = controller.position[plan.limit.clock] if plan.limit else 0
        is_short = plan.limit and plan.limit.size - reached > reached / max(step, 1)  # by more than one update
        if is_ours and has_trained and is_short and (plan.cooldown or {"total_steps", "budget"} & {*plan.lengths_used}):
            self._engine.finish(fix=_GO_ON if plan.cooldown or plan.budget else _WHAT_COUNTS)
        if is_ours and has_trained and not plan.limit:  # a run with a length is told before its end
            self.warn_if_never_observed()

    def warn_if_never_observed(self) -> None:
        engine = self._engine
        if engine.plateau and not (self.may_have_observed or engine.is_released):
            engine.messages.warn(
                f"After {engine.first.step} updates, the plateau has had no value. Scheduler does not fetch "
                f"{shown(engine.plateau.config.monitor)}: call scheduler.observe(value) after each validation.",
                "observe",
            )

    @property
    def is_behind(self) -> bool:
        """Whether an update has been made, and its call of `Scheduler.step` is yet to come."""
        return not self.is_awaited and self._engine.is_in_charge and not self._engine.first.is_finished

    def takes_back_a_call(self) -> bool:
        """Whether this call of `Scheduler.step` is for the update that the loaded state has counted already."""
        was_ahead, self._has_counted_ahead = self._has_counted_ahead, False
        return was_ahead and self._order is not None and not self._order.has_seen_backward

    def count_call(self) -> None:
        """Count the update that this call of `Scheduler.step` is for, unless that has been done without it."""
        if self._lookout:
            self._lookout.remove()
            self._lookout = None
        if self._owed_calls and self.is_awaited:
            self._owed_calls -= 1
            return
        if self._engine.monitors and (self._order is None or self._order.has_seen_backward):
            self._engine.monitors[0].note_call(has_stepped=not self.is_awaited)
        if self.is_awaited:
            self.used = self._engine.first.values
            if self._pace.calls < _WINDOW:  # a longer series only previews the rates
                self._note_a_call_without_an_update()
        elif self._order and self._engine.first.is_in_charge:  # the step before this call has skipped its update
            self._order.note_call()
        self.is_awaited, self._hooks.depth = True, 0  # a step that raised has never ended
        self._has_been_called = True
        if self._steps_copies:
            self._pieces.all_groups = self._engine.first.optimizer.param_groups
        if self._engine.first.is_in_charge:
            self._pace.count_call()
        self._engine.count_update(0)

    def _note_a_call_without_an_update(self) -> None:
        """A gradient scaler has skipped the update, unless the gradients or the weights show otherwise."""
        controller = self._engine.first
        sees_updates = self._pace.is_active and fires_step_hooks(controller.optimizer)
        if controller.is_in_charge and sees_updates:
            if not controller.snapshot.wraps_others:  # which may step an optimizer that has none of our hooks
                self._weights.look(controller.optimizer, self._pace.calls <= 1, _SAME_OPTIMIZER)
            if self._order:
                self._order.note_call()
            if self._pace.calls == _WINDOW - 2:  # a preview steps no optimizer at all
                self._lookout, self._others = Lookout(self._note_another), []
                controller.attachment.hooks.append(self._lookout)
            elif self._pace.calls == _WINDOW - 1:
                if any(self._others):
                    raise ConfigError(f"the loop steps another optimizer, which has no schedule. {_SAME_OPTIMIZER}")
                self._has_idled = not (self._others or self._order is None or self._order.has_seen_backward)

    def _note_another(self, other: Optimizer) -> list[Any]:
        self._others.append(self._engine.first.snapshot.is_replaced_by(other))
        return []

    def restart(self, has_counted_ahead: bool) -> None:
        """Start over after a state has been loaded."""
        self.used, self.is_awaited = None, True
        self.goes_past_the_end = self._began_past_the_end = self._has_idled = False
        self._owed_calls, self._pieces.all_groups = 0, self._engine.first.optimizer.param_groups
        self._order, self._has_counted_ahead = Order(self._engine.first.optimizer), has_counted_ahead
        self.saved_at, self.may_have_observed = self._engine.first.step, True
        self._pace.was_ever_called = True
        self._pace.restart()

    def release(self) -> None:
        self._engine.release()
        self._pace.was_ever_called = True  # so the Scheduler may be dropped now

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_hooks"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, saved_at=state["_engine"].first.step)
        self._attach()  # an optimizer loses its hooks when it is copied or pickled

    def _attach(self) -> None:
        """The hooks refer to this object weakly, so that an optimizer is freed with its last reference."""
        controller, pace, this = self._engine.first, self._pace, weakref.ref(self)

        def begin() -> None:
            if updates := this():
                updates._begin()
            elif not pace.was_ever_called:  # the Scheduler was made and dropped
                pace.count_update()

        def end() -> None:
            if updates := this():
                updates._end()

        _alive.add(self)
        self._engine.take_charge()
        self._hooks, load_hooks = StepHooks(controller.snapshot.reached, begin, end), self._loader.attach()
        for monitor in self._engine.monitors.values():
            monitor.steps = self._hooks
        attachment = controller.attachment
        attachment.hooks += [*self._hooks.hooks, *load_hooks]
        if load_hooks:  # this outlives us, so that a later Scheduler can tell that the rates were loaded
            attachment.hooks.append(controller.optimizer.register_load_state_dict_post_hook(attachment.note_rates))
        for hook in load_hooks:
            weakref.finalize(self, hook.remove)
        pace.is_active &= bool(self._hooks.hooks)

    def _begin(self) -> None:
        controller = self._engine.first
        if self._steps_copies is None:
            self._steps_copies = integrations.steps_copies(controller.optimizer)
        if not controller.is_in_charge:
            controller.before_update()  # which only reads the rates, for `metrics`
            self.used, self.is_awaited = controller.values, False
            self._pace.skip_update()
        elif self._is_captured(controller):  # its replays call no hook
            self._pace.is_active, self._order = False, None
        elif self._steps_copies:
            self._count_a_piece(controller)
        else:
            self._check(controller)

    def _end(self) -> None:
        if self._steps_copies:
            self._pieces.end_trial()
        if not self._is_checking:
            return
        self._is_checking = False
        if self._order:  # only now, since a closure computes its gradients within the update
            order, self._has_counted_ahead = self._order, False
            if not has_overflowed(self._engine.first.optimizer):  # a fused optimizer skips within its step
                self._order = None
            order.check_first_update(is_a_new_run=self._engine.resumed_at is None)
        (controller := self._engine.first).after_update()
        if controller.plan.values and not self._loader.is_pending:  # or else it may be a checkpoint's dummy step
            controller.check_attributes()

    def _is_captured(self, controller: Controller) -> bool:
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if is_captured and not controller.fills_other_values_on_cuda:
            problem = "a CUDA graph is capturing a scheduled hyperparameter or value as a constant"
            raise ConfigError(f"{problem}; make it a tensor on the device, or call optimizer.step() outside the graph")
        if is_captured and not all(getattr(each["lr"], "is_cuda", False) for each in controller.optimizer.param_groups):
            controller.fixed_because = (
                "a CUDA graph holds the learning rate as a constant, so its replays would ignore any change; "
                'construct the optimizer with lr=torch.tensor(..., device="cuda")'
            )
            self._engine.refuse_to_move_fixed_rates()
        return bool(is_captured)

    def _count_a_piece(self, controller: Controller) -> None:
        """A sharding wrapper shows the optimizer one piece at a time, so its rates are checked only between updates."""
        is_before_any_gradient = self._order and not self._order.has_seen_backward and self._engine.resumed_at is None
        if is_before_any_gradient and self._pieces.begin_trial():
            return
        self._order = None
        if not self._pieces.is_at_the_first():
            return
        if controller.is_finished:
            self._pace.skip_update()
        else:
            with self._pieces.showing_all_groups():
                self._count_update()
        self.used, self.is_awaited = controller.values, False

    def _check(self, controller: Controller) -> None:
        is_intact = controller.is_intact()
        if not is_intact and is_dummy_step(controller.optimizer):
            return
        # A step at rate 0 may be a checkpoint's dummy step.
        if self._loader.is_pending and (controller.values.main or not is_intact):
            self._loader.finish()
            is_intact = controller.is_intact()
        is_awaited, self.is_awaited, is_finished = self.is_awaited, False, controller.is_finished
        if not self._has_had_gradients and next(gradients_of(controller.optimizer), None) is not None:
            if is_finished and is_intact and self._has_been_called and self._engine.resumed_at is None:
                raise ConfigError(_USED_UP)
            # Other numbers of idle calls may be meant, as while a replay buffer is filled again.
            if self._has_idled and (loaded := self._engine.resumed_at) and abs(controller.step - 2 * loaded) <= 1:
                raise ConfigError(_SKIPPED_TWICE.format(loaded, controller.step))
            self._has_had_gradients = True
        if is_finished and is_intact:
            if self._began_past_the_end:  # only at the second update, since a finished run's resume may make one more
                self._engine.refuse_a_spent_schedule()
            self._began_past_the_end = self._order is not None
        if is_finished and not (self.goes_past_the_end or (is_awaited and is_intact)):  # the loop may set the rates now
            self._pace.skip_update()
            if is_intact and not any(controller.values.groups) and controller.optimizer.state:
                problem = f"The schedule ended at step {controller.step}, and the run goes on at rate 0."
                self._engine.messages.warn(f"{problem} Stop when scheduler.finished is true.", "length")
            return
        if is_finished or not is_intact:
            self._engine.before_update()
        self._count_update()
        self.used, self._is_checking = controller.values, True

    def _count_update(self) -> None:
        """If the last update has had no call, count it now, so that this one gets its own rate."""
        engine, controller = self._engine, self._engine.first
        is_a_retry, self._loads = self._loads != self._loader.loads, self._loader.loads
        if is_a_retry and not self._has_been_called:
            self._pace.restart()
        lacks_a_call = self._pace.count_update(getattr(controller.optimizer, "found_inf", None))
        if not lacks_a_call or is_a_retry or not self._has_been_called:
            self._owed_calls = 0
            return
        if self._pace.has_started_well:
            engine.messages.warn(f"Scheduler.step() was not called after update {controller.step}. {_COUNTED}", "lapse")
        limit = controller.plan.limit
        self._pace.needs_the_calls = limit is not None and limit.clock not in (UPDATES, TIME)
        if _can_swing_back(controller) and controller.would_rise_again():
            return  # loops stop calling at the bottom of a cosine, in order to stay there
        self._owed_calls += 1
        engine.count_update(0)
        engine.after_update(dict.fromkeys(controller.consumed.keys() - {TIME}, 0))  # only the loop knows its tokens
        engine.set_attributes()
        engine.before_update()


def _can_swing_back(controller: Controller) -> bool:
    """Whether a rise may be one that nobody has asked for. Other shapes, and a `Repeat`, rise on purpose."""
    main = controller.plan.main
    here, resolved = controller.position[main.clock], main.resolved
    in_use = [each for each, phase in resolved.nodes if phase._start <= here < (phase._stop or math.inf)]
    swings = resolved.holds_callable or any(isinstance(each, Cosine) and each._swings for each in in_use)
    return swings and not any(isinstance(each, Repeat) for each in in_use)


_alive: weakref.WeakSet[Updates] = weakref.WeakSet()


@atexit.register
def _warn_of_unfinished_runs() -> None:
    has_failed = hasattr(sys, "last_value")
    for updates in list(_alive):
        if not has_failed:
            updates.warn_if_unfinished()
        updates.saved_at = updates._engine.first.step
