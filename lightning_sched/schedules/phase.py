"""`Phase`: the part of a run that one schedule fills. It turns durations into numbers on the schedule's clock."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_sched.config.errors import ConfigError
from lightning_sched.schedules.clocks import UPDATES, Amount, Clock, name_of
from lightning_sched.schedules.durations import clock_of, counts_back, round_half_up, split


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

    def _updates(self, duration: float | str, *field: object) -> int:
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
        return round_half_up(abs(amount))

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
