"""The schedule, the optimizer and the groups that the command's keys select."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lightning_sched.cli.job.settings import read_target
from lightning_sched.config.base import field_names
from lightning_sched.config.errors import ConfigError, in_file, within
from lightning_sched.config.files import LAYOUTS, read_file
from lightning_sched.config.readers import read_non_negative, read_text
from lightning_sched.optim.burn_groups import ModuleLrSchedulerConfig
from lightning_sched.optim.configs import OptimizerConfig
from lightning_sched.optim.groups import GroupRule, read_groups
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.combinators import Cooldown, Repeat, Warmup


def given_under(node: str, given: Collection[str]) -> list[str]:
    """The overridden keys that are `node`, or lie within it."""
    return [key for key in given if key == node or key.startswith(f"{node}.")]


def path_at(config: Mapping[str, Any], key: str) -> str | None:
    with within(key):
        return None if config.get(key) is None else read_text(config[key])


def select_schedule(
    config: Mapping[str, Any], given: Collection[str]
) -> tuple[LrSchedulerConfig, tuple[GroupRule, ...]]:
    """The schedule before `warmup` and `cooldown`, and the groups that its file holds."""
    path = path_at(config, "schedule_file")
    if path is None:
        try:
            schedule = LrSchedulerConfig.parse(config["schedule"])
        except ConfigError as error:
            if any(key.endswith(".type") for key in given):
                error.problem += " (to change a type, select it with schedule=, or give a child whole as {type:...})"
            raise
        if config["lr"] is None:
            return schedule, ()
        with within("lr"):
            lr = read_non_negative(config["lr"])
        return _with_peak(schedule, lr, "schedule", given), ()
    if unused := given_under("schedule", given) if config["lr"] is None else ["lr"]:
        raise ConfigError("has no effect beside schedule_file; change the file, or drop schedule_file", unused[0])
    with in_file(path):
        data = read_file(path)
        if isinstance(data, Mapping) and "base" in data and "type" not in data:
            per_group = ModuleLrSchedulerConfig.parse(data)
            return LrSchedulerConfig.parse(per_group.base), per_group.groups
        return LrSchedulerConfig.parse(data), ()


def _with_peak(schedule: LrSchedulerConfig, lr: float, key: str, given: Collection[str]) -> LrSchedulerConfig:
    if isinstance(schedule, Warmup | Cooldown | Repeat):
        child = LrSchedulerConfig.parse(schedule.scheduler)
        return schedule.with_scheduler(_with_peak(child, lr, f"{key}.scheduler", given))
    field = schedule._peak_field
    if field is None:
        raise ConfigError(f"{schedule._tag} has no single rate; set {_rate_key(schedule, key)} instead", "lr")
    if f"{key}.{field}" in given:
        raise ConfigError(f"sets {key}.{field}, which is given too; keep one of the two", "lr")
    with within(key):
        changed: LrSchedulerConfig = getattr(schedule, f"with_{field}")(lr)
    return changed


def _rate_key(schedule: LrSchedulerConfig, key: str) -> str:
    if children := getattr(schedule, "schedulers", None):
        return _rate_key(children[-1], f"{key}.schedulers.{len(children) - 1}")
    fields = field_names(type(schedule))
    return f"{key}.{schedule._peak_field or ('lrs' if 'lrs' in fields else fields[0])}"


def select_optimizer(config: Mapping[str, Any], given: Collection[str]) -> OptimizerConfig | dict[str, Any]:
    """One of ours, or a node with a `_target_`."""
    node, path = config.get("optimizer"), path_at(config, "optimizer_file")
    if path is None:
        is_foreign = isinstance(node, Mapping) and "_target_" in node
        return read_target(node, "optimizer") if is_foreign else OptimizerConfig.parse(node)
    if unused := set(given_under("optimizer", given)) - {"optimizer"}:
        raise ConfigError("has no effect beside optimizer_file; change the file, or drop optimizer_file", min(unused))
    selected = type(OptimizerConfig.parse(node))
    with in_file(path):
        data = read_file(path)
        if "optimizer" in given:
            return selected.parse(data)
        is_tagged = isinstance(data, Mapping) and ("type" in data or set(data).isdisjoint(field_names(selected)))
        try:
            return (OptimizerConfig if is_tagged else selected).parse(data)
        except ConfigError as error:
            error.problem += "" if is_tagged else " (the file has no tag: name its type with optimizer=)"
            raise


def select_groups(value: Any) -> tuple[GroupRule, ...]:
    if isinstance(value, str) and Path(value).suffix.lower() in LAYOUTS:
        with in_file(value):
            return read_groups(read_file(value))
    return read_groups(value)
