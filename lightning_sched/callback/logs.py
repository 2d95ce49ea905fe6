"""What single loggers need: keys that MLflow's file store can hold, and hyperparameters that name our configs."""

import json
import operator
from argparse import Namespace
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import accumulate
from typing import Any
from urllib.parse import urlparse

from lightning.pytorch import Trainer

from lightning_sched.callback import internals
from lightning_sched.config.base import Config, to_data
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.groups import plain_settings
from lightning_sched.integrations import is_a
from lightning_sched.optim import keys
from lightning_sched.plan.plan import numbered
from lightning_sched.plan.state import as_data


def keeps_keys_as_files(logger: Any) -> bool:
    if not is_a(logger, "MLFlowLogger"):
        return False
    scheme = urlparse(str(logger.experiment.tracking_uri)).scheme
    return scheme == "file" or len(scheme) <= 1  # a path, perhaps with a drive


def as_file_names(metrics: dict[str, float]) -> dict[str, float]:
    """Rename `lr/head` to `lr.head`. In MLflow's file store `lr` is a file, so it cannot be a folder too."""
    renamed = {}
    for key, value in metrics.items():
        prefixes = accumulate(key.split("/"), "{}/{}".format)
        file = next(prefix for prefix in prefixes if prefix in metrics)  # at the latest, the key itself
        renamed[file + key.removeprefix(file).replace("/", ".")] = value
    return renamed


def log_what_is_used(trainer: Trainer, controllers: dict[int, Controller]) -> None:
    """Log the schedule and the optimizer as hyperparameters, as text under `lightning_sched/`."""
    if not (trainer.is_global_zero and getattr(trainer, "enable_autolog_hparams", True)):
        return
    used = {}
    for index, controller in controllers.items():
        used[numbered("lightning_sched/schedule", index)] = json.dumps(as_data(controller.plan.schedule))
        used[numbered("lightning_sched/optimizer", index)] = json.dumps(_describe_optimizer(controller))
    for logger in trainer.loggers:
        if is_a(logger, "TensorBoardLogger"):  # it shows only one set of hyperparameters: the module's
            internals.add_to_hparams_file(logger, used)
        else:
            with suppress(Exception):  # MLflow refuses to change a value, as a resume with another schedule would
                logger.log_hyperparams(used)


def _describe_optimizer(controller: Controller) -> dict[str, Any]:
    """The optimizer's type and defaults, and the type of each group that has another."""
    innermost = controller.snapshot.sharing_its_groups[-1]
    defaults = getattr(innermost, "defaults", {})
    rule = defaults.get(keys.RULE)
    rules = zip(controller.plan.group_names, (group.get(keys.RULE) for group in controller.optimizer.param_groups))
    others = {name: other for name, other in rules if other != rule}
    description = {"type": rule or type(innermost).__name__, **plain_settings(defaults)}
    return description | {"groups": others} if others else description


class ConfigsAsData:
    """Replaces our configs in the hyperparameters that Lightning logs with plain data, until `restore`.

    Loggers would take a config for a function, or drop its type. Lightning logs them at the start of each Trainer call.
    """

    def __init__(self, trainer: Any) -> None:
        self._replaced: list[tuple[Any, Any]] = []
        for holder in (trainer.lightning_module, trainer.datamodule):
            own = internals.initial_hparams(holder)
            if isinstance(own, dict) and (converted := _as_data(own)) is not own:
                self._replaced.append((holder, own))
                internals.set_initial_hparams(holder, type(own)(converted))

    def restore(self) -> None:
        while self._replaced:
            internals.set_initial_hparams(*self._replaced.pop())


def _as_data(value: Any) -> Any:
    """Anything without a config in it comes back as the same object."""
    if isinstance(value, Config):
        with suppress(ConfigError):  # it holds a function
            return to_data(value)
        return repr(value)
    if type(value) in (list, tuple):
        items = [_as_data(item) for item in value]
        return value if all(map(operator.is_, items, value)) else items
    has_fields = isinstance(value, Namespace) or (is_dataclass(value) and not isinstance(value, type))
    entries = getattr(value, "__dict__", {}) if has_fields else value
    if not isinstance(entries, dict):
        return value
    converted = {key: _as_data(item) for key, item in entries.items()}
    return value if all(map(operator.is_, converted.values(), entries.values())) else converted
