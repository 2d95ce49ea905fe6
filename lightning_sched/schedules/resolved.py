"""`ResolvedSchedule`: a schedule together with the length of its run."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice

from lightning_sched.config.limits import MAX_NODES
from lightning_sched.config.registry import is_ours
from lightning_sched.schedules.base import LrSchedulerConfig, _Function, whole_run
from lightning_sched.schedules.clocks import UPDATES, Clock
from lightning_sched.schedules.phase import MissingLength, Phase
from lightning_sched.schedules.rate import LearningRate

Node = tuple[LrSchedulerConfig, Phase]

LENGTHS = ("total_steps", "steps_per_epoch")
_SAMPLES = 256


def walk(schedule: LrSchedulerConfig, phase: Phase) -> Iterator[Node]:
    """A schedule and all within it, parents first."""
    pending = [(schedule, phase)]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(node[0]._parts(node[1]))


@dataclass(frozen=True)
class ResolvedSchedule:
    """A schedule on one `clock`, which `total_steps` and the steps of its `rate` count.

    `key` is its name in messages.
    """

    schedule: LrSchedulerConfig
    total_steps: int | None = None
    steps_per_epoch: int | None = None
    key: str = "schedule"
    clock: Clock = UPDATES

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))  # without the curve

    @cached_property
    def phase(self) -> Phase:
        return whole_run(self.total_steps, self.steps_per_epoch, self.key, self.clock)

    @cached_property
    def rate(self) -> LearningRate:
        self._refuse_missing_length()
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
        return [name for name in LENGTHS if self._is_needed(name) or self._moves_a_users_shape(name)]

    def _is_needed(self, name: str) -> bool:
        try:
            self._with(name, None).rate  # noqa: B018
        except MissingLength:
            return True
        return False

    def _moves_a_users_shape(self, name: str) -> bool:
        """Whether another length changes the values of a user's shape. It may read a length without `Phase.steps`."""
        length = getattr(self, name)
        return length is not None and self._samples(self) != self._samples(self._with(name, 2 * length + 1))

    def _samples(self, other: "ResolvedSchedule") -> list[object]:
        """The values of the users' shapes within `other`, at steps that this run reaches. A failure gives its type."""
        samples: list[object] = []
        for (shape, phase), (_, own) in zip(other._users_shapes, self._users_shapes):
            reach = _SAMPLES if own._stop is None else max(own._stop - own._start, 1)
            try:
                curve = shape.curve(phase)
                samples += [curve(t) for t in {reach - 1, *(reach * i // _SAMPLES for i in range(_SAMPLES))}]
            except MissingLength:
                raise
            except Exception as error:
                samples.append(type(error))
        return samples

    def _refuse_missing_length(self) -> None:
        """Refuse a user's shape that computes with a length of `None`. It would raise `TypeError`, perhaps mid-run."""
        missing = [name for name in LENGTHS if getattr(self, name) is None]
        if not missing or TypeError not in self._samples(self):
            return
        known = replace(
            self, total_steps=self.total_steps or _SAMPLES, steps_per_epoch=self.steps_per_epoch or _SAMPLES
        )
        if TypeError not in self._samples(known):
            name = next((name for name in missing if TypeError in self._samples(known._with(name, None))), missing[0])
            raise self._users_shapes[0][1]._missing(name, "reads the length of the run")

    def _with(self, name: str, length: int | None) -> "ResolvedSchedule":
        return replace(self, **{name: length})  # type: ignore[arg-type]

    @cached_property
    def _users_shapes(self) -> list[Node]:
        return [node for node in self.nodes if not is_ours(type(node[0]))]
