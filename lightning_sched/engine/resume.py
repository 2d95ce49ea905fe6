"""Reconciles a checkpoint with the run as it is configured now. It is pure, and needs no torch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import Key, Phrase, with_details
from lightning_sched.engine.changes import differences, group_origins, other_changes, rate_changes
from lightning_sched.engine.counts import Counts, on_every_clock, position_at
from lightning_sched.engine.history import History, main_part
from lightning_sched.engine.options import Options
from lightning_sched.engine.plan import Plan
from lightning_sched.engine.plateau import PlateauProgress, resume_plateau, scale_of
from lightning_sched.engine.state import OptimizerState, as_data
from lightning_sched.engine.transition import Transition
from lightning_sched.engine.values import Values
from lightning_sched.engine.warmups import with_past_warmups
from lightning_sched.schedules.clocks import UPDATES, Amount, Position, name_of


@dataclass(frozen=True)
class ResumePoint:
    """What a checkpoint holds for one optimizer."""

    step: int
    saved: OptimizerState | None  # `None` if the checkpoint is from a run that we did not schedule
    plateau: PlateauProgress | None
    loaded_rates: Sequence[float]  # those in the checkpoint's optimizer
    origin: str = "a run without the callback"  # for messages, if nothing is `saved`
    consumed: Counts = field(default_factory=dict)  # by those `step` updates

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
    if options.ramps and point.saved:
        _saved_plan(point, "resume_ramp")
    if options.on_resume != "checkpoint":
        _refuse_uncounted(point, configured)
    plan = replace(configured, edits=point.saved.plan.edits if point.saved else ())
    plateau = resume_plateau(options.plateau, point.plateau)
    moves, others = _differences(point, plan, plateau)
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
    if lines or warmup_notes or notes:
        multiplier, after = plan.multiplier_at(point.position), plan.rates_at(point.position, scale_of(plateau))
        notes += [f"the run's edits go on multiplying all rates, now by {multiplier:g}"] if multiplier != 1 else []
        lines += [*warmup_notes, *notes, f"rate: {before.main * multiplier:.6g} -> {after.main:.6g}"]
    return plan, plateau, lines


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
        if saved and was_cooling and not saved.is_an_edit and Amount(saved.length, saved.clock) == length:
            return saved, []
        if point.saved:
            _saved_plan(point, "cooldown_from_checkpoint")
        cooldown = start("cooldown", length)
        end = f"at {cooldown.end_place}" if cooldown.start or not point.step else "after that"
        return cooldown, [f"cooling down to 0 over {length}; the run stops {end}"]
    if saved and not saved.is_over(point.position) and not rates_changed:
        return saved, [f"going on with the cooldown; the run stops at {saved.end_place}"] if was_cooling else []
    if options.ramps and (rates_changed or was_cooling):
        ramp = start("ramp", plan.run.measure(options.resume_ramp, Key(("resume_ramp",))))
        return ramp, [f"ramping to the new schedule, which is reached at {ramp.end_place}"]
    return None, ["leaving the checkpoint's cooldown for the schedule"] if was_cooling else []


def main_rate_of(rates: Sequence[float], plan: Plan) -> float:
    """The main schedule's rate that these rates of the plan's groups imply."""
    following = [(group.ratio, rate) for group, rate in zip(plan.groups, rates) if not group.schedule]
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
    pairs = zip(new.groups, group_origins(old, new))
    return Values(rates.main, [rates.groups[found[0]] if found else rates.main * group.ratio for group, found in pairs])
