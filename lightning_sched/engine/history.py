"""What the main rate followed before the present plan, so that a run's past can be drawn as it was."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_sched.engine.plan import Plan
from lightning_sched.schedules.clocks import UPDATES, Position


@dataclass(frozen=True)
class Stage:
    """A part of the run with one plan and one plateau multiplier. Its edits are among those of the present plan."""

    until: Position
    plan: Plan
    plateau_scale: float


@dataclass(frozen=True)
class History:
    known_since: int = 0  # a step. Before it the run had another scheduler, or a format that kept no history
    stages: Sequence[Stage] = ()

    def closed_at(self, position: Position, plan: Plan, plateau_scale: float) -> "History":
        """Return the history with one more stage, in which this plan and multiplier held until `position`."""
        began_at = self.stages[-1].until[UPDATES] if self.stages else 0
        if position[UPDATES] <= began_at:
            return self
        return replace(self, stages=(*self.stages, Stage(position, main_part(plan), plateau_scale)))


def main_part(plan: Plan) -> Plan:
    """Reduce a plan to what the main rate depends on, without the edits."""
    return replace(
        plan,
        groups=(),
        hyperparameters={},
        values={},
        edits=(),
        transition=plan.transition and replace(plan.transition, first_group_rates=()),
        warmup_ends={key: end for key, end in plan.warmup_ends.items() if key == plan.key},
    )
