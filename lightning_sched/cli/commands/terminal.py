"""A schedule as text: its curve and its phases."""

import shutil

from lightning_sched.config.errors import as_table
from lightning_sched.schedules.clocks import UPDATES, Amount, name_of
from lightning_sched.schedules.outline import describe_zoom, sample_steps, short_opening, stretches
from lightning_sched.schedules.resolved import ResolvedSchedule

_MOST_ROWS = 24
_NEGLIGIBLE = 1e-5


def print_schedule(resolved: ResolvedSchedule, reached: int | None = None) -> None:
    print(_curve(resolved, None, height=14, reached=reached))
    if zoom := short_opening(resolved):
        print(f"The first {describe_zoom(zoom, resolved)}:\n{_curve(resolved, zoom, height=8, reached=reached)}")
    if not resolved.holds_callable:
        print(_phases(resolved))


def _curve(resolved: ResolvedSchedule, stop: int | None, height: int, reached: int | None) -> str:
    import plotext  # only `show` pays for it

    steps = sample_steps(resolved, stop)
    rates = [resolved.rate.at(step) for step in steps]
    end, top = steps[-1] + 1, max(rates) or 1.0
    plotext.clear_figure()
    plotext.limit_size(False, False)
    plotext.plotsize(max(min(shutil.get_terminal_size().columns, 100), 40), height)
    # As shares of the axes, since the library loses very large and very small numbers.
    plotext.plot([step / end for step in steps], [rate / top for rate in rates], marker="braille")
    if reached is not None and reached <= end:
        plotext.vertical_line(reached / end)
    ticks = sorted({end * i // 4 for i in range(5)})
    plotext.xticks([tick / end for tick in ticks], [Amount(tick, resolved.clock).as_label() for tick in ticks])
    plotext.yticks([0, 0.5, 1], [f"{top * share:.3g}" for share in (0, 0.5, 1)])
    plotext.xlim(0, 1)
    plotext.ylim(0, 1)
    return "\n".join(line.rstrip() for line in plotext.uncolorize(plotext.build()).splitlines()) + "\n"


def _phases(resolved: ResolvedSchedule) -> str:
    found = list(stretches(resolved.schedule, resolved.phase))
    is_in_updates = resolved.clock == UPDATES
    rows: list[tuple[str, ...]] = [
        ("steps" if is_in_updates else name_of(resolved.clock), "shape", "first rate", "last rate")
    ]
    hidden = range(_MOST_ROWS // 2, len(found) - _MOST_ROWS // 2)
    for index, (start, stop, shape) in enumerate(found):
        if index not in hidden:
            first, last = (Amount(t, resolved.clock).as_label() for t in (start, stop - 1 if is_in_updates else stop))
            rates = [resolved.rate.at(start), resolved.rate.at(stop - 1)]
            # The rate of a single token at the foot of a slope would only be noise.
            least = 0 if is_in_updates else max(rates) * _NEGLIGIBLE
            rows.append((f"{first} - {last}", shape, *("~0" if 0 < rate < least else f"{rate:.4g}" for rate in rates)))
        elif index == hidden[0]:
            rows.append(("...", f"{len(hidden):,} more", "", ""))
    return as_table(rows)
