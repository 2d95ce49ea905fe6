"""The saved state: its records, and how they are written and read. `docs/architecture.md` describes the format.

The field names of these records, and of those within them, are the format's keys.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from fractions import Fraction
from itertools import pairwise
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from lightning_sched.config.base import field_names, to_data
from lightning_sched.config.errors import ConfigError, Key, shown, within
from lightning_sched.plan.guard import GuardProgress
from lightning_sched.plan.plan import Plan
from lightning_sched.plan.plateau import EpochValue, Plateau, PlateauProgress
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.durations import UPDATES, Amount, Clock, Phase, Position
from lightning_sched.schedules.resolved import Curve, RunLength

FORMAT = 3
CALLBACK_KEY = "lightning_sched.ScheduleCallback"  # in a Lightning checkpoint's `callbacks`
_CALLABLE = "a callable"
_PERIODS = (("repeat", "period"), ("step", "step_size"))


@dataclass(frozen=True)
class Consumed:
    """What a run has consumed on one clock beside its updates."""

    amount: int
    since: int = 0  # the step at which counting began. A count from mid-run can serve only a ramp or a cooldown

    def mean(self, step: int) -> Fraction:
        """Of one update, in a run that is at `step`."""
        return Fraction(self.amount, max(step - self.since, 1))


Counts = Mapping[Clock, Consumed]
PerUpdate = Mapping[Clock, Fraction]  # what one update adds on each clock


def paces_of(recent: Sequence[Position], consumed: Counts, growths: Iterable[Fraction]) -> list[PerUpdate]:
    """Those between the `recent` positions, and the whole run's mean, each with updates that grow by these factors.

    Neither kind is enough alone: a resume may have another batch size, and a few batches may not be typical.
    """
    spans = list(pairwise(recent))
    if recent and recent[-1][UPDATES]:  # one of several optimizers may have made no update yet
        start = {UPDATES: 0, **{clock: 0 for clock, count in consumed.items() if not count.since}}
        spans.append((start, recent[-1]))
    return [
        {
            clock: Fraction(last[clock] - first[clock], last[UPDATES] - first[UPDATES])
            * (1 if clock == UPDATES else growth)
            for clock in first.keys() & last.keys()
        }
        for first, last in spans
        for growth in growths
    ]


def may_fit(end: Amount, limit: Amount, position: Position, paces: Iterable[PerUpdate]) -> bool:
    """Whether the run gets to `end` by its `limit`, at one of these paces. Without one it may."""
    if end.clock == limit.clock:
        return end.size <= limit.size
    if position[limit.clock] >= limit.size:
        return position[end.clock] >= end.size

    def updates_until(goal: Amount, pace: PerUpdate) -> int:
        return math.ceil((goal.size - position[goal.clock]) / pace[goal.clock])

    known = [pace for pace in paces if pace.get(end.clock) and pace.get(limit.clock)]
    return not known or any(updates_until(end, pace) <= updates_until(limit, pace) for pace in known)


def position_at(step: int, counts: Counts) -> dict[Clock, int]:
    return {UPDATES: step, **{clock: count.amount for clock, count in counts.items()}}


def on_every_clock(position: Position) -> Position:
    """Complete a position with 0 for each clock that has not been counted."""
    return {**dict.fromkeys(get_args(Clock), 0), **position}


def counting(counts: Counts, clocks: Iterable[Clock], step: int) -> dict[Clock, Consumed]:
    """Return the counts for exactly these clocks. A new count begins at `step`."""
    return {clock: counts.get(clock) or Consumed(0, step) for clock in sorted(clocks) if clock != UPDATES}


def added_up(counts: Counts, amounts: Mapping[Clock, int], step: int) -> dict[Clock, Consumed]:
    """Return the counts after update `step`. A clock without an amount is no longer counted."""
    totals = {}
    for clock, amount in amounts.items():
        count = counts.get(clock) or Consumed(0, step)
        totals[clock] = Consumed(count.amount + amount, count.since)
    return totals


def as_metrics(counts: Counts) -> list[tuple[str, float]]:
    numbers = [Amount(count.amount, clock).as_number() for clock, count in counts.items() if count.since == 0]
    return [(f"consumed/{unit}", value) for unit, value in numbers]


@dataclass(frozen=True)
class Stage:
    """A part of the run with one plan and one plateau multiplier. Its edits are among those of the present plan."""

    until: Position
    plan: Plan
    plateau_scale: float


@dataclass(frozen=True)
class History:
    """What the main rate followed before the present plan, so that a run's past can be drawn as it was."""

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
        finished_warmups={key: kept for key, kept in plan.finished_warmups.items() if key == plan.key},
    )


@dataclass(frozen=True)
class Release:
    """The step at which an optimizer was handed over, and the rates that it had when it was saved."""

    step: int
    rates: Sequence[float] = ()


@dataclass(frozen=True)
class OptimizerState:
    step: int
    plan: Plan
    optimizer_type: str
    defaults: Mapping[str, Any]  # the optimizer's, which a group that is added inherits
    unfrozen: Sequence[str]  # the parameters that were frozen at first or were added, and required a gradient
    lengths_used: Sequence[str]  # these two stand in for schedules that cannot be restored
    function_values: Sequence[float]
    consumed: Counts = field(default_factory=dict)
    history: History = field(default_factory=History)
    release: Release | None = None
    values: Mapping[str, float] = field(default_factory=dict)  # what the module's scheduled attributes held
    guard: GuardProgress = field(default_factory=GuardProgress)
    is_on_trial: bool = False  # its ramp or cooldown has yet to be judged by the run's pace

    def last_values(self) -> Mapping[str, float]:
        """Format 2 did not keep them, so there they come from the plan."""
        with suppress(ConfigError):
            last = {**position_at(self.step, self.consumed), UPDATES: max(self.step - 1, 0)}
            return self.values or {path: each.at(last) for path, each in self.plan.value_schedules.items()}
        return {}


@dataclass(frozen=True)
class RealEpoch:
    """A whole epoch, and the number of batches that its data had `stated`."""

    batches: int  # those that went into an update
    begun: int
    stated: int | None


@dataclass(frozen=True)
class State:
    optimizers: Sequence[OptimizerState | None] = ()
    plateau: PlateauProgress | None = None
    uncounted: Mapping[Clock, int] = field(default_factory=dict)  # consumed since the last update
    awaits_step: bool = False  # a `Scheduler` has counted an update before its loop has called `step` for it
    last_validated_batch: int | None = None  # this and the rest are a Trainer's
    swa_has_started: bool = False
    epoch_value: EpochValue | None = None  # of the plateau's metric, if its epoch has not been counted
    first_global_step: int = 0  # at which the schedule began, on a Trainer whose epochs were reset
    first_epoch: int = 0  # likewise
    real_epoch: RealEpoch | None = None  # by which the run is planned, if its data misstates its length
    latest_epoch: RealEpoch | None = None

    @property
    def is_released(self) -> bool:
        return any(each and each.release for each in self.optimizers)

    def of_optimizer(self, index: int) -> OptimizerState | None:
        return self.optimizers[index] if index < len(self.optimizers) else None

    @property
    def first_optimizer(self) -> OptimizerState | None:
        return next(filter(None, self.optimizers), None)


def scale_of(progress: PlateauProgress | None) -> float:
    return progress.scale if progress else 1.0


def for_new_optimizers(state: State) -> State:
    """Without what had happened to the old ones: added groups, unfreezing and a release. The type may change."""

    def constructed(saved: OptimizerState) -> OptimizerState:
        groups = [each for each in saved.plan.groups if not each.added]
        return replace(saved, plan=replace(saved.plan, groups=groups), unfrozen=(), release=None, optimizer_type="")

    return replace(state, optimizers=[saved and constructed(saved) for saved in state.optimizers])


@dataclass(frozen=True)
class _Unavailable(LrSchedulerConfig, tag="<unavailable>"):
    """A saved schedule that cannot be restored. It can be compared, and fails only if it is evaluated."""

    data: Any
    reason: str

    any_clock = True

    def curve(self, phase: Phase) -> Curve:
        raise ConfigError(self.reason)


def write_state(state: State) -> dict[str, Any]:
    """The state in built-in types, which JSON and a weights-only `torch.load` both accept."""
    return {"format": FORMAT, **as_data(state)}


def check_format(number: Any) -> None:
    if number not in range(1, FORMAT + 1):
        problem = f"the checkpoint's lightning_sched state has format {shown(number)}"
        raise ConfigError(f"{problem}, and this release reads formats 1 to {FORMAT}; upgrade lightning_sched")


def read_state(data: Mapping[str, Any]) -> State:
    body = dict(data)
    check_format(number := body.pop("format", None))
    try:
        body = _from_format_1(body) if number == 1 else body
        state: State = _read(State, _with_rounded_periods(body, RunLength()) if number < 3 else body)
    except (AttributeError, LookupError, TypeError):
        problem = f"the checkpoint's lightning_sched state has format {number}, but unknown contents"
        raise ConfigError(f"{problem}; unless it is damaged, upgrade lightning_sched") from None
    return state


def as_data(value: Any) -> Any:
    """A record, or any part of one, as it is saved."""
    if isinstance(value, _Unavailable):
        return value.data
    if isinstance(value, LrSchedulerConfig):
        try:
            return to_data(value)
        except ConfigError:
            return _CALLABLE
    if is_dataclass(value):
        record = Plateau if isinstance(value, Plateau) else value  # a subclass's own fields move no rate
        return {each.name: as_data(getattr(value, each.name)) for each in fields(record)}
    if isinstance(value, Mapping):
        return {key: as_data(item) for key, item in value.items()}
    return [as_data(item) for item in value] if isinstance(value, list | tuple) else value


def _read(hint: Any, data: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return None if data is None else _read(arguments[0], data)
    if origin is Sequence:
        return tuple(_read(arguments[0], item) for item in data)
    if origin is Mapping:
        return {key: _read(arguments[1], item) for key, item in data.items()}
    if hint is LrSchedulerConfig:
        return _read_schedule(data)
    if isinstance(hint, type) and is_dataclass(hint):
        hints = get_type_hints(hint)
        return hint(**{name: _read(hints[name], item) for name, item in data.items()})
    return data


def _read_schedule(data: Any) -> LrSchedulerConfig:
    if data == _CALLABLE:
        return _Unavailable(data, "the checkpoint's schedule was a callable, which could not be saved")
    try:
        with within("the checkpoint's schedule"):
            return LrSchedulerConfig._read_whole(data)
    except ConfigError as error:  # such as a user's shape that has not been imported
        return _Unavailable(data, str(error))


def _with_rounded_periods(data: Any, run: RunLength) -> Any:
    """Up to format 2, a run rounded its periods. Its plans must say so, for a resume to see that the rates change."""
    if isinstance(data, list | tuple):
        return [_with_rounded_periods(item, run) for item in data]
    if not isinstance(data, Mapping):
        return data
    if {"schedule", "groups"} <= data.keys():  # a plan
        run = RunLength(data["total_steps"], data["steps_per_epoch"], data.get("budget"))
    rounded = {key: _with_rounded_periods(item, run) for key, item in data.items()}
    for tag, name in _PERIODS:
        if data.get("type") == tag and not run.is_whole(data[name]):
            rounded[name] = run.measure(data[name], Key((name,))).as_duration()
    return rounded


def _from_format_1(old: Mapping[str, Any]) -> dict[str, Any]:
    plateau = old["plateau"]
    return {
        "optimizers": [each and _optimizer_from_format_1(each) for each in old["optimizers"]],
        "plateau": plateau
        and {"config": {key: plateau["config"][key] for key in field_names(Plateau)}, **plateau["progress"]},
        "last_validated_batch": plateau and plateau["last_batch"],
        "swa_has_started": old.get("stood_down", False),
    }


def _optimizer_from_format_1(old: Mapping[str, Any]) -> dict[str, Any]:
    lengths_used = set()

    def schedule(saved: Mapping[str, Any]) -> Any:
        lengths_used.update(saved["uses"])
        return saved["schedule"] or _CALLABLE

    groups = [dict(group, schedule=group["own"] and schedule(group["own"])) for group in old["groups"]]
    plan = {
        "schedule": schedule(old["main"]),
        "groups": [{key: value for key, value in group.items() if key != "own"} for group in groups],
        "total_steps": old["main"]["total_steps"],
        "steps_per_epoch": old["main"]["steps_per_epoch"],
        "base_rate": old["own_rate"],
        "hyperparameters": {name: schedule(saved) for name, saved in old["hyperparameters"].items()},
    }
    if bridge := old["bridge"]:
        names = {"main": "first_rate", "groups": "first_group_rates", "scale": "plateau_scale"}
        plan["transition"] = {names.get(key, key): value for key, value in bridge.items()}
    renamed = {"optimizer_type": old["type"], "unfrozen": old["thawed"], "function_values": old["samples"]}
    return {
        "step": old["step"],
        "plan": plan,
        "history": {"known_since": old["step"]},
        "defaults": old["defaults"],
        "lengths_used": sorted(lengths_used),
    } | renamed
