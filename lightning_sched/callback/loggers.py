"""What single loggers need: keys that MLflow's file store can hold, and hyperparameters that name our configs."""

import json
from contextlib import suppress
from typing import Any
from urllib.parse import urlparse

from lightning.pytorch import Trainer

from lightning_sched.callback import internals
from lightning_sched.config.base import Config, to_data
from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.groups import plain_settings
from lightning_sched.engine.state import as_data
from lightning_sched.engine.values import numbered


def keeps_keys_as_files(logger: Any) -> bool:
    if not internals.is_a(logger, "MLFlowLogger"):
        return False
    scheme = urlparse(str(logger.experiment.tracking_uri)).scheme
    return scheme == "file" or len(scheme) <= 1  # a path, perhaps with a drive


def as_file_names(metrics: dict[str, float]) -> dict[str, float]:
    """Rename `lr/head` to `lr.head`. In MLflow's file store `lr` is a file, so it cannot be a folder too."""
    return {key.replace("/", ".") if key.partition("/")[0] in metrics else key: value for key, value in metrics.items()}


def log_what_is_used(trainer: Trainer, controllers: dict[int, Controller]) -> None:
    """Log the schedule and the optimizer as hyperparameters, as text under `lightning_sched/`."""
    if not (trainer.is_global_zero and getattr(trainer, "enable_autolog_hparams", True)):
        return
    used = {}
    for index, controller in controllers.items():
        defaults = plain_settings(getattr(controller.optimizer, "defaults", {}))
        rule = controller.optimizer.param_groups[0].get("rule") or type(controller.optimizer).__name__
        used[numbered("lightning_sched/schedule", index)] = json.dumps(as_data(controller.plan.schedule))
        used[numbered("lightning_sched/optimizer", index)] = json.dumps({"type": rule, **defaults})
    for logger in trainer.loggers:
        if internals.is_a(logger, "TensorBoardLogger"):  # it shows only one set of hyperparameters: the module's
            internals.add_to_hparams_file(logger, used)
        else:
            with suppress(Exception):  # MLflow refuses to change a value, as a resume with another schedule would
                logger.log_hyperparams(used)


class ConfigsAsData:
    """Replaces our configs in the module's logged hyperparameters with plain data, until `restore`.

    Loggers would take a config for a function, or drop its type. Lightning logs them just after `on_fit_start`.
    """

    def __init__(self, module: Any) -> None:
        self._module, self._own = module, None
        own = internals.initial_hparams(module)
        plain = dict(own) if isinstance(own, dict) else {}
        if (converted := _as_data(plain)) is not plain:
            self._own = own
            internals.set_initial_hparams(module, type(own)(converted))

    def restore(self) -> None:
        if self._own is not None:
            internals.set_initial_hparams(self._module, self._own)
        self._own = None


def _as_data(value: Any) -> Any:
    """Anything without a config in it comes back as the same object."""
    if isinstance(value, Config):
        with suppress(ConfigError):  # it holds a function
            return to_data(value)
        return repr(value)
    if type(value) in (list, tuple) and any(_as_data(item) is not item for item in value):
        return [_as_data(item) for item in value]
    if type(value) is dict and any(_as_data(item) is not item for item in value.values()):
        return {key: _as_data(item) for key, item in value.items()}
    return value
