"""`show output=`: a picture, every step's rate, or the schedule itself."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_sched.config import files
from lightning_sched.config.errors import ConfigError, shown
from lightning_sched.config.phrases import printable
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.clocks import UPDATES, Amount
from lightning_sched.schedules.figure import draw
from lightning_sched.schedules.outline import Drawing

PICTURES = (".png", ".svg")
_SUFFIXES = (*PICTURES, ".csv", *files.LAYOUTS)


def check_output(path: str | None, suffixes: Sequence[str] = _SUFFIXES) -> None:
    suffix = Path(path or "").suffix.lower()
    if path is not None and suffix not in suffixes:
        raise ConfigError(f"{shown(path)} must end in one of {', '.join(suffixes)}", "output")
    if suffix in PICTURES and importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("pictures need matplotlib: pip install matplotlib", "output")


def write_output(path: str, drawings: Mapping[str, Drawing], reached: int | None, schedule: LrSchedulerConfig) -> None:
    """A picture shows all the drawings that are on the last one's clock, and a table the last."""
    suffix, last = Path(path).suffix.lower(), list(drawings.values())[-1]
    if suffix in PICTURES:
        write_picture(
            path, draw({label: each for label, each in drawings.items() if each.clock == last.clock}, reached)
        )
    elif suffix in files.LAYOUTS:
        with _reporting(path):
            schedule.save(path)
    else:
        with _reporting(path), files.replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.writelines(_csv_lines(last))


def write_picture(path: str, figure: Any) -> None:
    with _reporting(path), files.replacing(path) as scratch:
        figure.savefig(scratch, format=Path(path).suffix.lower()[1:], dpi=130)


@contextmanager
def _reporting(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{shown(path)} cannot be written: {error.strerror}", "output") from None
    print(f"\nWrote {printable(path)}")


def _csv_lines(drawing: Drawing) -> Iterator[str]:
    """Every update. On another clock, the points that the picture is drawn from."""
    is_in_updates = drawing.clock == UPDATES
    yield f"{'step' if is_in_updates else Amount(0, drawing.clock).as_number()[0]},lr\n"
    for t in range(drawing.end) if is_in_updates else drawing.samples(drawing.end):
        yield f"{Amount(t, drawing.clock).as_number()[1]},{drawing.at(t)!r}\n"
