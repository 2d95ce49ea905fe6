"""The Hydra job that is running: its config and overrides, the classes that it names, and how it ends on a mistake."""

import errno
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_sched.cli.overrides import IS_HYDRA_1_3, key_of
from lightning_sched.cli.runs.checkpoints import saved_cooldown, saved_plan
from lightning_sched.cli.runs.folder import NEWER_KEYS, RunFolder
from lightning_sched.cli.schemas import nested
from lightning_sched.cli.selection import WRAPPERS, fields_of, given_under, peak_key_in, peak_of
from lightning_sched.cli.settings import BUILT_IN_DATA
from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.config.readers import leaves

SAVED_CONFIG = "lightning_sched_saved_run"
_PEAK_FIELDS = ("lr", "initial_lr", "max_lr", "start", "scheduler")
_NO_PERMISSION = (errno.EACCES, errno.EPERM, errno.EROFS)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FILE_IN_THE_WAY = (errno.ENOTDIR, errno.EEXIST)


def as_plain(config: DictConfig) -> dict[str, Any]:
    plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return dict(plain)


def selected_option(group: str) -> str | None:
    option: str | None = HydraConfig.get().runtime.choices.get(group)
    return option


def is_in_a_sweep() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def sweep_folder() -> str | None:
    return str(HydraConfig.get().sweep.dir) if is_in_a_sweep() else None


def job_number() -> int | None:
    return int(HydraConfig.get().job.num) if is_in_a_sweep() else None


def overrides() -> list[str]:
    return list(HydraConfig.get().overrides.task)


def overridden_keys() -> list[str]:
    return list(map(key_of, overrides()))


def merged_layers() -> Iterator[tuple[str, Mapping[str, Any]]]:
    """What Hydra has merged, in order: the entries of the defaults list, and the overrides. Ours are left empty."""
    if not (HydraConfig.initialized() and GlobalHydra.instance().is_initialized()):
        return
    loader, job = GlobalHydra.instance().config_loader(), HydraConfig.get()
    search_paths = [each for each in job.overrides.hydra if "hydra.searchpath" in each]
    own_sources = [source for source in loader.get_sources() if source.provider in ("main", "command-line")]
    for entry in loader.compute_defaults_list(job.job.config_name, [*search_paths, *overrides()], RunMode.RUN).defaults:
        source = next((each for each in own_sources if each.is_config(entry.config_path)), None)
        content = source and OmegaConf.to_container(source.load_config(entry.config_path).config)
        yield entry.config_path.removesuffix(".yaml"), nested(entry.package, content) if content else {}
    for override in OverridesParser.create().parse_overrides(overrides()):
        if not override.is_delete():
            yield "", nested(override.key_or_group, override.value())


def job_settings(config: DictConfig) -> dict[str, Any]:
    """Hydra lets a typed length of a warmup or a cooldown drop a file's other fields, and the reverse. Keep them."""
    given, unresolved = overridden_keys(), cast(dict[str, Any], OmegaConf.to_container(config))
    if not (typed := [key for key in WRAPPERS if given_under(key, given) and unresolved.get(key)]):
        return as_plain(config)
    config, files = deepcopy(config), [content for name, content in merged_layers() if name]
    for key in typed:
        fields: dict[str, Any] = {}
        for value in (content[key] for content in files if key in content):
            fields = {**fields, **fields_of(value)} if value else {}
        fields = {name: value for name, value in fields.items() if f"{key}.{name}" not in given}
        composed = dict(fields_of(unresolved[key]))
        if not composed.get("num_iters"):  # `rewrite` puts a 0 beside a typed field
            composed.pop("num_iters", None)
        if fields:
            OmegaConf.update(config, key, fields | composed, merge=False)
    return as_plain(config)


def is_from_a_folder() -> bool:
    return bool(HydraConfig.get().job.config_name == SAVED_CONFIG)


@contextmanager
def reporting_mistakes() -> Iterator[None]:
    """A single run ends with one line. A sweep goes on, and Hydra names the failed job at its end."""
    try:
        with reporting_system_errors():
            yield
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        if is_in_a_sweep():
            raise
        sys.exit(1)


def instantiate(node: Any, key: str) -> Any:
    # Hydra 1.4 asks which targets are meant. Those are the ones that the user has named for this job.
    node = _with_safe_text(node)
    allowed = {} if IS_HYDRA_1_3 else {"_execution_whitelist_": list(_targets(node))}
    try:
        return hydra.utils.instantiate(node, _convert_="all", **allowed)
    except hydra.errors.InstantiationException as error:
        cause = error.__cause__ or error
        # A call with wrong arguments fails before it enters any code of the target.
        is_about_arguments = isinstance(cause, TypeError) and len(traceback.extract_tb(cause.__traceback__)) == 1
        if not (is_about_arguments or isinstance(cause, ImportError | ConfigError | type(error))):
            raise cause from None  # a fault in the user's own code, which deserves its traceback
        raise ConfigError(printable(" ".join(str(cause).split())), key) from None


def _with_safe_text(node: Any) -> Any:
    """The node has been resolved, so a `${` in it is text. Hydra would resolve it again, even if it were escaped."""
    if isinstance(node, dict):
        return {key: _with_safe_text(value) for key, value in node.items()}
    if isinstance(node, str) and "${" in node:
        return {"_target_": f"{__name__}.{text_of.__name__}", "_args_": list(map(ord, node))}
    return list(map(_with_safe_text, node)) if isinstance(node, list) else node


def text_of(*code_points: int) -> str:
    return "".join(map(chr, code_points))


def save_hydras_files(config: DictConfig, folder: Path) -> None:
    """Write `.hydra/` as Hydra would. It would do so before we know that no other run is alive in the folder."""
    own: Any = HydraConfig.get()
    (folder / ".hydra").mkdir(exist_ok=True)
    for name, node in {"config": config, "hydra": {"hydra": own}, "overrides": own.overrides.task}.items():
        (folder / ".hydra" / f"{name}.yaml").write_text(OmegaConf.to_yaml(node), "utf-8", "backslashreplace")


def _targets(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if "_target_" in node:
            yield from _names_of(node["_target_"])
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _targets(child)


def _names_of(target: str) -> Iterator[str]:
    """The name as it was given, and the one under which the target is defined. Hydra asks for both."""
    yield target
    with suppress(ImportError, AttributeError, ValueError):  # `instantiate` reports it
        found = pkgutil.resolve_name(target)
        yield f"{found.__module__}.{found.__qualname__}"


def store_config_of(folder: RunFolder, arguments: Sequence[str], command: str) -> None:
    """Give Hydra a run folder's config in the place of `train.yaml`, to be overridden by these arguments."""
    given = {key_of(argument): argument.partition("=")[2].strip("'\"") for argument in arguments}
    config: dict[str, Any] = NEWER_KEYS | folder.read_config()
    config["ckpt_path"], for_show = folder.checkpoint_to_resume(), command == "show"
    cools_down = isinstance(config.get("callback"), dict) and config["callback"].get("cooldown_from_checkpoint")
    # A checkpoint without the cooldown leaves it. A branch that has saved nothing can only begin it again.
    if cools_down and "ckpt_path" in given and folder.newest_checkpoint() and not saved_cooldown(given["ckpt_path"]):
        config["callback"] |= {"cooldown_from_checkpoint": None, "cooldown_shape": "linear"}
    for key in WRAPPERS:  # so that their length and their other fields can be changed separately
        config[key] = fields_of(config.get(key))
    for group in ("schedule", "optimizer"):
        if group in given:
            config |= {f"{group}_file": None}
            config.pop(group, None)
    sets_the_peak = any(key.startswith("schedule.") and key.rpartition(".")[2] in _PEAK_FIELDS for key in given)
    if sets_the_peak or "schedule_file" in given or _has_an_edited_peak(config):
        config["lr"] = None  # the saved schedule has that rate already, and `lr` would undo the edit
    if for_show:
        config |= {"output": None, "per_update": None, "imports": []}  # looking at a folder never runs its code
    defaults: list[Any] = [{"schedule": None}, {"optimizer": None}, "_self_"]
    hydra = {"run": {"dir": "." if for_show else str(folder.path)}, "output_subdir": None, "job": {"name": "train"}}
    if for_show:
        defaults.append({"override hydra/job_logging": "none"})
        hydra["sweep"] = {"subdir": "."}
    node = _as_literal({**config, "hydra": hydra})
    data = config.get("data")
    if isinstance(data, dict) and (data.get("_target_"), data.get("seed")) == (BUILT_IN_DATA, config.get("seed")):
        node["data"]["seed"] = "${seed}"  # as in `train`, so that another seed has an effect
    if not for_show:
        node["hydra"]["job_logging"] = {"formatters": {"simple": {"format": "%(message)s"}}}
    if command == "branch":  # it gets a folder as `train` does
        del node["hydra"]["run"]
        node |= {key: _out_of(folder, node.get(key)) for key in ("trainer", "logger")}
        node["callback"] = {**node["callback"], "control": None} if isinstance(node.get("callback"), dict) else None
    ConfigStore.instance().store(SAVED_CONFIG, {**node, "defaults": defaults})


def _has_an_edited_peak(config: Mapping[str, Any]) -> bool:
    """A saved config has the peak in its schedule and as `lr`. If they differ, the checkpoint tells which is new."""
    node, rate, checkpoint = config.get("schedule"), config.get("lr"), config["ckpt_path"]
    if rate is None or not checkpoint or dict(leaves(node, "schedule")).get(peak_key_in(node) or "", rate) == rate:
        return False
    plan = saved_plan(checkpoint)
    return plan is not None and peak_of(plan.schedule) == rate


def _out_of(folder: RunFolder, node: Any, key: str = "") -> Any:
    """Let what would write into that folder write into the job's own."""
    if isinstance(node, Mapping):
        return {name: _out_of(folder, value, str(name)) for name, value in node.items()}
    if isinstance(node, str) and "dir" in key and (path := Path(node).resolve()).is_relative_to(folder.path):
        return f"${{hydra:runtime.output_dir}}/{_as_literal(str(path.relative_to(folder.path)))}"
    return [_out_of(folder, each) for each in node] if isinstance(node, list) else node


def _as_literal(node: Any) -> Any:
    """The saved config has been resolved, so a `${` in it is text."""
    if isinstance(node, Mapping):
        return {key: _as_literal(value) for key, value in node.items()}
    if isinstance(node, list):
        return list(map(_as_literal, node))
    # Backslashes before it are doubled, or the last of them would undo our escape.
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", node) if isinstance(node, str) else node


@contextmanager
def reporting_system_errors() -> Iterator[None]:
    """A folder that cannot be written, or a pipe that is closed, is no reason for a traceback."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`. Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        cause = error if isinstance(error, OSError) else error.__cause__  # logging wraps that of its file
        if not isinstance(cause, OSError) or cause.errno not in (*_NO_PERMISSION, *_NO_ROOM, *_FILE_IN_THE_WAY):
            raise
        raise ConfigError(printable(f"{cause.filename or 'the output cannot be written'}: {cause.strerror}")) from None
