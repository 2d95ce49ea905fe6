"""Makes the plan for a run's length, and keeps it up to date as that changes. Every adapter and `show` start here."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple, cast

from lightning_sched.config.errors import ConfigError, Key, Phrase, about, suggest, within
from lightning_sched.config.readers import read_non_negative
from lightning_sched.plan.options import Options
from lightning_sched.plan.plan import BETAS, GroupPlan, Plan, sampled_rates
from lightning_sched.plan.state import OptimizerState, RealEpoch
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.checks import check_ends, check_peak, check_schedule
from lightning_sched.schedules.combinators import Cooldown, Repeat, Sequential, Warmup
from lightning_sched.schedules.durations import UPDATES, Amount, MissingLength, Phase, Position, name_of, split
from lightning_sched.schedules.planned import PlannedSchedule
from lightning_sched.schedules.resolved import LENGTHS, Node, ResolvedSchedule, sample_steps
from lightning_sched.schedules.shapes import Linear, MultiStep, Noam, OneCycle, Piecewise, Step

Lengths = Mapping[str, Any]  # the fields of `RunLength`, and a `time_limit` that can serve as a budget

DRIFT = 0.01  # the share of a run by which it may vary, if its data misstates its length
_LEEWAY = 1.1  # by which epochs of one kind differ


@dataclass(frozen=True)
class RemainingRun:
    """The rest of a run, from a place in it. `None` stands for unknown or unlimited."""

    batches: int | None = None  # the batches in an epoch
    epochs_left: int | None = None  # this one included
    steps_left: int | None = None  # by `max_steps`
    is_a_stream: bool = False  # whose stated length may be wrong
    may_vary: bool = False  # whether later epochs may state another length
    epoch: int = 0
    batch: int | None = 0  # the index of the next batch, or `None` if this epoch has none left
    epochs_done: int | None = 0  # since the schedule began, or `None` if it need not keep its place in them
    ends_at: int | None = None  # the batches of this epoch, if they are known to differ from those of the others
    accumulation: Callable[[int], int] = lambda epoch: 1
    settled_from: int = 0  # the epoch from which the accumulation no longer changes
    carried: int | None = None  # the batches of an unfinished accumulation, if that goes on into the next epoch

    @property
    def updates_left(self) -> int | None:
        by_epochs = None if self.epochs_left is None else self.updates_in(self.epochs_left)
        return min((limit for limit in (by_epochs, self.steps_left) if limit is not None), default=None)

    def updates_in(self, epochs: int) -> int | None:
        """The updates of the next `epochs` epochs, of which the first may be under way."""
        if self.batches is None:
            return None
        if epochs < 1:
            return 0
        accumulation, own = self.accumulation(self.epoch), self.ends_at or self.batches
        if self.carried is not None:
            batches = (epochs - 1) * self.batches + (0 if self.batch is None else own - self.batch)
            return (self.carried + batches) // accumulation
        if self.batch is None:
            first = 0
        elif self.batch >= own:  # this epoch is longer than expected, so look ahead by a little at a time
            first = 1 + (self.batch - own) // (8 * accumulation)
        else:
            first = math.ceil(own / accumulation) - self.batch // accumulation
        end = self.epoch + epochs
        settled = min(max(self.settled_from, self.epoch + 1), end)
        changing = sum(self._per_epoch(epoch) for epoch in range(self.epoch + 1, settled))
        return first + changing + (end - settled) * self._per_epoch(settled)

    @property
    def steps_per_epoch(self) -> int | None:
        """The updates in an epoch, or `None` if the epochs of the run differ."""
        if self.batches is None or (self.carried is not None and self.batches % self.accumulation(self.epoch)):
            return None
        last = self.settled_from if self.epochs_left is None else self.epoch + self.epochs_left - 1
        counts = {self._per_epoch(epoch) for epoch in range(max(min(last, self.settled_from), 0) + 1)}
        return counts.pop() if len(counts) == 1 else None

    @property
    def growths(self) -> set[Fraction]:
        """The accumulations from now on, each over the present one."""
        epochs = range(self.epoch, max(self.settled_from, self.epoch) + 1)
        return {Fraction(self.accumulation(epoch), self.accumulation(self.epoch)) for epoch in epochs}

    def lengths(self, step: int) -> Lengths:
        """Return the lengths of the whole run, of which `step` updates are done."""
        left, per_epoch, shift = self.updates_left, self.steps_per_epoch, 0
        if per_epoch is not None and self.epochs_done is not None:
            shift = (self.epochs_done + 1) * per_epoch - cast(int, self.updates_in(1)) - step
        return {
            "total_steps": None if left is None else max(step + left, 1),
            "steps_per_epoch": per_epoch,
            "shift": shift,
        }

    def why_unknown(self, argument: str) -> str:
        if argument == "budget":
            return "the run has none"
        if self.batches is None and (argument == "steps_per_epoch" or self.epochs_left is not None):
            return "the training data has no length"
        if argument == "steps_per_epoch":
            return "the epochs of this run differ in their number of updates"
        return "the Trainer has neither max_steps nor max_epochs"

    def _per_epoch(self, epoch: int) -> int:
        assert self.batches is not None
        return math.ceil(self.batches / self.accumulation(epoch))


@dataclass
class Epochs:
    """Epochs are taken to be as long as the last whole one was, for as long as the data states the same length."""

    real: RealEpoch | None = None  # if that is not the stated length
    last: RealEpoch | None = None  # that has run whole
    resumed_at: int = 0  # the batch at which this epoch was resumed. If that is not 0, it does not tell its length

    def length(self, stated: int | None) -> int | None:
        return self.real.batches if self.real and self.real.stated == stated else stated

    def reach(self, batch: int) -> None:
        """An epoch that goes on well past the last one shows that the last one was an exception."""
        if self.real and self.real.stated and not self.resumed_at and batch > self.real.begun * _LEEWAY + 1:
            self.real = None

    def end(self, epoch: RealEpoch, is_stopping: bool, is_cut: bool = False) -> bool:
        """Return whether this epoch was whole.

        A short one after a longer one may be an exception, too. So may a first one that `is_cut` by the program.
        """
        if is_cut and epoch.stated and not self.last:
            self.last = RealEpoch(epoch.stated, epoch.stated, epoch.stated)
        is_whole, self.resumed_at = epoch.batches > 0 and not (self.resumed_at or is_stopping), 0
        if is_whole:
            earlier, self.last = self.last, epoch
            is_shorter = earlier and earlier.stated == epoch.stated and earlier.batches > epoch.batches
            longer = earlier if earlier and is_shorter else epoch
            self.real = None if longer.batches == epoch.stated else longer
        return is_whole


def for_each_optimizer(value: Any, count: int, key: str) -> list[Any]:
    if not isinstance(value, tuple):
        return [value] * count
    if len(value) != count:
        raise ConfigError(f"has {len(value)} entries, and the module has {count} optimizers; give one for each", key)
    return list(value)


def given_lengths(options: Options, index: int = 0, count: int = 1) -> dict[str, int]:
    """Those of `total_steps` and `steps_per_epoch` that the user has set for one of `count` optimizers."""
    lengths = {name: for_each_optimizer(getattr(options, name), count, name)[index] for name in LENGTHS}
    return {name: length for name, length in lengths.items() if length}


def options_for(options: Options, index: int = 0, count: int = 1, sets_values: bool = True) -> Options:
    """The options with only the schedules that follow one of `count` optimizers."""
    if count == 1 and not isinstance(options.hyperparameters, tuple):
        return options
    hyperparameters = for_each_optimizer(options.hyperparameters, count, "hyperparameters")[index]
    return replace(options, hyperparameters=hyperparameters, values=options.values if sets_values else None)


def run_lengths(derived: Lengths, given: Lengths, saved: OptimizerState | None, options: Options) -> Lengths:
    """Choose the run's lengths. Those that the user gave come first, then the saved ones if the saved plan is kept."""
    kept = {}
    if saved and (options.cooldown_from_checkpoint or options.on_resume == "checkpoint"):
        kept = {name: getattr(saved.plan, name) for name in (*LENGTHS, "budget") if getattr(saved.plan, name)}
        kept |= {"shift": saved.plan.shift} if "steps_per_epoch" in kept else {}
    kept |= {"budget": None} if "total_steps" in given else {}
    kept |= {"shift": 0} if "steps_per_epoch" in given else {}
    return {**derived, **kept, **given}


def make_plan(
    schedule: LrSchedulerConfig,
    options: Options,
    lengths: Lengths,
    groups: Sequence[GroupPlan],
    optimizer_rate: float = 1.0,
    key: str = "schedule",
) -> Plan:
    """Plan the configured schedules for a run of these lengths. Raise `MissingLength` if they need another length."""
    if options.relative and not optimizer_rate > 0:
        problem = "multiplies the optimizer's own rate, and it has none above 0; construct the optimizer with lr="
        raise ConfigError(problem, "relative")
    base_rate = optimizer_rate if options.relative else 1.0
    budget = options.budget or lengths.get("budget")
    plan = Plan(
        schedule,
        tuple(groups),
        total_steps=None if budget else lengths.get("total_steps"),
        steps_per_epoch=lengths.get("steps_per_epoch"),
        budget=budget,
        shift=lengths.get("shift", 0),
        base_rate=base_rate,
        hyperparameters=cast(Any, options.hyperparameters),
        values=cast(Any, options.values),
        key=key,
    )
    try:
        plan.resolve()
    except MissingLength as error:
        if not lengths.get("time_limit") or error.argument == "steps_per_epoch":
            raise
        plan = replace(plan, budget=options.budget or lengths["time_limit"], total_steps=None).resolve()
    _refuse_functions_with_state(plan)  # before any other check has called one, and so changed its state
    return plan


def check_plan(plan: Plan, knows_base_rate: bool = True) -> list[str]:
    """Return the warnings, and raise `ConfigError` for a plan that cannot work."""
    _check_hyperparameter_values(plan)
    if plan.cooldown:
        return []
    warnings = check_schedule(plan.main.resolved, plan.base_rate if knows_base_rate else None)
    warnings += check_ends(plan.main.resolved)  # a group's own warmup may well fall, as that of YOLO's biases
    for schedule in plan.group_schedules.values():
        warnings += check_schedule(schedule.resolved)
    for group in plan.groups:
        warnings += check_peak(group.peak or 0, Key(("groups", group.name, "lr")))
    for schedule in plan.other_schedules:
        warnings += check_schedule(schedule.resolved, scale=None)
    return warnings


def check_hyperparameter_names(plan: Plan) -> None:
    for (name, index), schedule in plan.hyperparameter_schedules.items():
        groups = plan.groups if index is None else [plan.groups[index]]
        numeric = {key for group in groups for key in _numeric_keys(group.settings)}
        if name not in numeric:
            owner = "the optimizer" if index is None else "this group"
            raise ConfigError(f"{owner} has no such number; {suggest(name, sorted(numeric))}", *schedule.path)
        if name == "weight_decay" and index is None and not plan.top_decay:
            problem = "every group that would follow it was constructed with a decay of 0, which stays 0"
            raise ConfigError(f"{problem}; give the optimizer a weight_decay", *schedule.path)


def _check_hyperparameter_values(plan: Plan) -> None:
    for (name, _), schedule in plan.hyperparameter_schedules.items():
        resolved = schedule.resolved
        if name in BETAS and resolved.total_steps and not resolved.holds_callable:
            for t in sample_steps(resolved):
                check_beta(resolved.rate.at(t), schedule, t)


def _refuse_functions_with_state(plan: Plan) -> None:
    """We call a function out of order and more than once, so it must give the same rates the second time."""
    has_functions = any(each.resolved.holds_callable for each in plan.rate_schedules)
    if has_functions and list(sampled_rates(plan)) != list(sampled_rates(plan)):
        raise ConfigError(
            "a function in a schedule has given two different rates for one step. It is called more than once for a "
            "step, and for later ones, so compute the rate from the step alone. To follow the clock, use a budget"
        )


def _numeric_keys(settings: Mapping[str, Any]) -> list[str]:
    betas = list(BETAS)[: len(settings.get("betas") or ())]
    return [*betas, *(key for key, value in settings.items() if type(value) in (int, float))]


def check_beta(value: float, schedule: PlannedSchedule, t: int) -> None:
    if value >= 1:
        place = Amount(t, schedule.clock).as_place()
        raise ConfigError(f"is {value:g} at {place}, and must stay below 1", *schedule.path)


def with_new_scales(plan: Plan, planned: Sequence[Any], live: Sequence[Any], position: Position) -> Plan:
    """`planned` and `live` hold each group's `lr_scale`, or `None`: as the plan knows it, and as it is now."""
    for index, (group, before, now) in enumerate(zip(plan.groups, planned, live)):
        if now != before:
            with within(f"group {group.name}", "lr_scale"):
                ratio = _ratio_without_a_scale(group) if now is None else read_non_negative(now)
            plan = plan.with_group(index, rescaled(group, ratio), position)
    return plan


def rescaled(group: GroupPlan, ratio: float) -> GroupPlan:
    constructed = group.ratio if group.constructed_ratio is None else group.constructed_ratio
    return replace(group, ratio=ratio, constructed_ratio=constructed)


def _ratio_without_a_scale(group: GroupPlan) -> float:
    return 1.0 if group.constructed_ratio is None else group.constructed_ratio


def with_ended_warmups(plan: Plan, position: Position) -> tuple[Plan, list[str]]:
    """Record the warmups that end with the next update. Also return the lines to announce."""
    ended = {each.key: each.opening for each in plan.warming_up if each.opening and each.opening.is_over(position)}
    if not ended:
        return plan, []
    cut_short = [opening for opening in ended.values() if opening.is_cut_short(position) and not plan.cooldown]
    news = f"the cooldown is due at step {position[UPDATES]}, so it starts from within this warmup"
    plan = replace(plan, warmup_ends={**plan.warmup_ends, **dict.fromkeys(ended, position)})
    return plan, [about(opening.key / "num_iters", news) for opening in cut_short]


# What a new length does to a run that is under way: a finished warmup stays as it was, and all else stretches.

_WARMUP_FIELDS: dict[type, str] = {Warmup: "num_iters", Noam: "warmup_steps"}


class _Rise(NamedTuple):
    """A warmup within a schedule."""

    duration: Any
    start: int
    length: Amount
    is_part_of_more: bool = False  # its length also sets Noam's peak, or the warmups of other cycles


def with_finished_warmups(new: Plan, old: Plan, position: Position) -> tuple[Plan, list[str]]:
    """Give each warmup that `old` has finished the length that it had. Also return the lines to announce."""
    earlier = {each.key: each.schedule for each in replace(old, finished_warmups={}).all_schedules}
    finished: dict[str, dict[str, int | str]] = {}
    lines: list[str] = []
    for planned in replace(new, finished_warmups={}).all_schedules:
        with suppress(ConfigError):  # the old run lacked a length that the schedule needs now
            before = dict(_warmups(replace(planned, run=old.run), position))
            for (path, cycles), rise in _warmups(planned, position):
                if any(cycles) and (path, cycles) not in before:  # the new length has moved the run to another cycle
                    continue
                key, clock = Key((*planned.path, *path.split("."))), rise.length.clock
                then = before.get((path, cycles), rise._replace(start=0))
                known = old.finished_warmups.get(planned.key, {}).get(path)
                size = then.length.size if known is None else _size_of(known, old, key)
                is_unedited = _field_at(earlier.get(planned.key), path, rise.duration) == rise.duration
                is_over = then.length.clock == clock and position[clock] >= max(then.start + size, rise.start)
                if not (planned.key in earlier and is_unedited and is_over):
                    continue
                passed = position[clock] - rise.start
                kept = Amount(size if rise.is_part_of_more else min(size, passed), clock)
                if split(rise.duration)[1] != "ep":
                    could_pass_the_next = "milestones" in path and kept.size > rise.length.size
                    now = None if kept == rise.length or could_pass_the_next else kept.as_duration()
                    news = f"keeps its {kept}" if known is None else None
                elif planned.opening or passed >= _size_of(rise.duration if known is None else known, new, key):
                    now, news = known, None
                elif rise.is_part_of_more:
                    now, news = kept.as_duration(), f"keeps its {kept}"
                else:
                    now = _in_epochs(passed if new.shift else kept.size, new)
                    news = f"now lasts {float(split(now)[0]):.4g} epochs"
                if now is not None:
                    finished.setdefault(planned.key, {})[path] = now
                    lines += [about(key, f"the warmup is over, and {news}")] if news else []
    return replace(new, finished_warmups=finished), lines


def _size_of(duration: float | str, plan: Plan, key: Key) -> int:
    amount, unit = split(duration)
    return plan.run.measure(duration, key).size if unit == "ep" else int(amount)


def _in_epochs(updates: int, plan: Plan) -> str:
    """Only a schedule that has a duration in epochs keeps its place in them, and `"0ep"` would not count as one."""
    return f"{(updates or 0.25) / cast(int, plan.steps_per_epoch)}ep"


_Place = tuple[Any, tuple[int, ...]]  # a key, and the cycle of each `Repeat` around it


def _warmups(planned: PlannedSchedule, position: Position) -> Iterator[tuple[_Place, _Rise]]:
    """Each warmup, by the path of its duration. A first cycle's stands for all, and one in epochs also for itself."""
    opening, depth = planned.opening, len(planned.path)
    if opening:
        path = str(Key(opening.key.path[depth:]) / "num_iters")
        yield (path, ()), _Rise(opening.warmup.num_iters, 0, opening.length)
        return
    nodes = _nodes_at(planned.resolved, None) | _nodes_at(planned.resolved, position[planned.clock])
    for (key, cycles), (schedule, phase) in nodes.items():
        if name := _WARMUP_FIELDS.get(type(schedule)):
            length = Amount(phase._updates(duration := getattr(schedule, name), name), planned.clock)
            rise = _Rise(duration, phase._start, length, is_part_of_more=bool(cycles) or isinstance(schedule, Noam))
            if not any(cycles) or split(duration)[1] == "ep":
                yield (str(Key((*key[depth:], name))), cycles), rise
        elif isinstance(schedule, Sequential | Piecewise) and phase._start == 0 and (top := _top_of(schedule)) >= 0:
            length = Amount(phase._milestones(schedule.milestones)[top], planned.clock)
            yield (str(Key((*key[depth:], "milestones", top))), cycles), _Rise(schedule.milestones[top], 0, length)


def _nodes_at(resolved: ResolvedSchedule, step: int | None) -> dict[_Place, Node]:
    """The parts of a schedule. A `Repeat`'s are those of its cycle at `step`, or else of the first."""

    def walk(schedule: LrSchedulerConfig, phase: Phase, cycles: tuple[int, ...]) -> Iterator[tuple[_Place, Node]]:
        yield (phase._key, cycles), (schedule, phase)
        parts = schedule._parts(phase)
        if isinstance(schedule, Repeat):
            cycles += (0 if step is None else schedule._turns_passed(phase, step),)
            parts = [(parts[0][0], schedule._cycle_phase(phase, cycles[-1]))]
        for part in parts:
            yield from walk(*part, cycles)

    return dict(walk(resolved.schedule, resolved.phase, ()))


def _top_of(schedule: Sequential | Piecewise) -> int:
    """The index of the milestone at which a rising line at the start ends, or -1."""
    if isinstance(schedule, Piecewise):
        rises = len(schedule.lrs) > 2 and schedule.lrs[0] < schedule.lrs[1] == max(schedule.lrs)
        return 1 if rises and not split(schedule.milestones[0])[0] else -1
    first = schedule.schedulers[0]
    rises = isinstance(first, Linear) and first.initial_lr < first.final_lr and first.num_iters is None
    return 0 if rises and schedule.milestones else -1


def _field_at(node: Any, path: str, unknown: Any) -> Any:
    """`unknown` stands for a field of a saved schedule that could not be restored."""
    if getattr(node, "_tag", None) == "<unavailable>":
        return unknown
    for name in path.split("."):
        node = dict(enumerate(node)).get(int(name)) if isinstance(node, tuple) else getattr(node, name, None)
    return node


def reentered_phases(new: Plan, old: Plan, position: Position) -> list[str]:
    """Return the warnings. There are none with a ramp or a cooldown, since the user has then chosen the rate."""
    earlier = {} if new.transition else {each.key: each for each in old.all_schedules}
    pairs = [(earlier[each.key], each) for each in new.all_schedules if each.key in earlier]
    return [warning for before, now in pairs for warning in _check_reentry(before, now, position[now.clock])]


_LENGTH_FIELDS: dict[type, str] = {Step: "step_size", Repeat: "period"}


def _check_reentry(saved: PlannedSchedule, planned: PlannedSchedule, step: int) -> Iterator[str]:
    """`step` is on the schedule's clock."""
    changed = [name for name in planned.lengths_used if getattr(saved.run, name) != getattr(planned.run, name)]
    if not changed or saved.clock != planned.clock:
        return
    old, new = saved.resolved, planned.resolved
    # Compare with the new schedule at the old lengths, so that a duration that the user has edited causes no warning.
    before = replace(new, total_steps=old.total_steps, steps_per_epoch=old.steps_per_epoch, shift=old.shift)
    last = min(step, (old.total_steps or step + 1) - 1)  # a phase that ended with the run is simply extended
    try:
        had_run, earlier = {phase._key: type(schedule) for schedule, phase in old.nodes}, _nodes_at(before, last)
    except ConfigError:  # the saved run lacked a length that the new schedule needs
        return
    for place, (schedule, phase) in _nodes_at(new, step).items():
        is_in_use = phase._start <= step and (phase._stop is None or step < phase._stop)
        if not is_in_use or place not in earlier or had_run.get(phase._key) is not type(schedule):
            continue
        _, then = earlier[place]
        # A cooldown's first update still has the rate of the schedule within it. And if the shift has changed, the
        # old plan was right only up to the last update.
        reached = min(last, step - 1) if isinstance(schedule, Cooldown) or old.shift != new.shift else last
        if schedule._turns_passed(phase, step) < schedule._turns_passed(then, reached):
            lengths = " and ".join(
                f"{name} {getattr(saved.run, name)} -> {getattr(planned.run, name)}" for name in changed
            )
            yield about(
                Key(phase._key),
                f"the new length ({lengths}) moves this {schedule._tag}, so at {phase._place(step)} the run "
                "enters a phase again that it had finished. To avoid that, ",
                _how_to_stay(schedule, then),
            )
            return


def _how_to_stay(schedule: LrSchedulerConfig, old: Phase) -> str:
    """Return the advice for keeping the schedule where it was in the saved run."""
    if isinstance(schedule, Cooldown):
        return f"resume from a checkpoint of {old._place(old._start + (schedule._span(old) or (0,))[0])} or before."
    if type(schedule) in _WARMUP_FIELDS:  # it has kept its length, and its cycle or its epoch has moved
        return f"write all of the schedule's durations in {name_of(old._clock)}."
    if isinstance(schedule, OneCycle):
        return "lower pct_start by the factor by which the run has grown."

    def as_typed(size: int) -> str:
        return str(Amount(size, old._clock).as_duration()).replace(" ", "")

    advice = f"write it in {name_of(old._clock)}: "
    if isinstance(schedule, MultiStep | Piecewise | Sequential):
        steps = [as_typed(step + old._warmed) for step in old._milestones(schedule.milestones)]
        return Phrase(advice, Key((*old._key, "milestones")), f"=[{','.join(steps)}]")
    field = _LENGTH_FIELDS.get(type(schedule), "num_iters")
    return Phrase(advice, Key((*old._key, field)), f"={as_typed(old.steps(getattr(schedule, field), field))}")
