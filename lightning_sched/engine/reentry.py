"""Notices a resume whose new length puts the run back into a phase that it had finished, such as the warmup."""

from collections.abc import Iterator
from dataclasses import replace

from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import Key, Phrase, about
from lightning_sched.engine.plan import Plan
from lightning_sched.engine.resume import ResumePoint
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.clocks import Amount, name_of
from lightning_sched.schedules.combinators import Cooldown, Repeat, Sequential
from lightning_sched.schedules.outline import turns_passed
from lightning_sched.schedules.phase import Phase
from lightning_sched.schedules.planned import PlannedSchedule
from lightning_sched.schedules.shapes import MultiStep, Noam, OneCycle, Piecewise, Step

_LENGTH_FIELDS = {Step: "step_size", Repeat: "period", Noam: "warmup_steps"}


def reentered_phases(point: ResumePoint, plan: Plan) -> list[str]:
    """Return the warnings. There are none with a ramp or a cooldown, since the user has then chosen the rate."""
    if point.saved is None or plan.transition:
        return []
    old = {each.key: each for each in point.saved.plan.all_schedules}
    pairs = [(old[each.key], each) for each in plan.all_schedules if each.key in old]
    return [warning for before, now in pairs for warning in _check(before, now, point.position[now.clock])]


def _check(saved: PlannedSchedule, planned: PlannedSchedule, step: int) -> Iterator[str]:
    """`step` is on the schedule's clock."""
    changed = [name for name in planned.lengths_used if getattr(saved.run, name) != getattr(planned.run, name)]
    if not changed or saved.clock != planned.clock:
        return
    old, new = saved.resolved, planned.resolved
    # Compare with the new schedule at the old lengths, so that a duration that the user has edited causes no warning.
    before = replace(new, total_steps=old.total_steps, steps_per_epoch=old.steps_per_epoch)
    last = min(step, (old.total_steps or step + 1) - 1)  # a phase that ended with the run is simply extended
    try:
        had_run = {phase._key: type(schedule) for schedule, phase in old.nodes}
        earlier = {phase._key: phase for _, phase in reversed(before.nodes)}
    except ConfigError:  # the saved run lacked a length that the new schedule needs
        return
    for schedule, phase in new.nodes:
        is_in_use = phase._start <= step and (phase._stop is None or step < phase._stop)
        if not is_in_use or had_run.get(phase._key) is not type(schedule):
            continue
        then = earlier[phase._key]
        # A cooldown's first update still has the rate of the schedule within it.
        reached = min(last, step - 1) if isinstance(schedule, Cooldown) else last
        if turns_passed(schedule, phase, step) < turns_passed(schedule, then, reached):
            lengths = " and ".join(
                f"{name} {getattr(saved.run, name)} -> {getattr(planned.run, name)}" for name in changed
            )
            yield about(
                Key(phase._key),
                f"the new length ({lengths}) moves this {schedule._tag}, so at {phase._place(step)} the run "
                "enters a phase again that it had finished. To avoid that, ",
                _fix(schedule, then),
            )
            return


def _fix(schedule: LrSchedulerConfig, old: Phase) -> str:
    """Return the advice for keeping the schedule where it was in the saved run."""
    if isinstance(schedule, Cooldown):
        return f"resume from a checkpoint of {old._place(old._start + (schedule._span(old) or (0,))[0])} or before."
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
