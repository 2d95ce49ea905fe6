"""Makes and checks the plan of a run. `ScheduleCallback`, `Scheduler` and `show` all start here."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import Key, about
from lightning_sched.engine.hyperparameters import check_hyperparameter_values
from lightning_sched.engine.options import Options
from lightning_sched.engine.plan import GroupPlan, Plan
from lightning_sched.engine.state import OptimizerState
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.checks import check_schedule
from lightning_sched.schedules.outline import sample_steps
from lightning_sched.schedules.resolved import LENGTHS

_ENDLESS_HORIZON = 100_000  # how far ahead a run of unknown length is looked at

Lengths = Mapping[str, int | None]  # `total_steps` and `steps_per_epoch`


def run_lengths(derived: Lengths, given: Lengths, saved: OptimizerState | None, options: Options) -> Lengths:
    """The lengths that the user has `given` win. Next come the saved ones, if the run goes on with the saved plan."""
    kept = {}
    if saved and (options.cooldown_from_checkpoint or options.on_resume == "checkpoint"):
        kept = {name: getattr(saved.plan, name) for name in LENGTHS if getattr(saved.plan, name)}
    return {**derived, **kept, **given}


def make_plan(
    schedule: LrSchedulerConfig,
    options: Options,
    lengths: Lengths,
    groups: Sequence[GroupPlan],
    optimizer_rate: float = 1.0,
    key: str = "schedule",
) -> Plan:
    """Lay the configured schedules over a run of these lengths. Raise `MissingLength` if they need another."""
    if options.relative and not optimizer_rate > 0:
        problem = "multiplies the optimizer's own rate, and it has none above 0; construct the optimizer with lr="
        raise ConfigError(problem, "relative")
    base_rate = optimizer_rate if options.relative else 1.0
    total_steps, steps_per_epoch = lengths.get("total_steps"), lengths.get("steps_per_epoch")
    plan = Plan(schedule, tuple(groups), total_steps, steps_per_epoch, base_rate, options.hyperparameters, key=key)
    return plan.resolve()


def check_plan(plan: Plan, knows_base_rate: bool = True) -> list[str]:
    """Return the warnings, and raise `ConfigError` for a plan that cannot work."""
    check_hyperparameter_values(plan)
    if plan.cooldown:
        return []
    warnings = check_schedule(plan.main, plan.base_rate if knows_base_rate else None)
    if plan.transition and plan.transition.end > (plan.total_steps or math.inf):
        problem = f"the ramp lasts until step {plan.transition.end}, past the end of the run"
        warnings.append(about(Key(("resume_ramp",)), problem))
    for schedule in plan.group_schedules.values():
        warnings += check_schedule(schedule)
    for schedule in plan.hyperparameter_schedules.values():
        warnings += check_schedule(schedule, scale=None)
    return warnings


def peak_rates(plan: Plan, start: int = 0, plateau_scale: float = 1.0) -> list[float]:
    """Each group's highest rate from step `start` on, as far as samples of the plan show."""
    stop = max(plan.end or start + _ENDLESS_HORIZON, start + 1)
    steps, peaks = {start}, [0.0] * len(plan.groups)
    for schedule in (plan.main, *plan.group_schedules.values()):
        steps.update(sample_steps(replace(schedule, total_steps=plan.total_steps or stop), stop))
    for step in (step for step in steps if step >= start):
        with suppress(Exception):  # a user's function need not have a value before its update is due
            peaks = list(map(max, peaks, plan.rates_at(step, plateau_scale).groups))
    return peaks
