"""What `show` puts out: curves and their phases as text, and for `output=` a picture, a table or the schedule."""

import importlib.util
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lightning_sched.config import files
from lightning_sched.config.errors import ConfigError, as_table, printable, shown
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.durations import UPDATES, Amount, Clock, name_of
from lightning_sched.schedules.figure import Drawing, draw

_MOST_ROWS = 24
_NEGLIGIBLE = 1e-5

PICTURES = (".png", ".svg")
_SUFFIXES = (*PICTURES, ".csv", *files.LAYOUTS)


class Line(NamedTuple):
    steps: Sequence[int]
    values: Sequence[float]
    marker: str = "braille"


def print_schedule(drawing: Drawing, reached: int | None = None) -> None:
    def chart(stop: int, height: int) -> str:
        steps = drawing.samples(stop)
        marks = [] if reached is None else [reached]
        return as_chart([Line(steps, list(map(drawing.at, steps)))], drawing.clock, stop, height, marks)

    print(chart(drawing.end, height=14))
    if drawing.zoom:
        print(f"The {drawing.zoom_title}:\n{chart(drawing.zoom, height=8)}")
    print(phases(drawing))


def as_chart(
    lines: Sequence[Line],
    clock: Clock,
    end: int,
    height: int,
    marks: Sequence[int] = (),
    limits: tuple[float, float] | None = None,
    is_log: bool = False,
) -> str:
    """`marks` become vertical lines. Values beyond the `limits` are drawn at the edge."""
    values = [value for line in lines for value in line.values]
    vertical = _Axis(*limits or (min(values) if is_log else 0.0, max(values)), is_log)
    plot = _new_plot(height, vertical)
    for line in lines:
        plot.plot([step / end for step in line.steps], list(map(vertical.share, line.values)), marker=line.marker)
    for mark in marks:
        if mark <= end:
            plot.vertical_line(mark / end)
    ticks = sorted({end * i // 4 for i in range(5)})
    plot.xticks([tick / end for tick in ticks], [Amount(tick, clock).as_label() for tick in ticks])
    return _built(plot)


def as_scatter(points: Sequence[tuple[float, float]], failed: Sequence[float], is_log: bool) -> str:
    """The places that have `failed` get a cross at the top."""
    places, values = [*(x for x, _ in points), *failed], [y for _, y in points]
    horizontal, vertical = _Axis(min(places), max(places), is_log), _Axis(min(values), max(values), False)
    plot = _new_plot(12, vertical)
    plot.scatter([horizontal.share(x) for x, _ in points], list(map(vertical.share, values)), marker="o")
    if failed:
        plot.scatter(list(map(horizontal.share, failed)), [1] * len(failed), marker="x")
    ticks = sorted(set(places))[:: math.ceil(len(set(places)) / 8)]
    plot.xticks(list(map(horizontal.share, ticks)), [f"{tick:.3g}" for tick in ticks])
    return _built(plot)


class _Axis(NamedTuple):
    """All is drawn as shares of the axes, since the library loses very large and very small numbers."""

    low: float
    high: float
    is_log: bool

    def share(self, value: float) -> float:
        low, high, value = map(math.log if self.is_log else float, (self.low, self.high, value))
        return min(max((value - low) / (high - low or 1.0), 0.0), 1.0)

    def value(self, share: float) -> float:
        if self.is_log:
            return float(self.low ** (1 - share) * self.high**share)
        return self.low + (self.high - self.low or 1.0) * share


def _new_plot(height: int, vertical: _Axis) -> Any:
    import plotext  # only `show` pays for it

    plotext.clear_figure()
    plotext.limit_size(False, False)
    plotext.plotsize(max(min(shutil.get_terminal_size().columns, 100), 40), height)
    plotext.yticks([0, 0.5, 1], [f"{vertical.value(share):8.3g}" for share in (0, 0.5, 1)])
    plotext.xlim(0, 1)
    plotext.ylim(0, 1)
    return plotext


def _built(plot: Any) -> str:
    return "\n".join(line.rstrip() for line in plot.uncolorize(plot.build()).splitlines()) + "\n"


def phases(drawing: Drawing, noun: str = "rate") -> str:
    found, is_in_updates = drawing.stretches, drawing.clock == UPDATES
    rows = [["steps" if is_in_updates else name_of(drawing.clock), "shape", f"first {noun}", f"last {noun}"]]
    hidden = range(_MOST_ROWS // 2, len(found) - _MOST_ROWS // 2)
    for index, (start, stop, shape) in enumerate(found):
        if index not in hidden:
            first, last = (Amount(t, drawing.clock).as_label() for t in (start, stop - 1 if is_in_updates else stop))
            rates = [drawing.at(start), drawing.at(stop - 1)]
            # The rate of a single token at the foot of a slope would only be noise.
            least = 0 if is_in_updates else max(rates) * _NEGLIGIBLE
            rows.append([f"{first} - {last}", shape, *("~0" if 0 < rate < least else f"{rate:.4g}" for rate in rates)])
        elif index == hidden[0]:
            rows.append(["...", f"{len(hidden):,} more", "", ""])
    return as_table(rows)


def check_output(path: str | None, suffixes: Sequence[str] = _SUFFIXES, key: str = "output") -> None:
    suffix = Path(path or "").suffix.lower()
    if path is not None and suffix not in suffixes:
        raise ConfigError(f"{shown(path)} must end in one of {', '.join(suffixes)}", key)
    if path is not None and Path(path).name == "metrics.csv" and Path(path).exists():
        raise ConfigError(f"{shown(path)} is a run's log, which would be lost; choose another name", key)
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
        with writing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.writelines(_csv_lines(last))


def write_picture(path: str, figure: Any) -> None:
    with writing(path) as scratch:
        figure.savefig(scratch, format=Path(path).suffix.lower()[1:], dpi=130)


@contextmanager
def writing(path: str, key: str = "output") -> Iterator[Path]:
    with _reporting(path, key), files.replacing(path) as scratch:
        yield scratch


@contextmanager
def _reporting(path: str, key: str = "output") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{shown(path)} cannot be written: {error.strerror}", key) from None
    print(f"\nWrote {printable(path)}")


def _csv_lines(drawing: Drawing) -> Iterator[str]:
    """Every update. On another clock, the points that the picture is drawn from."""
    is_in_updates = drawing.clock == UPDATES
    yield f"{'step' if is_in_updates else Amount(0, drawing.clock).as_number()[0]},lr\n"
    for t in range(drawing.end) if is_in_updates else drawing.samples(drawing.end):
        yield f"{Amount(t, drawing.clock).as_number()[1]},{drawing.at(t)!r}\n"
