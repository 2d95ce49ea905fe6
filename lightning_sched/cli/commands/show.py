"""`lightning-sched show`: the plan that `train` would make, before anything runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig

from lightning_sched.cli.commands.export import check_output, write_output
from lightning_sched.cli.commands.preview import Pace, Preview, preview_of, with_warmup_end
from lightning_sched.cli.commands.terminal import print_schedule
from lightning_sched.cli.hydra_glue.running import as_plain, overridden_keys, reporting_mistakes, selected_option
from lightning_sched.cli.job.job import Job
from lightning_sched.cli.job.selection import path_at
from lightning_sched.cli.job.settings import max_time_as_budget
from lightning_sched.config.errors import ConfigError, in_file, within
from lightning_sched.config.phrases import Key, Pass
from lightning_sched.engine.changes import differences
from lightning_sched.engine.options import Options
from lightning_sched.engine.plan import GroupPlan, Plan
from lightning_sched.engine.planner import Lengths, check_plan, make_plan, run_lengths
from lightning_sched.engine.plateau import scale_of
from lightning_sched.engine.reentry import reentered_phases
from lightning_sched.engine.resume import ResumePoint, reconcile
from lightning_sched.engine.state import CALLBACK_KEY, OptimizerState, as_data, read_state
from lightning_sched.optim.configs import OptimizerConfig
from lightning_sched.optim.groups import ParamGroup
from lightning_sched.schedules.base import LrSchedulerConfig, read_named_schedules
from lightning_sched.schedules.clocks import UPDATES, Amount
from lightning_sched.schedules.durations import amount_of, read_budget
from lightning_sched.schedules.phase import MissingLength

_OWN_KEYS = ("output", "per_update")


@reporting_mistakes()
def show(config: DictConfig) -> None:
    settings = as_plain(config)
    output, per_update = path_at(settings, "output"), settings.get("per_update")
    check_output(output)
    of_train = {key: value for key, value in settings.items() if key not in _OWN_KEYS}
    job = Job(of_train, overridden_keys(), selected_option("schedule"))
    with job.terms.reporting():
        try:
            if job.ckpt_path:
                curves, reached = _show_checkpoint(job, job.ckpt_path, per_update)
            else:
                curves, reached = {"schedule": _show_fresh(job, Pace.of(per_update))}, None
        except MissingLength as error:
            error._extend("; show reads no data, so ", Pass("ScheduleCallback", (error.argument,)))
            raise
        if output:
            write_output(output, curves, reached)


def _show_fresh(job: Job, pace: Pace) -> Preview:
    plan = make_plan(job.schedule, _first_options(job), _lengths(job, None), _groups_with_schedules(job))
    assert plan.limit is not None
    curve = preview_of(plan.main, plan.limit, pace)
    warnings = check_plan(_with_main_warmup_end(plan, pace), knows_base_rate=not job.options.relative)
    print_schedule(curve)
    _print_warnings(job, plan, warnings)
    return curve


def _show_checkpoint(job: Job, path: str, per_update: Any) -> tuple[dict[str, Preview], int]:
    """Also return the place that the checkpoint has reached, on the last curve's clock."""
    from lightning_sched.cli.commands.checkpoints import read_checkpoint

    with in_file(path):
        data = read_checkpoint(path).get("callbacks", {}).get(CALLBACK_KEY)
        state = data and read_state(data)
        if not state or not state.first_optimizer:
            raise ConfigError("holds no plan; it is from a run without ScheduleCallback, or from before its start")
        saved = state.first_optimizer
        old, step, scale = saved.plan.resolve(), saved.step, scale_of(state.plateau)
    pace = Pace.of(per_update, step, saved.consumed)
    rates, reached = old.rates_at(pace.start, scale), pace.start[old.main.clock]
    end = old.run.total or Amount(max(2 * reached, 1), old.main.clock)
    curves = {"checkpoint": preview_of(old.main, end, pace)}
    consumed = [str(Amount(count.amount, clock)) for clock, count in saved.consumed.items() if not count.since]
    place = f"step {step:,} ({', '.join(consumed)})" if consumed else f"step {step:,}"
    print(f"The checkpoint is at {place}, where the rate is {rates.main:.6g}. Its plan:\n")
    print_schedule(curves["checkpoint"], reached)
    if line := old.transition:
        start = Amount(line.start, line.clock).as_place()
        print(f"\nA {line.kind} takes the plan's place from {start} to {line.end_place}.")
    if scale != 1:
        print(f"\nThe plateau multiplier is {scale:g}.")
    point = ResumePoint(step, saved, state.plateau, rates.groups, consumed=saved.consumed)
    if not set(job.given) - {"ckpt_path", "imports", *_OWN_KEYS}:
        print("\nTo keep this plan, give train the same overrides as before, or callback.on_resume=checkpoint.")
    elif curve := _show_resume(job, saved, point, curves["checkpoint"], pace):
        curves["with the overrides"], reached = curve, point.position[curve.clock]
    return curves, reached


def _show_resume(job: Job, saved: OptimizerState, point: ResumePoint, past: Preview, pace: Pace) -> Preview | None:
    old, options, lengths = saved.plan, _first_options(job), _lengths(job, saved.plan.steps_per_epoch)
    end = amount_of(lengths["budget"]) if lengths.get("budget") else Amount(lengths["total_steps"], UPDATES)
    is_overruled = end.clock != UPDATES and options.cooldown_from_checkpoint
    if end.size <= point.position[end.clock] and not is_overruled:
        print(f"\nThese overrides end the run at {end.as_place()}, so train would make no update.")
        return None
    lengths = run_lengths(lengths, options.given_lengths(), saved, options)
    configured = make_plan(job.schedule, options, lengths, old.groups, old.base_rate)
    plan, plateau, lines = reconcile(point, configured, options, _optimizer_changes(job, old))
    plan = _with_main_warmup_end(plan, pace)
    warnings = check_plan(replace(plan, groups=_groups_with_schedules(job))) + reentered_phases(point, plan)
    if not lines:
        print("\nThese overrides change nothing.")
        return None
    curve = preview_of(plan.main, plan.limit or end, pace)
    reached = point.position[curve.clock]

    def past_and_future(t: int) -> float:
        place = Amount(t, curve.clock)
        if t < reached:
            return past.rate.at(pace.at(place, past.clock)[past.clock])
        return plan.rates_at(pace.at(place, UPDATES, *plan.counted_clocks), scale_of(plateau)).main

    if plan.transition:
        past_and_future(reached)  # asks for `per_update` before anything is printed
        curve = replace(
            curve, schedule=LrSchedulerConfig.parse(past_and_future), values=past_and_future, configured=None
        )
    print("\nWith these overrides, train would change:", *map(job.terms.reword, lines), sep="\n  ", end="\n\n")
    print_schedule(curve, reached)
    _print_warnings(job, configured, warnings)
    return curve


def _with_main_warmup_end(plan: Plan, pace: Pace) -> Plan:
    end = with_warmup_end(plan.main, pace).warmup_end
    return plan if end is None else replace(plan, warmup_ends={**plan.warmup_ends, plan.key: end})


def _first_options(job: Job) -> Options:
    with within("callback"):
        return job.options.for_optimizer(0, 1, sets_values=True)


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
        given = job.options.given_lengths()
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
    if (
        "trainer.max_steps" in job.given
        and job.options.total_steps
        and job.trainer.get("max_steps") != plan.total_steps
    ):
        problem = f"the schedule is laid over {plan.total_steps} updates, unlike trainer.max_steps"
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
