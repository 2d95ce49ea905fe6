"""`lightning-sched show`: the schedule that `train` would use, before anything runs."""

import sys
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig

from lightning_sched.callback.options import for_each_optimizer
from lightning_sched.callback.rates import RatePlan
from lightning_sched.callback.resume import Resume
from lightning_sched.callback.state import KEY, read_state
from lightning_sched.cli import terminal
from lightning_sched.cli.export import check_output, write_output
from lightning_sched.cli.job import Job
from lightning_sched.cli.overrides import as_plain
from lightning_sched.cli.selection import path_at
from lightning_sched.cli.train import overridden_keys, reporting_mistakes
from lightning_sched.config.errors import ConfigError, in_file
from lightning_sched.optim.configs import OptimizerConfig
from lightning_sched.optim.groups import ParamGroup
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.checks import check_plan
from lightning_sched.schedules.phase import MissingLength
from lightning_sched.schedules.plan import Plan, changes


@reporting_mistakes()
def show(config: DictConfig) -> None:
    settings = as_plain(config)
    output = path_at(settings, "output")
    check_output(output)
    job = Job({key: value for key, value in settings.items() if key != "output"}, overridden_keys())
    with job.reporting():
        try:
            plans, reached = _show_checkpoint(job, job.ckpt_path) if job.ckpt_path else (_show_fresh(job), None)
        except MissingLength as error:
            error.problem += f"; show reads no data, so set callback.{error.argument}"
            raise
        if output:
            write_output(output, plans, reached)


def _show_fresh(job: Job) -> dict[str, Plan]:
    plan = _plan(job, None)
    warnings = _warnings(job, plan)
    terminal.print_plan(plan)
    sys.stderr.writelines(warnings)
    return {"schedule": plan}


def _plan(job: Job, saved_per_epoch: int | None) -> Plan:
    (total,) = for_each_optimizer(job.options.total_steps, 1, "callback.total_steps")
    (per_epoch,) = for_each_optimizer(job.options.steps_per_epoch, 1, "callback.steps_per_epoch")
    per_epoch = per_epoch or saved_per_epoch
    steps, epochs = (job.trainer.get(key, -1) for key in ("max_steps", "max_epochs"))
    if total is None:
        if epochs != -1 and per_epoch is None:
            raise ConfigError("show reads no data, so epochs need callback.steps_per_epoch", "trainer.max_epochs")
        total = min((limit for limit in (steps, epochs * (per_epoch or 1)) if limit > 0), default=None)
    if total is None:
        raise ConfigError("show needs the run's length; set trainer.max_steps", "trainer")
    return Plan(job.schedule, total, per_epoch)


def _warnings(job: Job, plan: Plan) -> list[str]:
    found = check_plan(plan, None if job.options.relative else 1.0)
    for index, rule in enumerate(job.groups):
        if isinstance(rule, ParamGroup) and isinstance(rule.schedule, LrSchedulerConfig):
            found += check_plan(replace(plan, schedule=rule.schedule, key=f"groups.{index}.schedule"))
    for key, schedule in job.options.hyperparameters.items():
        found += check_plan(replace(plan, schedule=schedule, key=f"callback.hyperparameters.{key}"), None)
    if (
        "trainer.max_steps" in job.given
        and job.options.total_steps
        and job.trainer.get("max_steps") != plan.total_steps
    ):
        found.append(
            f"callback.total_steps: the schedule is laid over {plan.total_steps} updates, unlike trainer.max_steps"
        )
    return [f"warning: {job.in_command_terms(warning)}\n" for warning in found]


def _show_checkpoint(job: Job, path: str) -> tuple[dict[str, Plan], int]:
    from lightning_sched.cli.checkpoints import read_checkpoint

    with in_file(path):
        state = read_checkpoint(path).get("callbacks", {}).get(KEY)
        saved = next(filter(None, read_state(state)["optimizers"]), None) if state else None
        if saved is None:
            raise ConfigError("holds no plan; it is from a run without ScheduleCallback, or from before its start")
        old = RatePlan.from_state(saved)
    step, scale = saved["step"], state["plateau"]["progress"]["scale"] if state["plateau"] else 1.0
    plans = {"checkpoint": replace(old.main, total_steps=old.main.total_steps or max(2 * step, 1))}
    print(f"The checkpoint is at step {step:,}, where the rate is {old.at(step, scale)[0]:.6g}. Its plan:\n")
    terminal.print_plan(plans["checkpoint"], step)
    if old.bridge:
        print(f"\nA {old.bridge.kind} takes the plan's place from step {old.bridge.start:,} to {old.bridge.end:,}.")
    if scale != 1:
        print(f"\nThe plateau multiplier is {scale:g}.")
    if not set(job.given) - {"ckpt_path", "output", "imports"}:
        print("\nTo keep this plan, give train the same overrides as before, or callback.on_resume=checkpoint.")
        return plans, step

    main = _plan(job, old.main.steps_per_epoch)
    if (main.total_steps or 0) <= step:
        print(f"\nThese overrides end the run at step {main.total_steps:,}, so train would make no update.")
        return plans, step
    hyperparameters = {key: replace(main, schedule=each) for key, each in job.options.hyperparameters.items()}
    new_scale = scale if job.options.plateau else 1.0
    configured = replace(old, main=main, hyperparameters=hyperparameters, bridge=None)
    resume = Resume(job.options, configured, step, saved, old.at(step, scale), scale, new_scale)
    new, lines = resume.decide(_optimizer_changes(job, saved))
    if not lines:
        print("\nThese overrides change nothing.")
        return plans, step
    print("\nWith these overrides, train would change:", *lines, sep="\n  ", end="\n\n")
    if new.bridge:
        curve = LrSchedulerConfig.parse(lambda t: new.at(t, new_scale)[0] if t >= step else old.main.rate.at(t))
        plans["with the overrides"] = Plan(curve, new.cooldown.end if new.cooldown else new.main.total_steps)
    else:
        plans["with the overrides"] = replace(new.main, total_steps=new.main.total_steps or main.total_steps)
    terminal.print_plan(plans["with the overrides"], step)
    sys.stderr.writelines([] if new.cooldown else _warnings(job, main))
    return plans, step


def _optimizer_changes(job: Job, saved: dict[str, Any]) -> list[str]:
    """Without the model, only the group that no rule has touched can be compared."""
    settings = next((group["settings"] for group in saved["groups"] if group["name"] == "default"), None)
    if settings is None or not isinstance(job.optimizer, OptimizerConfig):
        return []
    new = {key: list(value) if isinstance(value, tuple) else value for key, value in job.optimizer._settings().items()}
    if new.keys() != settings.keys():
        return [f"optimizer: {job.optimizer._tag} is of another type, so train would refuse it"]
    return changes(settings, new, "optimizer")
