"""Reconciles a checkpoint with the run as it is configured now, and says how the two differ."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from lightning_sched.config.errors import ConfigError, Key, Phrase, about, printable, with_details
from lightning_sched.plan.options import Options
from lightning_sched.plan.plan import GroupPlan, Plan, Transition, Values
from lightning_sched.plan.planner import rescaled, with_finished_warmups
from lightning_sched.plan.plateau import PlateauProgress, are_cuts_of, resume_plateau
from lightning_sched.plan.state import (
    Counts,
    History,
    OptimizerState,
    PerUpdate,
    as_data,
    main_part,
    may_fit,
    on_every_clock,
    position_at,
    scale_of,
)
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.durations import UPDATES, Amount, Position, name_of, split
from lightning_sched.schedules.planned import OpeningWarmup, PlannedSchedule


@dataclass(frozen=True)
class ResumePoint:
    """What a checkpoint holds for one optimizer."""

    step: int
    saved: OptimizerState | None  # `None` if the checkpoint is from a run that we did not schedule
    plateau: PlateauProgress | None
    loaded_rates: Sequence[float]  # those in the checkpoint's optimizer
    origin: str = "a run without the callback"  # for messages, if nothing is `saved`
    consumed: Counts = field(default_factory=dict)  # by those `step` updates
    other_scheduler: Mapping[str, Any] = field(default_factory=dict)  # its state, if nothing is `saved`

    @cached_property
    def position(self) -> Position:
        """The position in the run. A clock that has not been counted starts at 0 here."""
        return on_every_clock(position_at(self.step, self.consumed))

    def position_on(self, plan: Plan) -> Position:
        return {clock: self.position[clock] for clock in sorted(plan.clocks)}


def reconcile(
    point: ResumePoint, configured: Plan, options: Options, setting_changes: Sequence[str]
) -> tuple[Plan, PlateauProgress | None, list[str]]:
    """Return the plan and the plateau to go on with, and the lines that tell the user what has changed."""
    if options.on_resume != "config":
        _saved_plan(point, f'on_resume="{options.on_resume}"')
    if split(options.resume_ramp)[0] and point.saved:
        _saved_plan(point, "resume_ramp")
    if options.on_resume != "checkpoint":
        _refuse_uncounted(point, configured)
    plan = replace(configured, edits=point.saved.plan.edits if point.saved else ())
    plan, kept = with_finished_warmups(plan, point.saved.plan, point.position) if point.saved else (plan, [])
    plateau = resume_plateau(options.plateau, point.plateau) if options.plateau else None
    if plateau and point.other_scheduler and not split(options.resume_ramp)[0]:
        rate, scheduled = main_rate_of(point.loaded_rates, plan), plan.rates_at(point.position).main
        if are_cuts_of(point.other_scheduler, rate, scheduled):
            plateau = resume_plateau(options.plateau, replace(plateau, scale=rate / scheduled))
            kept = [f"the saved rate fits cuts by ReduceLROnPlateau, so the plateau's multiplier is {plateau.scale:g}"]
    moves, others = _differences(point, plan, plateau)
    others += kept
    old_cooldown = point.saved and point.saved.plan.cooldown
    if options.cooldown_from_checkpoint or (old_cooldown and old_cooldown.is_an_edit):
        moves = [Phrase("without effect on the cooldown: ", line) for line in moves if point.saved]
    lines = list(dict.fromkeys([*moves, *setting_changes, *others]))
    if options.on_resume == "error" and lines:
        raise ConfigError(with_details('the run differs from its checkpoint, and on_resume is "error":', lines))
    if options.on_resume == "checkpoint":
        plan, plateau, moves = _saved_plan(point, "on_resume"), point.plateau, []
        _refuse_uncounted(point, plan)
        lines = [Phrase('ignored, since on_resume is "checkpoint": ', line) for line in lines]

    plan, warmup_notes = with_past_warmups(plan, point.position_on(plan), point.saved.plan if point.saved else None)
    before = _rates_before(point, plan)
    transition, notes = _choose_transition(point, plan, options, before, scale_of(plateau), rates_changed=bool(moves))
    plan = replace(plan, transition=transition)
    if (total := plan.run.total) and point.position[total.clock] < total.size:
        refuse_a_ramp_past_the_end(plan, point.position)
    if lines or warmup_notes or notes:
        multiplier, after = plan.multiplier_at(point.position), plan.rates_at(point.position, scale_of(plateau))
        notes += [f"the run's edits go on multiplying all rates, now by {multiplier:g}"] if multiplier != 1 else []
        lines += [*warmup_notes, *notes, f"rate: {before.main * multiplier:.6g} -> {after.main:.6g}"]
    return plan, plateau, lines


def stay_released(
    saved: OptimizerState, released_at: int, configured: Plan, options: Options, setting_changes: Sequence[str]
) -> tuple[Plan, list[str]]:
    """`reconcile` for a run that has handed its optimizer over. What only we could have applied is refused."""
    old = saved.plan
    lines = _rate_schedule_changes(old, configured) + _other_schedule_changes(old, configured)
    as_long = replace(configured, total_steps=old.total_steps, steps_per_epoch=old.steps_per_epoch, budget=old.budget)
    if not lines and list(saved.function_values) != as_long.function_values(released_at):
        lines = [_OTHER_FUNCTION]
    if options.on_resume != "checkpoint" and lines:
        raise ConfigError(with_details(f"{_TOO_LATE}. What differs:", lines))
    if options.cooldown_from_checkpoint and not old.cooldown:
        raise ConfigError(_TOO_LATE, "cooldown_from_checkpoint")
    news = ["the run had handed the optimizer over, as release() does, so the groups keep their saved values"]
    news += [Phrase("ignored: ", line) for line in (*lines, *setting_changes)]
    return replace(configured, edits=old.edits, transition=old.transition, warmup_ends=old.warmup_ends), news


def history_after(point: ResumePoint, plan: Plan, plateau: PlateauProgress | None) -> History:
    """Return the history of a run that continues from `point` with this plan and plateau."""
    if point.saved is None:
        return History(known_since=point.step)
    old, old_scale = point.saved.plan, scale_of(point.plateau)
    if as_data(main_part(old)) == as_data(main_part(plan)) and old_scale == scale_of(plateau):
        return point.saved.history
    return point.saved.history.closed_at(position_at(point.step, point.consumed), old, old_scale)


def _refuse_uncounted(point: ResumePoint, plan: Plan) -> None:
    if point.step == 0:
        return
    for clock in sorted(plan.clocks - {UPDATES}):
        count, name = point.consumed.get(clock), name_of(clock)
        if count is None or count.since:
            counted = f"counted {name} only from step {count.since}" if count else f"did not count {name}"
            raise ConfigError(
                f"the run is planned in {name}, and goes on at step {point.step} from one that {counted}, so its "
                "place in that plan is unknown. Keep the units of that run, or load only the weights and start anew"
            )


def _differences(point: ResumePoint, plan: Plan, plateau: PlateauProgress | None) -> tuple[list[str], list[str]]:
    """Return two lists of differences: those that move a learning rate, and the others."""
    if point.saved is None:
        return [f"the checkpoint is from {point.origin}, so the schedule takes over here"], []
    moves = rate_changes(point.saved, plan)
    if scale_of(point.plateau) != scale_of(plateau):
        moves.append(f"plateau multiplier: {scale_of(point.plateau):g} -> {scale_of(plateau):g}")
    old, new = (as_data(each and each.config) for each in (point.plateau, plateau))
    return moves, differences(old, new, Key(("plateau",))) + other_changes(point.saved, plan)


def _choose_transition(
    point: ResumePoint, plan: Plan, options: Options, before: Values, plateau_scale: float, rates_changed: bool
) -> tuple[Transition | None, list[str]]:
    """Continue the saved ramp or cooldown, start one from the rates `before`, or have none.

    Also return the lines to announce.
    """

    def start(kind: Literal["ramp", "cooldown"], length: Amount) -> Transition:
        here = point.position[length.clock]
        return Transition(here, before.main, before.groups, plateau_scale, kind, length.size, length.clock)

    saved = _saved_transition(point, plan)
    was_cooling = saved is not None and saved.kind == "cooldown"
    if saved and saved.is_an_edit and saved.is_over(point.position):
        return saved, [
            f"the run has cooled down to 0 at {saved.end_place}. To go on, branch from an earlier checkpoint"
        ]
    if saved and saved.is_an_edit and options.cooldown_from_checkpoint in (None, saved.overrides):
        return saved, [f"going on with the cooldown; the run stops at {saved.end_place}"]
    if options.cooldown_from_checkpoint:
        length = plan.run.measure(options.cooldown_from_checkpoint, Key(("cooldown_from_checkpoint",)))
        is_the_same = saved and (Amount(saved.length, saved.clock), saved.shape) == (length, options.cooldown_shape)
        if saved and was_cooling and not saved.is_an_edit and is_the_same:
            return saved, []
        if point.saved:
            _saved_plan(point, "cooldown_from_checkpoint")
        if not any(before.groups):
            problem = f"the rate is 0 at step {point.step}, so nothing is left to cool down; take an earlier checkpoint"
            raise ConfigError(problem, "cooldown_from_checkpoint")
        cooldown = replace(start("cooldown", length), shape=options.cooldown_shape)
        end = f"at {cooldown.end_place}" if cooldown.start or not point.step else "after that"
        return cooldown, [f"cooling down to 0 over {length}; the run stops {end}"]
    is_on_trial = point.saved and point.saved.is_on_trial
    if saved and is_on_trial and not was_cooling and saved.clock != plan.run.clock and split(options.resume_ramp)[0]:
        asked = plan.run.measure(options.resume_ramp, Key(("resume_ramp",)))
        rates_changed |= asked != Amount(saved.length, saved.clock)  # it corrects a ramp that has been refused since
    if saved and not saved.is_over(point.position) and not rates_changed:
        return saved, [f"going on with the cooldown; the run stops at {saved.end_place}"] if was_cooling else []
    if split(options.resume_ramp)[0] and (rates_changed or was_cooling):
        ramp = start("ramp", plan.run.measure(options.resume_ramp, Key(("resume_ramp",))))
        return ramp, [f"ramping to the new schedule, which is reached at {ramp.end_place}"]
    return None, ["leaving the checkpoint's cooldown for the schedule"] if was_cooling else []


def refuse_a_ramp_past_the_end(plan: Plan, position: Position, paces: Sequence[PerUpdate] = ()) -> None:
    ramp, total = plan.transition, plan.run.total
    if plan.cooldown or not (ramp and total) or ramp.is_over(position):
        return
    if not may_fit(Amount(ramp.end, ramp.clock), total, position, paces):
        problem = f"would last until {ramp.end_place}, past the end of the run at {total.as_place()}"
        raise ConfigError(
            f"{problem}; shorten it, or make the run longer{if_the_pace_changes(ramp, total)}", "resume_ramp"
        )


def if_the_pace_changes(line: Transition, limit: Amount) -> str:
    """The end of a refusal that rests on the pace."""
    return "" if line.clock == limit.clock else f". If the run's pace will change, give it in {name_of(limit.clock)}"


def main_rate_of(rates: Sequence[float], plan: Plan) -> float:
    """The main schedule's rate that these rates of the plan's groups imply."""
    following = [(ratio, rate) for group, ratio, rate in zip(plan.groups, plan.ratios, rates) if not group.schedule]
    ratio, rate = max(following, default=(1.0, rates[0]))
    return rate / (ratio or 1)


def _saved_plan(point: ResumePoint, needed_by: str) -> Plan:
    if point.saved is None:
        raise ConfigError(f"{needed_by} needs the saved plan, and the checkpoint is from {point.origin}")
    try:
        return point.saved.plan.resolve()
    except ConfigError as error:
        raise ConfigError(f"{needed_by} needs the saved plan, but {error}") from None


def _rates_before(point: ResumePoint, plan: Plan) -> Values:
    """Return the rates that the saved run would have used now, without its edits.

    If there is no saved plan, these are the last rates in the checkpoint's optimizer.
    """
    if point.saved:
        with suppress(ConfigError):
            old = point.saved.plan
            return _regrouped(old.unscaled_rates_at(point.position, scale_of(point.plateau)), old, plan)
    rates = [rate / plan.multiplier_at(point.position) for rate in point.loaded_rates]
    return Values(main_rate_of(rates, plan), rates)


def _saved_transition(point: ResumePoint, plan: Plan) -> Transition | None:
    old = point.saved.plan if point.saved else None
    if old is None or old.transition is None or point.position[old.transition.clock] < old.transition.start:
        return None
    first_rates = Values(old.transition.first_rate, old.transition.first_group_rates)
    return replace(old.transition, first_group_rates=_regrouped(first_rates, old, plan).groups)


def _regrouped(rates: Values, old: Plan, new: Plan) -> Values:
    """The `old` plan's rates, for the groups of the `new` one."""
    pairs = zip(new.ratios, group_origins(old, new))
    return Values(rates.main, [rates.groups[found[0]] if found else rates.main * ratio for ratio, found in pairs])


def with_saved_scales(plan: Plan, saved: Plan) -> Plan:
    """Keep a scale that was set mid-run after a resume, unless its group is now constructed with another ratio."""
    groups = []
    for group, origins in zip(plan.groups, group_origins(saved, plan)):
        olds = {(saved.groups[index].constructed_ratio, saved.groups[index].ratio) for index in origins}
        constructed, ratio = olds.pop() if len(olds) == 1 else (None, 1.0)  # its parameters must agree
        groups.append(rescaled(group, ratio) if constructed == group.ratio else group)
    return replace(plan, groups=tuple(groups))


def with_past_warmups(plan: Plan, position: Position, saved: Plan | None) -> tuple[Plan, list[str]]:
    """Record the warmups that ended before a resume, or before a group was added. Also return the lines to announce."""
    earlier = {each.key: each for each in saved.all_schedules} if saved else {}
    ends = dict(plan.warmup_ends)
    notes: list[str] = []
    for schedule in plan.warming_up:
        opening, old = schedule.opening, earlier.get(schedule.key)
        assert opening is not None
        if not opening.is_over(position):
            continue
        if end := _known_end(schedule, old, position):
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


def _estimated_end(opening: OpeningWarmup, position: Position) -> Position:
    """Estimate where the warmup ended, as if all updates so far had been of one size."""
    steps = position[UPDATES]

    def at_step(step: int) -> Position:
        return {clock: amount * step // max(steps, 1) for clock, amount in position.items()}

    return at_step(bisect_left(range(steps), True, key=lambda step: opening.is_over(at_step(step))))


# For each parameter group: the settings that have changed, each with the values that it had.
ChangedSettings = Sequence[Mapping[str, Sequence[Any]]]

_MOST_GROUPS_LISTED = 3
_OTHER_FUNCTION = "a schedule that is a function now gives different values"
_TOO_LATE = (
    "the checkpoint's run had called release(), so a new schedule or a cooldown would have no effect. Resume from an "
    "earlier checkpoint, or load only the weights and start a new run"
)


def group_origins(old: Plan, new: Plan) -> list[list[int]]:
    """For each new group, the indices of the old groups that its parameters come from."""
    homes = {name: index for index, group in enumerate(old.groups) for name in group.parameters}
    return [list(dict.fromkeys(homes[name] for name in group.parameters if name in homes)) for group in new.groups]


def rate_changes(saved: OptimizerState, new: Plan) -> list[str]:
    """The differences that move a learning rate."""
    old = saved.plan
    lines = _rate_schedule_changes(old, new) + length_changes(saved, new, new.rate_schedules)
    lines += differences(old.base_rate, new.base_rate, Key(("the rate that the schedule multiplies",)))
    lines += ratio_changes(old, new)
    if not lines and list(saved.function_values) != new.function_values(saved.step):
        lines.append(_OTHER_FUNCTION)
    return lines


def _rate_schedule_changes(old: Plan, new: Plan) -> list[str]:
    lines = _schedule_changes(old.schedule, new.schedule, Key(("schedule",)))
    for before, after in _group_pairs(old, new):
        lines += _schedule_changes(before.schedule, after.schedule, Key((f"group {after.name}: schedule",)))
        lines += differences(before.peak, after.peak, Key((f"group {after.name}: lr",)))
    return lines


def _other_schedule_changes(old: Plan, new: Plan) -> list[str]:
    lines = _named_changes(old.hyperparameters, new.hyperparameters, Key(("hyperparameters",)))
    lines += _named_changes(old.values, new.values, Key(("values",)))
    for before, after in _group_pairs(old, new):
        key = Key((f"group {after.name}: hyperparameters",))
        lines += _named_changes(before.hyperparameters, after.hyperparameters, key)
    return lines


def ratio_changes(old: Plan, new: Plan) -> list[str]:
    return _across_groups("lr_scale", [(now.name, before.ratio, now.ratio) for before, now in _group_pairs(old, new)])


def other_changes(saved: OptimizerState, new: Plan) -> list[str]:
    """The differences in scheduled hyperparameters and values, and in the parameters that are trained."""
    old = saved.plan
    lines = length_changes(saved, new, new.other_schedules)
    lines += differences(old.budget, new.budget, Key(("budget",)))  # it ends the run, even if no schedule reads it
    lines += _other_schedule_changes(old, new)
    old_names, new_names = ({name for group in plan.groups for name in group.parameters} for plan in (old, new))
    for verb, names in (("left", old_names - new_names), ("joined", new_names - old_names)):
        if names:
            others = f" and {len(names) - 1} more have" if len(names) > 1 else " has"
            lines.append(f"{min(names)!r}{others} {verb} the optimizer")
    return lines


def changed_settings(old: Plan, new: Plan) -> ChangedSettings:
    """Return the settings that differ between the groups as constructed.

    The live groups are not compared, since some optimizers keep running state among their settings.
    """
    changed = []
    for group, origins in zip(new.groups, group_origins(old, new)):
        olds = [old.groups[index].settings for index in origins]
        values = {key: [each[key] for each in olds if each.get(key, now) != now] for key, now in group.settings.items()}
        changed.append({key: old_values for key, old_values in values.items() if old_values})
    return changed


def describe_settings(plan: Plan, changed: ChangedSettings) -> list[str]:
    lines = []
    for setting in dict.fromkeys(name for settings in changed for name in settings):
        changes = [
            (group.name if len(plan.groups) > 1 else None, old, group.settings[setting])
            for group, settings in zip(plan.groups, changed)
            for old in settings.get(setting, ())
        ]
        lines += _across_groups(setting, changes)
    return lines


def differences(old: Any, new: Any, key: Key) -> list[str]:
    """How two trees of plain data differ, one line for each changed leaf."""
    if old == new:
        return []
    if isinstance(old, dict) and isinstance(new, dict) and old.get("type") == new.get("type"):
        return [line for name in old | new for line in differences(old.get(name), new.get(name), key / name)]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [line for i, pair in enumerate(zip(old, new)) for line in differences(*pair, key / i)]
    return [about(key, _arrow(old, new))]


def _group_pairs(old: Plan, new: Plan) -> list[tuple[GroupPlan, GroupPlan]]:
    return [(old.groups[i], group) for group, origins in zip(new.groups, group_origins(old, new)) for i in origins]


def _across_groups(setting: str, values: Sequence[tuple[str | None, Any, Any]]) -> list[str]:
    """`values` holds a group's name, and its setting before and now. Many changes are summed up in one line."""
    changes = [(name, old, new) for name, old, new in values if old != new]
    names = {name for name, _, _ in changes}
    if len(names) <= _MOST_GROUPS_LISTED:
        keyed = [(old, new, Key((f"group {name}: {setting}" if name else setting,))) for name, old, new in changes]
        return [line for change in keyed for line in differences(*change)]
    (first, *first_values), (last, *last_values) = changes[0], changes[-1]
    summary = f"from {_arrow(*first_values)} ({first}) to {_arrow(*last_values)} ({last})"
    are_alike = all([old, new] == first_values for _, old, new in changes)
    return [printable(f"{setting} of {len(names)} groups: {_arrow(*first_values) if are_alike else summary}")]


def _schedule_changes(old: LrSchedulerConfig | None, new: LrSchedulerConfig | None, key: Key) -> list[str]:
    if (old is None) != (new is None):
        return [about(key, "added" if old is None else "removed")]
    return differences(as_data(old), as_data(new), key)


def _named_changes(old: Mapping[str, LrSchedulerConfig], new: Mapping[str, LrSchedulerConfig], key: Key) -> list[str]:
    return [line for name in {**old, **new} for line in _schedule_changes(old.get(name), new.get(name), key / name)]


def length_changes(saved: OptimizerState, new: Plan, schedules: Sequence[PlannedSchedule]) -> list[str]:
    """Describe the changed lengths on which both the saved plan and one of `schedules` depend."""
    lines = []
    # Format 1 did not record the lengths that a user's shape reads. An unchanged shape still reads the same ones.
    unchanged = [each.schedule for each in saved.plan.all_schedules]
    for schedule in schedules:
        for name in schedule.lengths_used:
            if name in saved.lengths_used or schedule.schedule in unchanged:
                lines += differences(getattr(saved.plan, name), getattr(new, name), Key((name,)))
            if name == "steps_per_epoch" and new.shift != saved.plan.shift:
                lines.append(
                    f"to keep its place in the epochs, the schedule moves by {new.shift - saved.plan.shift:+} updates"
                )
    return [str(line) for line in dict.fromkeys(lines)]  # as plain text, since a Trainer's limits give them too


def _arrow(old: Any, new: Any) -> str:
    """Return `old -> new`. Long numbers are rounded, unless that hides the difference."""
    rounds = _brief(old, True) != _brief(new, True)
    return printable(f"{_brief(old, rounds)} -> {_brief(new, rounds)}")


def _brief(data: Any, rounds: bool) -> str:
    if isinstance(data, dict):
        fields = [(name, value) for name, value in data.items() if name != "type" and value is not None]
        return f"{data.get('type', '')}({', '.join(f'{name}={_brief(value, rounds)}' for name, value in fields)})"
    if isinstance(data, list):
        return f"[{', '.join(_brief(item, rounds) for item in data[:6])}{', ...' if len(data) > 6 else ''}]"
    is_long = isinstance(data, float) and float(f"{data:.5g}") != data
    return f"{data:.4g}" if rounds and is_long else str(data)
