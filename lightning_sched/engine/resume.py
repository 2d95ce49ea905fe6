"""Reconciles a checkpoint with the run as it is configured now. It is pure, and needs no torch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.changes import differences, group_origins, other_changes, rate_changes
from lightning_sched.engine.options import Options
from lightning_sched.engine.plan import Plan
from lightning_sched.engine.planner import Lengths
from lightning_sched.engine.plateau import PlateauProgress, resume_plateau, scale_of
from lightning_sched.engine.state import OptimizerState, as_data
from lightning_sched.engine.transition import Transition, choose_transition
from lightning_sched.engine.values import Values
from lightning_sched.schedules.resolved import LENGTHS


@dataclass(frozen=True)
class ResumePoint:
    """What a checkpoint holds for one optimizer."""

    step: int
    saved: OptimizerState | None  # `None` if the checkpoint is from a run that we did not schedule
    plateau: PlateauProgress | None
    loaded_rates: Sequence[float]  # those in the checkpoint's optimizer
    origin: str = "a run without the callback"  # for messages, if nothing is `saved`


def kept_lengths(saved: OptimizerState | None, options: Options) -> Lengths:
    """The saved lengths, if the run goes on with the saved plan or cools down from it."""
    if saved is None or not (options.cooldown_from_checkpoint or options.on_resume == "checkpoint"):
        return {}
    return {name: getattr(saved.plan, name) for name in LENGTHS if getattr(saved.plan, name)}


def reconcile(
    point: ResumePoint, plan: Plan, options: Options, setting_changes: Sequence[str]
) -> tuple[Plan, PlateauProgress | None, list[str]]:
    """Return the plan and the plateau to go on with, and the lines that tell the user what has changed."""
    saved, keeps_saved = point.saved, options.on_resume == "checkpoint"
    if options.on_resume != "config":
        saved_plan = _require_saved_plan(point, f'on_resume="{options.on_resume}"')
    if options.ramps and saved:
        _require_saved_plan(point, "resume_ramp")
    saved_plateau = point.plateau.config if point.plateau else None
    plateau = resume_plateau(saved_plateau if keeps_saved else options.plateau, point.plateau)

    if saved:
        moves = rate_changes(saved, plan)
        if scale_of(point.plateau) != scale_of(plateau):
            moves.append(f"plateau multiplier: {scale_of(point.plateau):g} -> {scale_of(plateau):g}")
        others = differences(as_data(saved_plateau), as_data(options.plateau), "plateau") + other_changes(saved, plan)
    else:
        moves, others = [f"the checkpoint is from {point.origin}, so the schedule takes over here"], []
    if options.cooldown_from_checkpoint:
        moves = [f"without effect on the cooldown: {line}" for line in moves] if saved else []
    lines = list(dict.fromkeys([*moves, *setting_changes, *others]))
    if lines and options.on_resume == "error":
        raise ConfigError('the run differs from its checkpoint, and on_resume is "error":\n  ' + "\n  ".join(lines))
    if keeps_saved:
        plan, moves, lines = saved_plan, [], [f'ignored, since on_resume is "checkpoint": {line}' for line in lines]

    ongoing = _saved_transition(point, plan)
    before = _rates_before(point, plan)
    here = Transition("ramp", point.step, 0, before.main, before.groups, scale_of(plateau))
    transition, note = choose_transition(options, plan.main.phase, ongoing, here, rates_changed=bool(moves))
    if saved and options.cooldown_from_checkpoint and transition is not ongoing:
        _require_saved_plan(point, "cooldown_from_checkpoint")
    plan = replace(plan, transition=transition)
    if note:
        lines.append(note)
    if lines:
        lines.append(f"rate: {before.main:.6g} -> {plan.rates_at(point.step, scale_of(plateau)).main:.6g}")
    return plan, plateau, lines


def main_rate_of(rates: Sequence[float], plan: Plan) -> float:
    """The main schedule's rate that these rates of the plan's groups imply."""
    following = [(group.ratio, rate) for group, rate in zip(plan.groups, rates) if not group.schedule]
    ratio, rate = max(following, default=(1.0, rates[0]))
    return rate / (ratio or 1)


def _require_saved_plan(point: ResumePoint, needed_by: str) -> Plan:
    if point.saved is None:
        raise ConfigError(f"{needed_by} needs the saved plan, and the checkpoint is from {point.origin}")
    try:
        return point.saved.plan.resolve()
    except ConfigError as error:
        raise ConfigError(f"{needed_by} needs the saved plan, but {error}") from None


def _rates_before(point: ResumePoint, plan: Plan) -> Values:
    """The rates that the checkpoint's run would have used now. Without its plan, its last ones are the nearest."""
    if point.saved:
        with suppress(ConfigError):
            old = point.saved.plan
            return _regrouped(old.rates_at(point.step, scale_of(point.plateau)), old, plan)
    return Values(main_rate_of(point.loaded_rates, plan), point.loaded_rates)


def _saved_transition(point: ResumePoint, plan: Plan) -> Transition | None:
    old = point.saved.plan if point.saved else None
    if old is None or old.transition is None or point.step < old.transition.start:
        return None
    first_rates = Values(old.transition.first_rate, old.transition.first_group_rates)
    return replace(old.transition, first_group_rates=_regrouped(first_rates, old, plan).groups)


def _regrouped(rates: Values, old: Plan, new: Plan) -> Values:
    """The `old` plan's rates, for the groups of the `new` one."""
    pairs = zip(new.groups, group_origins(old, new))
    return Values(rates.main, [rates.groups[found[0]] if found else rates.main * group.ratio for group, found in pairs])
