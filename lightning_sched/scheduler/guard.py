"""Checks each update of a `Scheduler`'s optimizer from its step hooks."""

import weakref
from typing import Any

import torch

from lightning_sched.engine.controller import Controller
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizers import has_torch_scheduler
from lightning_sched.engine.updates import UpdateWatcher, is_dummy_step
from lightning_sched.engine.values import Values
from lightning_sched.optim.flat import deepspeeds_wrapper
from lightning_sched.scheduler.loader import Loader, write_ahead
from lightning_sched.scheduler.pace import PaceWatch


class UpdateGuard:
    """Makes sure that the update after each `Scheduler.step` gets the rates that were written for it."""

    def __init__(self, controller: Controller, loader: Loader, pace: PaceWatch, messages: Messages) -> None:
        self._controller, self._loader, self._pace, self._messages = controller, loader, pace, messages
        self.used: Values | None = None  # by the last update
        self.awaits_update = True
        self._is_guarding = self._has_let_go = False
        self._may_let_go = True
        self._is_under_deepspeed: bool | None = None  # known at the first update, since it may wrap the optimizer later
        self._attach()

    def count_call(self) -> None:
        """Record a call of `Scheduler.step`."""
        if self.awaits_update:  # a gradient scaler has skipped it
            self.used = self._controller.values
        if self._has_let_go:  # the loop has not changed over after all
            self._may_let_go = self._has_let_go = False
        self.awaits_update = True
        self._pace.count_call()
        if self._watcher.depth:
            self._watcher.reset()

    def restart(self) -> None:
        """Start over after a state has been loaded."""
        self.used, self.awaits_update = None, True
        self._pace.count_call()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_watcher"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()  # an optimizer loses its hooks when it is copied or pickled

    def _attach(self) -> None:
        """Register the hooks.

        They refer to this object weakly, so that an optimizer is freed with its last reference.
        """
        controller, claim, pace, this = self._controller, self._controller.claim, self._pace, weakref.ref(self)

        def begin() -> None:
            if guard := this():
                guard._begin_update()
            elif not pace.was_ever_called:  # the Scheduler was made and dropped
                pace.count_update()

        def end() -> None:
            if (guard := this()) and guard._is_guarding:
                guard._is_guarding = False
                guard._controller.after_update()

        controller.take_charge()
        write_ahead(controller)
        self._watcher, load_hooks = UpdateWatcher(controller, begin, end), self._loader.attach()
        claim.hooks += [*self._watcher.hooks, *load_hooks]
        if load_hooks:  # these outlive us, so that a later Scheduler can tell that the rates were loaded
            claim.hooks.append(controller.optimizer.register_load_state_dict_post_hook(claim.note_rates))
        for hook in load_hooks:
            weakref.finalize(self, hook.remove)
        if not self._watcher.hooks:
            pace.stop()

    def _begin_update(self) -> None:
        controller = self._controller
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._enter_cuda_graph()
            return
        if self._is_under_deepspeed is None:
            self._is_under_deepspeed = deepspeeds_wrapper(controller.optimizer) is not None
        if self._is_under_deepspeed:  # it steps one piece at a time, so only `Scheduler.step` can check the rates
            self._pace.stop()
            return
        is_intact = controller.is_intact()
        if not is_intact and is_dummy_step(controller.optimizer):
            return
        # A step at rate 0 may be a checkpoint's dummy step.
        if self._loader.is_pending and (controller.values.main or not is_intact):
            self._loader.finish()
            is_intact = controller.is_intact()
        is_awaited, self.awaits_update = self.awaits_update, False
        if not (is_awaited and is_intact) and self._has_changed_over(is_awaited, is_intact):
            self._has_let_go = True
            self._pace.skip_update()
            if (
                controller.is_finished
                and is_intact
                and not any(controller.values.groups)
                and controller.optimizer.state
            ):
                problem = f"The schedule ended at step {controller.step}, and the run goes on at rate 0."
                self._messages.warn(f"{problem} Stop when scheduler.finished is true.", "length")
            return
        if is_awaited and (not is_intact or controller.is_finished):
            controller.before_update()
        self.used, self._is_guarding = controller.values, is_awaited
        self._pace.count_update()

    def _has_changed_over(self, is_awaited: bool, is_intact: bool) -> bool:
        """Whether the loop now sets the rates in another way: after the schedule's end, by another scheduler, or by
        hand.
        """
        if not (self._may_let_go and self._pace.was_ever_called):
            return False
        sets_its_own = not is_awaited and not is_intact
        return sets_its_own or self._controller.is_finished or has_torch_scheduler(self._controller.optimizer)

    def _enter_cuda_graph(self) -> None:
        """Handle a step that a CUDA graph captures. Its replays call no hook, and use the captured numbers."""
        self._pace.stop()
        if not all(getattr(group["lr"], "is_cuda", False) for group in self._controller.optimizer.param_groups):
            self._messages.warn(
                "A CUDA graph is capturing the learning rate as a constant, so its replays will ignore the schedule. "
                'Construct the optimizer with lr=torch.tensor(..., device="cuda").'
            )
