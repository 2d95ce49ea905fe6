"""`lightning-sched branch`: turns its keys into the overrides of a `train` with the trunk's config."""

from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from lightning_sched.cli.overrides import key_of
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.config.errors import ConfigError, printable, shown

_OWN_KEYS = {
    "cooldown": "callback.cooldown_from_checkpoint",
    "shape": "callback.cooldown_shape",
    "cooldown.shape": "callback.cooldown_shape",
}
# The cooldown ends the run, wherever the trunk was to end.
_WITHOUT_LIMITS = {"max_steps": -1, "max_epochs": -1, "max_time": "null", "min_steps": "null", "min_epochs": "null"}


def branch_overrides(trunk: RunFolder, arguments: Sequence[str]) -> list[str]:
    trunk.read_config()
    given, overrides = list(map(key_of, arguments)), []
    if "ckpt_path" not in given and not trunk.checkpoint_to_resume():
        raise ConfigError(f"{shown(str(trunk.path))} has no checkpoint yet; steer it with save=true")
    if "cooldown" in given:
        overrides += [
            f"trainer.{key}={value}" for key, value in _WITHOUT_LIMITS.items() if f"trainer.{key}" not in given
        ]
        overrides += [
            "callback.resume_ramp=0",
            *["callback.cooldown_shape=linear"] * (len(_OWN_KEYS.keys() & given) == 1),
        ]
    elif unused := _OWN_KEYS.keys() & given:
        raise ConfigError("has no effect without a length; add one, like cooldown=500", min(unused))
    for key, argument in zip(given, arguments):
        value = argument.partition("=")[2]
        if key in ("hydra.run.dir", "hydra.sweep.dir") and Path(value).resolve().is_relative_to(trunk.path):
            raise ConfigError(printable(f"a branch leaves {trunk.path} alone, so it needs a folder outside that"), key)
        if key == "ckpt_path" and not Path(value).exists() and (trunk.path / value).exists():
            argument = f"ckpt_path={QuotedString(str(trunk.path / value), Quote.single).with_quotes()}"
        overrides.append(f"{_OWN_KEYS[key]}={value}" if key in _OWN_KEYS else argument)
    return overrides
