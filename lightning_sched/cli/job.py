"""`Job`: one composed config, checked whole before Lightning is imported, and the command's names for its keys."""

import importlib
import importlib.util
import logging
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning_sched.cli.runs.folder import NEWER_KEYS
from lightning_sched.cli.selection import (
    RATE_NAMES,
    is_a_file,
    path_at,
    peak_key_in,
    peak_of,
    rate_beside_the_optimizer,
    rate_key,
    read_preset,
    refuse_a_peak_at_the_floor,
    refuse_two_peaks,
    select_groups,
    select_optimizer,
    select_options,
    select_schedule,
    with_wsd_unwrapped,
    wrap_schedule,
)
from lightning_sched.cli.settings import BUILT_IN_MODEL, read_target, read_trainer
from lightning_sched.config.base import Config, field_names, to_data
from lightning_sched.config.errors import ConfigError, Key, Pass, ScheduleWarning, in_terms, shown, within
from lightning_sched.config.readers import (
    Bounded,
    leaves,
    read_choice,
    read_integer,
    read_list,
    read_mapping,
    read_positive_count,
    read_text,
    refuse_unknown_keys,
)
from lightning_sched.optim.configs import LBFGSConfig
from lightning_sched.plan.guard import GradientGuard, OptionalGuard
from lightning_sched.plan.options import Options

_KEYS = (
    "schedule optimizer lr warmup cooldown budget schedule_file optimizer_file groups callback trainer model data "
    "logger ckpt_path checkpoint_every keep_checkpoints seed imports"
)

_PRESETS_PEAK = 1e-3
_WITHOUT_A_SINGLE_PEAK = ("composed", "piecewise", "sequential")
_MODEL_RATES = [f"model.{name}" for name in RATE_NAMES]

_read_seed = Bounded("from 0 to 2^32 - 1", lambda seed: 0 <= seed < 2**32, read_integer)


class Job:
    def __init__(self, config: dict[str, Any], given: Collection[str] = (), preset: str | None = None) -> None:
        """`given` holds the keys that were overridden, so that one without effect can be refused.

        `preset` is the option that `schedule=` has selected.
        """
        config = NEWER_KEYS | config
        refuse_unknown_keys(list(config), _KEYS.split(), "the command")
        if removed := set(_KEYS.split()) - set(config):
            raise ConfigError("cannot be removed", min(removed))
        import_modules(config["imports"])
        refuse_two_peaks(config, given)
        config = with_wsd_unwrapped(config, given) if preset == "wsd" else config
        is_rate_open = not _gives_the_rate(config, given, preset)
        has_the_default = is_rate_open and config["lr"] is None and _has_the_presets_peak(config["schedule"], preset)
        files_rate = rate_beside_the_optimizer(config) if has_the_default else None
        if files_rate is not None and preset not in _WITHOUT_A_SINGLE_PEAK:
            config = config | {"lr": files_rate}
        self.config, self.given = config, given
        self._selected, file_groups = select_schedule(config, given)
        self.to_set_the_rate = "set lr=, or lr=1 callback.relative=true"
        if preset in _WITHOUT_A_SINGLE_PEAK:
            self.to_set_the_rate = f"set the rates of {preset}, such as {rate_key(self._selected)}"
            if files_rate not in (None, _PRESETS_PEAK):
                raise ConfigError(f"the schedule overwrites its rate; {self.to_set_the_rate}", "optimizer_file")
        self.schedule, wrappers = wrap_schedule(self._selected, config)
        self.terms = CommandTerms(wrappers)
        self.optimizer = select_optimizer(config, given)
        self.groups = (*file_groups, *select_groups(config["groups"]))
        if self.groups and isinstance(self.optimizer, LBFGSConfig):
            raise ConfigError("lbfgs takes all parameters at once, so it cannot have groups", "groups")
        self.callback_target, self.options = _read_callback(config["callback"], config["budget"])
        self.trainer = read_trainer(config["trainer"], given, self.options.budget is not None)
        if self.options.budget and (self.trainer.get("min_steps") or self.trainer.get("min_epochs")):
            raise ConfigError(
                "ends the run, which trainer.min_steps or min_epochs could prevent; remove them", "budget"
            )
        self.model = read_target(config["model"], "model")
        self.data = None if config["data"] is None else read_target(config["data"], "data")
        self.logger = _read_logger(config["logger"])
        self.ckpt_path = path_at(config, "ckpt_path")
        if self.ckpt_path and "://" not in self.ckpt_path and not Path(self.ckpt_path).exists():
            raise ConfigError(f"there is no checkpoint {shown(self.ckpt_path)}", "ckpt_path")
        if self.options.cooldown_from_checkpoint and not self.ckpt_path:
            raise ConfigError("needs a ckpt_path to cool down from", "callback.cooldown_from_checkpoint")
        keeps_saved_rates = self.options.on_resume == "checkpoint" or self.options.cooldown_from_checkpoint
        is_used = not (self.ckpt_path and keeps_saved_rates)
        if is_used and config["lr"] is not None:
            refuse_a_peak_at_the_floor(self._selected, preset, given)
        is_untyped = has_the_default and preset is not None and config["lr"] is None
        self.default_peak = _PRESETS_PEAK if is_untyped and is_used else None
        self._refuse_unused_rates(is_rate_open)
        with within("checkpoint_every"):
            self.checkpoint_every: int = read_positive_count(config["checkpoint_every"])
        with within("keep_checkpoints"):
            self.keep_checkpoints: int = read_positive_count(config["keep_checkpoints"])
        with within("seed"):
            self.seed: int = _read_seed(config["seed"])

    def _refuse_unused_rates(self, is_rate_open: bool) -> None:
        """A rate of the model's or the optimizer's must not be lost. `RefuseLostRate` sees those that are not typed."""
        has_own_rate, peak = isinstance(self.optimizer, dict), peak_of(self._selected) or self.default_peak
        if self.options.relative:
            if not has_own_rate and self.model["_target_"] == BUILT_IN_MODEL:
                problem = "multiplies the optimizer's own rate, and ours have none; set lr="
                raise ConfigError(problem, "callback.relative")
            if self.default_peak:
                problem = f"would multiply the optimizer's rate by the default peak of {self.default_peak:g}"
                fix = "add lr=1" if peak_of(self._selected) else self.to_set_the_rate
                raise ConfigError(f"{problem}; {fix}", "callback.relative")
            return
        others = [key for key, rate in leaves(self.config) if key in _MODEL_RATES and rate not in (None, peak)]
        unused = [key for key in others if is_rate_open and peak is not None and key in self.given]
        if has_own_rate and "optimizer.lr" in self.given:
            unused.append("optimizer.lr")
        if unused:
            raise ConfigError(f"the schedule overwrites it; {self.to_set_the_rate}", unused[0])

    def resolved(self) -> dict[str, Any]:
        """Return the config with its files read and its defaults filled in. A `Job` made from it is the same job."""
        optimizer = to_data(self.optimizer) if isinstance(self.optimizer, Config) else self.optimizer
        trainer = self.config["trainer"] | self.trainer
        resolved = {"schedule": to_data(self._selected), "optimizer": optimizer, "trainer": trainer}
        if self.config["schedule_file"] or is_a_file(self.config["groups"]):
            resolved["groups"] = to_data(self.groups)
        return self.config | resolved | {"schedule_file": None, "optimizer_file": None}


def _gives_the_rate(config: Mapping[str, Any], given: Collection[str], preset: str | None) -> bool:
    """Whether one of the `given` keys sets the rate, or the schedule has no default peak."""
    peak = peak_key_in(config["schedule"])
    if preset in _WITHOUT_A_SINGLE_PEAK:
        sets_the_peak = any(key.startswith("schedule.") and "milestones" not in key for key in given)
    else:
        sets_the_peak = peak is None or any(f"{peak}.".startswith(f"{key}.") for key in given if key != "schedule")
    return "lr" in given or sets_the_peak or config["schedule_file"] is not None


def _has_the_presets_peak(schedule: Any, preset: str | None) -> bool:
    values = dict(leaves(schedule, "schedule"))
    if preset in _WITHOUT_A_SINGLE_PEAK:
        own = {key: value for key, value in leaves(read_preset(preset), "schedule") if type(value) is float}
        is_kept = all(values.get(key) == value for key, value in own.items() if value == _PRESETS_PEAK)
        return is_kept and max(each for each in values.values() if type(each) is float) == max(own.values())
    return values.get(peak_key_in(schedule) or "") == _PRESETS_PEAK


def refuse_missing_module(name: str, *key: str) -> None:
    package = name.partition(".")[0]
    if not package.isidentifier() or (package not in sys.modules and importlib.util.find_spec(package) is None):
        raise ConfigError(f"there is no module {shown(package)} in this folder or among the installed ones", *key)


def search_the_current_folder() -> None:
    """An installed command does not. `show` must not either unless it is told to, since it may be a stranger's."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))


def import_modules(names: Any) -> None:
    with within("imports"):
        for name in read_list(read_text, [names] if isinstance(names, str) else names):
            search_the_current_folder()
            refuse_missing_module(name)
            importlib.import_module(name)


def _read_callback(node: Any, budget: Any) -> tuple[str, Options]:
    with within("callback"):
        arguments = read_mapping(node)
        target = read_text(arguments.pop("_target_", None))
    options = select_options(arguments, budget)
    is_default = options.guard == GradientGuard(sigmas=None)
    return target, replace(options, guard=OptionalGuard(sigmas=None)) if is_default else options


def _read_logger(value: Any) -> str | dict[str, Any]:
    if isinstance(value, Mapping):
        return read_target(value, "logger")
    with within("logger"):
        return read_choice(["csv", "tensorboard"], value)


@dataclass(frozen=True)
class CommandTerms:
    wrappers: Sequence[str]  # those of `cooldown` and `warmup` that wrap the selected schedule, outermost first

    def reword(self, message: str) -> str:
        return in_terms(message, self._name)

    def print_warning(self, message: str) -> None:
        print(f"warning: {self.reword(message)}", file=sys.stderr)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Our errors, warnings and announcements come as plain lines, in the command's terms."""
        show_other, log = warnings.showwarning, logging.getLogger("lightning_sched")

        def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
            if isinstance(message, ScheduleWarning):
                self.print_warning(message.args[0])
            else:
                show_other(message, category, *place, **more)

        with warnings.catch_warnings():
            warnings.showwarning = show
            log.addFilter(self._reword_record)
            try:
                yield
            except ConfigError as error:
                raise ConfigError(self.reword(error._message)) from None
            finally:
                log.removeFilter(self._reword_record)

    def _reword_record(self, record: logging.LogRecord) -> bool:
        record.msg = self.reword(record.msg)
        return True

    def _name(self, part: Key | Pass) -> str:
        if isinstance(part, Pass):
            return "set " + " and ".join(_as_key(argument) for argument in part.arguments)
        root, *rest = part.path
        if root in field_names(Options):
            return _as_key(str(part))
        if root != "schedule" or not rest:
            return str(part)
        for wrapper in self.wrappers:
            if rest[:1] != ["scheduler"]:
                return wrapper if rest == ["num_iters"] else str(Key((wrapper, *rest)))
            rest = rest[1:]
        return str(Key((root, *rest)))


def _as_key(argument: str) -> str:
    """The command's key for an argument of the callback."""
    return argument if argument == "budget" else f"callback.{argument}"
