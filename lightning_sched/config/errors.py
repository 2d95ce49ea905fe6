"""What the package says to its user: errors, warnings and announcements, and the wording that they share.

Python calls a setting `schedule.num_iters` or `total_steps`, and the command calls it `warmup` or
`callback.total_steps`. A `Phrase` keeps such names apart from its words, so each can put it into its own terms.
"""

import difflib
import logging
import re
import reprlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass


def printable(text: str) -> str:
    """Escape what a terminal would obey instead of show."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@dataclass(frozen=True)
class Key:
    """A place in a config, such as `schedule.scheduler.min_lr`."""

    path: tuple[object, ...]

    def __truediv__(self, name: object) -> "Key":
        return Key((*self.path, name))

    def __str__(self) -> str:
        return printable(".".join(map(str, self.path)))


@dataclass(frozen=True)
class Pass:
    """The advice to pass arguments to `owner`, which is `ScheduleCallback` or `Scheduler`."""

    owner: str
    arguments: tuple[str, ...]  # each a name, or `name=value`

    def __str__(self) -> str:
        return f"pass {' and '.join(self.arguments)} to {self.owner}"


Terms = Callable[[Key | Pass], str]


class Phrase(str):
    """Text in Python's terms, which remembers its parts."""

    parts: tuple[str | Key | Pass, ...]

    def __new__(cls, *parts: str | Key | Pass) -> "Phrase":
        phrase = super().__new__(cls, "".join(map(str, parts)))
        phrase.parts = parts
        return phrase


def about(key: Key, *problem: str | Key | Pass) -> Phrase:
    return Phrase(key, ": ", *problem)


def with_details(heading: str, lines: Iterable[str]) -> Phrase:
    """A heading, and indented lines below it."""
    return Phrase(heading, *(Phrase("\n  ", line) for line in lines))


def in_terms(text: str | Key | Pass, terms: Terms) -> str:
    if isinstance(text, Phrase):
        return "".join(in_terms(part, terms) for part in text.parts)
    return text if isinstance(text, str) else terms(text)


_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring = 2, 200


class ConfigError(ValueError):
    """A config, or the run that uses it, cannot give the rates that were asked for.

    Its attributes are its two arguments, and `file`: the file that holds the bad value, or `None`.

    Args:
        problem: What is wrong, and how to fix it.
        path: The keys that lead to the bad value, such as `"schedule", "num_iters"`.

    Example:
        >>> print(ConfigError("must be above 0", "schedule", "peak"))
        schedule.peak: must be above 0
    """

    def __init__(self, problem: str, *path: object) -> None:
        super().__init__(problem)
        self.problem = problem
        self.path = path
        self.file: str | None = None

    @property
    def _message(self) -> Phrase:
        """The file, the path and the problem as one text. A path within a file is not reworded for the command."""
        key = Key(self.path)
        places: list[str | Key] = [printable(self.file), str(key)] if self.file else [key]
        return Phrase(*(Phrase(place, ": ") for place in places if str(place)), self.problem)

    def _extend(self, *parts: str | Key | Pass) -> None:
        """Extend the problem with what only a caller knows, such as the fix."""
        self.problem = Phrase(self.problem, *parts)

    def __str__(self) -> str:
        return str(self._message)

    def __repr__(self) -> str:
        """Include the path, since Hydra reports an error of a `_target_` by its repr."""
        return f"{type(self).__name__}({str(self)!r})"


class ScheduleWarning(UserWarning):
    """The run can go on, but its rates are probably not the ones that you meant.

    Example:
        To stop at the first such warning:

        >>> import warnings
        >>> warnings.simplefilter("error", ScheduleWarning)
    """


@contextmanager
def within(*keys: object) -> Iterator[None]:
    """Put `keys` in front of the place that a `ConfigError` names."""
    try:
        yield
    except ConfigError as error:
        error.path = (*keys, *error.path)
        raise


@contextmanager
def in_file(path: object) -> Iterator[None]:
    """Name the file in a `ConfigError`."""
    try:
        yield
    except ConfigError as error:
        error.file = str(path)
        raise


def shown(value: object) -> str:
    """A value as a message quotes it: escaped and short."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    return printable(_SHORT.repr(value))


def suggest(word: object, options: Iterable[str]) -> str:
    """The fix for a word that is not among `options`."""
    options = list(options)
    near = misspelt(word, options)
    return printable(f"did you mean {near}?" if near else f"choose from {', '.join(options)}")


def misspelt(word: object, options: Iterable[str]) -> str | None:
    """Return the option that `word` is a typo of. Words that differ in a number, or as min and max, do not count."""
    typed = str(word)[:100].lower()
    alike = [option for option in options if not _differ_in_meaning(typed, option)]
    return next(iter(difflib.get_close_matches(typed, alike, n=1, cutoff=0.8)), None)


def _differ_in_meaning(one: str, other: str) -> bool:
    are_opposites = ("min" in one and "max" in other) or ("max" in one and "min" in other)
    return are_opposites or re.findall(r"\d+", one) != re.findall(r"\d+", other)


def as_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def comma_hint(text: str) -> str:
    """The fix for `0,001`, or nothing."""
    return "; write decimals with a point, not a comma, and thousands with neither" if re.search(r"\d,\d", text) else ""


_log = logging.getLogger("lightning_sched")
_MOST_ON_A_TOPIC = 10


class Messages:
    """Warnings and announcements, from rank 0 only. `owner` is the name of the adapter."""

    def __init__(self, owner: str = "ScheduleCallback", is_rank_zero: bool = True) -> None:
        self.owner, self.is_rank_zero = owner, is_rank_zero
        self._topics: set[str] = set()
        self._announced: Counter[str] = Counter()

    def warn(self, message: str, topic: str | None = None) -> None:
        """Report a probable mistake. A run gives each message once, and one message for each `topic`."""
        if self.is_rank_zero and (topic or message) not in self._topics:
            self._topics.add(topic or message)
            warnings.warn(message, ScheduleWarning, stacklevel=2)

    def pass_argument(self, *arguments: str) -> Pass:
        return Pass(self.owner, arguments)

    def inform(self, message: str) -> None:
        if self.is_rank_zero:
            _log.info(message)

    def announce_once(self, message: str, topic: str) -> None:
        self._announced[topic] += 1
        if self._announced[topic] == 1:
            self.announce(message)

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
