"""Turns what a loop says of an update, and the time that it took, into amounts on the run's clocks."""

from collections.abc import Collection, Mapping
from typing import Any

import torch.distributed as dist

from lightning_sched.config.errors import ConfigError, within
from lightning_sched.engine.measuring import Stopwatch, read_amount, sum_over_ranks
from lightning_sched.schedules.clocks import TIME, Clock


class StepMeter:
    """Measures each update. Time runs from construction, on top of what a checkpoint left `uncounted`."""

    def __init__(self, group: "dist.ProcessGroup | None", uncounted: Mapping[Clock, int]) -> None:
        self._group, self._stopwatch = group, Stopwatch(uncounted.get(TIME, 0))

    def measure(self, needed: Collection[Clock], tokens: Any, samples: Any) -> dict[Clock, int]:
        """Return the update's amounts.

        A count that is given is kept even if it is not `needed`, since a resume may need it.
        """
        given: dict[Clock, Any] = {"tokens": tokens, "samples": samples}
        amounts = {}
        for clock, value in given.items():
            if value is not None:
                with within(f"step({clock}=)"):
                    amounts[clock] = read_amount(value)
            elif clock in needed:
                raise ConfigError(
                    f"the run is planned in {clock}, so each update must say how many it has consumed over all "
                    f"ranks: call scheduler.step({clock}=...)"
                )
        if TIME in needed:
            amounts[TIME] = self._first_ranks(self._stopwatch.take())
        return amounts

    def uncounted(self, needed: Collection[Clock]) -> dict[Clock, int]:
        return {TIME: self._stopwatch.uncounted()} if TIME in needed else {}

    def _first_ranks(self, milliseconds: int) -> int:
        if not (dist.is_available() and dist.is_initialized()):
            return milliseconds
        return sum_over_ranks([milliseconds if dist.get_rank(self._group) == 0 else 0], self._group)[0]
