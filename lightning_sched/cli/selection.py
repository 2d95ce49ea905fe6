"""The schedule, the optimizer, the groups and the callback's arguments that the command's keys select."""

import glob
import math
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from lightning_sched.cli.schemas import UNSET
from lightning_sched.cli.settings import read_target
from lightning_sched.config.base import field_names, to_data, variants_of
from lightning_sched.config.errors import ConfigError, in_file, within
from lightning_sched.config.files import LAYOUTS, read_file
from lightning_sched.config.hints import PEAK_NAMES
from lightning_sched.config.readers import leaves, read_mapping, read_non_negative, read_text, refuse_unknown_keys
from lightning_sched.integrations import is_a
from lightning_sched.optim.configs import AdamWConfig, OptimizerConfig
from lightning_sched.optim.groups.assignment import members_of
from lightning_sched.optim.groups.burn import ModuleLrSchedulerConfig
from lightning_sched.optim.groups.rules import GroupRule, ParamGroup, read_groups
from lightning_sched.plan.options import Options
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.combinators import Cooldown, Repeat, Warmup
from lightning_sched.schedules.durations import read_length, split

WRAPPERS = ("warmup", "cooldown")
SCHEDULE_KEYS = ("lr", "schedule", "schedule_file", *WRAPPERS)
RATE_NAMES = ("learning_rate", "lr")
WSD_LENGTHS = {"cooldown": "schedule.num_iters", "warmup": "schedule.scheduler.num_iters"}  # outermost first
_FLOOR, _FLOOR_KEYS = 1e-5, {"anneal": "schedule.end", "cyclic": "schedule.scheduler.initial_lr"}  # of two presets


def given_under(node: str, given: Collection[str]) -> list[str]:
    """The overridden keys that are `node`, or lie within it."""
    return [key for key in given if key == node or key.startswith(f"{node}.")]


def fields_of(wrapper: Any) -> Mapping[str, Any]:
    """The fields of a `warmup` or a `cooldown`, which may be only its length."""
    return wrapper if isinstance(wrapper, Mapping) else {"num_iters": wrapper}


def path_at(config: Mapping[str, Any], key: str) -> str | None:
    with within(key):
        return None if config.get(key) is None else read_text(config[key])


def select_schedule(
    config: Mapping[str, Any], given: Collection[str]
) -> tuple[LrSchedulerConfig, tuple[GroupRule, ...]]:
    """The schedule before `warmup` and `cooldown`, and the groups that its file holds."""
    path = path_at(config, "schedule_file")
    if path is None:
        with within("lr"):
            lr = None if config["lr"] is None else read_non_negative(config["lr"])
        try:  # the other fields are checked against the peak, so `lr` must be in place by then
            schedule = LrSchedulerConfig.parse(config["schedule"] if lr is None else _with_lr(config["schedule"], lr))
        except ConfigError as error:
            if any(key.endswith(".type") for key in given):
                error._extend(" (to change a type, select it with schedule=, or give a child whole as {type:...})")
            raise
        return schedule if lr is None else with_peak(schedule, lr), ()
    if unused := given_under("schedule", given) if config["lr"] is None else ["lr"]:
        raise ConfigError("has no effect beside schedule_file; change the file, or drop schedule_file", unused[0])
    with in_file(path):
        data = read_file(path)
        with nullcontext(data) if _has_groups(data) else LrSchedulerConfig._section(data) as section:
            if not _has_groups(section):
                return LrSchedulerConfig.parse(section), ()
            per_group = ModuleLrSchedulerConfig.parse(section)
            return LrSchedulerConfig.parse(per_group.base), per_group.groups


def read_preset(name: str) -> Any:
    text = resources.files("lightning_sched.conf").joinpath(f"schedule/{name}.yaml").read_text()
    return OmegaConf.to_container(OmegaConf.create(text))


def peak_key_in(node: Any, key: str = "schedule") -> str | None:
    """The key of the value that `lr=` would replace, in a schedule that is not parsed yet."""
    if not isinstance(node, Mapping):
        return None
    shapes: list[Any] = variants_of(LrSchedulerConfig)
    shape = next((each for each in shapes if each._tag == str(node.get("type")).lower()), None)
    if shape in (Warmup, Cooldown, Repeat):
        return peak_key_in(node.get("scheduler"), f"{key}.scheduler")
    return f"{key}.{shape._peak_field}" if shape and shape._peak_field else None


def refuse_two_peaks(config: Mapping[str, Any], given: Collection[str]) -> None:
    if config["lr"] is not None and (key := peak_key_in(config["schedule"])) in given:
        raise ConfigError(f"sets {key}, which is given too; keep one of the two", "lr")


def refuse_a_peak_at_the_floor(schedule: LrSchedulerConfig, preset: str | None, given: Collection[str]) -> None:
    """Call it for a schedule that has been given its peak by `lr`, or by an app's optimizer."""
    key, peak = _FLOOR_KEYS.get(preset or ""), peak_of(schedule) or math.inf
    if key and key not in given and peak <= _FLOOR and (key, _FLOOR) in leaves(to_data(schedule), "schedule"):
        raise ConfigError(f"is {_FLOOR:g}, which is not below the peak of {peak:g}; set it lower", key)


def _with_lr(node: Any, lr: float) -> Any:
    key = peak_key_in(node)
    if key is None:
        return node
    name = key.split(".")[1]
    return {**node, name: _with_lr(node[name], lr) if name == "scheduler" else lr}


def _has_groups(data: Any) -> bool:
    return isinstance(data, Mapping) and "base" in data and "type" not in data


def with_wsd_unwrapped(config: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
    """The preset `wsd` as a schedule with a `warmup` and a `cooldown`, so that these keys change its own."""
    unwrapped = dict(config)
    for key, own_length in WSD_LENGTHS.items():
        if own_length in given and (key in given or f"{key}.num_iters" in given):
            raise ConfigError(f"sets {own_length}, which is given too; keep one of the two", key)
        node, chosen = unwrapped.get("schedule"), unwrapped.get(key)
        if not isinstance(node, Mapping) or node.get("type") != key:
            break
        own = {name: value for name, value in node.items() if name not in ("type", "scheduler")}
        if isinstance(chosen, Mapping):  # a length of 0 there only says that none was given
            own |= {name: value for name, value in chosen.items() if name != "num_iters" or value}
        elif chosen is not None or key in given:
            with within(key):
                length = read_length(chosen or 0, may_be_zero=True)
            own = own | {"num_iters": length} if split(length)[0] else {}
        unwrapped |= {"schedule": node.get("scheduler"), key: own}
    return unwrapped


def wrap_schedule(schedule: LrSchedulerConfig, config: Mapping[str, Any]) -> tuple[LrSchedulerConfig, list[str]]:
    """Apply `warmup` and `cooldown`, each a length or its fields. Also return those applied, outermost first."""
    wrappers: list[str] = []
    for key, wrapper in (("warmup", Warmup), ("cooldown", Cooldown)):
        fields = dict(fields_of(config[key]))
        with within(key):
            if peaks := [name for name in fields if name in PEAK_NAMES.split()]:
                raise ConfigError(f"{key} has no such field; the peak rate is set with lr=", peaks[0])
            refuse_unknown_keys(list(fields), [name for name in field_names(wrapper) if name != "scheduler"], key)
            length = read_length(fields.pop("num_iters", None) or 0, may_be_zero=True)
            if split(length)[0]:
                schedule = _wrapped(schedule, wrapper, length, fields)
                wrappers.insert(0, key)
            elif fields:
                raise ConfigError(f"has no effect without a length; add one, like {key}=10%", min(fields))
    return schedule, wrappers


def _wrapped(
    schedule: LrSchedulerConfig, wrapper: type[Warmup | Cooldown], length: int | str, fields: Mapping[str, Any]
) -> LrSchedulerConfig:
    try:
        return wrapper(schedule, length, **fields)
    except ConfigError as error:
        error.path = () if error.path == ("num_iters",) else error.path  # the command's key is that field
        raise


def peak_of(schedule: LrSchedulerConfig) -> float | None:
    """The value that `lr=` would replace, if the schedule has one."""
    if isinstance(schedule, Warmup | Cooldown | Repeat):
        return peak_of(LrSchedulerConfig.parse(schedule.scheduler))
    return None if schedule._peak_field is None else float(getattr(schedule, schedule._peak_field))


def with_peak(schedule: LrSchedulerConfig, lr: float, key: str = "schedule") -> LrSchedulerConfig:
    if isinstance(schedule, Warmup | Cooldown | Repeat):
        child = LrSchedulerConfig.parse(schedule.scheduler)
        return schedule.with_scheduler(with_peak(child, lr, f"{key}.scheduler"))
    field = schedule._peak_field
    if field is None:
        raise ConfigError(f"{schedule._tag} has no single rate; set {rate_key(schedule, key)} instead", "lr")
    with within(key):
        changed: LrSchedulerConfig = getattr(schedule, f"with_{field}")(lr)
    return changed


def rate_key(schedule: LrSchedulerConfig, key: str = "schedule") -> str:
    if children := getattr(schedule, "schedulers", None):
        return rate_key(children[-1], f"{key}.schedulers.{len(children) - 1}")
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
    with in_file(path), OptimizerConfig._section(read_file(path)) as data:
        if "optimizer" in given:
            return selected.parse(data)
        is_tagged = isinstance(data, Mapping) and ("type" in data or set(data).isdisjoint(field_names(selected)))
        try:
            return (OptimizerConfig if is_tagged else selected).parse(data)
        except ConfigError as error:
            error._extend("" if is_tagged else " (the file has no tag: name its type with optimizer=)")
            raise


def rate_beside_the_optimizer(config: Mapping[str, Any]) -> float | None:
    """Burn's examples save their rate at the top of the file. One that lies deeper may belong to anything."""
    if (path := path_at(config, "optimizer_file")) is None:
        return None
    with in_file(path):
        rates = {key: value for key, value in leaves(read_file(path)) if key.rpartition(".")[2] in RATE_NAMES}
        if key := next((name for name in RATE_NAMES if name in rates), None):
            with within(key):
                return float(read_non_negative(rates[key]))
        if rates:
            raise ConfigError("only a rate at the top of the file is read; give the run's rate as lr=", min(rates))
    return None


def is_a_file(groups: Any) -> bool:
    return isinstance(groups, str) and Path(groups).suffix.lower() in LAYOUTS


def select_groups(value: Any) -> tuple[GroupRule, ...]:
    if is_a_file(value):
        with in_file(value):
            return read_groups(read_file(value))
    return read_groups(value)


def beside_muon(module: Any, trained: Any) -> list[ParamGroup]:
    """Muon is for hidden matrices. The embeddings, the last linear layer and all else go to AdamW.

    `trained` is the module, or those of its named parameters that the optimizer gets.
    """
    embeddings = [layer for layer in module.modules() if is_a(layer, "Embedding") or is_a(layer, "EmbeddingBag")]
    linears = [layer for layer in module.modules() if is_a(layer, "Linear")]
    outer = {id(layer.weight) for layer in [*embeddings, *linears[-1:]]}
    rest = [each.names[0] for each in members_of(trained, module) if each.ndim != 2 or id(each.tensor) in outer]
    return [ParamGroup(match=[glob.escape(name) for name in rest], optimizer=AdamWConfig())] if rest else []


def select_options(node: Any, budget: Any) -> Options:
    """The callback's arguments, from the key `callback` without its `_target_`."""
    with within("callback"):
        arguments = read_mapping(node)
        if isinstance(plateau := arguments.get("plateau"), Mapping):
            arguments["plateau"] = {key: value for key, value in plateau.items() if value is not None} or None
        if isinstance(guard := arguments.get("guard"), Mapping) and guard:
            arguments["guard"] = {key: value for key, value in guard.items() if value != UNSET} or None
        with within("values"):
            arguments["values"] = _by_dotted_path(read_mapping(arguments.get("values") or {}))
        if "budget" in arguments:
            raise ConfigError("is a key of its own; write budget=", "budget")
        options = Options._read(arguments)
    return replace(options, budget=budget)


def _by_dotted_path(node: Mapping[str, Any]) -> dict[str, Any]:
    """Hydra reads the dots in `callback.values.encoder.dropout.p` as nesting. A schedule has a `type`."""
    schedules: dict[str, Any] = {}
    for name, value in node.items():
        if isinstance(value, Mapping) and "type" not in value:
            schedules |= {f"{name}.{path}": each for path, each in _by_dotted_path(value).items()}
        else:
            schedules[str(name)] = value
    return schedules
