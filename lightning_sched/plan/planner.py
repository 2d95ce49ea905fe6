"""Makes the plan of a run, checks it, and keeps it up to date. Every adapter and `show` start here."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from lightning_sched.config.errors import ConfigError, Key, about, suggest, within
from lightning_sched.config.readers import read_non_negative
from lightning_sched.plan.options import Options
from lightning_sched.plan.plan import BETAS, GroupPlan, Plan
from lightning_sched.plan.state import OptimizerState
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.checks import check_schedule
from lightning_sched.schedules.durations import UPDATES, Amount, MissingLength, Position
from lightning_sched.schedules.planned import PlannedSchedule
from lightning_sched.schedules.resolved import LENGTHS, sample_steps

_ENDLESS_HORIZON = 100_000  # how far ahead a run of unknown length is looked at
_ENDLESS_AMOUNT = 10**15  # the same in tokens, samples or milliseconds

Lengths = Mapping[str, Any]  # `total_steps`, `steps_per_epoch`, `budget`, and a `time_limit` that can serve as one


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
    return {**derived, **kept, **given, **({"budget": None} if "total_steps" in given else {})}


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
        base_rate=base_rate,
        hyperparameters=cast(Any, options.hyperparameters),
        values=cast(Any, options.values),
        key=key,
    )
    try:
        return plan.resolve()
    except MissingLength as error:
        if not lengths.get("time_limit") or error.argument == "steps_per_epoch":
            raise
    return replace(plan, budget=options.budget or lengths["time_limit"], total_steps=None).resolve()


def check_plan(plan: Plan, knows_base_rate: bool = True) -> list[str]:
    """Return the warnings, and raise `ConfigError` for a plan that cannot work."""
    _check_hyperparameter_values(plan)
    if plan.cooldown:
        return []
    warnings = check_schedule(plan.main.resolved, plan.base_rate if knows_base_rate else None)
    ramp, total = plan.transition, plan.run.total
    if ramp and total and ramp.clock == total.clock and ramp.end > total.size:
        warnings.append(about(Key(("resume_ramp",)), f"the ramp lasts until {ramp.end_place}, past the end of the run"))
    for schedule in plan.group_schedules.values():
        warnings += check_schedule(schedule.resolved)
    for schedule in plan.other_schedules:
        warnings += check_schedule(schedule.resolved, scale=None)
    return warnings


def peak_rates(plan: Plan, start: Position | None = None, plateau_scale: float = 1.0) -> list[float]:
    """Each group's highest rate from `start` on, as far as samples of the plan show."""
    start = start or dict.fromkeys([UPDATES, *plan.counted_clocks], 0)
    positions, peaks = [start], [0.0] * len(plan.groups)
    for schedule in plan.rate_schedules:
        resolved, clock = schedule.resolved, schedule.clock
        horizon = start[clock] + (_ENDLESS_HORIZON if clock == UPDATES else _ENDLESS_AMOUNT)
        stop = max(plan.limit.size if plan.limit and plan.limit.clock == clock else horizon, start[clock] + 1)
        samples = sample_steps(replace(resolved, total_steps=resolved.total_steps or stop), stop)
        positions += [{**start, clock: t} for t in samples if t >= start[clock]]
        if schedule.opening and schedule.warmup_end is None:
            positions.append({**start, schedule.opening.length.clock: schedule.opening.length.size})
    for position in positions:
        with suppress(Exception):  # a user's function need not have a value before its update is due
            peaks = list(map(max, peaks, plan.rates_at(position, plateau_scale).groups))
    return peaks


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
