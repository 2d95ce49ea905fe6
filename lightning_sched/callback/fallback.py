"""A newer Lightning may lack a private name that we read. The run then goes on with a guess, and one warning."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import lightning

from lightning_sched.config.errors import ScheduleWarning

P = ParamSpec("P")
T = TypeVar("T")

NEWEST_TESTED = "2.6"

_missing: list[str] = []


def or_else(guess: Any) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function return `guess` if a private name is missing.

    `guess` is a value, or a function of the same arguments.
    """

    def decorate(read: Callable[P, T]) -> Callable[P, T]:
        @wraps(read)
        def guarded(*arguments: P.args, **keywords: P.kwargs) -> T:
            try:
                return guarded.__wrapped__(*arguments, **keywords)
            except (AttributeError, KeyError) as error:
                _warn_once(error)
            return guess(*arguments, **keywords) if callable(guess) else guess  # type: ignore[no-any-return]

        return guarded

    return decorate


def _warn_once(error: Exception) -> None:
    if not _missing:
        _missing.append(str(error))
        warnings.warn(
            f"Lightning {lightning.__version__} lacks something that lightning_sched relies on ({error}). The run goes "
            "on, but its logs, a plateau or the length after a resume in mid-epoch may be off. Upgrade "
            f'lightning_sched, or go back to the newest that it was tested with: "lightning=={NEWEST_TESTED}.*"',
            ScheduleWarning,
            stacklevel=3,
        )
