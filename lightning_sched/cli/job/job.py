"""`Job`: one composed config, checked whole before Lightning is imported."""

import importlib
import importlib.util
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_sched.cli.job.selection import path_at, select_groups, select_optimizer, select_schedule
from lightning_sched.cli.job.settings import BUILT_IN_MODEL, read_target, read_trainer
from lightning_sched.config.base import Config, to_data
from lightning_sched.config.errors import ConfigError, ScheduleWarning, shown, within
from lightning_sched.config.readers import (
    Bounded,
    read_choice,
    read_integer,
    read_list,
    read_mapping,
    read_positive_count,
    read_text,
    refuse_unknown_keys,
)
from lightning_sched.engine.options import Options
from lightning_sched.schedules.combinators import Cooldown, Warmup
from lightning_sched.schedules.durations import read_length, split

CONFIG_FILE = "config.yaml"  # a run folder's copy of `Job.resolved`

_KEYS = (
    "schedule optimizer lr warmup cooldown schedule_file optimizer_file groups callback trainer model data "
    "logger ckpt_path checkpoint_every seed imports"
)

_read_seed = Bounded("from 0 to 2^32 - 1", lambda seed: 0 <= seed < 2**32, read_integer)


class Job:
    def __init__(self, config: dict[str, Any], given: Collection[str] = ()) -> None:
        """`given` holds the keys that were overridden, so that one without effect can be refused."""
        refuse_unknown_keys(list(config), _KEYS.split(), "the command")
        if removed := set(_KEYS.split()) - set(config):
            raise ConfigError("cannot be removed", min(removed))
        self.config, self.given = config, given
        _import_modules(config["imports"])
        self._selected, file_groups = select_schedule(config, given)
        self.schedule, self._wrappers = self._selected, list[str]()
        for key, wrap in (("warmup", Warmup), ("cooldown", Cooldown)):
            with within(key):
                length = read_length(config[key] or 0, may_be_zero=True)
            if split(length)[0]:
                self._wrappers.insert(0, key)
                try:
                    self.schedule = wrap(self.schedule, length)
                except ConfigError as error:
                    raise ConfigError(error.problem, key) from None
        self.optimizer = select_optimizer(config, given)
        self.groups = (*file_groups, *select_groups(config["groups"]))
        self.callback_target, self.options = _read_callback(config["callback"])
        self.trainer = read_trainer(config["trainer"])
        self.model = read_target(config["model"], "model")
        self.data = None if config["data"] is None else read_target(config["data"], "data")
        self.logger = _read_logger(config["logger"])
        self.ckpt_path = path_at(config, "ckpt_path")
        if self.ckpt_path and "://" not in self.ckpt_path and not Path(self.ckpt_path).exists():
            raise ConfigError(f"there is no checkpoint {shown(self.ckpt_path)}", "ckpt_path")
        if self.options.cooldown_from_checkpoint and not self.ckpt_path:
            raise ConfigError("needs a ckpt_path to cool down from", "callback.cooldown_from_checkpoint")
        self._refuse_unused_rates()
        with within("checkpoint_every"):
            self.checkpoint_every: int = read_positive_count(config["checkpoint_every"])
        with within("seed"):
            self.seed: int = _read_seed(config["seed"])

    def _refuse_unused_rates(self) -> None:
        has_own_rate = isinstance(self.optimizer, dict)
        if has_own_rate and "optimizer.lr" in self.given and not self.options.relative:
            raise ConfigError("the schedule overwrites it; set lr=, or callback.relative=true", "optimizer.lr")
        if self.options.relative and not has_own_rate and self.model["_target_"] == BUILT_IN_MODEL:
            raise ConfigError("multiplies the optimizer's own rate, and ours have none; set lr=", "callback.relative")

    def resolved(self) -> dict[str, Any]:
        """The config with what the keys and files came to. A `Job` made from it is the same job."""
        optimizer = to_data(self.optimizer) if isinstance(self.optimizer, Config) else self.optimizer
        trainer = self.config["trainer"] | self.trainer
        return self.config | {"schedule": to_data(self._selected), "optimizer": optimizer, "trainer": trainer}

    def in_command_terms(self, message: str) -> str:
        """Name the command's keys in a message about the wrapped schedule."""

        def rename(match: re.Match[str]) -> str:
            depth = match[1].count(".")
            if depth < len(self._wrappers):
                return self._wrappers[depth] if match[2] or match[3] else match[0]
            return "schedule" + ".scheduler" * (depth - len(self._wrappers)) + (match[2] or "")

        message = re.sub(
            r"(?m)(?:^|(?<=  )|(?<=: ))schedule((?:\.scheduler\b)*)(?:(\.num_iters)|(?=([.:])))", rename, message
        )
        message = re.sub(r"^hyperparameters\.", "callback.hyperparameters.", message)
        return re.sub(r"pass (\w+) to ScheduleCallback", r"set callback.\1", message)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Our errors and warnings come as plain lines, in the command's terms."""
        show_other = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
            if issubclass(category, ScheduleWarning):
                print(f"warning: {self.in_command_terms(str(message))}", file=sys.stderr)
            else:
                show_other(message, category, *place, **more)

        with warnings.catch_warnings():
            warnings.showwarning = show
            try:
                yield
            except ConfigError as error:
                raise ConfigError(self.in_command_terms(str(error))) from None


def refuse_missing_module(name: str, *key: str) -> None:
    package = name.partition(".")[0]
    if not package.isidentifier() or (package not in sys.modules and importlib.util.find_spec(package) is None):
        raise ConfigError(f"there is no module {shown(package)} in this folder or among the installed ones", *key)


def _import_modules(names: Any) -> None:
    """Those of the current folder too, which an installed command does not see by itself."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    with within("imports"):
        for name in read_list(read_text, [names] if isinstance(names, str) else names):
            refuse_missing_module(name)
            importlib.import_module(name)


def _read_callback(node: Any) -> tuple[str, Options]:
    with within("callback"):
        arguments = read_mapping(node)
        target = read_text(arguments.pop("_target_", None))
        if isinstance(plateau := arguments.get("plateau"), Mapping):
            arguments["plateau"] = {key: value for key, value in plateau.items() if value is not None} or None
        return target, Options._read(arguments)


def _read_logger(value: Any) -> str | dict[str, Any]:
    if isinstance(value, Mapping):
        return read_target(value, "logger")
    with within("logger"):
        return read_choice(["csv", "tensorboard"], value)
