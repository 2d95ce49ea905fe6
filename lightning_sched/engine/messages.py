"""How a run talks to its user."""

import logging
import warnings

from lightning_sched.config.errors import ScheduleWarning

_log = logging.getLogger("lightning_sched")


class Messages:
    """Only rank 0 speaks. `owner` is the class that the user knows: `ScheduleCallback` or `Scheduler`."""

    def __init__(self, owner: str, is_rank_zero: bool) -> None:
        self.owner, self._is_rank_zero = owner, is_rank_zero
        self._topics: set[str] = set()

    def warn(self, message: str, topic: str | None = None, on_every_rank: bool = False) -> None:
        """Report a probable mistake. A run gives each message once, and one message for each `topic`."""
        if (self._is_rank_zero or on_every_rank) and (topic or message) not in self._topics:
            self._topics.add(topic or message)
            warnings.warn(message, ScheduleWarning, stacklevel=2)

    def announce(self, message: str) -> None:
        """Report a change that may well be meant. It is logged as a warning, to show where info is silenced."""
        if self._is_rank_zero:
            _log.warning(message)
