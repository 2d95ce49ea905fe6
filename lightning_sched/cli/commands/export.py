"""`show output=`: a picture, every step's rate, or the schedule itself."""

import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path

from lightning_sched.cli.commands.preview import Preview
from lightning_sched.config import files
from lightning_sched.config.errors import ConfigError, shown
from lightning_sched.config.phrases import printable
from lightning_sched.schedules.clocks import UPDATES, Amount
from lightning_sched.schedules.figure import draw
from lightning_sched.schedules.outline import sample_steps

_PICTURES = (".png", ".svg")
_SUFFIXES = (*_PICTURES, ".csv", *files.LAYOUTS)


def check_output(path: str | None) -> None:
    suffix = Path(path or "").suffix.lower()
    if path is not None and suffix not in _SUFFIXES:
        raise ConfigError(f"{shown(path)} must end in one of {', '.join(_SUFFIXES)}", "output")
    if suffix in _PICTURES and importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("pictures need matplotlib: pip install matplotlib", "output")


def write_output(path: str, schedules: Mapping[str, Preview], reached: int | None) -> None:
    """A picture shows all the schedules. The other formats hold the last."""
    suffix, resolved = Path(path).suffix.lower(), list(schedules.values())[-1]
    try:
        if suffix in files.LAYOUTS:
            (resolved.configured or resolved.schedule).save(path)
        elif suffix in _PICTURES:
            with files.replacing(path) as scratch:
                alike = {label: each for label, each in schedules.items() if each.clock == resolved.clock}
                draw(alike, reached).savefig(scratch, format=suffix[1:], dpi=130)
        else:
            with files.replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
                file.writelines(_csv_lines(resolved))
    except OSError as error:
        raise ConfigError(f"{shown(path)} cannot be written: {error.strerror}", "output") from None
    print(f"\nWrote {printable(path)}")


def _csv_lines(preview: Preview) -> Iterator[str]:
    """Every update. On another clock, the points that the picture is drawn from."""
    if preview.clock == UPDATES:
        yield "step,lr\n"
        yield from (f"{step},{rate!r}\n" for step, rate in zip(range(preview.total_steps or 0), preview.rate))
        return
    yield f"{Amount(0, preview.clock).as_number()[0]},lr\n"
    for t in sample_steps(preview):
        yield f"{Amount(t, preview.clock).as_number()[1]},{preview.rate.at(t)!r}\n"
