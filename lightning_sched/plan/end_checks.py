"""The part of the plan check that needs to know how the run's clocks compare: at its end, or from a given pace."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from lightning_sched.config.errors import ConfigError, about
from lightning_sched.plan.plan import Plan
from lightning_sched.schedules.checks import check_schedule
from lightning_sched.schedules.durations import UPDATES, Amount, Position
from lightning_sched.schedules.planned import PlannedSchedule
from lightning_sched.schedules.resolved import sample_steps

_MOST_OF_A_FALL_LEFT = 0.5


def check_other_clocks(plan: Plan, last: Position) -> Iterator[str]:
    """Return the warnings for a run whose last update is at `last`. Schedules on other clocks than its are skipped."""
    if plan.cooldown:
        return
    rate_keys = {each.key for each in plan.rate_schedules}
    for schedule in plan.all_schedules:
        if schedule.clocks != {plan.run.clock} and schedule.clocks <= last.keys():
            yield from _check(schedule, last, is_a_rate=schedule.key in rate_keys)


def _check(schedule: PlannedSchedule, last: Position, is_a_rate: bool) -> Iterator[str]:
    opening = schedule.opening
    if opening and not opening.is_over(last):
        reached = Amount(last[opening.length.clock], opening.length.clock).as_place()
        problem = (
            f"the run's last update is at {reached}, so all of the run lies within this warmup of {opening.length}"
        )
        yield about(opening.key / "num_iters", problem)
        return
    if opening and opening.is_cut_short(schedule.warmup_end or last):  # which is announced when it happens
        return
    resolved = schedule.resolved
    with suppress(ConfigError):  # an overflow that no update has met
        whole = replace(resolved, total_steps=resolved.total_steps or last[schedule.clock] + 1)
        told = check_schedule(opening.rest if opening else resolved, 1.0 if is_a_rate else None)
        yield from (each for each in check_schedule(whole, 1.0 if is_a_rate else None) if each not in told)


def check_last_update(plan: Plan, last: Position) -> Iterator[str]:
    """Warn if a long validation or a large update has carried the run over most of its cooldown."""
    limit = plan.limit
    if limit is None or limit.clock == UPDATES or plan.warming_up:
        return
    if plan.cooldown:
        peak = plan.cooldown.first_rate
    elif plan.main.clock == limit.clock:
        peak = plan.base_rate * max(map(plan.main.resolved.rate.at, sample_steps(plan.main.resolved)))
    else:
        return
    used, final = (plan.unscaled_rates_at(each).main for each in (last, {**last, limit.clock: limit.size - 1}))
    if used - final > _MOST_OF_A_FALL_LEFT * (peak - final) > 0:
        yield (
            f"The run has missed its cooldown: the last update began at {Amount(last[limit.clock], limit.clock)} of "
            f"{limit}, at {used / peak:.0%} of the peak rate. Make the cooldown longer than an update and a validation."
        )
