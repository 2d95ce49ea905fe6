"""Makes and checks the plan of a run. `ScheduleCallback`, `Scheduler` and `show` all start here."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import Key, about
from lightning_sched.engine.hyperparameters import check_hyperparameter_values
from lightning_sched.engine.options import Options
from lightning_sched.engine.plan import GroupPlan, Plan
from lightning_sched.engine.state import OptimizerState
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.checks import check_schedule
from lightning_sched.schedules.clocks import UPDATES, Position
from lightning_sched.schedules.outline import sample_steps
from lightning_sched.schedules.resolved import LENGTHS

_ENDLESS_HORIZON = 100_000  # how far ahead a run of unknown length is looked at
_ENDLESS_AMOUNT = 10**15  # the same in tokens, samples or milliseconds

Lengths = Mapping[str, Any]  # `total_steps`, `steps_per_epoch` and `budget`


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
        hyperparameters=options.hyperparameters,
        values=options.values,
        key=key,
    )
    return plan.resolve()


def check_plan(plan: Plan, knows_base_rate: bool = True) -> list[str]:
    """Return the warnings, and raise `ConfigError` for a plan that cannot work."""
    check_hyperparameter_values(plan)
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
