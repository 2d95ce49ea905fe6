"""`Editor`: makes each edit on all optimizers of a run, or on none."""

from collections.abc import Callable, Sequence

from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.edits import Edit, Request
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.transition import Transition


class Editor:
    def __init__(
        self,
        controllers: Sequence[Controller],
        messages: Messages,
        check_cooldown: Callable[[Controller, Transition], None] | None = None,
    ) -> None:
        """`check_cooldown` raises `ConfigError` for a cooldown that the loop would cut short or prolong."""
        self.first = controllers[0]
        self.postponed: list[Request] = []  # until the update that is under way has been counted
        self._controllers, self._messages, self._check_cooldown = controllers, messages, check_cooldown

    def check(self, request: Request) -> Edit:
        """Return the edit that the first optimizer would get. It changes nothing."""
        if not all(controller.is_in_charge for controller in self._controllers):
            raise ConfigError("another scheduler has taken over the rates, so they cannot be steered")
        plans = [controller.plan_with(request) for controller in self._controllers]
        for controller, plan in zip(self._controllers, plans):
            if request.cooldown and plan.cooldown and self._check_cooldown:
                self._check_cooldown(controller, plan.cooldown)
        return plans[0].edits[-1]

    def apply(self, request: Request, request_id: str | None = None) -> None:
        """Apply a request that has passed `check`."""
        for controller in self._controllers:
            controller.apply(request, request_id)
        self._messages.announce(f"The run is steered: {self.first.plan.edits[-1]}.")

    def apply_postponed(self) -> None:
        while self.postponed:
            self.apply(self.postponed.pop(0))
