"""Describes how a configured plan differs from a saved one, in lines like `schedule.initial_lr: 0.1 -> 0.01`."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_sched.config.phrases import Key, about, printable
from lightning_sched.engine.plan import GroupPlan, Plan
from lightning_sched.engine.state import OptimizerState, as_data
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.planned import PlannedSchedule

# For each parameter group: the settings that have changed, each with the values that it had.
ChangedSettings = Sequence[Mapping[str, Sequence[Any]]]

_MOST_GROUPS_LISTED = 3


def group_origins(old: Plan, new: Plan) -> list[list[int]]:
    """For each new group, the indices of the old groups that its parameters come from."""
    homes = {name: index for index, group in enumerate(old.groups) for name in group.parameters}
    return [list(dict.fromkeys(homes[name] for name in group.parameters if name in homes)) for group in new.groups]


def rate_changes(saved: OptimizerState, new: Plan) -> list[str]:
    """The differences that move a learning rate."""
    old = saved.plan
    lines = _schedule_changes(old.schedule, new.schedule, Key(("schedule",)))
    lines += _length_changes(saved, new, new.rate_schedules)
    lines += differences(old.base_rate, new.base_rate, Key(("the rate that the schedule multiplies",)))
    lines += ratio_changes(old, new)
    for before, after in _group_pairs(old, new):
        lines += _schedule_changes(before.schedule, after.schedule, Key((f"group {after.name}: schedule",)))
    if not lines and list(saved.function_values) != new.function_values(saved.step):
        lines.append("a schedule that is a function now gives different values")
    return lines


def ratio_changes(old: Plan, new: Plan) -> list[str]:
    return _across_groups("lr_scale", [(now.name, before.ratio, now.ratio) for before, now in _group_pairs(old, new)])


def other_changes(saved: OptimizerState, new: Plan) -> list[str]:
    """The differences in scheduled hyperparameters and values, and in the parameters that are trained."""
    old = saved.plan
    lines = _length_changes(saved, new, new.other_schedules)
    lines += differences(old.budget, new.budget, Key(("budget",)))  # it ends the run, even if no schedule reads it
    lines += _named_changes(old.hyperparameters, new.hyperparameters, Key(("hyperparameters",)))
    lines += _named_changes(old.values, new.values, Key(("values",)))
    for before, after in _group_pairs(old, new):
        key = Key((f"group {after.name}: hyperparameters",))
        lines += _named_changes(before.hyperparameters, after.hyperparameters, key)
    old_names, new_names = ({name for group in plan.groups for name in group.parameters} for plan in (old, new))
    for verb, names in (("left", old_names - new_names), ("joined", new_names - old_names)):
        if names:
            lines.append(f"{len(names)} parameters have {verb} the optimizer, such as {min(names)!r}")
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


def _length_changes(saved: OptimizerState, new: Plan, schedules: Sequence[PlannedSchedule]) -> list[str]:
    """Describe the changed lengths on which both the saved plan and one of `schedules` depend."""
    lines = []
    # Format 1 did not record the lengths that a user's shape reads. An unchanged shape still reads the same ones.
    unchanged = [each.schedule for each in saved.plan.all_schedules]
    for schedule in schedules:
        for name in schedule.lengths_used:
            if name in saved.lengths_used or schedule.schedule in unchanged:
                lines += differences(getattr(saved.plan, name), getattr(new, name), Key((name,)))
    return [str(line) for line in lines]  # as plain text, since a Trainer's limits give them too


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
