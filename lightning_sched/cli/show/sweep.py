"""`show SWEEP_DIR`: ranks the runs below a folder. It reads only the ends of their logs, and no checkpoint."""

import csv
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lightning_sched.cli.job import import_modules
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.cli.runs.metrics import as_cell
from lightning_sched.cli.show.logs import LoggedRun, has_diverged, read_ends
from lightning_sched.cli.show.output import PICTURES, as_scatter, check_output, write_picture, writing
from lightning_sched.cli.show.runs import add_legend, as_number, color_of, draw_losses, show_runs
from lightning_sched.config.errors import ConfigError, as_table, printable, shown
from lightning_sched.config.readers import leaves
from lightning_sched.schedules.figure import new_figure, tidy

_COPIES = ("data.seed", "model.context", "data.context")  # the config fills them in from another key
_MOST_CURVES = 10
_WIDEST_CELL = 40
_LONGEST_LABEL, _LETTERS_PER_INCH = 200, 12


def show_folders(paths: Sequence[str], output: str | None, table: str | None, imports: Sequence[str]) -> None:
    """Draw the runs that are named, or rank those below the folders."""
    check_output(output, PICTURES)
    check_output(table, (".csv",), "csv")
    below = [_runs_below(path) for path in paths]
    found: dict[Path, Path] = {}  # each run once, as it was first named
    for run in chain(*below):
        found.setdefault(run.resolve(), run)
    if table or any(len(runs) > 1 for runs in below):
        _show_sweep(sorted(found.values(), key=_in_natural_order), output, table)
    else:
        import_modules(imports)
        show_runs(list(found.values()), output)


def rank_at_the_end(folders: Sequence[str]) -> None:
    """A sweep has several folders if their name depends on a setting."""
    with suppress(ConfigError):  # no job has left a run
        if runs := {run for folder in set(folders) for run in _runs_below(folder, may_be_empty=True)}:
            print()
            _show_sweep(sorted(runs, key=_in_natural_order), None, None)


def _runs_below(path: str, may_be_empty: bool = False) -> list[Path]:
    """A run's folder stands for itself, whatever lies within it."""
    if not (root := Path(path).expanduser()).is_dir():
        raise ConfigError(f"there is no folder {shown(path)}; an override is written key=value")
    found, seen = [], set()
    for folder, children, names in os.walk(root, followlinks=True):
        seen.add(Path(folder).resolve())
        if "metrics.csv" in names or "config.yaml" in names:
            found.append(Path(folder))
        unseen = [each for each in children if each[0] != "." and Path(folder, each).resolve() not in seen]
        children[:] = [] if found == [root] else unseen
    if not (found or may_be_empty):
        raise ConfigError(f"{shown(path)} has no metrics.csv, and no run below it")
    return found


def _in_natural_order(path: Path) -> list[str]:
    return [part.zfill(9) if part.isdecimal() else part for part in path.parts]


@dataclass(frozen=True)
class _Result:
    path: Path
    settings: Mapping[str, Any]
    last_step: int
    loss: float | None  # the last one of training
    validation_loss: float | None
    is_diverged: bool

    @classmethod
    def read(cls, path: Path) -> "_Result":
        folder = RunFolder(path)
        config = folder.read_config() if folder.holds_a_run else {}
        step, loss, validation = read_ends(folder)
        if step is None:
            raise ConfigError("its metrics.csv has no rows")
        # A resume saves `warmup: 5` as `warmup: {num_iters: 5}`.
        settings = {re.sub(r"^(warmup|cooldown)\.num_iters$", r"\1", key): value for key, value in leaves(config)}
        return cls(path, settings, step, loss.last, validation.last, has_diverged(folder, loss, validation))


def _show_sweep(paths: Sequence[Path], output: str | None, table: str | None) -> None:
    results, damaged = [], []
    for path in paths:
        try:
            results.append(_Result.read(path))
        except (ConfigError, OSError) as error:
            damaged.append(printable(f"{path} is left out: {error}"))
    if not results:
        raise ConfigError(f"none of the runs can be read; {damaged[0]}")
    is_validated = any(each.validation_loss is not None for each in results)
    measure = "validation loss" if is_validated else "training loss"
    losses = {each.path: each.validation_loss if is_validated else each.loss for each in results}
    results.sort(key=lambda each: (each.is_diverged, _or_last(losses[each.path])))
    sound = [each for each in results if not each.is_diverged and _or_last(losses[each.path]) < math.inf]
    keys = _differing(results)
    cells = [[each.settings.get(key) for key in keys] for each in results]
    against = keys[0] if len(keys) == 1 and all(type(cell) in (int, float) for (cell,) in cells) and sound else None
    points = [(each.settings[against], _or_last(losses[each.path])) for each in sound] if against else []
    failed = [each.settings[against] for each in results if each.is_diverged] if against else []
    if against:
        print(printable(f"The {measure} against {against}{' (x has diverged)' * bool(failed)}:"))
        print(as_scatter(points, failed, _spans_a_decade(points, failed)))

    rows: list[list[Any]] = [["run", *keys, "last step", measure, "status"]]
    for each, own in zip(results, cells):
        rows.append([str(each.path), *own, each.last_step, losses[each.path], "diverged" if each.is_diverged else ""])
    print(as_table([[printable(str(row[0])), *map(_for_the_terminal, row[1:])] for row in rows]))
    if sound:
        best = sound[0]
        print(printable(f"The best is {_described(best, keys)}, with the {measure} {as_number(losses[best.path])}."))
    print(*damaged, sep="\n", end="\n" if damaged else "")
    if table:
        with (
            writing(table, "csv") as scratch,
            scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
        ):
            csv.writer(file).writerows(["" if cell is None else as_cell(cell) for cell in row] for row in rows)
    if output:
        write_picture(output, _figure(results, keys, measure, points, failed))


def _or_last(loss: float | None) -> float:
    return loss if loss is not None and math.isfinite(loss) else math.inf


def _differing(results: Sequence[_Result]) -> list[str]:
    """The keys in which the runs differ, without those that only follow from another, as a schedule's peak from lr."""
    every = dict.fromkeys(key for each in results for key in each.settings)
    kept: list[str] = []
    for key in sorted(every, key=lambda key: (key.count("."), not key.endswith("type"))):
        having = [each.settings for each in results if key in each.settings]
        differs = len({repr(each[key]) for each in having}) > 1
        sources = [other for other in kept if (other, key.partition(".")[0]) == ("lr", "schedule") or key in _COPIES]
        if differs and not any(all(each[key] == each.get(other) for each in having) for other in sources):
            kept.append(key)
    partial = [key for key in every if any(key not in each.settings for each in results if each.settings)]
    explained = {key.partition(".")[0] for key in kept if key.endswith(("type", "_target_"))}
    return kept + [key for key in partial if key not in kept and key.partition(".")[0] not in explained]


def _for_the_terminal(cell: Any) -> str:
    text = as_number(cell) if isinstance(cell, float | None) else printable(str(cell))
    return text if len(text) <= _WIDEST_CELL else f"...{text[3 - _WIDEST_CELL :]}"


def _described(result: _Result, keys: Sequence[str]) -> str:
    """With many keys, a few of them could give a wrong idea of the run."""
    own = " ".join(f"{key}={_for_the_terminal(result.settings[key])}" for key in keys if key in result.settings)
    return f"{result.path} ({own})" if own and len(keys) <= 3 else str(result.path)


def _spans_a_decade(points: Sequence[tuple[float, float]], failed: Sequence[float]) -> bool:
    values = [*(value for value, _ in points), *failed]
    return 0 < 10 * min(values) <= max(values)


def _figure(
    results: Sequence[_Result],
    keys: Sequence[str],
    measure: str,
    points: list[tuple[float, float]],
    failed: list[float],
) -> Any:
    runs = list(islice(_curves(results, keys), _MOST_CURVES))
    legend = [(run.name + " diverged" * run.is_diverged, {"color": color_of(i)}) for i, run in enumerate(runs)]
    if any(run.validation_loss.steps for run in runs):
        legend.append(("validation loss", {"color": "gray", "linestyle": "", "marker": "o"}))
    longest = min(max((len(label) for label, _ in legend), default=0), _LONGEST_LABEL)
    figure = new_figure((9.5 if points else 6.5) + longest / _LETTERS_PER_INCH, 4)
    *against, curves = panels = figure.subplots(1, 1 + bool(points), squeeze=False)[0]
    for axes in against:
        axes.plot(*zip(*sorted(points)), "o-", color="gray")
        axes.plot(*points[0], "*", color=color_of(0), markersize=14)
        if failed:
            axes.plot(failed, [1] * len(failed), "x", color="C3", transform=axes.get_xaxis_transform(), clip_on=False)
            axes.set_title("x has diverged", loc="right", color="C3", fontsize="medium")
        axes.set(ylabel=measure, xscale="log" if _spans_a_decade(points, failed) else "linear")
        axes.set_xlabel(printable(keys[0]), parse_math=False)
    draw_losses(curves, runs)
    curves.set(xlabel="update")
    add_legend(curves, legend)
    for axes in panels:
        tidy(axes)
    return figure


def _curves(results: Sequence[_Result], keys: Sequence[str]) -> Iterator[LoggedRun]:
    for each in results:
        try:
            yield LoggedRun.read(printable(_described(each, keys)), each.path, with_the_plan=False)
        except ConfigError as error:  # in the middle of its log
            print(printable(f"{each.path} is not drawn: {error}"))
