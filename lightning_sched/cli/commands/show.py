"""`lightning-sched show`: the plan that `train` would make, before anything runs."""

from collections.abc import Sequence
from dataclasses import replace

from omegaconf import DictConfig

from lightning_sched.cli.commands.export import check_output, write_output
from lightning_sched.cli.commands.terminal import print_schedule
from lightning_sched.cli.hydra_glue.running import as_plain, overridden_keys, reporting_mistakes
from lightning_sched.cli.job.job import Job
from lightning_sched.cli.job.selection import path_at
from lightning_sched.config.errors import ConfigError, in_file, within
from lightning_sched.config.phrases import Key
from lightning_sched.engine.changes import differences
from lightning_sched.engine.plan import GroupPlan, Plan
from lightning_sched.engine.planner import Lengths, check_plan, make_plan, run_lengths
from lightning_sched.engine.plateau import scale_of
from lightning_sched.engine.reentry import reentered_phases
from lightning_sched.engine.resume import ResumePoint, reconcile
from lightning_sched.engine.state import CALLBACK_KEY, OptimizerState, as_data, read_state
from lightning_sched.optim.configs import OptimizerConfig
from lightning_sched.optim.groups import ParamGroup
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.phase import MissingLength
from lightning_sched.schedules.resolved import ResolvedSchedule


@reporting_mistakes()
def show(config: DictConfig) -> None:
    settings = as_plain(config)
    output = path_at(settings, "output")
    check_output(output)
    job = Job({key: value for key, value in settings.items() if key != "output"}, overridden_keys())
    with job.terms.reporting():
        try:
            curves, reached = _show_checkpoint(job, job.ckpt_path) if job.ckpt_path else (_show_fresh(job), None)
        except MissingLength as error:
            error._extend(f"; show reads no data, so set callback.{error.argument}")
            raise
        if output:
            write_output(output, curves, reached)


def _show_fresh(job: Job) -> dict[str, ResolvedSchedule]:
    plan = make_plan(job.schedule, job.options, _lengths(job, None), _groups_with_schedules(job))
    warnings = check_plan(plan, knows_base_rate=not job.options.relative)
    print_schedule(plan.main)
    _print_warnings(job, plan, warnings)
    return {"schedule": plan.main}


def _show_checkpoint(job: Job, path: str) -> tuple[dict[str, ResolvedSchedule], int]:
    from lightning_sched.cli.commands.checkpoints import read_checkpoint

    with in_file(path):
        data = read_checkpoint(path).get("callbacks", {}).get(CALLBACK_KEY)
        state = data and read_state(data)
        if not state or not state.first_optimizer:
            raise ConfigError("holds no plan; it is from a run without ScheduleCallback, or from before its start")
        saved = state.first_optimizer
        old, step, scale = saved.plan.resolve(), saved.step, scale_of(state.plateau)
    rates = old.rates_at(step, scale)
    curves = {"checkpoint": replace(old.main, total_steps=old.total_steps or max(2 * step, 1))}
    print(f"The checkpoint is at step {step:,}, where the rate is {rates.main:.6g}. Its plan:\n")
    print_schedule(curves["checkpoint"], step)
    if line := old.transition:
        print(f"\nA {line.kind} takes the plan's place from step {line.start:,} to {line.end:,}.")
    if scale != 1:
        print(f"\nThe plateau multiplier is {scale:g}.")
    if not set(job.given) - {"ckpt_path", "output", "imports"}:
        print("\nTo keep this plan, give train the same overrides as before, or callback.on_resume=checkpoint.")
    elif curve := _show_resume(job, saved, ResumePoint(step, saved, state.plateau, rates.groups)):
        curves["with the overrides"] = curve
    return curves, step


def _show_resume(job: Job, saved: OptimizerState, point: ResumePoint) -> ResolvedSchedule | None:
    old, lengths = saved.plan, _lengths(job, saved.plan.steps_per_epoch)
    total_steps = lengths["total_steps"] or 0
    if total_steps <= point.step:
        print(f"\nThese overrides end the run at step {total_steps:,}, so train would make no update.")
        return None
    lengths = run_lengths(lengths, job.options.given_lengths(), saved, job.options)
    configured = make_plan(job.schedule, job.options, lengths, old.groups, old.base_rate)
    plan, plateau, lines = reconcile(point, configured, job.options, _optimizer_changes(job, old))
    warnings = check_plan(replace(plan, groups=_groups_with_schedules(job))) + reentered_phases(point, plan)
    if not lines:
        print("\nThese overrides change nothing.")
        return None
    print("\nWith these overrides, train would change:", *map(job.terms.reword, lines), sep="\n  ", end="\n\n")

    def past_and_future(step: int) -> float:
        return old.main.rate.at(step) if step < point.step else plan.rates_at(step, scale_of(plateau)).main

    curve = ResolvedSchedule(LrSchedulerConfig.parse(past_and_future)) if plan.transition else plan.main
    curve = replace(curve, total_steps=plan.end or total_steps)
    print_schedule(curve, point.step)
    _print_warnings(job, configured, warnings)
    return curve


def _groups_with_schedules(job: Job) -> list[GroupPlan]:
    """Without the model, a rule that has a schedule stands for its group."""
    rules = [(index, rule) for index, rule in enumerate(job.groups) if isinstance(rule, ParamGroup) and rule.schedule]
    return [GroupPlan(str(index), (), {}, schedule=LrSchedulerConfig.parse(rule.schedule)) for index, rule in rules]


def _lengths(job: Job, saved_per_epoch: int | None) -> Lengths:
    """The run's lengths, as far as the Trainer's limits give them without the data."""
    with within("callback"):
        given = job.options.given_lengths()
    total, per_epoch = given.get("total_steps"), given.get("steps_per_epoch", saved_per_epoch)
    steps, epochs = (job.trainer.get(key, -1) for key in ("max_steps", "max_epochs"))
    if total is None:
        if epochs != -1 and per_epoch is None:
            raise ConfigError("show reads no data, so epochs need callback.steps_per_epoch", "trainer.max_epochs")
        total = min((limit for limit in (steps, epochs * (per_epoch or 1)) if limit > 0), default=None)
    if total is None:
        raise ConfigError("show needs the run's length; set trainer.max_steps", "trainer")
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
