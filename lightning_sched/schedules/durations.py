"""Lengths and milestones: updates (`1000`), shares of the run (`"10%"`) or epochs (`"3ep"`)."""

import math
import numbers
import re
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Annotated, Any

from lightning_sched.config.errors import ConfigError, comma_hint, shown
from lightning_sched.config.readers import read_integer, read_number

_WITH_UNIT = re.compile(r"(-?(?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:e[-+]?\d{1,2})?)\s*(%|ep)", re.ASCII)


def split(duration: float | str) -> tuple[Fraction, str]:
    """The exact amount and the unit (`""`, `"%"` or `"ep"`) of a duration that has been read."""
    match = _WITH_UNIT.fullmatch(str(duration))
    return (Fraction(match[1]), match[2]) if match else (Fraction(duration), "")


def counts_back(milestone: float | str) -> bool:
    return str(milestone).startswith("-")


def round_half_up(amount: Fraction) -> int:
    return math.floor(amount + Fraction(1, 2))


def _read_milestone(value: Any) -> int | str:
    if isinstance(value, str) and (match := _WITH_UNIT.fullmatch(value.strip().lower())):
        return match[1] + match[2]
    try:
        number = read_number(value)
    except ConfigError:
        hint = comma_hint(value) if isinstance(value, str) else ""
        raise ConfigError(f'expected a duration like 1000, "10%" or "3ep", got {shown(value)}{hint}') from None
    written_whole = isinstance(value, numbers.Integral) or str(value).strip().lstrip("+-").isdigit()
    if not number.is_integer() or (abs(number) == 1 and not written_whole):
        share = f"{number * 100:g}%" if abs(number) <= 1 else "10%"
        raise ConfigError(
            f'{shown(value)} is not a whole number of updates; round it, or write "{share}" for a share of the run, '
            f'or "{number:g}ep" for epochs'
        )
    return read_integer(value)


def read_length(value: Any, may_be_zero: bool = False) -> int | str:
    length = _read_milestone(value)
    if counts_back(length):
        raise ConfigError(f"a length cannot be negative, got {shown(value)}")
    if not may_be_zero and split(length)[0] == 0:
        raise ConfigError(f"must be above 0, got {shown(value)}")
    return length


def check_order(milestones: Sequence[float | str], strictly: bool) -> None:
    """Refuse milestones that are out of order however long the run is."""
    latest: dict[tuple[str, bool], tuple[Fraction, float | str]] = {}
    for index, milestone in enumerate(milestones):
        amount, unit = split(milestone)
        kind = (unit, counts_back(milestone))
        if kind in latest and (amount <= latest[kind][0] if strictly else amount < latest[kind][0]):
            problem = f"milestones must rise, but {milestone} follows {latest[kind][1]}"
            raise ConfigError(problem, "milestones", index)
        latest[kind] = (amount, milestone)


Duration = Annotated[int | float | str, read_length]
DurationOrZero = Annotated[int | float | str, partial(read_length, may_be_zero=True)]
Milestone = Annotated[int | float | str, _read_milestone]
