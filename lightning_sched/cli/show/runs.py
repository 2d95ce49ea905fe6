"""`show RUN_DIR ...`: what runs really did, overlaid."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_sched.cli.job.job import import_modules
from lightning_sched.cli.show.export import PICTURES, check_output, write_picture
from lightning_sched.cli.show.logged import LoggedRun, Series
from lightning_sched.cli.show.terminal import Line, as_chart
from lightning_sched.config.errors import as_table
from lightning_sched.config.phrases import printable
from lightning_sched.schedules.clocks import UPDATES
from lightning_sched.schedules.figure import new_figure, tidy

_MARKERS = "*o+x#@%&"
_PLANNED = "."


def show_runs(paths: Sequence[str], output: str | None, imports: Sequence[str]) -> None:
    check_output(output, PICTURES)
    import_modules(imports)
    unique = {Path(path).resolve(): path for path in paths}.values()
    runs = [LoggedRun.read(printable(str(Path(path))), path) for path in unique]
    _print(runs)
    if output:
        write_picture(output, _figure(runs))


def _print(runs: Sequence[LoggedRun]) -> None:
    markers = ["braille"] if len(runs) == 1 else list(itertools.islice(itertools.cycle(_MARKERS), len(runs)))
    end = 1 + max(step for run in runs for step in (run.last_step, *run.planned.steps[-1:]))
    marks = [step for run in runs for step in (*run.resumes, *(step for step, _ in run.edits))]
    planned = [Line(run.planned.steps, run.planned.values, _PLANNED) for run in runs if run.planned.steps]
    rates = _lines([run.rate for run in runs], markers)
    losses = _lines([run.loss if run.loss.steps else run.validation_loss for run in runs], markers)
    if rates:
        key = [f"{_PLANNED * 3} is the rest of a plan"] if planned else []
        key += ["a vertical line is a resume or an edit"] if marks else []
        print(f"Learning rate ({'; '.join(key)}):" if key else "Learning rate:")
        print(as_chart([*planned, *rates], UPDATES, end, 14, marks))
    if losses:
        print(f"Loss:\n{as_chart(losses, UPDATES, end, 12, marks, from_zero=False)}")
    rows = [["", "run", "last step", "last rate", "last loss", "last validation loss"]]
    for run, marker in zip(runs, markers):
        last = [f"{each.values[-1]:.4g}" if each.values else "" for each in (run.rate, run.loss, run.validation_loss)]
        rows.append([marker, run.name, f"{run.last_step:,}", *last])
    print(as_table([row[1:] for row in rows] if len(runs) == 1 else rows))
    for run in runs:
        events = sorted([*((step, f"resumed at step {step}") for step in run.resumes), *run.edits])
        if lines := [*(text for _, text in events), *run.notes]:
            print(f"\n{run.name}:", *map(printable, lines), sep="\n  ")


def _lines(series: Sequence[Series], markers: Sequence[str]) -> list[Line]:
    return [Line(each.steps, each.values, marker) for each, marker in zip(series, markers) if each.steps]


def _figure(runs: Sequence[LoggedRun]) -> Any:
    from matplotlib.lines import Line2D

    figure = new_figure(9, 5.5)
    rates, losses = figure.subplots(2, 1, sharex=True)
    for index, run in enumerate(runs):
        color = f"C{index % 10}"
        rates.plot(run.rate.steps, run.rate.values, color=color)
        rates.plot(run.planned.steps, run.planned.values, color=color, linestyle="--", alpha=0.6)
        losses.plot(run.loss.steps, run.loss.values, color=color, linewidth=0.8, alpha=0.7)
        losses.plot(run.validation_loss.steps, run.validation_loss.values, "o", color=color, markersize=4)
        for axes in (rates, losses):
            for step in run.resumes:
                axes.axvline(step, color=color, linestyle=":", linewidth=1)
        for step, _ in run.edits:
            rates.plot(step, 1, "v", color=color, transform=rates.get_xaxis_transform(), clip_on=False)

    kinds = {
        "rest of the plan": ({"linestyle": "--"}, any(run.planned.steps for run in runs)),
        "resume": ({"linestyle": ":"}, any(run.resumes for run in runs)),
        "edit": ({"linestyle": "", "marker": "v"}, any(run.edits for run in runs)),
        "validation loss": ({"linestyle": "", "marker": "o"}, any(run.validation_loss.steps for run in runs)),
    }
    entries = [(run.name, Line2D([], [], color=f"C{index % 10}")) for index, run in enumerate(runs)]
    entries += [(label, Line2D([], [], color="gray", **style)) for label, (style, is_used) in kinds.items() if is_used]  # type: ignore[arg-type]
    legend = figure.legend(
        [line for _, line in entries], ["" for _ in entries], loc="outside right upper", frameon=False
    )
    for text, (label, _) in zip(legend.get_texts(), entries):
        text.set(text=label, parse_math=False)  # a folder's name is text, also with a `$` or a leading `_`
    rates.set(ylabel="learning rate", ylim=(0, None))
    losses.set(xlabel="update", ylabel="loss")
    tidy(rates)
    tidy(losses)
    return figure
