"""The callback's state in a checkpoint. `docs/resuming.md` describes the format."""

from collections.abc import Mapping
from typing import Any

from lightning_sched.config.errors import ConfigError, shown

KEY = "lightning_sched.ScheduleCallback"
FORMAT = 1

State = dict[str, Any]


def blank_state() -> State:
    """The state before the first update."""
    return {"format": FORMAT, "optimizers": [], "plateau": None}


def read_state(state: Mapping[str, Any]) -> State:
    """The place for migrations, once there is a second format."""
    if state.get("format") != FORMAT:
        raise ConfigError(
            f"the checkpoint's ScheduleCallback state has format {shown(state.get('format'))}, and this release of "
            f"lightning_sched reads format {FORMAT}; upgrade lightning_sched"
        )
    return dict(state)
