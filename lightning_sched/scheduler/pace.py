"""Notices a `Scheduler` that is not stepped once for each update."""

from statistics import median

from lightning_sched.engine.messages import Messages

# A gradient scaler skips updates too, up to about twenty in a row, so a mismatch has to last this long.
_WINDOW = 32
_FEWEST_UPDATES = 4

_RULE = "Call it once after each optimizer.step()."


class PaceWatch:
    """Watches the median number of calls between two updates, which a few skipped updates do not move."""

    def __init__(self, messages: Messages, world_size: int) -> None:
        self.was_ever_called = False
        self._is_active = True
        self._messages, self._world_size = messages, world_size
        self._calls = 0  # since the last update
        self._gaps: list[int] = []

    def count_call(self) -> None:
        self.was_ever_called = True
        self._calls += 1
        if self._calls == _WINDOW:
            self._warn(
                f"Scheduler.step() was called {_WINDOW} times while its optimizer made no update. Is it called for "
                f"each micro-batch, or is another optimizer being stepped? {_RULE} To skip ahead, use "
                "load_state_dict({}, step=N)."
            )

    def count_update(self) -> None:
        gaps = self._gaps
        gaps.append(self._calls)
        self._calls = 0
        if len(gaps) < _FEWEST_UPDATES or max(len(gaps), sum(gaps)) < _WINDOW:
            return
        self._gaps, usual = [], median(gaps)
        seen = f"Scheduler.step() was called {sum(gaps)} times in {len(gaps)} updates"
        if usual < 1:
            self._warn(f"{seen}, so the schedule falls behind. Is it called once an epoch, or never? {_RULE}")
        elif usual == self._world_size > 1:
            self._warn(
                f"{seen}, so the schedule runs ahead. Is it called for each micro-batch, or once for each process, "
                f"as after Accelerate's prepare? {_RULE} With Accelerate, use register_for_checkpointing instead."
            )
        elif usual >= 2:
            self._warn(f"{seen}, so the schedule runs ahead. Is it called for each micro-batch? {_RULE}")

    def skip_update(self) -> None:
        """An update was made that says nothing about the pace."""
        self._calls = 0

    def stop(self) -> None:
        self._is_active = False

    def _warn(self, message: str) -> None:
        if self._is_active:
            self._messages.warn(message, "pace", on_every_rank=not self.was_ever_called)
