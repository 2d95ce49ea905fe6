"""The nodes `trainer`, `model` and `data`, as far as they can be checked without importing Lightning."""

import inspect
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning_sched.config.base import Config
from lightning_sched.config.errors import ConfigError, misspelt, printable, shown, within
from lightning_sched.config.readers import (
    Bounded,
    Count,
    PositiveCount,
    Reader,
    read_choice,
    read_count,
    read_flag,
    read_integer,
    read_mapping,
    read_non_negative,
    read_positive_count,
    refuse_unknown_keys,
)

DEFAULT_STEPS = 600
BUILT_IN_MODEL = "lightning_sched.cli.task.ByteTransformer"
BUILT_IN_DATA = "lightning_sched.cli.text.TextData"

_TIME_PARTS = ("days", "hours", "minutes", "seconds")


def _one_of(options: str) -> Reader:
    return lambda value: value if isinstance(value, Mapping) else read_choice(options.split(), str(value))


def _read_batches(value: Any) -> float:
    """Read a number of batches. Lightning takes an int for a count, and a float for a share."""
    is_count = isinstance(value, int) or read_non_negative(value) > 1
    return int(read_count(value)) if is_count else float(value)


def _read_time(value: Any) -> Any:
    if not isinstance(value, Mapping) and not re.fullmatch(r"\d+:\d+:\d+:\d+", str(value)):
        raise ConfigError(f"expected DD:HH:MM:SS, got {shown(value)}")
    return value


_read_limit = Bounded("at least 1, or -1 for no limit", lambda count: count >= 1 or count == -1, read_integer)

_TRAINER_KEYS: dict[str, Reader | None] = {
    "max_time": _read_time,
    "accelerator": _one_of("auto cpu gpu cuda mps tpu"),
    "precision": _one_of(
        "32-true 64-true 16-true 16-mixed bf16-true bf16-mixed 32 64 16 bf16 "
        "transformer-engine transformer-engine-float16"
    ),
    "gradient_clip_algorithm": _one_of("norm value"),
    "gradient_clip_val": read_non_negative,
    "devices": lambda value: _read_limit(value) if isinstance(value, int | float) else value,
    "val_check_interval": lambda value: _read_batches(value) if isinstance(value, int | float) else _read_time(value),
    "fast_dev_run": lambda value: value if isinstance(value, bool) else read_count(value),
    "num_sanity_val_steps": read_integer,
    **dict.fromkeys(["max_steps", "max_epochs"], _read_limit),
    **dict.fromkeys(["num_nodes", "accumulate_grad_batches", "check_val_every_n_epoch"], read_positive_count),
    **dict.fromkeys(["min_steps", "min_epochs", "log_every_n_steps", "reload_dataloaders_every_n_epochs"], read_count),
    **dict.fromkeys(["limit_train_batches", "limit_val_batches", "overfit_batches"], _read_batches),
    **dict.fromkeys(["limit_test_batches", "limit_predict_batches"], _read_batches),
    **dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], read_flag),
    **dict.fromkeys(["benchmark", "inference_mode", "use_distributed_sampler", "detect_anomaly"], read_flag),
    **dict.fromkeys(["sync_batchnorm", "enable_autolog_hparams", "barebones"], read_flag),
    **dict.fromkeys(["strategy", "callbacks", "plugins", "profiler", "deterministic", "default_root_dir"]),
}


def read_trainer(node: Any, given: Collection[str], has_a_budget: bool) -> dict[str, Any]:
    """The Trainer's arguments. A budget, or any one limit, takes the place of the default."""
    arguments = {}
    with within("trainer"):
        node = read_mapping(node)
        refuse_unknown_keys(list(node), _trainer_keys(node), "trainer")
        for key, value in node.items():
            read = _TRAINER_KEYS.get(key)
            with within(key):
                if value is not None or key == "check_val_every_n_epoch":  # whose None has a meaning
                    arguments[key] = read(value) if read and value is not None else value
    if not arguments.keys() & {"max_steps", "max_epochs", "max_time"}:
        arguments |= {"max_epochs": -1} if has_a_budget else {"max_steps": DEFAULT_STEPS}
    if arguments.get("barebones"):  # which Lightning refuses beside what we turn on by default
        arguments = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False} | arguments
        if "trainer.log_every_n_steps" not in given:
            arguments["log_every_n_steps"] = 0
    return arguments


def max_time_as_budget(trainer: Mapping[str, Any]) -> str | None:
    """Return `max_time` as a budget, if it is the only limit among these arguments."""
    limit = trainer.get("max_time")
    if limit is None or any(trainer.get(key, -1) != -1 for key in ("max_steps", "max_epochs")):
        return None
    parts = limit if isinstance(limit, Mapping) else dict(zip(_TIME_PARTS, map(int, limit.split(":"))))
    try:
        return f"{timedelta(**parts).total_seconds():.3f}s"
    except (TypeError, OverflowError) as error:
        raise ConfigError(printable(str(error)), "trainer", "max_time") from None


def _trainer_keys(keys: Collection[str]) -> list[str]:
    """Lightning takes seconds to import, so it is asked only about a key that is neither known nor misspelt."""
    if all(key in _TRAINER_KEYS or misspelt(key, _TRAINER_KEYS) for key in keys):
        return list(_TRAINER_KEYS)
    from lightning.pytorch import Trainer

    return list(inspect.signature(Trainer).parameters)


@dataclass(frozen=True)
class _Model(Config, family="model", tag="the built-in model"):
    width: PositiveCount
    depth: PositiveCount
    heads: PositiveCount
    context: PositiveCount

    def validate(self) -> None:
        if self.width % self.heads:
            raise ConfigError(f"must be a multiple of model.heads ({self.heads}), got {self.width}", "width")


@dataclass(frozen=True)
class _Data(Config, family="data", tag="the built-in data"):
    path: str | None
    batch_size: PositiveCount
    context: PositiveCount
    seed: Count

    def validate(self) -> None:
        if self.path is None:
            return
        if not Path(self.path).expanduser().is_file():
            raise ConfigError(f"there is no file {shown(self.path)}", "path")
        size, least = Path(self.path).expanduser().stat().st_size, 2 * (self.context + 1)
        if size < least:
            raise ConfigError(f"the file has {size} bytes; training and validation need {least} at least", "path")


def read_target(node: Any, key: str) -> dict[str, Any]:
    """A node that names a class. The built-in ones have their arguments checked."""
    with within(key):
        node = read_mapping(node)
        target = node.get("_target_")
        if not isinstance(target, str) or not re.fullmatch(r"\w+(\.\w+)+", target):
            raise ConfigError(f"expected a dotted path like my_module.MyClass, got {shown(target)}", "_target_")
        built_in: Any = {BUILT_IN_MODEL: _Model, BUILT_IN_DATA: _Data}.get(target)
        if built_in is None:
            return dict(node)
        return {"_target_": target, **built_in._read({k: v for k, v in node.items() if k != "_target_"})._body(False)}
