"""`Plan`: a schedule together with the length of the run that it is laid over."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from lightning_sched.config.base import to_data
from lightning_sched.config.errors import ConfigError, printable, within
from lightning_sched.config.limits import MAX_NODES
from lightning_sched.schedules.base import LrSchedulerConfig, _Function, _Resolved, whole_run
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
class Plan:
    """`key` is the name of the schedule in messages."""

    schedule: LrSchedulerConfig
    total_steps: int | None = None
    steps_per_epoch: int | None = None
    key: str = "schedule"

    @cached_property
    def phase(self) -> Phase:
        return whole_run(self.total_steps, self.steps_per_epoch, self.key)

    @cached_property
    def rate(self) -> LearningRate:
        return LearningRate(_Resolved(self.schedule, self.phase))

    @cached_property
    def nodes(self) -> list[Node]:
        # Nested `Repeat`s can yield their child twice at each level.
        return list(islice(walk(self.schedule, self.phase), MAX_NODES))

    @cached_property
    def holds_callable(self) -> bool:
        return any(isinstance(schedule, _Function) for schedule, _ in self.nodes)

    @cached_property
    def lengths_used(self) -> dict[str, int | None]:
        """Those of `total_steps` and `steps_per_epoch` that the rates depend on."""
        used = {}
        lengths = {name: getattr(self, name) for name in LENGTHS}
        for name in LENGTHS:
            try:
                self.schedule.init(**(lengths | {name: None}))
            except MissingLength:
                used[name] = lengths[name]
        return used

    def to_state(self) -> dict[str, Any]:
        """Built-in types only. A schedule that holds a callable is saved as `None`."""
        return {
            "schedule": None if self.holds_callable else to_data(self.schedule),
            "total_steps": self.total_steps,
            "steps_per_epoch": self.steps_per_epoch,
            "uses": list(self.lengths_used),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Plan":
        if state["schedule"] is None:
            raise ConfigError("the checkpoint's schedule was a callable, which could not be saved")
        with within("the checkpoint's schedule"):
            schedule = LrSchedulerConfig._read_whole(state["schedule"])
        return cls(schedule, state["total_steps"], state["steps_per_epoch"])


def plan_changes(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None, key: str) -> list[str]:
    """How two saved plans differ, as lines like `schedule.initial_lr: 0.1 -> 0.01`."""
    if old is None or new is None:
        return [] if old is new else [f"{key}: {'added' if old is None else 'removed'}"]
    lines = changes(old["schedule"] or "a callable", new["schedule"] or "a callable", key)
    for name in LENGTHS:
        if name in old["uses"] and name in new["uses"]:
            lines += changes(old[name], new[name], name)
    return lines


def changes(old: Any, new: Any, key: str) -> list[str]:
    """How two trees of plain data differ, one line for each changed leaf."""
    if old == new:
        return []
    if isinstance(old, dict) and isinstance(new, dict) and old.get("type") == new.get("type"):
        return [line for name in old | new for line in changes(old.get(name), new.get(name), f"{key}.{name}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [line for i, pair in enumerate(zip(old, new)) for line in changes(*pair, f"{key}.{i}")]
    return [printable(f"{key}: {_brief(old)} -> {_brief(new)}")]


def _brief(data: Any) -> str:
    if isinstance(data, dict):
        fields = (f"{name}={_brief(value)}" for name, value in data.items() if name != "type" and value is not None)
        return f"{data.get('type', '')}({', '.join(fields)})"
    if isinstance(data, list):
        return f"[{', '.join(map(_brief, data[:6]))}{', ...' if len(data) > 6 else ''}]"
    return str(data)
