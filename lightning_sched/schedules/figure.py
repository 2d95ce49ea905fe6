"""What is drawn of a schedule, and that drawing as a matplotlib figure."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from lightning_sched.schedules.durations import TIME, TIME_UNITS, UPDATES, Amount, Clock
from lightning_sched.schedules.resolved import ResolvedSchedule, Stretch, sample_steps, short_opening

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FEW_STEPS = 100  # up to here, each update is drawn as a stair of its own


@dataclass(frozen=True)
class Drawing:
    """What the terminal, a picture and a table show of a curve, from 0 up to `end` on its `clock`."""

    clock: Clock
    end: int
    at: Callable[[int], float]
    stretches: Sequence[Stretch]
    samples: Callable[[int], list[int]]  # below a place
    zoom: int | None  # the length of an opening that is too short to see

    @classmethod
    def of(cls, resolved: ResolvedSchedule) -> Drawing:
        assert resolved.total_steps is not None
        found, samples = resolved.stretches, partial(sample_steps, resolved)
        return cls(resolved.clock, resolved.total_steps, resolved.rate.at, found, samples, short_opening(resolved))

    @property
    def zoom_title(self) -> str:
        zoom = self.zoom or 0
        return f"first {zoom:,} updates" if self.clock == UPDATES else f"first {Amount(zoom, self.clock)}"


def new_figure(width: float, height: float) -> Figure:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("pictures need matplotlib: pip install matplotlib") from error
    return Figure(figsize=(width, height), layout="constrained")


def draw_one(resolved: ResolvedSchedule) -> Figure:
    return draw({resolved.schedule._tag: Drawing.of(resolved)})


def draw(drawings: Mapping[str, Drawing], reached: int | None = None) -> Figure:
    """One line for each, and a second panel if the last one opens too fast to see."""
    last = list(drawings.values())[-1]
    figure, unit = new_figure(9 if last.zoom else 7, 3.2), _unit_of(last)
    axes = figure.subplots(1, 2 if last.zoom else 1, width_ratios=[3, 1] if last.zoom else [1], squeeze=False)[0]
    for label, drawing in drawings.items():
        draw_on(axes[0], drawing, label, drawing.end, unit)
        if last.zoom:
            draw_on(axes[1], drawing, label, min(last.zoom, drawing.end), unit)
    if last.zoom:
        axes[1].set_title(last.zoom_title, fontsize="medium")
    if reached is not None:
        axes[0].axvline(reached / unit[1], color="gray", linestyle=":", label="checkpoint")
    if len(drawings) > 1 or reached is not None:
        axes[0].legend(frameon=False)
    axes[0].set_ylabel("learning rate")
    return figure


def draw_on(axes: Axes, drawing: Drawing, label: str, stop: int, unit: tuple[str, int] = ("update", 1)) -> None:
    steps, (name, size) = drawing.samples(stop), unit
    style = "steps-post" if steps[-1] < _FEW_STEPS else "default"
    axes.plot([step / size for step in steps], list(map(drawing.at, steps)), drawstyle=style, label=label)
    axes.update_datalim([(0, 0)])
    axes.autoscale_view()
    axes.set_xlabel(name)
    tidy(axes)


def tidy(axes: Axes) -> None:
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _unit_of(drawing: Drawing) -> tuple[str, int]:
    """The name of the horizontal axis, and the size of its unit on the drawing's clock."""
    if drawing.clock != TIME:
        return "update" if drawing.clock == UPDATES else drawing.clock, 1
    unit = next((unit for unit, size in TIME_UNITS.items() if drawing.end >= 2 * size), "s")
    return f"time ({unit})", TIME_UNITS[unit]
