"""A schedule as a matplotlib figure."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from lightning_sched.schedules.clocks import TIME, TIME_UNITS, UPDATES
from lightning_sched.schedules.outline import describe_zoom, sample_steps, short_opening
from lightning_sched.schedules.resolved import ResolvedSchedule

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FEW_STEPS = 100  # up to here, each update is drawn as a stair of its own


def draw(schedules: Mapping[str, ResolvedSchedule], reached: int | None = None) -> Figure:
    """One line for each schedule, and a second panel if the last one opens too fast to see."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("pictures need matplotlib: pip install matplotlib") from error

    last = list(schedules.values())[-1]
    zoom = short_opening(last)
    figure = Figure(figsize=(9 if zoom else 7, 3.2), layout="constrained")
    axes = figure.subplots(1, 2 if zoom else 1, width_ratios=[3, 1] if zoom else [1], squeeze=False)[0]
    for label, resolved in schedules.items():
        draw_on(axes[0], resolved, label)
        if zoom:
            draw_on(axes[1], resolved, label, zoom)
    if zoom:
        axes[1].set_title(f"first {describe_zoom(zoom, last)}", fontsize="medium")
    if reached is not None:
        axes[0].axvline(reached / _unit_of(last)[1], color="gray", linestyle=":", label="checkpoint")
    if len(schedules) > 1 or reached is not None:
        axes[0].legend(frameon=False)
    axes[0].set_ylabel("learning rate")
    return figure


def draw_on(axes: Axes, resolved: ResolvedSchedule, label: str, stop: int | None = None) -> None:
    steps = sample_steps(resolved, stop)
    style = "steps-post" if steps[-1] < _FEW_STEPS else "default"
    unit, size = _unit_of(resolved)
    axes.plot([step / size for step in steps], [resolved.rate.at(step) for step in steps], drawstyle=style, label=label)
    axes.update_datalim([(0, 0)])
    axes.autoscale_view()
    axes.set_xlabel(unit)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _unit_of(resolved: ResolvedSchedule) -> tuple[str, int]:
    """The name of the horizontal axis, and the size of its unit on the schedule's clock."""
    if resolved.clock != TIME:
        return "update" if resolved.clock == UPDATES else resolved.clock, 1
    unit = next((unit for unit, size in TIME_UNITS.items() if (resolved.total_steps or 0) >= 2 * size), "s")
    return f"time ({unit})", TIME_UNITS[unit]
