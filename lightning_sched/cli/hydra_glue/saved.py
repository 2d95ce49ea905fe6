"""Gives Hydra a run folder's config in the place of `train.yaml`, so that overrides change that."""

from collections.abc import Collection, Mapping
from typing import Any

from hydra.core.config_store import ConfigStore

from lightning_sched.cli.runs.folder import RunFolder

SAVED_CONFIG = "lightning_sched_saved_run"


def store_config_of(folder: RunFolder, given: Collection[str], for_show: bool) -> None:
    """`given` holds the keys that are overridden."""
    config = {"budget": None} | folder.read_config()
    config["ckpt_path"] = str(folder.newest_checkpoint() or "") or config.get("ckpt_path")
    for key in ("warmup", "cooldown"):  # so that their length and their other fields can be changed separately
        if not isinstance(config.get(key), Mapping):
            config[key] = {"num_iters": config.get(key)}
    for group in ("schedule", "optimizer"):
        if group in given:
            config |= {f"{group}_file": None}
            config.pop(group, None)
    is_edited = "schedule" not in given and any(key.startswith("schedule.") for key in given)
    if is_edited or "schedule_file" in given:  # the saved schedule has that rate already, and `lr` would undo the edit
        config["lr"] = None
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
