"""What a run has consumed beside its updates: tokens, samples and time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import get_args

from lightning_sched.schedules.clocks import UPDATES, Amount, Clock, Position


@dataclass(frozen=True)
class Count:
    amount: int
    since: int = 0  # the step at which counting began. A count from mid-run can serve only a ramp or a cooldown


Counts = Mapping[Clock, Count]


def position_at(step: int, counts: Counts) -> dict[Clock, int]:
    return {UPDATES: step, **{clock: count.amount for clock, count in counts.items()}}


def on_every_clock(position: Position) -> Position:
    """Complete a position with 0 for each clock that has not been counted."""
    return {**dict.fromkeys(get_args(Clock), 0), **position}


def counting(counts: Counts, clocks: Iterable[Clock], step: int) -> dict[Clock, Count]:
    """Return the counts for exactly these clocks. A new count begins at `step`."""
    return {clock: counts.get(clock) or Count(0, step) for clock in sorted(clocks) if clock != UPDATES}


def added_up(counts: Counts, amounts: Mapping[Clock, int], step: int) -> dict[Clock, Count]:
    """Return the counts after update `step`. A clock without an amount is no longer counted."""
    totals = {}
    for clock, amount in amounts.items():
        count = counts.get(clock) or Count(0, step)
        totals[clock] = Count(count.amount + amount, count.since)
    return totals


def as_metrics(counts: Counts) -> list[tuple[str, float]]:
    numbers = [Amount(count.amount, clock).as_number() for clock, count in counts.items() if count.since == 0]
    return [(f"consumed/{unit}", value) for unit, value in numbers]
