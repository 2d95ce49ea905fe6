"""`ResolvedSchedule`: a schedule together with the length of the run that it is laid over."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from lightning_sched.config.limits import MAX_NODES
from lightning_sched.schedules.base import LrSchedulerConfig, _Function, whole_run
from lightning_sched.schedules.phase import MissingLength, Phase
from lightning_sched.schedules.rate import LearningRate

Node = tuple[LrSchedulerConfig, Phase]

LENGTHS = ("total_steps", "steps_per_epoch")


def walk(schedule: LrSchedulerConfig, phase: Phase) -> Iterator[Node]:
    """A schedule and all within it, parents first."""
    pending = [(schedule, phase)]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(node[0]._parts(node[1]))


@dataclass(frozen=True)
class ResolvedSchedule:
    """`key` is the name of the schedule in messages."""

    schedule: LrSchedulerConfig
    total_steps: int | None = None
    steps_per_epoch: int | None = None
    key: str = "schedule"

    def __reduce__(self) -> tuple[object, ...]:
        return ResolvedSchedule, (self.schedule, self.total_steps, self.steps_per_epoch, self.key)  # without the curve

    @cached_property
    def phase(self) -> Phase:
        return whole_run(self.total_steps, self.steps_per_epoch, self.key)

    @cached_property
    def rate(self) -> LearningRate:
        return LearningRate(self.schedule.curve(self.phase))

    @cached_property
    def nodes(self) -> list[Node]:
        # Nested `Repeat`s can yield their child twice at each level.
        return list(islice(walk(self.schedule, self.phase), MAX_NODES))

    @cached_property
    def holds_callable(self) -> bool:
        return any(isinstance(schedule, _Function) for schedule, _ in self.nodes)

    @cached_property
    def lengths_used(self) -> list[str]:
        """Those of `total_steps` and `steps_per_epoch` that the values depend on."""
        used = []
        for name in LENGTHS:
            try:
                self.schedule.curve(replace(self, **{name: None}).phase)  # type: ignore[arg-type]
            except MissingLength:
                used.append(name)
        return used
