"""The package's error and warning, and the wording that its messages share."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from lightning_sched.config.phrases import Key, Pass, Phrase, printable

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
