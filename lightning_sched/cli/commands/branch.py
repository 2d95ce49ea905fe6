"""`lightning-sched branch`: turns its keys into the overrides of a `train` with the trunk's config."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from lightning_sched.cli.overrides import is_multirun, key_of
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.cli.selection import SCHEDULE_KEYS
from lightning_sched.config.errors import ConfigError, printable, shown

_OWN_KEYS = {
    "cooldown": "callback.cooldown_from_checkpoint",
    "shape": "callback.cooldown_shape",
    "cooldown.shape": "callback.cooldown_shape",
}
_WITH_A_COOLDOWN = {"trainer.max_time": "null", "callback.resume_ramp": "0", "shape": "linear"}


def branch_overrides(trunk: RunFolder, arguments: Sequence[str]) -> list[str]:
    trunk.read_config()
    given = {key_of(argument): argument.partition("=")[2] for argument in arguments}
    _refuse_what_cannot_work(trunk, given)
    defaults = _WITH_A_COOLDOWN if "cooldown" in given else {}
    typed = {"shape" if key == "cooldown.shape" else key for key in given}
    overrides = []
    for argument in [*(f"{key}={value}" for key, value in defaults.items() if key not in typed), *arguments]:
        key, value = key_of(argument), argument.partition("=")[2]
        if key == "ckpt_path" and all(not Path(n).exists() and (trunk.path / n).exists() for n in value.split(",")):
            paths = (QuotedString(str(trunk.path / name), Quote.single).with_quotes() for name in value.split(","))
            argument = f"ckpt_path={','.join(paths)}"
        overrides.append(f"{_OWN_KEYS[key]}={value}" if key in _OWN_KEYS else argument)
    return overrides


def _is_live(trunk: RunFolder) -> bool:
    requests = trunk.requests()
    return requests.exists() and requests.has_a_live_run()


def _refuse_what_cannot_work(trunk: RunFolder, given: Mapping[str, str]) -> None:
    is_a_sweep = is_multirun(given)
    if "ckpt_path" not in given:
        trunk.refuse_a_wrong_start()
    if "ckpt_path" not in given and not trunk.checkpoint_to_resume():
        advice = " yet; steer it with save=true" if _is_live(trunk) else ", and its run has ended"
        raise ConfigError(f"{shown(str(trunk.path))} has no checkpoint{advice}")
    if "ckpt_path" not in given and is_a_sweep and _is_live(trunk):
        problem = "the run may still be training, so each job would start from another checkpoint"
        raise ConfigError(f"{problem}; steer it with save=true, and name that one", "ckpt_path")
    if "cooldown" not in given and (unused := _OWN_KEYS.keys() & given):
        raise ConfigError("has no effect without a length; add one, like cooldown=500", min(unused))
    unused = {key for key in given if key.partition(".")[0] in SCHEDULE_KEYS and key not in _OWN_KEYS}
    if "cooldown" in given and unused:
        raise ConfigError("has no effect, since the cooldown goes from the checkpoint's rate to 0", min(unused))
    key = "hydra.sweep.dir" if is_a_sweep else "hydra.run.dir"
    target = Path(given.get(key, "outputs").strip("'\"")).resolve()
    could_reuse_its_number = is_a_sweep and trunk.path.parent == target and trunk.path.name.isdecimal()
    if target.is_relative_to(trunk.path) or could_reuse_its_number:
        raise ConfigError(printable(f"a branch leaves {trunk.path} alone, so it needs a folder outside that"), key)
