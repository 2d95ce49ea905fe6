"""`RatePlan`: every group's rate at every step of one optimizer. It is pure, and needs no torch."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from lightning_sched.schedules.plan import Plan, changes, plan_changes
from lightning_sched.schedules.shapes import between

Rates = tuple[float, list[float]]  # the main rate, and each group's


@dataclass
class GroupPlan:
    name: str
    parameters: list[str]
    settings: dict[str, Any]  # as the group was constructed, in built-in types
    ratio: float = 1.0
    own: Plan | None = None  # a schedule in the place of the main one
    added: bool = False  # it joined the optimizer mid-run


@dataclass
class Bridge:
    """A straight line from the rates at a resume: to the schedule (a ramp) or to 0 (a cooldown)."""

    kind: Literal["ramp", "cooldown"]
    start: int
    length: int
    main: float
    groups: list[float]
    scale: float  # the plateau multiplier at the start; later cuts apply to the whole line

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass
class RatePlan:
    main: Plan
    groups: list[GroupPlan]
    own_rate: float = 1.0  # what the main schedule multiplies
    hyperparameters: dict[str, Plan] = field(default_factory=dict)
    bridge: Bridge | None = None

    def at(self, step: int, scale: float) -> Rates:
        """`scale` is the plateau multiplier."""
        bridge = self.bridge
        if bridge is None or (bridge.kind == "ramp" and step >= bridge.end):
            return self._scheduled(step, scale)
        main, rates = self._scheduled(bridge.end, scale) if bridge.kind == "ramp" else (0, [0.0] * len(self.groups))
        remaining = max(bridge.end - step, 0) / bridge.length
        cut = scale / bridge.scale if bridge.scale and bridge.kind == "ramp" else 1.0
        line = [
            between(start * cut, end, remaining) for start, end in zip([bridge.main, *bridge.groups], [main, *rates])
        ]
        return line[0], line[1:]

    def _scheduled(self, step: int, scale: float) -> Rates:
        main = self.main.rate.at(step) * self.own_rate * scale
        return main, [(group.own.rate.at(step) * scale if group.own else main) * group.ratio for group in self.groups]

    def add(self, group: GroupPlan, step: int) -> None:
        self.groups.append(group)
        if self.bridge:
            self.bridge.groups.append((group.own.rate.at(step) if group.own else self.bridge.main) * group.ratio)

    def set_ratio(self, index: int, ratio: float) -> None:
        self.groups[index].ratio = ratio
        if self.bridge:
            self.bridge.groups[index] = self.bridge.main * ratio

    @property
    def cooldown(self) -> Bridge | None:
        return self.bridge if self.bridge and self.bridge.kind == "cooldown" else None

    def plans(self) -> Iterator[Plan]:
        yield self.main
        yield from (group.own for group in self.groups if group.own)
        yield from self.hyperparameters.values()

    def uses(self, length: str) -> bool:
        return any(length in plan.lengths_used for plan in self.plans())

    def to_state(self) -> dict[str, Any]:
        return {
            "main": self.main.to_state(),
            "groups": [vars(group) | {"own": group.own and group.own.to_state()} for group in self.groups],
            "own_rate": self.own_rate,
            "hyperparameters": {key: plan.to_state() for key, plan in self.hyperparameters.items()},
            "bridge": self.bridge and asdict(self.bridge),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "RatePlan":
        return cls(
            Plan.from_state(state["main"]),
            [GroupPlan(**group | {"own": group["own"] and Plan.from_state(group["own"])}) for group in state["groups"]],
            state["own_rate"],
            {key: Plan.from_state(plan) for key, plan in state["hyperparameters"].items()},
            state["bridge"] and Bridge(**state["bridge"]),
        )


def sources(old: Mapping[str, Any], groups: list[GroupPlan]) -> list[list[int]]:
    """For each live group, the saved groups that its parameters come from."""
    homes = {name: index for index, group in enumerate(old["groups"]) for name in group["parameters"]}
    return [list(dict.fromkeys(homes[name] for name in group.parameters if name in homes)) for group in groups]


def rate_changes(old: Mapping[str, Any], plan: RatePlan) -> list[str]:
    """The differences from a saved plan that move a rate."""
    new = plan.to_state()
    lines = plan_changes(old["main"], new["main"], "schedule")
    lines += changes(old["own_rate"], new["own_rate"], "the rate that the schedule multiplies")
    for group, indices in zip(new["groups"], sources(old, plan.groups)):
        for before in (old["groups"][index] for index in indices):
            lines += changes(before["ratio"], group["ratio"], f"group {group['name']}: lr_scale")
            lines += plan_changes(before["own"], group["own"], f"group {group['name']}: schedule")
    return lines


def hyperparameter_changes(old: Mapping[str, Any], new: Mapping[str, Plan]) -> list[str]:
    saved, states = old["hyperparameters"], {key: plan.to_state() for key, plan in new.items()}
    return [
        line
        for key in saved | states
        for line in plan_changes(saved.get(key), states.get(key), f"hyperparameters.{key}")
    ]
