"""How a run talks to its user."""

import logging
import warnings
from collections import Counter

from lightning_sched.config.errors import ScheduleWarning
from lightning_sched.config.phrases import Pass

_log = logging.getLogger("lightning_sched")
_MOST_ON_A_TOPIC = 10


class Messages:
    """Warnings and announcements, from rank 0 only. `owner` is `ScheduleCallback` or `Scheduler`."""

    def __init__(self, owner: str, is_rank_zero: bool) -> None:
        self.owner, self.is_rank_zero = owner, is_rank_zero
        self._topics: set[str] = set()
        self._announced: Counter[str] = Counter()

    def warn(self, message: str, topic: str | None = None, on_every_rank: bool = False) -> None:
        """Report a probable mistake. A run gives each message once, and one message for each `topic`."""
        if (self.is_rank_zero or on_every_rank) and (topic or message) not in self._topics:
            self._topics.add(topic or message)
            warnings.warn(message, ScheduleWarning, stacklevel=2)

    def pass_argument(self, *arguments: str) -> Pass:
        return Pass(self.owner, arguments)

    def inform(self, message: str) -> None:
        if self.is_rank_zero:
            _log.info(message)

    def announce_often(self, message: str, topic: str) -> None:
        """Announce a change that a loop may make at every update, but only the first few times."""
        self._announced[topic] += 1
        if self._announced[topic] <= _MOST_ON_A_TOPIC:
            is_last = self._announced[topic] == _MOST_ON_A_TOPIC
            self.announce(f"{message}\nFurther changes of {topic} are not announced." if is_last else message)

    def announce(self, message: str) -> None:
        """Report a change that may well be meant. It is logged as a warning, to show where info is silenced."""
        if self.is_rank_zero:
            _log.warning(message)
