"""Describes how a configured plan differs from a saved one, in lines like `schedule.initial_lr: 0.1 -> 0.01`."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_sched.config.errors import printable
from lightning_sched.engine.plan import Plan
from lightning_sched.engine.state import OptimizerState, as_data
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.resolved import ResolvedSchedule

# For each parameter group: the settings that have changed, each with the values that it had.
ChangedSettings = Sequence[Mapping[str, Sequence[Any]]]


def group_origins(old: Plan, new: Plan) -> list[list[int]]:
    """For each new group, the indices of the old groups that its parameters come from."""
    homes = {name: index for index, group in enumerate(old.groups) for name in group.parameters}
    return [list(dict.fromkeys(homes[name] for name in group.parameters if name in homes)) for group in new.groups]


def rate_changes(saved: OptimizerState, new: Plan) -> list[str]:
    """The differences that move a learning rate."""
    old = saved.plan
    lines = _schedule_changes(old.schedule, new.schedule, "schedule")
    lines += _length_changes(saved, [new.main, *new.group_schedules.values()])
    lines += differences(old.base_rate, new.base_rate, "the rate that the schedule multiplies")
    for group, origins in zip(new.groups, group_origins(old, new)):
        for index in origins:
            lines += differences(old.groups[index].ratio, group.ratio, f"group {group.name}: lr_scale")
            lines += _schedule_changes(old.groups[index].schedule, group.schedule, f"group {group.name}: schedule")
    if not lines and list(saved.function_values) != new.function_values(saved.step):
        lines.append("a callable gives other values than it did")
    return lines


def other_changes(saved: OptimizerState, new: Plan) -> list[str]:
    """The differences in scheduled hyperparameters, and in the parameters that are trained."""
    old = saved.plan
    lines = _length_changes(saved, list(new.hyperparameter_schedules.values()))
    for key in {**old.hyperparameters, **new.hyperparameters}:
        lines += _schedule_changes(old.hyperparameters.get(key), new.hyperparameters.get(key), f"hyperparameters.{key}")
    old_names, new_names = ({name for group in plan.groups for name in group.parameters} for plan in (old, new))
    for verb, names in (("left", old_names - new_names), ("joined", new_names - old_names)):
        if names:
            lines.append(f"{len(names)} parameters have {verb} the optimizer, such as {min(names)!r}")
    return lines


def changed_settings(old: Plan, new: Plan) -> ChangedSettings:
    """Compare the groups as they were constructed, since some optimizers keep running state among their settings."""
    changed = []
    for group, origins in zip(new.groups, group_origins(old, new)):
        olds = [old.groups[index].settings for index in origins]
        values = {key: [each[key] for each in olds if each.get(key, now) != now] for key, now in group.settings.items()}
        changed.append({key: old_values for key, old_values in values.items() if old_values})
    return changed


def describe_settings(plan: Plan, changed: ChangedSettings) -> list[str]:
    lines = []
    for group, settings in zip(plan.groups, changed):
        prefix = f"group {group.name}: " if len(plan.groups) > 1 else ""
        for key, old_values in settings.items():
            lines += [line for old in old_values for line in differences(old, group.settings[key], prefix + key)]
    return lines


def differences(old: Any, new: Any, key: str) -> list[str]:
    """How two trees of plain data differ, one line for each changed leaf."""
    if old == new:
        return []
    if isinstance(old, dict) and isinstance(new, dict) and old.get("type") == new.get("type"):
        return [line for name in old | new for line in differences(old.get(name), new.get(name), f"{key}.{name}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [line for i, pair in enumerate(zip(old, new)) for line in differences(*pair, f"{key}.{i}")]
    return [printable(f"{key}: {_brief(old)} -> {_brief(new)}")]


def _schedule_changes(old: LrSchedulerConfig | None, new: LrSchedulerConfig | None, key: str) -> list[str]:
    if (old is None) != (new is None):
        return [f"{key}: {'added' if old is None else 'removed'}"]
    return differences(as_data(old), as_data(new), key)


def _length_changes(saved: OptimizerState, schedules: Sequence[ResolvedSchedule]) -> list[str]:
    """A length counts only if both the saved plan and one of `schedules` depend on it."""
    lines = []
    for schedule in schedules:
        for name in schedule.lengths_used:
            if name in saved.lengths_used:
                lines += differences(getattr(saved.plan, name), getattr(schedule, name), name)
    return lines


def _brief(data: Any) -> str:
    if isinstance(data, dict):
        fields = (f"{name}={_brief(value)}" for name, value in data.items() if name != "type" and value is not None)
        return f"{data.get('type', '')}({', '.join(fields)})"
    if isinstance(data, list):
        return f"[{', '.join(map(_brief, data[:6]))}{', ...' if len(data) > 6 else ''}]"
    return str(data)
