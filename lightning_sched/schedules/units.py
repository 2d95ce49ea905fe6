"""Finds the clock that a schedule runs on: the one unit of its durations."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, get_args, get_type_hints

from lightning_sched.config.base import field_names, field_values
from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import Key, Phrase
from lightning_sched.config.registry import is_ours
from lightning_sched.schedules.base import LrSchedulerConfig, _Function
from lightning_sched.schedules.clocks import UPDATES, Clock, name_of
from lightning_sched.schedules.combinators import Cooldown, Repeat, Sequential
from lightning_sched.schedules.durations import Duration, DurationOrZero, Milestone, clock_of, counts_back, split


class Use(NamedTuple):
    """A place in a schedule that ties it to a clock."""

    key: Key
    clock: Clock | None  # `None` for the clock of the run's length
    why: str


def uses_in(schedule: LrSchedulerConfig, key: Key, ends_with_the_run: bool = True) -> Iterator[Use]:
    durations = _duration_fields(type(schedule))  # type: ignore[arg-type]
    if not schedule.any_clock:
        yield Use(key, UPDATES, _why_on_updates(schedule))
    elif ends_with_the_run and not durations and not is_ours(type(schedule)):  # it may read `phase.length`
        yield Use(key, None, "fills the rest of the run")
    for name, value in field_values(schedule).items():
        items = list(enumerate(value)) if isinstance(value, tuple) else [(None, value)]
        for index, item in items:
            place = key / name if index is None else key / name / index
            if name in durations:
                yield from _uses_of_duration(item, place, ends_with_the_run, isinstance(schedule, Cooldown))
            elif isinstance(item, LrSchedulerConfig):
                is_followed = isinstance(schedule, Sequential) and index != len(items) - 1
                ends_sooner = is_followed or isinstance(schedule, Repeat)
                yield from uses_in(item, place, ends_with_the_run and not ends_sooner)


def one_clock(uses: Sequence[Use], run_clock: Clock | None) -> Clock | None:
    """The clock of all the `uses`, if any has one. `run_clock` is `None` in a run of unknown length."""
    by_clock: dict[Clock, Use] = {}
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
    both = (
        _described(first, first_clock),
        ", but ",
        "it" if second.key == first.key else second.key,
        " ",
        _described(second, second_clock),
    )
    raise ConfigError(Phrase(*both, f". A schedule runs on one clock. {fix}"), *first.key.path)


def _described(use: Use, clock: Clock) -> str:
    if use.clock is None:
        return f"{use.why}, whose length is in {name_of(clock)}"
    return use.why


def _uses_of_duration(duration: Any, key: Key, ends_with_the_run: bool, is_a_cooldown: bool) -> Iterator[Use]:
    if duration is None:
        if ends_with_the_run:
            yield Use(key, None, "is left out, so it fills the rest of the run")
        return
    has_a_size, clock = split(duration)[0] != 0, clock_of(duration)
    if has_a_size:
        yield Use(key, clock, f"is in {name_of(clock)} ({duration})" if clock else f"is {duration} of the run")
    if ends_with_the_run and (counts_back(duration) or (is_a_cooldown and has_a_size)):
        yield Use(key, None, "counts back from the end of the run")


def _why_on_updates(schedule: LrSchedulerConfig) -> str:
    if isinstance(schedule, _Function):
        return "is a function, which takes updates"
    unless = "" if is_ours(type(schedule)) else " unless its class sets any_clock = True"
    return f"is {schedule._tag}, which runs on updates{unless}"


@cache
def _duration_fields(shape: type[LrSchedulerConfig]) -> list[str]:
    def is_a_duration(hint: Any) -> bool:
        return hint in (Duration, DurationOrZero, Milestone) or any(map(is_a_duration, get_args(hint)))

    hints = get_type_hints(shape, include_extras=True)
    return [name for name in field_names(shape) if is_a_duration(hints[name])]
