"""The package's error and warning, and the wording that its messages share."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring = 2, 200


class ConfigError(ValueError):
    """A config, or the run that it is used in, cannot give the rates that were asked for."""

    def __init__(self, problem: str, *path: object) -> None:
        super().__init__(problem)
        self.problem = problem
        self.path = path
        self.file: str | None = None

    def __str__(self) -> str:
        place = ".".join(str(key) for key in self.path)
        return ": ".join([*(printable(part) for part in (self.file, place) if part), self.problem])


class ScheduleWarning(UserWarning):
    """The run can go on, but its rates are probably not the ones that were meant."""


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


def printable(text: str) -> str:
    """Escape what a terminal would obey instead of show."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shown(value: object) -> str:
    """A value as a message quotes it: escaped and short."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    return printable(_SHORT.repr(value))


def suggest(word: object, options: Iterable[str]) -> str:
    """The fix for a word that is not among `options`."""
    options = list(options)
    near = difflib.get_close_matches(str(word)[:100].lower(), options, n=1)
    return printable(f"did you mean {near[0]}?" if near else f"choose from {', '.join(options)}")


def as_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def comma_hint(text: str) -> str:
    """The fix for `0,001`, or nothing."""
    return "; write decimals with a point, not a comma, and thousands with neither" if re.search(r"\d,\d", text) else ""
