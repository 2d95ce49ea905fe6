"""`SavedRun`: what a checkpoint says of its run's rates."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from lightning_sched.cli.show.pace import Pace
from lightning_sched.cli.show.timeline import drawing_of
from lightning_sched.config.errors import ConfigError, in_file
from lightning_sched.engine.history import History
from lightning_sched.engine.plan import Plan
from lightning_sched.engine.plateau import PlateauProgress, scale_of
from lightning_sched.engine.requests import Accepted
from lightning_sched.engine.state import CALLBACK_KEY, OptimizerState, read_state
from lightning_sched.engine.steering import with_edit
from lightning_sched.schedules.clocks import UPDATES, Amount, Clock
from lightning_sched.schedules.outline import Drawing


@dataclass(frozen=True)
class SavedRun:
    state: OptimizerState
    plan: Plan
    plateau: PlateauProgress | None
    history: History
    pace: Pace

    @classmethod
    def read(cls, path: str, per_update: Any = None) -> "SavedRun":
        from lightning_sched.cli.runs.checkpoints import read_checkpoint

        with in_file(path):
            data = read_checkpoint(path).get("callbacks", {}).get(CALLBACK_KEY)
            state = data and read_state(data)
            if not state or not state.first_optimizer:
                raise ConfigError("holds no plan; it is from a run without ScheduleCallback, or from before its start")
            saved = state.first_optimizer
            plan = saved.plan.resolve()
        return cls(saved, plan, state.plateau, saved.history, Pace.of(per_update, saved.step, saved.consumed))

    def with_requests(self, accepted: list[Accepted]) -> "SavedRun":
        """Add the requests that came after the checkpoint, which a resume makes again."""
        plan, history, scale = self.plan, self.history, scale_of(self.plateau)
        made = {edit.request_id for edit in plan.edits}
        for each in accepted:
            if each.id not in made and each.step >= self.state.step:
                with suppress(ConfigError):  # the resume would set it aside
                    position = self.pace.at(Amount(each.step, UPDATES), *self.pace.start)
                    edited = with_edit(plan, each.request, position, scale, each.id)
                    history = history.closed_at(position, plan, scale) if each.request.cooldown else history
                    plan = edited
        return replace(self, plan=plan, history=history)

    def drawing(self, clock: Clock | None = None, end: Amount | None = None) -> Drawing:
        own = self.plan.main.clock
        end = self.plan.limit or end or Amount(max(2 * self.pace.start[own], 1), own)
        if end.size < self.pace.start.get(end.clock, 0):
            end = Amount(self.pace.start[end.clock], end.clock)
        return drawing_of(self.plan, self.pace, end, scale_of(self.plateau), self.history, clock)
