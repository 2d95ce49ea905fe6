"""What Hydra is given on the command line, and what it says back about it."""

import re
from collections.abc import Sequence
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_sched.config.errors import ConfigError, printable, shown, suggest

IS_HYDRA_1_3 = hydra.__version__.startswith("1.3")
HYDRA_ARGUMENTS: dict[str, Any] = {"version_base": "1.3"} if IS_HYDRA_1_3 else {}

_GROUPS = ("schedule", "optimizer")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def rewrite(arguments: Sequence[str]) -> list[str]:
    """Spare the user Hydra's `~` and `+` where the keys are theirs to choose."""
    keys = [key_of(argument) for argument in arguments]
    replaced = [node for node in ("model", "data", "optimizer", "logger") if f"{node}._target_" in keys]
    for node in replaced:
        if node in keys:
            raise ConfigError(f"cannot be given with {node}=; keep one of the two", node, "_target_")
    open_ended = (*(f"{node}." for node in replaced), "callback.hyperparameters.")
    # Python's argparse takes the overrides in one run, so the flags go first.
    flags: list[str] = []
    overrides = [f"~{node}" for node in replaced]
    for argument, key in zip(arguments, keys):
        if key.startswith(open_ended) and not argument.startswith("~"):
            overrides.append(f"++{argument.lstrip('+')}")
        elif (
            "=" in argument and not argument.startswith("-") and flags[-1:] not in (["-sc"], ["--shell-completion"])
        ) or argument.startswith("~"):
            overrides.append(argument)
        else:
            flags.append(argument)
    return flags + overrides if flags[-1:] not in (["--info"], ["-i"]) else overrides + flags


def explain(error: Exception, command: str, arguments: Sequence[str]) -> str:
    """One of Hydra's errors as a line that names the key and the mend."""
    text = str(error)
    if found := re.search(r"Could not find '(\w+)/(.*)'\s+Available options in '\w+':((?:\s\t.*)+)", text):
        return f"{found[1]}: {shown(found[2])} is not an option; {suggest(found[2], found[3].split())}"
    if found := re.search(r"Could not override '([^']*)'", text):
        return _explain_unknown_key(found[1], command, arguments)
    if found := re.search(r"Ambiguous value for argument '([^=]*)=(.*)'", text):
        return printable(f"{found[1]}: {found[2]} is a list; write decimals with a point, or sweep with --multirun")
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    key = getattr(cause, "full_key", None)
    lines = [line.strip() for line in str(cause).splitlines() if line.strip()]
    return printable(f"{key}: {lines[0]}" if key else " ".join(lines[:2]))


def _explain_unknown_key(key: str, command: str, arguments: Sequence[str]) -> str:
    selections = [argument.partition(",")[0] for argument in arguments if key_of(argument) in _GROUPS]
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
            mend = suggest(name, children) if children else f"give it whole, like {'.'.join(path[:depth])}={{...}}"
            return printable(f"{'.'.join(path[: depth + 1])}: {owner} has no such field; ") + mend
        node = children[name]
    return printable(f"{key}: not every selection has this field")


def as_plain(config: DictConfig) -> dict[str, Any]:
    plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return dict(plain)
