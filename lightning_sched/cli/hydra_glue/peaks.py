"""In a user's app, each preset's peak is `model.optimizer.lr` unless the user sets that field.

An interpolation does this, since only Hydra knows whether an experiment has set the field.
"""

from typing import Any

from hydra.core.config_store import ConfigStore

from lightning_sched.config.base import variants_of
from lightning_sched.schedules.base import LrSchedulerConfig

STAND_IN_PEAK = 1  # without that key. The callback replaces it with the rate that the optimizer was built with
_PEAK = f"${{oc.select:model.optimizer.lr,{STAND_IN_PEAK}}}"

# The presets of `conf/schedule` that wrap another schedule.
_NESTED_PEAKS = {
    "cooldown": "scheduler.lr",
    "cosine_restarts": "scheduler.initial_lr",
    "cyclic": "scheduler.scheduler.initial_lr",
    "repeat": "scheduler.initial_lr",
    "warmup": "scheduler.initial_lr",
    "wsd": "scheduler.scheduler.lr",
}


def register_peaks() -> None:
    shapes: list[Any] = variants_of(LrSchedulerConfig)
    peaks = {shape._tag: shape._peak_field for shape in shapes if shape._peak_field}
    for preset, path in (peaks | _NESTED_PEAKS).items():
        fields: Any = _PEAK
        for name in reversed(path.split(".")):
            fields = {name: fields}
        node = {"schedule": fields, "lightning_sched": {"preset": preset}}
        ConfigStore.instance().store(preset, node, group="lightning_sched/peak", package="_global_")
