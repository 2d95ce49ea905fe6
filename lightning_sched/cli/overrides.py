"""What Hydra is given on the command line, and what it says back about it."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from importlib import resources
from itertools import accumulate
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import ConfigCompositionException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from lightning_sched.cli.selection import WRAPPERS
from lightning_sched.config.errors import ConfigError, printable, shown, suggest, within
from lightning_sched.config.files import LAYOUTS
from lightning_sched.config.hints import field_hint
from lightning_sched.config.readers import check_shape, fold
from lightning_sched.schedules.foreign import EQUIVALENTS, translation, without_warmup

IS_HYDRA_1_3 = hydra.__version__.startswith("1.3")
HYDRA_ARGUMENTS: dict[str, Any] = {"version_base": "1.3"} if IS_HYDRA_1_3 else {}

_GROUPS = ("schedule", "optimizer")
_SWITCHES = ("-m", "--multirun", "-r", "--run", "--resolve")  # Hydra's flags that take no value


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_multirun(arguments: Collection[str]) -> bool:
    return "-m" in arguments or "--multirun" in arguments


def options_of(group: str) -> list[str]:
    files = resources.files("lightning_sched.conf").joinpath(group).iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def split_off_folders(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The run folders among the arguments, and the rest. A folder may have `=` in its name."""
    folders: list[str] = []
    rest: list[str] = []
    for before, argument in zip(["", *arguments], arguments):
        is_a_flag = argument.startswith("-") or (
            before.startswith("-") and "=" not in before and before not in _SWITCHES
        )
        is_an_override = re.search("^~[^/]*$|=", argument) and not _is_a_folder(argument)
        (rest if is_a_flag or is_an_override else folders).append(argument)
    return folders, rest


def _is_a_folder(argument: str) -> bool:
    with suppress(OSError):  # an override may be longer than any name
        return Path(argument).is_dir()
    return False


def rewrite(arguments: Sequence[str], is_saved: bool = False) -> list[str]:
    """Turn overrides as people type them into those that Hydra needs, for a run's config if it `is_saved`."""
    flags: list[str] = []
    overrides: list[str] = []
    for before, argument in zip(["", *arguments], arguments):
        is_flag = argument.startswith("-") or before in ("-sc", "--shell-completion")
        (overrides if not is_flag and re.search("^~|=", argument) else flags).append(argument)
    keys = [key_of(override) for override in overrides]
    for key, override in zip(keys, overrides):
        with within(key[:60]):  # Hydra's parser would recurse until it fails
            depths = accumulate((char in "[{(") - (char in "]})") for char in override)
            check_shape(key.count(".") + max(depths), override.count(","))
    replaced = [node for node in ("model", "data", "optimizer", "logger") if f"{node}._target_" in keys]
    for node in replaced:
        if node in keys:
            raise ConfigError(f"cannot be given with {node}=; keep one of the two", node, "_target_")
    # There the keys are the user's to choose.
    open_ended: tuple[str, ...] = (
        *(f"{node}." for node in replaced),
        "callback.hyperparameters.",
        "callback.values.",
        "trainer.",
    )
    if is_saved:  # it has no schemas, which would list the fields that are unset. `Job` refuses unknown ones
        open_ended += ("optimizer.", "callback.", "model.", "data.")
    rewritten = [f"~{node}" for node in replaced]
    for node in WRAPPERS:
        if is_saved or any(key.startswith(f"{node}.") for key in keys):  # the length becomes one field among others
            rewritten += [] if is_saved else [f"{node}={{num_iters:0}}"]
            whole = r"\{|0$" if is_saved else r"\{"  # a length of 0 removes the saved fields too
            overrides = [re.sub(rf"^\+*{node}=(?!{whole})", f"{node}.num_iters=", each) for each in overrides]
            keys, open_ended = [key_of(override) for override in overrides], (*open_ended, f"{node}.")
    for index, override in enumerate(overrides):
        rewritten += _rewrite_one(override, keys[:index], keys[index + 1 :], open_ended)
    return rewritten + flags  # argparse takes the overrides only in one run


def _rewrite_one(override: str, earlier: list[str], later: list[str], open_ended: tuple[str, ...]) -> list[str]:
    if override.startswith("~"):
        return [override]
    prefixed, _, value = override.partition("=")
    prefixed = re.sub(r"\[(\d+)\]", r".\1", prefixed)
    key = prefixed.lstrip("+")
    if key in _GROUPS:
        return [f"{key}={_as_option(key, value)}"]
    inner_earlier, inner_later = ([each for each in keys if each.startswith(f"{key}.")] for keys in (earlier, later))
    if key == "optimizer.momentum" and (inner_earlier or inner_later) and not value.startswith("{"):
        no_dampening = [] if f"{key}.dampening" in inner_earlier else [f"{key}.dampening=0"]  # as for any bare number
        return [f"{key}.momentum={value}", *no_dampening]
    if inner_earlier and not value.startswith("{"):
        raise ConfigError(f"would undo {inner_earlier[0]}; put it first", key)
    prefixed = f"++{key}" if key.startswith(open_ended) else prefixed
    # Hydra would merge a new child with the old one's fields.
    is_new_child = key.startswith("schedule.") and prefixed == key and re.match(r"\{.*\btype:", value)
    return [f"{key}=null", f"{key}={value}"] if is_new_child else [f"{prefixed}={value}"]


def _as_option(group: str, value: str) -> str:
    if re.fullmatch(r"null|true|false|[-+.\de]*", value, re.IGNORECASE):
        fix = f"write schedule=constant lr={value}" if group == "schedule" and re.search(r"\d", value) else ""
        raise ConfigError(f"{shown(value)} is not an option; {fix or suggest('', options_of(group))}", group)
    if Path(value).suffix.lower() in LAYOUTS:
        raise ConfigError(f"takes an option's name; for a file write {group}_file={printable(value)}", group)
    return {fold(option): option for option in options_of(group)}.get(fold(value), value)


def explain(error: Exception, command: str, arguments: Sequence[str]) -> str:
    """One of Hydra's errors as a line that names the key and the fix."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"{printable(group)}: {shown(option)} is not an option; {_option_hint(group, option, error.options)}"
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    key = getattr(cause, "full_key", None)
    if isinstance(error, ConfigCompositionException):
        overrides = [each for each in rewrite(arguments) if "=" in each and not each.startswith(("-", "~"))]
        if isinstance(cause, ConfigAttributeError | ConfigKeyError):
            key = re.sub(r"\[(\d+)\]", r".\1", str(key))
            typed = (each for each in map(key_of, overrides) if f"{each}.".startswith(f"{key}."))
            return _explain_unknown_key(next(typed, key), command, arguments)
        sweeps = [each for each in overrides if OverridesParser.create().parse_override(each).is_sweep_override()]
        if sweeps and not is_multirun(arguments):
            name, _, value = sweeps[0].partition("=")
            fixes = f"write decimals with a point, a list as [{value}], and a sweep with --multirun"
            return printable(f"{name}: {value} is ambiguous; {fixes}")
    lines = [line.strip() for line in str(cause).splitlines() if line.strip()]
    return printable(f"{key}: {lines[0]}" if key else " ".join(lines[:2]))


def _option_hint(group: str, value: str, options: Sequence[str]) -> str:
    if group == "schedule" and (inner := without_warmup(value, options)):
        return f"write schedule={inner} and the warmup's length, like warmup=5%"
    if group == "optimizer":
        return f"{suggest(value, options)} (any other is set with optimizer._target_=torch.optim.NAME)"
    is_a_class = group == "schedule" and (value.endswith("LR") or value in EQUIVALENTS)
    return suggest(value, options) + (f" (in Python, {translation(value)})" if is_a_class else "")


def _explain_unknown_key(key: str, command: str, arguments: Sequence[str]) -> str:
    if key == "optimizer.lr" or (key == "schedule.lr" and "schedule=noam" not in arguments):
        return f"{key}: there is no such field; the rate is set with lr="
    selections = [argument.partition(",")[0] for argument in rewrite(arguments) if key_of(argument) in _GROUPS]
    with hydra.initialize_config_module("lightning_sched.conf", **HYDRA_ARGUMENTS):
        try:
            node: Any = OmegaConf.to_container(hydra.compose(command, selections))
        except hydra.errors.HydraException:  # the selection is from a folder of the user's
            return printable(f"{key}: there is no such key; --cfg job lists them, and +{key}= adds one")
    owner, path = command, key.split(".")
    for depth, name in enumerate(path):
        items = enumerate(node) if isinstance(node, list) else node.items() if isinstance(node, dict) else ()
        children = {str(child): value for child, value in items}
        owner = children.get("type", path[depth - 1] if depth else owner)
        if name not in children:
            fix = _key_hint(".".join(path[:depth]), name, children)
            return printable(f"{'.'.join(path[: depth + 1])}: {owner} has no such field; ") + fix
        node = children[name]
    return printable(f"{key}: cannot be overridden in this selection; --cfg job lists its fields")


def _key_hint(parent: str, name: str, children: Mapping[str, Any]) -> str:
    if not children:
        return f"{parent} is one value; set it with {parent}="
    deeper = [f"{child}.{name}" for child, value in children.items() if isinstance(value, dict) and name in value]
    return f"did you mean {deeper[0]}?" if len(deeper) == 1 else field_hint(name, children)
