"""`Plan`: every value of one optimizer as a pure function of a position in the run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

from lightning_sched.config.errors import ConfigError
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.combinators import COOLDOWN_SHAPES, Cooldown, CooldownShape, Warmup
from lightning_sched.schedules.durations import UPDATES, Amount, Clock, Position
from lightning_sched.schedules.planned import PlannedSchedule
from lightning_sched.schedules.resolved import Curve, RunLength, sample_steps, top_near
from lightning_sched.schedules.shapes import between

BETAS = {"momentum": 0, "beta_2": 1}  # the names for the entries of a group's `betas`
_ENDLESS_HORIZON = 100_000  # how far ahead a run of unknown length is looked at
_ENDLESS_AMOUNT = 10**15  # the same in tokens, samples or milliseconds


@dataclass  # not frozen, which would double the cost of making one at each step
class Values:
    main: float  # the main schedule's learning rate
    groups: Sequence[float]  # each parameter group's
    hyperparameters: Sequence[tuple[str, float]] = field(default=(), init=False)
    attributes: Sequence[tuple[str, float]] = field(default=(), init=False)  # the module's, which `values=` schedules
    consumed: Sequence[tuple[str, float]] = field(default=(), init=False)  # before this update

    def metrics(self, name: str, group_names: tuple[str, ...], optimizer_index: int = 0) -> dict[str, float]:
        """`name` for the main rate, `name/<group>` if there are several groups, and each other value's key."""
        name = numbered(name, optimizer_index)
        metrics = {name: self.main}
        if len(self.groups) > 1:
            metrics.update(zip(_group_keys(name, group_names), self.groups))
        for key, value in self.hyperparameters:
            setting, slash, group = key.partition("/")
            metrics[numbered(setting, optimizer_index) + slash + group] = value
        for path, value in self.attributes:
            metrics[f"values/{path}" if path in metrics else path] = value
        metrics.update(self.consumed)
        return metrics


def numbered(name: str, optimizer_index: int) -> str:
    """The second optimizer's `lr` is `lr-1`."""
    return f"{name}-{optimizer_index}" if optimizer_index else name


@lru_cache(maxsize=16)
def _group_keys(name: str, group_names: tuple[str, ...]) -> list[str]:
    return [f"{name}/{group}" for group in group_names]


@dataclass(frozen=True)
class Transition:
    """A line from the rates at its start, before any edit's scale, to the schedule (a ramp) or to 0 (a cooldown)."""

    start: int
    first_rate: float
    first_group_rates: Sequence[float]
    plateau_scale: float  # at the start
    kind: Literal["ramp", "cooldown"]
    length: int
    clock: Clock = UPDATES  # of `start` and `length`
    shape: CooldownShape = "linear"
    is_an_edit: bool = False
    overrides: float | str | None = None  # of an edit: the `cooldown_from_checkpoint` that its run was started with

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def end_place(self) -> str:
        return Amount(self.end, self.clock).as_place()

    @property
    def key(self) -> str:
        """The setting that a cooldown comes from."""
        return "cooldown" if self.is_an_edit else "cooldown_from_checkpoint"

    def starts_at(self, position: Position) -> bool:
        return position.get(self.clock, 0) == self.start

    def is_over(self, position: Position) -> bool:
        return position[self.clock] >= self.end

    def rates_at(self, position: Position, target: Values, plateau_scale: float | None = None) -> Values:
        """Return the rates on the way to `target`. Plateau cuts since the start apply to the whole line."""
        remaining = min(max(self.end - position[self.clock], 0) / self.length, 1.0)
        if self.shape != "linear":
            remaining = COOLDOWN_SHAPES[self.shape](1 - remaining)
        cut = plateau_scale / self.plateau_scale if plateau_scale is not None and self.plateau_scale else 1.0
        groups = [between(first * cut, last, remaining) for first, last in zip(self.first_group_rates, target.groups)]
        return Values(between(self.first_rate * cut, target.main, remaining), groups)

    def with_group_rate(self, index: int, first_rate: float) -> "Transition":
        """Set where one group's line starts. The index after the last group adds one."""
        rates = self.first_group_rates
        return replace(self, first_group_rates=(*rates[:index], first_rate, *rates[index + 1 :]))


@dataclass(frozen=True)
class Edit:
    kind: Literal["scale", "cooldown"]
    step: int  # the first update that it applies to
    clock: Clock  # of `start` and `length`
    start: int
    length: int
    factor: float = 1.0
    request_id: str | None = None  # if it came from a control folder

    def multiplier(self, position: Position) -> float:
        if position[UPDATES] < self.step:
            return 1.0
        done = position[self.clock] - self.start
        return self.factor if done >= self.length else 1 + (self.factor - 1) * done / self.length

    def __str__(self) -> str:
        length, end = Amount(self.length, self.clock), Amount(self.start + self.length, self.clock)
        if self.kind == "cooldown":
            return f"from step {self.step}, all rates cool down to 0 over {length}; the run stops at {end.as_place()}"
        reached = f", which is reached over {length}" if self.length else ""
        return f"from step {self.step}, all rates are multiplied by {self.factor:g}{reached}"


@dataclass(frozen=True)
class GroupPlan:
    """One parameter group. Its learning rate is `ratio` times its own `schedule`, or else the main one."""

    name: str
    parameters: Sequence[str]
    settings: Mapping[str, Any]  # as the group was constructed, in built-in types
    ratio: float = 1.0
    schedule: LrSchedulerConfig | None = None
    added: bool = False  # it joined the optimizer mid-run
    constructed_ratio: float | None = None  # kept once an `lr_scale` that was set mid-run has replaced it
    hyperparameters: Mapping[str, LrSchedulerConfig] = field(default_factory=dict)  # these win over the plan's
    peak: float | None = None  # the main schedule is scaled to peak here, before `ratio` applies


@dataclass(frozen=True)
class Plan:
    schedule: LrSchedulerConfig
    groups: Sequence[GroupPlan]
    total_steps: int | None = None
    steps_per_epoch: int | None = None
    base_rate: float = 1.0  # what the main schedule multiplies: the optimizer's own rate under `relative`
    hyperparameters: Mapping[str, LrSchedulerConfig] = field(default_factory=dict)
    transition: Transition | None = None
    key: str = "schedule"  # the main schedule's name in messages
    budget: str | None = None  # in the place of `total_steps`
    values: Mapping[str, LrSchedulerConfig] = field(default_factory=dict)  # by the path of the module's attribute
    # By a schedule's key: where its opening warmup has ended, if that has a clock of its own.
    warmup_ends: Mapping[str, Position] = field(default_factory=dict)
    edits: Sequence[Edit] = ()  # the latest cooldown among them is also the `transition`
    shift: int = 0  # see `RunLength`
    # By a schedule's key, and then by a field's path within it: the length of a warmup that a new one has not moved.
    finished_warmups: Mapping[str, Mapping[str, int | str]] = field(default_factory=dict)

    @cached_property
    def run(self) -> RunLength:
        return RunLength(self.total_steps, self.steps_per_epoch, self.budget, self.shift)

    @cached_property
    def main(self) -> PlannedSchedule:
        return self._planned(self.schedule, self.key)

    @cached_property
    def group_schedules(self) -> dict[int, PlannedSchedule]:
        """The schedule of each group that has its own, by the group's index."""
        return {
            index: self._planned(group.schedule, f"groups.{group.name}.schedule")
            for index, group in enumerate(self.groups)
            if group.schedule
        }

    @cached_property
    def hyperparameter_schedules(self) -> dict[tuple[str, int | None], PlannedSchedule]:
        """The schedules of settings, by the setting's name and the group's index. `None` means all groups."""
        schedules: dict[tuple[str, int | None], PlannedSchedule] = {}
        for name, schedule in self.hyperparameters.items():
            schedules[name, None] = self._planned(schedule, f"hyperparameters.{name}")
        for index, group in enumerate(self.groups):
            for name, schedule in group.hyperparameters.items():
                schedules[name, index] = self._planned(schedule, f"groups.{group.name}.hyperparameters.{name}")
        return schedules

    @cached_property
    def value_schedules(self) -> dict[str, PlannedSchedule]:
        return {path: self._planned(schedule, f"values.{path}") for path, schedule in self.values.items()}

    @cached_property
    def group_names(self) -> tuple[str, ...]:
        return tuple(group.name for group in self.groups)

    @cached_property
    def ratios(self) -> list[float]:
        """Each group's rate over that of the schedule which it follows."""
        if all(group.peak is None for group in self.groups):
            return [group.ratio for group in self.groups]
        if self.main.resolved.holds_callable:
            raise ConfigError(
                "holds a function, whose peak is unknown; give a group lr_scale in the place of lr", self.key
            )
        whole = replace(self, edits=(), transition=None, shift=0, warmup_ends={}, finished_warmups={})
        inner: Any = self.schedule
        while isinstance(inner, Cooldown):
            inner = inner.scheduler
        if isinstance(inner, Warmup):  # a short trial may end within it, and must have the rates of the long run
            whole = replace(whole, schedule=LrSchedulerConfig.parse(inner.scheduler))
        if not (top := main_peak(whole)):
            raise ConfigError("is 0 throughout, so it has no shape that a group's lr could peak on", self.key)
        return [group.ratio * (1.0 if group.peak is None else group.peak / top) for group in self.groups]

    @cached_property
    def scheduled_keys(self) -> set[str]:
        """The keys of a parameter group that the hyperparameters write."""
        names = {name for name, _ in self.hyperparameter_schedules}
        return names | {"betas"} if names & BETAS.keys() else names

    @cached_property
    def shared_decays(self) -> list[float]:
        """The constructed decays of the groups that follow the shared decay schedule. An empty one sets no ratio."""
        following = [group for group in self.groups if not group.added and "weight_decay" not in group.hyperparameters]
        deciding = [group for group in following if group.parameters and group.settings.get("weight_decay")]
        return [float(group.settings.get("weight_decay") or 0) for group in deciding or following]

    @cached_property
    def top_decay(self) -> float:
        return max(self.shared_decays, default=0.0)

    @property
    def rate_schedules(self) -> list[PlannedSchedule]:
        return [self.main, *self.group_schedules.values()]

    @property
    def other_schedules(self) -> list[PlannedSchedule]:
        return [*self.hyperparameter_schedules.values(), *self.value_schedules.values()]

    @property
    def all_schedules(self) -> list[PlannedSchedule]:
        return [*self.rate_schedules, *self.other_schedules]

    @cached_property
    def warming_up(self) -> list[PlannedSchedule]:
        """The schedules that are still in an opening warmup with its own clock."""
        return [each for each in self.all_schedules if each.opening and each.warmup_end is None]

    @cached_property
    def clocks(self) -> set[Clock]:
        """The clocks that must have been counted from the start of the run."""
        clocks = {clock for schedule in self.all_schedules for clock in schedule.clocks}
        return clocks | {self.run.clock or UPDATES, UPDATES}

    @cached_property
    def counted_clocks(self) -> set[Clock]:
        """The clocks, other than updates, that the run must count from now on."""
        lines: list[Edit | Transition | None] = [*self.edits, self.transition]
        return (self.clocks | {line.clock for line in lines if line}) - {UPDATES}

    @cached_property
    def lengths_used(self) -> list[str]:
        """Those of `total_steps`, `steps_per_epoch` and `budget` that any value depends on."""
        return sorted({name for schedule in self.all_schedules for name in schedule.lengths_used})

    @property
    def cooldown(self) -> Transition | None:
        return self.transition if self.transition and self.transition.kind == "cooldown" else None

    @cached_property
    def limit(self) -> Amount | None:
        """Where the run is meant to stop, if that is known."""
        return Amount(self.cooldown.end, self.cooldown.clock) if self.cooldown else self.run.total

    @cached_property
    def end(self) -> int | None:
        """The `limit`, if it is a number of updates."""
        return self.limit.size if self.limit and self.limit.clock == UPDATES else None

    def resolve(self) -> "Plan":
        """Raise now for a schedule that cannot be evaluated, such as one that lacks a length."""
        for schedule in self.all_schedules:
            schedule.resolved.rate  # noqa: B018
        return self

    def rates_at(self, position: Position, plateau_scale: float = 1.0) -> Values:
        curve, clock, ratios = self._shortcut
        try:  # most updates come this way. An unusual value takes the other, which explains it
            if curve and type(value := curve(position[clock])) is float and 0 <= value < math.inf:
                main = value * self.base_rate * plateau_scale
                return Values(main, [main * ratios[0]] if len(ratios) == 1 else [main * ratio for ratio in ratios])
        except OverflowError:
            pass
        values, multiplier = self.unscaled_rates_at(position, plateau_scale), self.multiplier_at(position)
        return Values(values.main * multiplier, [rate * multiplier for rate in values.groups])

    def multiplier_at(self, position: Position) -> float:
        """The product of the multipliers of all edits."""
        return math.prod(edit.multiplier(position) for edit in self.edits)

    def unscaled_rates_at(self, position: Position, plateau_scale: float = 1.0) -> Values:
        line = self.transition
        if line and line.kind == "cooldown":
            return line.rates_at(position, Values(0.0, [0.0] * len(self.groups)))
        if line and not line.is_over(position):
            # A schedule on another clock has no known value at the ramp's end, so the ramp heads for its present one.
            target = self.unscaled_rates_at({**position, line.clock: line.end}, plateau_scale)
            return line.rates_at(position, target, plateau_scale)
        main = self.main.at(position) * self.base_rate * plateau_scale
        rates = [main * ratio for ratio in self.ratios]
        for index in self.group_schedules:
            rates[index] = self.group_schedules[index].at(position) * plateau_scale * self.groups[index].ratio
        return Values(main, rates)

    def with_group(self, index: int, group: GroupPlan, position: Position) -> "Plan":
        """Replace a group at `position`. The index after the last group adds one."""
        plan = replace(self, groups=(*self.groups[:index], group, *self.groups[index + 1 :]))
        if self.transition is None:
            return plan
        if index < len(self.groups) and self.ratios[index]:
            rate = self.transition.first_group_rates[index] / self.ratios[index]
        else:
            rate = plan.group_schedules[index].at(position) if group.schedule else self.transition.first_rate
        return replace(plan, transition=self.transition.with_group_rate(index, rate * plan.ratios[index]))

    def function_values(self, step: int) -> list[float]:
        """Return what each function schedule gave for the update before `step`.

        Nothing else of a function can be saved.
        """
        schedules = [each.opening.rest if each.opening else each.resolved for each in self.all_schedules]
        return sorted({each.rate.at(max(step - 1, 0)) for each in schedules if each.holds_callable})

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}  # without the curves

    @cached_property
    def _shortcut(self) -> tuple[Curve | None, Clock, list[float]]:
        """The main curve if nothing else moves a rate, with its clock and the groups' ratios."""
        is_alone = not (self.edits or self.transition or self.group_schedules)
        return self.main.curve if is_alone else None, self.main.clock, self.ratios

    def _planned(self, schedule: LrSchedulerConfig, key: str) -> PlannedSchedule:
        for path, length in self.finished_warmups.get(key, {}).items():
            schedule = _with_field(schedule, path.split("."), length)
        return PlannedSchedule(schedule, self.run, key, self.warmup_ends.get(key))


def _with_field(node: Any, path: Sequence[str], value: Any) -> Any:
    if not path:
        return value
    name, *rest = path
    if isinstance(node, tuple):
        return tuple(_with_field(each, rest, value) if i == int(name) else each for i, each in enumerate(node))
    return replace(node, **{name: _with_field(getattr(node, name), rest, value)}) if hasattr(node, name) else node


def peak_rates(plan: Plan, start: Position | None = None, plateau_scale: float = 1.0) -> list[float]:
    """Each group's highest rate from `start` on, as far as samples of the plan show."""
    peaks = [0.0] * len(plan.groups)
    for _, rates in sampled_rates(plan, start, plateau_scale):
        peaks = list(map(max, peaks, rates))
    return peaks


def sampled_rates(
    plan: Plan, start: Position | None = None, plateau_scale: float = 1.0
) -> Iterator[tuple[Position, Sequence[float]]]:
    """The groups' rates on both sides of every turn, in between, and at the peak."""
    start = start or dict.fromkeys([UPDATES, *plan.counted_clocks], 0)
    for position in _sampled_positions(plan, start):
        with suppress(Exception):  # a user's function need not have a value before its update is due
            yield position, plan.rates_at(position, plateau_scale).groups


def _sampled_positions(plan: Plan, start: Position) -> Iterator[Position]:
    positions, samples = [start], []
    for schedule in plan.rate_schedules:
        resolved, clock = schedule.resolved, schedule.clock
        horizon = start[clock] + (_ENDLESS_HORIZON if clock == UPDATES else _ENDLESS_AMOUNT)
        stop = max(plan.limit.size if plan.limit and plan.limit.clock == clock else horizon, start[clock] + 1)
        steps = sample_steps(replace(resolved, total_steps=resolved.total_steps or stop), stop)
        samples.append([start[clock], *(t for t in steps if t > start[clock])])
        positions += [{**start, clock: t} for t in samples[-1]]
        if schedule.opening and schedule.warmup_end is None:
            positions.append({**start, schedule.opening.length.clock: schedule.opening.length.size})
    yield from {tuple(each.items()): each for each in positions}.values()
    for schedule, steps in zip(plan.rate_schedules, samples):
        with suppress(Exception):  # likewise
            yield {**start, schedule.clock: top_near(schedule.resolved, steps)}


def rate_meant(plan: Plan, rates: Sequence[float]) -> float | None:
    """The first of these rates that the schedule was written to peak at. A warmup can hide the start of its decay."""
    resolved, reached = plan.main.resolved, main_peak(plan)
    written = [getattr(each, each._peak_field) for each, _ in resolved.nodes if each._peak_field]
    for rate in rates:
        is_written = rate in written and rate / 2 < reached <= rate
        # A function does not show its numbers, so it gets some leeway. Among many rates, any peak is near one.
        is_distinct = rate == rates[0] or len(set(rates)) <= 3
        leeway = (0.2 if is_distinct else 0.01) if resolved.holds_callable else 1e-6
        if is_written or rate * (1 - leeway) <= reached <= rate * (1 + 1e-6):
            return rate
    return None


def main_peak(plan: Plan, start: Position | None = None, plateau_scale: float = 1.0) -> float:
    line = plan.transition and replace(plan.transition, first_group_rates=(plan.transition.first_rate,))
    return peak_rates(replace(plan, groups=(GroupPlan("main", (), {}),), transition=line), start, plateau_scale)[0]
