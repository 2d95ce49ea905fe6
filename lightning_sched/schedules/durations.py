"""Lengths and milestones: `1000` updates, `"10%"` of the run, `"3ep"`, `"2B tokens"`, `"50k samples"` or `"4h"`."""

import math
import numbers
import re
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Annotated, Any

from lightning_sched.config.errors import ConfigError, comma_hint, shown
from lightning_sched.config.readers import read_integer, read_number
from lightning_sched.schedules.clocks import MULTIPLIERS, TIME, TIME_UNITS, UPDATES, Amount, Clock

_NUMBER = r"-?(?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:e[-+]?\d{1,2})?"
_WITH_UNIT = re.compile(rf"({_NUMBER})\s*(?:(%|ep|s|min|h|d)|([kmbt]?)\s*(tok(?:ens?)?|samples?))", re.ASCII)
_LACKS_A_UNIT = re.compile(rf"({_NUMBER})\s*([kmbt])", re.ASCII)
_FACTORS = {name.lower(): factor for name, factor in MULTIPLIERS.items()}
_CLOCKS: dict[str, Clock] = {"": UPDATES, "ep": UPDATES, "tokens": "tokens", "samples": "samples", TIME: TIME}
_LARGEST_AMOUNT = 10**18


def split(duration: float | str) -> tuple[Fraction, str]:
    """The exact amount and the unit of a duration that has been read: `""`, `"%"`, `"ep"`, or a clock's name."""
    match = _WITH_UNIT.fullmatch(str(duration).lower())
    if not match:
        return Fraction(duration), ""
    number, unit, multiplier, counted = match.groups()
    if counted:
        return Fraction(number) * _FACTORS[multiplier], "samples" if counted.startswith("sample") else "tokens"
    return (Fraction(number) * TIME_UNITS[unit], TIME) if unit in TIME_UNITS else (Fraction(number), unit)


def clock_of(duration: float | str) -> Clock | None:
    """The clock of a duration, or `None` for a share of the run."""
    return _CLOCKS.get(split(duration)[1])


def amount_of(duration: float | str) -> Amount:
    """The size and the clock of a duration in tokens, samples or time."""
    size, unit = split(duration)
    return Amount(round_half_up(abs(size)), _CLOCKS[unit])


def counts_back(milestone: float | str) -> bool:
    return str(milestone).startswith("-")


def round_half_up(amount: Fraction) -> int:
    return math.floor(amount + Fraction(1, 2))


def _read_amount(text: str) -> str:
    size, amount = split(text)[0], amount_of(text)
    if amount.clock != TIME and size.denominator != 1:
        raise ConfigError(f"{shown(text)} is not a whole number of {amount.clock}")
    if amount.size > _LARGEST_AMOUNT:
        raise ConfigError(f"{shown(text)} is too large; the limit is 10^18 {amount.clock}")
    return f"{'-' if counts_back(text) else ''}{amount.as_duration()}"


def _unit_hint(text: str) -> str:
    if not (match := _LACKS_A_UNIT.fullmatch(text.strip().lower())):
        return comma_hint(text)
    number, multiplier = match[1], match[2] if match[2] == "k" else match[2].upper()
    minutes = f", or {number}min for minutes" if multiplier == "M" else ""
    return f"; a multiplier needs a unit, as in {number}{multiplier}tok or {number}{multiplier}samples{minutes}"


def _read_milestone(value: Any) -> int | str:
    if isinstance(value, str) and (match := _WITH_UNIT.fullmatch(value.strip().lower())):
        return match[1] + match[2] if match[2] in ("%", "ep") else _read_amount(value.strip())
    try:
        number = read_number(value)
    except ConfigError:
        hint = _unit_hint(value) if isinstance(value, str) else ""
        examples = '1000, "10%", "3ep", "2B tokens", "50k samples" or "4h"'
        raise ConfigError(f"expected a duration like {examples}, got {shown(value)}{hint}") from None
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


def read_budget(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, str) and _WITH_UNIT.fullmatch(value.strip().lower()):
        length = read_length(value)
        if clock_of(length) not in (None, UPDATES):
            return str(length)
    units = "tokens or samples (after k, M, B or T), or s, min, h or d"
    problem = f'expected one number with its unit, like "10B tokens" or "90min", got {shown(value)}'
    hint = _unit_hint(value) if isinstance(value, str) else ""
    raise ConfigError(problem + (hint or f"; the units are {units}"))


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
"""The type of a length: `1000` updates, `"10%"` of the run, `"3ep"`, `"2B tokens"`, `"50k samples"` or `"4h"`.

Give it to a field of your own shape, and the field takes all of these.

Example:
    >>> from lightning_sched import Linear
    >>> Linear(1.0, 0.0, num_iters="10%").init(total_steps=1000).at(50)
    0.5
"""
DurationOrZero = Annotated[int | float | str, partial(read_length, may_be_zero=True)]
Milestone = Annotated[int | float | str, _read_milestone]
