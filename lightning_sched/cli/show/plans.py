"""`show` of the plan that `train` or `resume` would make, before anything runs."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from omegaconf import DictConfig

from lightning_sched.cli.hydra_job import job_number, job_settings, overridden_keys, reporting_mistakes, selected_option
from lightning_sched.cli.job import Job
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.cli.selection import path_at
from lightning_sched.cli.settings import max_time_as_budget
from lightning_sched.cli.show.output import check_output, phases, print_schedule, write_output
from lightning_sched.cli.show.timeline import Pace, SavedRun, drawing_of, with_warmup_end
from lightning_sched.config.errors import ConfigError, Key, Pass, Phrase, about, printable, within
from lightning_sched.optim.configs import OptimizerConfig
from lightning_sched.optim.groups.rules import ParamGroup
from lightning_sched.plan.end_checks import check_other_clocks
from lightning_sched.plan.options import Options
from lightning_sched.plan.plan import GroupPlan, Plan
from lightning_sched.plan.planner import (
    Lengths,
    check_plan,
    given_lengths,
    make_plan,
    options_for,
    reentered_phases,
    run_lengths,
)
from lightning_sched.plan.requests import Accepted
from lightning_sched.plan.resume import ResumePoint, differences, history_after, reconcile
from lightning_sched.plan.state import as_data, scale_of
from lightning_sched.schedules.base import LrSchedulerConfig, read_named_schedules
from lightning_sched.schedules.durations import UPDATES, Amount, MissingLength, amount_of, read_budget
from lightning_sched.schedules.figure import Drawing

_OWN_KEYS = ("output", "per_update")
_EPOCH_KEYS = ("data.", "trainer.limit_train_batches", "trainer.accumulate_grad_batches", "trainer.devices")


@reporting_mistakes()
def show(config: DictConfig, folder: RunFolder | None = None) -> None:
    """With a `folder`, the config is its run's, and the resume is previewed."""
    settings = job_settings(config)
    output, per_update = path_at(settings, "output"), settings.get("per_update")
    check_output(output)
    of_train = {key: value for key, value in settings.items() if key not in _OWN_KEYS}
    job = Job(of_train, overridden_keys(), selected_option("schedule"))
    reached: int | None
    with job.terms.reporting():
        try:
            if job.ckpt_path:
                saved = SavedRun.read(job.ckpt_path, per_update)
                drawings, plan = _show_checkpoint(job, saved, None if "ckpt_path" in job.given else folder)
                reached, schedule = saved.pace.start.get(list(drawings.values())[-1].clock, 0), plan.schedule
            else:
                drawings, reached, schedule = {"schedule": _show_fresh(job, Pace.of(per_update))}, None, job.schedule
        except MissingLength as error:
            error._extend("; show reads no data, so ", Pass("ScheduleCallback", (error.argument,)))
            raise
        if output:
            write_output(_for_this_job(output), drawings, reached, schedule)


def _for_this_job(output: str) -> str:
    """In a sweep, `plan.png` becomes `plan.0.png`, `plan.1.png` and so on."""
    number, path = job_number(), Path(output)
    return output if number is None else str(path.with_stem(f"{path.stem}.{number}"))


def _show_fresh(job: Job, pace: Pace) -> Drawing:
    plan = make_plan(job.schedule, _first_options(job), _lengths(job, None), _groups_with_schedules(job))
    assert plan.limit is not None
    warnings = check_plan(plan, knows_base_rate=not job.options.relative) + _check_at_this_pace(plan, pace)
    drawing = drawing_of(plan, pace, plan.limit)
    print_schedule(drawing)
    _print_other_schedules(job, plan, pace, plan.limit)
    _print_warnings(job, plan, warnings)
    return drawing


def _show_checkpoint(job: Job, saved: SavedRun, folder: RunFolder | None) -> tuple[dict[str, Drawing], Plan]:
    """Also return the plan that was drawn last. A resume in the `folder` would make its later requests again."""
    step, position, accepted = saved.state.step, saved.pace.start, folder.accepted_requests() if folder else []
    drawing = saved.with_requests(accepted).drawing()
    counts = saved.state.consumed.items()
    consumed = ", ".join(str(Amount(count.amount, clock)) for clock, count in counts if not count.since)
    place = f"step {step:,} ({consumed})" if consumed else f"step {step:,}"
    rate = saved.plan.rates_at(position, scale_of(saved.plateau)).main
    print(f"The checkpoint is at {place}, where the rate is {rate:.6g}. Its run so far, and the rest of its plan:\n")
    print_schedule(drawing, position[drawing.clock])
    if saved.history.known_since:
        print(
            f"\nIt has no record of the rates before step {saved.history.known_since:,}. Its plan stands in for them."
        )
    if not set(job.given) - {"ckpt_path", "imports", *_OWN_KEYS}:
        _print_other_schedules(job, saved.plan, saved.pace, Amount(drawing.end, drawing.clock))
        limit = saved.plan.limit
        is_finished = limit is not None and position[limit.clock] >= limit.size
        print("\nThis plan is finished." if is_finished else f"\nTo go on with it, {_how_to_go_on(job, saved.plan)}")
    elif resumed := _show_resume(job, saved, accepted):
        return {"checkpoint": drawing, "with the overrides": resumed[0]}, resumed[1]
    return {"checkpoint": drawing}, saved.plan


def _how_to_go_on(job: Job, plan: Plan) -> str:
    checkpoint = Path(job.ckpt_path or "")
    folder = RunFolder(checkpoint.parent)
    if folder.holds_a_run:
        named = [] if folder.newest_checkpoint() == checkpoint.resolve() else [f"ckpt_path={checkpoint}"]
        return printable(f"run: {shlex.join(['lightning-sched', 'resume', str(checkpoint.parent), *named])}")
    limit = "trainer.max_epochs=-1" if plan.end is None or plan.cooldown else f"trainer.max_steps={plan.end}"
    return f"give train the run's model, data and optimizer, and callback.on_resume=checkpoint {limit}"


def _show_resume(job: Job, saved: SavedRun, accepted: list[Accepted]) -> tuple[Drawing, Plan] | None:
    old, state, options = saved.plan, saved.state, _first_options(job)
    rates = old.rates_at(saved.pace.start, scale_of(saved.plateau))
    point = ResumePoint(state.step, state, saved.plateau, rates.groups, consumed=state.consumed)
    changes_the_epoch = any(key.startswith(_EPOCH_KEYS) for key in job.given if job.trainer.get("max_epochs", -1) != -1)
    lengths = _lengths(job, None if changes_the_epoch else old.steps_per_epoch)
    end = amount_of(lengths["budget"]) if lengths.get("budget") else Amount(lengths["total_steps"], UPDATES)
    keeps_another_end = options.cooldown_from_checkpoint or old.cooldown or options.on_resume == "checkpoint"
    is_lifted = options.cooldown_from_checkpoint and "trainer.max_steps" not in job.given
    is_overruled = is_lifted or (end.clock != UPDATES and keeps_another_end)
    if end.size <= point.position[end.clock] and not is_overruled:
        print(f"\nThese overrides end the run at {end.as_place()}, so it would make no update.")
        return None
    lengths = run_lengths({**lengths, "shift": old.shift}, given_lengths(options), state, options)
    configured = make_plan(job.schedule, options, lengths, old.groups, old.base_rate)
    plan, plateau, lines = reconcile(point, configured, options, _optimizer_changes(job, old))
    with_rules = replace(plan, groups=_groups_with_schedules(job))
    warnings = check_plan(replace(with_rules, warmup_ends={})) + reentered_phases(plan, old, point.position)
    warnings += _check_at_this_pace(with_rules, saved.pace)
    if plan.limit and old.limit and plan.limit != old.limit and not lines:
        lines = [f"the end of the run: {old.limit.as_place()} -> {plan.limit.as_place()}"]
    if not lines:
        print("\nThese overrides change nothing.")
        return None
    resumed = replace(saved, plan=plan, plateau=plateau, history=history_after(point, plan, plateau))
    drawing = resumed.with_requests(accepted).drawing(end=end)
    print("\nWith these overrides, the run would change:", *map(job.terms.reword, lines), sep="\n  ", end="\n\n")
    print_schedule(drawing, point.position[drawing.clock])
    _print_other_schedules(job, with_rules, saved.pace, plan.limit or end)
    _print_warnings(job, configured, warnings)
    return drawing, plan


def _check_at_this_pace(plan: Plan, pace: Pace) -> list[str]:
    if plan.limit is None or plan.limit.clock not in pace.per_update:
        return []
    steps = pace.at(plan.limit, UPDATES)[UPDATES]
    plan, last = with_warmup_end(plan, pace), pace.at(Amount(max(steps - 1, 0), UPDATES), *pace.per_update)
    warnings, opening = list(check_other_clocks(plan, last)), plan.main.opening
    if opening and plan.main.warmup_end and opening.is_cut_short(plan.main.warmup_end):
        warnings.append(
            about(opening.key / "num_iters", "the cooldown falls due within this warmup, and cuts it short")
        )
    return warnings


def _print_other_schedules(job: Job, plan: Plan, pace: Pace, end: Amount) -> None:
    """Print the schedules of groups, hyperparameters and values, as they are written."""
    for each in [*plan.group_schedules.values(), *plan.other_schedules]:
        alone = Plan(each.schedule, (), key=each.key, **asdict(plan.run))
        name = job.terms.reword(Phrase(Key(each.path)))
        try:
            table = phases(drawing_of(replace(alone, warmup_ends=plan.warmup_ends), pace, end), "value")
        except ConfigError as error:  # it has another clock than the run
            table = f"To list its phases: {error.problem}"
        print(f"\n{name}:\n{table}")


def _first_options(job: Job) -> Options:
    with within("callback"):
        return options_for(job.options)


def _groups_with_schedules(job: Job) -> list[GroupPlan]:
    """Without the model, a rule that has schedules stands for its group."""
    groups = []
    for index, rule in enumerate(job.groups):
        if isinstance(rule, ParamGroup) and (rule.schedule or rule.hyperparameters):
            schedule = None if rule.schedule is None else LrSchedulerConfig.parse(rule.schedule)
            scheduled = read_named_schedules(rule.hyperparameters)
            groups.append(GroupPlan(str(index), (), {}, schedule=schedule, hyperparameters=scheduled))
    return groups


def _lengths(job: Job, saved_per_epoch: int | None) -> Lengths:
    """The run's lengths, as far as its budget or the Trainer's limits give them without the data."""
    with within("callback"):
        given = given_lengths(job.options)
    total, per_epoch = given.get("total_steps"), given.get("steps_per_epoch", saved_per_epoch)
    if total is None and (budget := job.options.budget or read_budget(max_time_as_budget(job.trainer))):
        return {"budget": budget, "steps_per_epoch": per_epoch}
    steps, epochs = (job.trainer.get(key, -1) for key in ("max_steps", "max_epochs"))
    if total is None:
        if epochs != -1 and per_epoch is None:
            raise ConfigError("show reads no data, so epochs need callback.steps_per_epoch", "trainer.max_epochs")
        total = min((limit for limit in (steps, epochs * (per_epoch or 1)) if limit > 0), default=None)
    if total is None:
        raise ConfigError("show needs the run's length; set trainer.max_steps, or budget=", "trainer")
    return {"total_steps": total, "steps_per_epoch": per_epoch}


def _print_warnings(job: Job, plan: Plan, warnings: Sequence[str]) -> None:
    has_both = "trainer.max_steps" in job.given and job.options.total_steps
    if has_both and job.trainer.get("max_steps") != plan.total_steps:
        problem = f"the schedule is planned for {plan.total_steps} updates, which differs from trainer.max_steps"
        warnings = [*warnings, f"callback.total_steps: {problem}"]
    for warning in warnings:
        job.terms.print_warning(warning)


def _optimizer_changes(job: Job, saved: Plan) -> list[str]:
    """Without the model, only the group that no rule has touched can be compared."""
    settings = next((group.settings for group in saved.groups if group.name == "default"), None)
    if settings is None or not isinstance(job.optimizer, OptimizerConfig):
        return []
    new = as_data(job.optimizer._settings())
    if new.keys() != settings.keys():
        problem = f"the checkpoint's is not {job.optimizer._tag}, and its state does not carry over"
        raise ConfigError(f"{problem}; select the optimizer of the saved run", "optimizer")
    return differences(settings, new, Key(("optimizer",)))
