"""Keeps track of where opening warmups that have a clock of their own have ended."""

from bisect import bisect_left
from dataclasses import replace

from lightning_sched.config.phrases import about
from lightning_sched.engine.plan import Plan
from lightning_sched.schedules.clocks import UPDATES, Amount, Position
from lightning_sched.schedules.opening import Opening
from lightning_sched.schedules.planned import PlannedSchedule


def with_ended_warmups(plan: Plan, position: Position) -> tuple[Plan, list[str]]:
    """Record the warmups that end with the next update. Also return the lines to announce."""
    ended = {each.key: each.opening for each in plan.warming_up if each.opening and each.opening.is_over(position)}
    if not ended:
        return plan, []
    cut_short = [opening for opening in ended.values() if opening.is_cut_short(position) and not plan.cooldown]
    news = f"the cooldown is due at step {position[UPDATES]}, so it starts from within this warmup"
    plan = replace(plan, warmup_ends={**plan.warmup_ends, **dict.fromkeys(ended, position)})
    return plan, [about(opening.key / "num_iters", news) for opening in cut_short]


def with_past_warmups(plan: Plan, position: Position, saved: Plan | None) -> tuple[Plan, list[str]]:
    """Record the warmups that ended before a resume, or before a group was added. Also return the lines to announce."""
    earlier = {each.key: each for each in saved.all_schedules} if saved else {}
    ends = dict(plan.warmup_ends)
    notes: list[str] = []
    for schedule in plan.warming_up:
        opening, old = schedule.opening, earlier.get(schedule.key)
        assert opening is not None
        if not opening.is_over(position):
            if old and old.warmup_end and old.schedule == schedule.schedule:
                notes.append(about(opening.key / "num_iters", "the new length puts the run back into this warmup"))
        elif end := _known_end(schedule, old, position):
            ends[schedule.key] = end
        else:
            ends[schedule.key] = _estimated_end(opening, position)
            place = Amount(ends[schedule.key][schedule.clock], schedule.clock).as_place()
            notes.append(about(opening.key / "num_iters", f"taken to have ended at {place}, by the run's mean pace"))
    return replace(plan, warmup_ends=ends), notes


def _known_end(schedule: PlannedSchedule, old: PlannedSchedule | None, position: Position) -> Position | None:
    """Where the saved run's warmup has ended, or ends now, if this one is the same."""
    if schedule.opening is None or old is None:
        return None
    end = old.warmup_end or position
    if not schedule.clocks <= end.keys() or not schedule.opening.is_over(end):
        return None
    if old.opening is None:  # a saved function hides it, and the saved end is then the best that is known
        return old.warmup_end or (position if schedule.resolved.holds_callable else None)
    return end if old.opening.length == schedule.opening.length else None


def _estimated_end(opening: Opening, position: Position) -> Position:
    """Estimate where the warmup ended, as if all updates so far had been of one size."""
    steps = position[UPDATES]

    def at_step(step: int) -> Position:
        return {clock: amount * step // max(steps, 1) for clock, amount in position.items()}

    return at_step(bisect_left(range(steps), True, key=lambda step: opening.is_over(at_step(step))))
