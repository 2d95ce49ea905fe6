"""Messages that keep the keys and arguments that they name apart from their words.

Python calls a setting `schedule.num_iters` or `total_steps`, and the command calls it `warmup` or
`callback.total_steps`. So each can put a `Phrase` into its own terms without searching its text.
"""

from collections.abc import Callable, Iterable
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
