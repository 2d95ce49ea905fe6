"""`show RUN_DIR ...`: draws the rates that runs really used, their losses and their diagnostics."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_sched.cli.show.logs import DIAGNOSTICS, LoggedRun, Series
from lightning_sched.cli.show.output import Line, as_chart, write_picture
from lightning_sched.config.errors import as_table, printable
from lightning_sched.schedules.durations import UPDATES
from lightning_sched.schedules.figure import new_figure, tidy

_MARKERS = "*o+#@%&="
_PLANNED, _SKIPPED = ".", "x"
_MOST_COLORS = 10


def show_runs(paths: Sequence[Path], output: str | None) -> None:
    runs = [LoggedRun.read(printable(str(path)), path) for path in paths]
    _print(runs)
    if output:
        write_picture(output, _figure(runs))


def _print(runs: Sequence[LoggedRun]) -> None:
    markers = _markers(len(runs))
    end = 1 + max(step for run in runs for step in (run.last_step, *run.planned.steps[-1:]))
    marks = [step for run in runs for step in (*run.resumes, *(step for step, _ in (*run.edits, *run.branches)))]
    planned = [Line(run.planned.steps, run.planned.values, _PLANNED) for run in runs if run.planned.steps]
    rates = _lines([run.rate for run in runs], markers)
    losses = _lines([run.loss if run.loss.steps else run.validation_loss for run in runs], markers)
    if rates:
        key = [f"{_PLANNED * 3} is the rest of a plan"] if planned else []
        key += ["a vertical line is a resume, a branch or an edit"] if marks else []
        print(f"Learning rate ({'; '.join(key)}):" if key else "Learning rate:")
        print(as_chart([*planned, *rates], UPDATES, end, 14, marks, limits=(0, _top_rate(runs))))
    if losses:
        print(f"Loss:\n{as_chart(losses, UPDATES, end, 12, marks, limits=loss_limits(runs))}")
    if len(runs) == 1:
        _print_diagnostics(runs[0], end)

    rows = [["", "run", "last step", "last rate", "last loss", "last validation loss"]]
    for run, marker in zip(runs, markers):
        last = [as_number(each.last) for each in (run.rate, run.loss, run.validation_loss)]
        rows.append([marker, run.name, f"{run.last_step:,}", *last])
    print(as_table([row[1:] for row in rows] if len(runs) == 1 else rows))
    for run in runs:
        events = [(step, f"branched from {trunk} at step {step}") for step, trunk in run.branches]
        events = sorted([*events, *((step, f"resumed at step {step}") for step in run.resumes), *run.edits])
        if lines := [*(text for _, text in events), *run.notes]:
            print(f"\n{run.name}:", *map(printable, lines), sep="\n  ")


def _print_diagnostics(run: LoggedRun, end: int) -> None:
    norm = _positive(run.diagnostics.get("grad_norm", Series(None)))
    if norm.steps:
        skips = [Line([step], [max(norm.values)], _SKIPPED) for step in run.skips]
        print(f"Gradient norm ({_SKIPPED} is a skipped update):" if skips else "Gradient norm:")
        print(as_chart([Line(norm.steps, norm.values), *skips], UPDATES, end, 10, is_log=True))
    kinds = {kind: _by_group(run, kind) for kind in DIAGNOSTICS}
    groups = list(kinds["weight_rms"])
    ratios = [_positive(kinds["update_ratio"].get(group, Series(None))) for group in groups]
    if lines := _lines(ratios, markers := _markers(len(groups))):
        print(f"Update over weights, by group:\n{as_chart(lines, UPDATES, end, 12, is_log=True)}")
    if groups:
        rows = [["", "group", *(f"last {kind}" for kind in DIAGNOSTICS)]]
        for group, marker in zip(groups, markers):
            last = (as_number(kinds[kind][group].last) if group in kinds[kind] else "" for kind in DIAGNOSTICS)
            rows.append([marker, printable(group), *last])
        print(as_table([row[1:] for row in rows] if len(groups) == 1 else rows), end="\n\n")


def as_number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _markers(count: int) -> list[str]:
    return ["braille"] if count == 1 else list(itertools.islice(itertools.cycle(_MARKERS), count))


def _lines(series: Sequence[Series], markers: Sequence[str]) -> list[Line]:
    return [Line(each.steps, each.values, marker) for each, marker in zip(series, markers) if each.steps]


def _by_group(run: LoggedRun, kind: str) -> dict[str, Series]:
    return {name.partition("/")[2]: each for name, each in run.diagnostics.items() if name.startswith(f"{kind}/")}


def _positive(series: Series) -> Series:
    """For a logarithmic axis."""
    kept = [index for index, value in enumerate(series.values) if value > 0]
    return Series(series.name, [series.steps[i] for i in kept], [series.values[i] for i in kept])


def _sound(runs: Sequence[LoggedRun]) -> Sequence[LoggedRun]:
    """Those that set the axes."""
    return [run for run in runs if not run.is_diverged] or runs


def _top_rate(runs: Sequence[LoggedRun]) -> float:
    return max((value for run in _sound(runs) for value in (*run.rate.values, *run.planned.values)), default=0) or 1.0


def loss_limits(runs: Sequence[LoggedRun]) -> tuple[float, float]:
    """A few spikes may leave the plot too, if they would flatten the rest."""
    values = sorted(value for run in _sound(runs) for value in (*run.loss.values, *run.validation_loss.values))
    if not values:
        return 0.0, 1.0
    bottom, usual = values[0], values[math.ceil(0.95 * (len(values) - 1))]
    firsts = [run.loss.values[0] for run in _sound(runs) if run.loss.values]
    top = min(values[-1], max([bottom + 3 * (usual - bottom), *firsts]))
    return bottom, top if top > bottom else max(values[-1], bottom + 1)


def draw_losses(axes: Any, runs: Sequence[LoggedRun]) -> None:
    for index, run in reversed(list(enumerate(runs))):  # so that a trunk lies above the branches that follow it
        axes.plot(run.loss.steps, run.loss.values, color=color_of(index), linewidth=0.8)
        axes.plot(run.validation_loss.steps, run.validation_loss.values, "o", color=color_of(index), markersize=4)
    bottom, top = loss_limits(runs)
    axes.set(ylabel="loss", ylim=(bottom - (top - bottom) / 20, top + (top - bottom) / 20))


def color_of(index: int, count: int = 1) -> Any:
    """Many groups are mostly layers, so they get a gradient."""
    from matplotlib import colormaps

    return f"C{index % _MOST_COLORS}" if count <= _MOST_COLORS else colormaps["viridis"](index / (count - 1))


def add_legend(axes: Any, entries: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """To the right of the axes. Each entry is a label, and the style of its line."""
    from matplotlib.lines import Line2D

    lines = [Line2D([], [], **style) for _, style in entries]
    legend = axes.legend(lines, [""] * len(lines), loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    for text, (label, _) in zip(legend.get_texts(), entries):
        text.set(text=label, parse_math=False)  # a folder's name is text, also with a `$` or a leading `_`


def _figure(runs: Sequence[LoggedRun]) -> Any:
    by_group = {kind: groups for kind in DIAGNOSTICS if len(runs) == 1 and (groups := _by_group(runs[0], kind))}
    has_norms = len(runs) == 1 and "grad_norm" in runs[0].diagnostics
    kinds = [kind for kind in DIAGNOSTICS if kind in by_group or (kind == "grad_norm" and has_norms)]
    figure = new_figure(9, 5.5 + 1.6 * len(kinds))
    rates, losses, *others = panels = figure.subplots(2 + len(kinds), 1, sharex=True)
    draw_losses(losses, runs)
    for index, run in reversed(list(enumerate(runs))):
        color = color_of(index)
        rates.plot(run.rate.steps, run.rate.values, color=color)
        rates.plot(run.planned.steps, run.planned.values, color=color, linestyle="--", alpha=0.6)
        for axes, step in itertools.product((rates, losses), (*run.resumes, *(step for step, _ in run.branches))):
            axes.axvline(step, color=color, linestyle=":", linewidth=1)
        _mark(rates, [step for step, _ in run.edits], "v", color)
        _mark(losses, run.skips, "x", color)
    for axes, kind in zip(others, kinds):
        _draw_diagnostic(axes, kind, runs[0], has_legend=kind == "weight_rms")
    keys = {
        "rest of the plan": ({"linestyle": "--"}, any(run.planned.steps for run in runs)),
        "resume or branch": ({"linestyle": ":"}, any(run.resumes or run.branches for run in runs)),
        "edit": ({"linestyle": "", "marker": "v"}, any(run.edits for run in runs)),
        "validation loss": ({"linestyle": "", "marker": "o"}, any(run.validation_loss.steps for run in runs)),
        "skipped update": ({"linestyle": "", "marker": "x"}, any(run.skips for run in runs)),
    }
    add_legend(
        rates, [(run.name + " (diverged)" * run.is_diverged, {"color": color_of(i)}) for i, run in enumerate(runs)]
    )
    if used := [(label, {"color": "gray", **style}) for label, (style, is_used) in keys.items() if is_used]:
        add_legend(losses, used)
    rates.set(ylabel="learning rate", ylim=(0, 1.05 * _top_rate(runs)))
    panels[-1].set(xlabel="update")
    for axes in panels:
        tidy(axes)
    return figure


def _mark(axes: Any, steps: Sequence[int], marker: str, color: Any) -> None:
    """Along the top edge."""
    if steps:
        axes.plot(steps, [1] * len(steps), marker, color=color, transform=axes.get_xaxis_transform(), clip_on=False)


def _draw_diagnostic(axes: Any, kind: str, run: LoggedRun, has_legend: bool) -> None:
    if kind in run.diagnostics:  # over all groups
        whole = _positive(run.diagnostics[kind])
        axes.plot(whole.steps, whole.values, color="gray", linewidth=0.8, alpha=0.7)
        _mark(axes, run.skips, "x", color_of(0))
    groups = list(_by_group(run, "weight_rms"))
    entries = [(group, {"color": color_of(index, len(groups))}) for index, group in enumerate(groups)]
    for group, style in entries:
        series = _positive(run.diagnostics.get(f"{kind}/{group}", Series(None)))
        axes.plot(series.steps, series.values, ".-", markersize=3, **style)
    if has_legend:
        add_legend(axes, entries[:: math.ceil(len(entries) / _MOST_COLORS)])
    axes.set(ylabel=kind, yscale="log" if any(len(line.get_ydata()) for line in axes.lines) else "linear")
