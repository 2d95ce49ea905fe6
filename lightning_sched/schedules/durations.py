"""Lengths and milestones: `1000` updates, `"10%"` of the run, `"3ep"`, `"2B tokens"`, `"50k samples"` or `"4h"`.

A clock is the unit that a run counts in. A `Phase` turns durations into numbers on its schedule's clock.
"""

import math
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Annotated, Any, Final, Literal, NamedTuple

from lightning_sched.config.errors import ConfigError, Key, Phrase, comma_hint, shown
from lightning_sched.config.readers import read_integer, read_number

Clock = Literal["updates", "tokens", "samples", "milliseconds"]

UPDATES: Final = "updates"
TIME: Final = "milliseconds"

# A place in a run: the number of updates made, and what they have consumed on each clock that the run counts.
Position = Mapping[Clock, int]

MULTIPLIERS = {"T": 10**12, "B": 10**9, "M": 10**6, "k": 10**3, "": 1}
TIME_UNITS = {"d": 86_400_000, "h": 3_600_000, "min": 60_000, "s": 1000}


def name_of(clock: Clock) -> str:
    return "time" if clock == TIME else clock


class Amount(NamedTuple):
    """So many updates, tokens, samples or milliseconds.

    >>> amount = Amount(1_234_567, "tokens")
    >>> str(amount), amount.as_duration()
    ('1.235M tokens', '1234.567k tokens')
    """

    size: int
    clock: Clock

    def __str__(self) -> str:
        """Rounded, for a message."""
        if self.clock == UPDATES:
            return f"{self.size} updates"
        return self.as_label() if self.clock == TIME else f"{self.as_label()} {self.clock}"

    def as_place(self) -> str:
        """The point that lies this far into a run."""
        return f"step {self.size}" if self.clock == UPDATES else str(self)

    def as_label(self) -> str:
        """A short text, for an axis that names the clock."""
        if self.clock == UPDATES:
            return f"{self.size:,}"
        units, least = (TIME_UNITS, 2) if self.clock == TIME else (MULTIPLIERS, 1)
        unit = next((unit for unit in units if self.size >= least * units[unit]), list(units)[-1])
        return f"{self.size / units[unit]:.4g}{unit}"

    def as_duration(self) -> int | str:
        """The exact text. Equal amounts have the same text, however they were written."""
        size = self.size
        if self.clock == UPDATES:
            return size
        if self.clock == TIME:
            unit = next((unit for unit, length in TIME_UNITS.items() if size and size % length == 0), "s")
            return f"{Decimal(size) / TIME_UNITS[unit]}{unit}"
        # The largest multiplier that leaves at most three decimals.
        unit = next((unit for unit, factor in MULTIPLIERS.items() if size >= factor and size * 1000 % factor == 0), "")
        return f"{Decimal(size) / MULTIPLIERS[unit]}{unit} {self.clock}"

    def as_number(self) -> tuple[str, float]:
        """The unit and the value, for a log or a table. Time is in seconds there."""
        return ("seconds", self.size / 1000) if self.clock == TIME else (self.clock, self.size)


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


def periods_in(t: int, period: Fraction) -> int:
    """How many periods are over at `t`, if each ends at the nearest whole number."""
    return ((2 * t + 1) * period.denominator - 1) // (2 * period.numerator)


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


class MissingLength(ConfigError):
    """A duration needs `total_steps`, `steps_per_epoch` or a `budget`, which `argument` names."""

    argument = "total_steps"


@dataclass(frozen=True)
class Phase:
    """The part of a run that one schedule fills. `curve` receives one, and you never construct it.

    Lengths are in updates. For a shape with `any_clock` they may be in tokens, samples or milliseconds, as its `t` is.

    Attributes:
        total_steps: The length of the whole run, or `None` if it is unknown.
        steps_per_epoch: The length of an epoch, or `None` if it is unknown.
        length: The length of this phase, or `None` if it is unknown.

    Example:
        >>> Phase(total_steps=200, steps_per_epoch=50, length=200).steps("10%", "num_iters")
        20
    """

    total_steps: int | None
    steps_per_epoch: int | None
    length: int | None
    _key: tuple[object, ...] = ()
    _start: int = 0  # the update of the run at which the schedule's own clock reads 0
    _stop: int | None = None  # the first update of the run that no longer uses the schedule
    _warmed: int = 0  # the updates of warmup before `_start`, which milestones include
    _clock: Clock = UPDATES

    def steps(self, duration: float | str | None, field: str) -> int:
        """Turn a duration into a whole number of at least 1, in the unit of `t`.

        Args:
            duration: Such as `100`, `"10%"` or `"3ep"`. `None` gives the length of the phase.
            field: The name of the field that holds the duration, for error messages.
        """
        if duration is None:
            return max(self._known_length("is left out, so it lasts to the end of the run", field), 1)
        return max(self._updates(duration, field), 1)

    def _period(self, duration: float | str, field: str) -> Fraction:
        """A length that repeats. It is not rounded, so that four periods of 25% end just with the run."""
        return max(self._exact(duration, field), Fraction(1))

    def _updates(self, duration: float | str, *field: object) -> int:
        return round_half_up(self._exact(duration, *field))

    def _exact(self, duration: float | str, *field: object) -> Fraction:
        amount, unit = split(duration)
        if amount and (clock := clock_of(duration) or self._clock) != self._clock:
            problem = f"is in {name_of(clock)}, and its schedule runs on {name_of(self._clock)}"
            raise ConfigError(f"{problem}; give the field the type Duration", *self._key, *field)
        if unit == "%" and amount:
            if self.total_steps is None:
                raise self._missing("total_steps", f"is {duration} of the run", *field)
            amount = amount * self.total_steps / 100
        elif unit == "ep" and amount:
            if self.steps_per_epoch is None:
                raise self._missing("steps_per_epoch", f"is {duration}, in epochs", *field)
            amount *= self.steps_per_epoch
        return abs(amount)

    def _milestones(self, milestones: Sequence[float | str]) -> list[int]:
        """Milestones on the schedule's own clock. One that lies within the warmup is negative."""
        steps = []
        for index, milestone in enumerate(milestones):
            count = self._updates(milestone, "milestones", index)
            if counts_back(milestone):
                steps.append(self._known_length("counts back from the end", "milestones", index) - count)
            else:
                steps.append(count - self._warmed)
        return steps

    def _known_length(self, why: str, *field: object) -> int:
        if self.length is None:
            raise self._missing("total_steps", why, *field)
        return self.length

    def _missing(self, argument: str, why: str, *field: object) -> MissingLength:
        argument = argument if self._clock == UPDATES else "budget"
        error = MissingLength(f"{why}, which needs {argument}", *self._key, *field)
        error.argument = argument
        return error

    def _place(self, t: int) -> str:
        """A point of the run, for a message."""
        return Amount(t, self._clock).as_place()

    def _inner(self, *keys: object, begin: int = 0, end: int | None = None, **changes: Any) -> "Phase":
        """The phase of a child that is used from `begin` up to `end`, on this phase's clock."""
        stops = [stop for stop in (self._stop, None if end is None else self._start + end) if stop is not None]
        return replace(
            self, _key=(*self._key, *keys), _start=self._start + begin, _stop=min(stops, default=None), **changes
        )


class ClockUse(NamedTuple):
    """A place in a schedule that ties it to a clock."""

    key: Key
    clock: Clock | None  # `None` for the clock of the run's length
    why: str


def one_clock(uses: Sequence[ClockUse], run_clock: Clock | None) -> Clock | None:
    """The clock of all the `uses`, if any has one. `run_clock` is `None` in a run of unknown length."""
    by_clock: dict[Clock, ClockUse] = {}
    for use in uses:
        if clock := use.clock or run_clock:
            by_clock.setdefault(clock, use)
    if len(by_clock) < 2:
        return next(iter(by_clock), None)
    (first_clock, first), (second_clock, second), *_ = by_clock.items()
    fix = "Only an opening warmup may have a unit of its own"
    if run_clock == UPDATES and None in (first.clock, second.clock):
        fix = "Give the run a budget in that unit, or write the duration in updates or %"
    elif run_clock and None in (first.clock, second.clock):
        fix = f"Write the durations in % or in {name_of(run_clock)}; only an opening warmup may have a unit of its own"
    other = "it" if second.key == first.key else second.key
    both = _described(first, first_clock), ", but ", other, " ", _described(second, second_clock)
    raise ConfigError(Phrase(*both, f". A schedule runs on one clock. {fix}"), *first.key.path)


def _described(use: ClockUse, clock: Clock) -> str:
    if use.clock is None:
        return f"{use.why}, whose length is in {name_of(clock)}"
    return use.why


def uses_of_duration(duration: Any, key: Key, ends_with_the_run: bool, is_a_cooldown: bool) -> Iterator[ClockUse]:
    if duration is None:
        if ends_with_the_run:
            yield ClockUse(key, None, "is left out, so it fills the rest of the run")
        return
    has_a_size, clock = split(duration)[0] != 0, clock_of(duration)
    if has_a_size:
        yield ClockUse(key, clock, f"is in {name_of(clock)} ({duration})" if clock else f"is {duration} of the run")
    if ends_with_the_run and (counts_back(duration) or (is_a_cooldown and has_a_size)):
        yield ClockUse(key, None, "counts back from the end of the run")
