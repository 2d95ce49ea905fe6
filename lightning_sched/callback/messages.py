"""What the callback says. All of it comes from rank 0 alone."""

import logging
import warnings

from lightning.pytorch.utilities import rank_zero_only

from lightning_sched.config.errors import ScheduleWarning

_log = logging.getLogger("lightning_sched")


@rank_zero_only
def warn(message: str) -> None:
    """For what is probably a mistake."""
    warnings.warn(message, ScheduleWarning, stacklevel=3)


@rank_zero_only
def announce(message: str) -> None:
    """For a change of course that may well be meant. The level lets it show where info is silenced."""
    _log.warning(message)
