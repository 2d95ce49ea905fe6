"""`show RUN_DIR ...`: the rates that runs really used and their loss, from their folders."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_sched.cli.job import import_modules
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.cli.show.output import PICTURES, Line, as_chart, check_output, write_picture
from lightning_sched.cli.show.timeline import SavedRun
from lightning_sched.config.errors import ConfigError, as_table, in_file, printable, shown
from lightning_sched.schedules.durations import UPDATES
from lightning_sched.schedules.figure import new_figure, tidy

_MOST_POINTS = 2000  # of a curve. More cannot be told apart

_MARKERS = "*o+x#@%&"
_PLANNED = "."


@dataclass
class Series:
    name: str | None
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    def thinned(self) -> "Series":
        """Drop points, but keep the lowest and the highest of each stretch, so that no spike is lost."""
        size = math.ceil(2 * len(self.steps) / _MOST_POINTS)
        if size <= 2:
            return self
        kept = {0, len(self.steps) - 1}
        for start in range(0, len(self.steps), size):
            stretch = self.values[start : start + size]
            kept.update(start + stretch.index(pick(stretch)) for pick in (min, max))
        return Series(self.name, [self.steps[i] for i in sorted(kept)], [self.values[i] for i in sorted(kept)])


@dataclass
class LoggedRun:
    name: str
    rate: Series
    loss: Series
    validation_loss: Series
    resumes: list[int]
    edits: list[tuple[int, str]]
    planned: Series = field(default_factory=lambda: Series(None))  # the rest of the run
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, name: str, path: str) -> "LoggedRun":
        folder = _folder_at(path)
        config = folder.read_config() if folder.holds_a_run else {}
        series = [Series(each) for each in _pick_columns(folder.columns(), config)]
        with in_file(folder.metrics):
            not_finite = _fill(series, folder)
            if not any(each.steps for each in series):
                raise ConfigError("has no rows with a learning rate or a loss yet")
        joints = [until for _, until in folder.metrics_files() if until]
        edits = [(each.step, each.summary) for each in folder.accepted_requests()]
        rate, loss, validation_loss = (each.thinned() for each in series)
        run = cls(name, rate, loss, validation_loss, sorted({*folder.resumed_at(), *joints}), edits)
        run.notes += [f"{column} is not finite at step {step:,}" for column, step in not_finite.items()]
        try:
            run._add_the_plan(folder)
        except ConfigError as error:
            run.notes.append(f"the rest of its plan is not known: {error}")
        return run

    @property
    def last_step(self) -> int:
        return max(each.steps[-1] for each in (self.rate, self.loss, self.validation_loss) if each.steps)

    def _add_the_plan(self, folder: RunFolder) -> None:
        found = [*folder.path.glob("*.ckpt"), *folder.path.glob("checkpoints/*.ckpt")]
        others = sorted(found, key=lambda path: path.stat().st_mtime)
        own = folder.checkpoint_to_resume() if folder.holds_a_run else folder.newest_checkpoint()
        checkpoint = own or (others[-1] if others else None)
        if checkpoint is None:
            raise ConfigError("it has no checkpoint, either beside metrics.csv or in checkpoints/")
        saved = SavedRun.read(str(checkpoint)).with_requests(folder.accepted_requests())
        self.edits = [(edit.step, str(edit)) for edit in saved.plan.edits]
        if saved.plan.limit:
            drawing = saved.drawing(UPDATES)
            steps = [step for step in drawing.samples(drawing.end) if step > self.last_step]
            self.planned = Series(None, steps, list(map(drawing.at, steps)))


def _folder_at(path: str) -> RunFolder:
    """`lightning_logs` stands for its one version, if it has just one."""
    folder = RunFolder(path)
    if not folder.path.is_dir():
        raise ConfigError(f"there is no folder {shown(path)}; an override is written key=value")
    if folder.metrics.exists():
        return folder
    within = sorted(
        each.parent for pattern in ("*/metrics.csv", "*/*/metrics.csv") for each in folder.path.glob(pattern)
    )
    if len(within) == 1:
        return RunFolder(within[0])
    fix = (
        f"; name the runs within it, such as {shown(str(Path(path, within[-1].relative_to(folder.path))))}"
        if within
        else ""
    )
    raise ConfigError(f"{shown(path)} has no metrics.csv{fix}")


def _pick_columns(columns: Sequence[str], config: dict[str, object]) -> list[str | None]:
    """Find the columns of the rate, the training loss and the validation loss. `lr-Adam` is `LearningRateMonitor`'s."""
    callback = config.get("callback")
    own = [callback.get("log_name")] if isinstance(callback, dict) else []
    monitored = [name for name in columns if name.startswith("lr-") and not name.endswith(("momentum", "weight_decay"))]
    rate = next((name for name in [*own, "lr", "learning_rate", *monitored] if name in columns), None)
    losses = sorted((name for name in columns if "loss" in name.lower()), key=lambda name: ("epoch" in name, len(name)))
    of_validation = [name for name in losses if name.lower().startswith(("val", "eval"))]
    of_training = [name for name in losses if name not in of_validation and not name.lower().startswith("test")]
    return [rate, next(iter(of_training), None), next(iter(of_validation), None)]


def _fill(series: Sequence[Series], folder: RunFolder) -> dict[str, int]:
    """Return the first step at which each column is not finite, if it ever is. Such a value cannot be drawn."""
    by_name, not_finite = {each.name: each for each in series if each.name}, dict[str, int]()
    for step, row in folder.rows(list(by_name)):
        for name, cell in row.items():
            try:
                value = float(cell)
            except ValueError:
                raise ConfigError(f"{shown(name)} is {shown(cell)} at step {step}, which is not a number") from None
            if math.isfinite(value):
                by_name[name].steps.append(step)
                by_name[name].values.append(value)
            else:
                not_finite.setdefault(name, step)
    return not_finite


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
