"""What a run is measured in: updates, tokens, samples or time."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Final, Literal, NamedTuple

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
