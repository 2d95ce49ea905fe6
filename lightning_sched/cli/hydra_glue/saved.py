"""Gives Hydra a run folder's config in the place of `train.yaml`, so that overrides change that."""

from collections.abc import Collection, Mapping
from typing import Any

from hydra.core.config_store import ConfigStore

from lightning_sched.cli.runs.folder import RunFolder

SAVED_CONFIG = "lightning_sched_saved_run"

_PEAK_FIELDS = ("lr", "initial_lr", "max_lr", "start", "scheduler")


def store_config_of(folder: RunFolder, given: Collection[str], for_show: bool) -> None:
    """`given` holds the keys that are overridden."""
    config: dict[str, Any] = {"budget": None} | folder.read_config()
    config["ckpt_path"] = folder.checkpoint_to_resume()
    if "ckpt_path" in given and isinstance(config.get("callback"), dict):  # that cooldown was of another branch
        config["callback"]["cooldown_from_checkpoint"] = None
    for key in ("warmup", "cooldown"):  # so that their length and their other fields can be changed separately
        if not isinstance(config.get(key), Mapping):
            config[key] = {"num_iters": config.get(key)}
    for group in ("schedule", "optimizer"):
        if group in given:
            config |= {f"{group}_file": None}
            config.pop(group, None)
    sets_the_peak = any(key.startswith("schedule.") and key.rpartition(".")[2] in _PEAK_FIELDS for key in given)
    if sets_the_peak or "schedule_file" in given:
        config["lr"] = None  # the saved schedule has that rate already, and `lr` would undo the edit
    if for_show:
        config |= {"output": None, "per_update": None}
    defaults: list[Any] = [{"schedule": None}, {"optimizer": None}, "_self_"]
    hydra = {"run": {"dir": "." if for_show else str(folder.path)}, "output_subdir": None, "job": {"name": "train"}}
    if for_show:
        defaults.append({"override hydra/job_logging": "none"})
        hydra["sweep"] = {"subdir": "."}
    node = _as_literal({**config, "hydra": hydra})
    if not for_show:
        node["hydra"]["job_logging"] = {"formatters": {"simple": {"format": "%(message)s"}}}
    ConfigStore.instance().store(SAVED_CONFIG, {"defaults": defaults, **node})


def _as_literal(node: Any) -> Any:
    """The saved config has been resolved, so a `${` in it is text."""
    if isinstance(node, Mapping):
        return {key: _as_literal(value) for key, value in node.items()}
    if isinstance(node, list):
        return list(map(_as_literal, node))
    return node.replace("${", "\\${") if isinstance(node, str) else node
