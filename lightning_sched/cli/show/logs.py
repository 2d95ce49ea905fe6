"""What a run has logged, read from its folder: its curves, its events, and the rest of its plan."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.cli.runs.metrics import Row, read_columns, read_rows
from lightning_sched.cli.show.timeline import SavedRun
from lightning_sched.config.errors import ConfigError, in_file, shown
from lightning_sched.schedules.durations import UPDATES

DIAGNOSTICS = ("grad_norm", "weight_rms", "update_ratio")
_MOST_POINTS = 2000  # of a curve. More cannot be told apart
_ENDS = (2**13, 2**20, None)  # the bytes of a log in which its last validation is looked for, in turn
_BLOW_UP = 2  # a loss that ends so many times higher than it began


@dataclass
class Series:
    name: str | None
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)  # only finite ones, which can be drawn
    last: float | None = None  # finite or not
    broke_at: int | None = None  # the first step at which it was not finite

    def add(self, step: int, row: Row) -> None:
        if self.name not in row:
            return
        try:
            self.last = float(cell := row[self.name])
        except ValueError:
            raise ConfigError(f"{shown(self.name)} is {shown(cell)} at step {step}, which is not a number") from None
        if math.isfinite(self.last):
            self.steps.append(step)
            self.values.append(self.last)
        elif self.broke_at is None:
            self.broke_at = step

    def thin(self) -> None:
        """Drop points, but keep the lowest and the highest of each stretch, so that no spike is lost."""
        size = math.ceil(2 * len(self.steps) / _MOST_POINTS)
        if size <= 2:
            return
        kept = {0, len(self.steps) - 1}
        for start in range(0, len(self.steps), size):
            stretch = self.values[start : start + size]
            kept.update(start + stretch.index(pick(stretch)) for pick in (min, max))
        self.steps, self.values = [self.steps[i] for i in sorted(kept)], [self.values[i] for i in sorted(kept)]


def main_series(columns: Sequence[str], config: dict[str, Any]) -> list[Series]:
    """Empty ones for the rate, the training loss and the validation loss. `lr-Adam` is `LearningRateMonitor`'s."""
    callback = config.get("callback")
    own = [callback.get("log_name")] if isinstance(callback, dict) else []
    monitored = [name for name in columns if name.startswith("lr-") and not name.endswith(("momentum", "weight_decay"))]
    rate = next((name for name in [*own, "lr", "learning_rate", *monitored] if name in columns), None)
    losses = sorted((name for name in columns if "loss" in name.lower()), key=lambda name: ("epoch" in name, len(name)))
    of_validation = [name for name in losses if name.lower().startswith(("val", "eval"))]
    of_training = [name for name in losses if name not in of_validation and not name.lower().startswith("test")]
    return [Series(rate), Series(next(iter(of_training), None)), Series(next(iter(of_validation), None))]


def read_ends(folder: RunFolder, validates: bool = True) -> tuple[int | None, Series, Series]:
    """The last step, and the training and the validation loss as far as the first and the last rows have them."""
    columns, step = read_columns(folder.metrics), None
    for size in _ENDS:
        _, loss, validation = main_series(columns, {})
        validation = validation if validates else Series(None)
        names = [each.name for each in (loss, validation) if each.name]
        with in_file(folder.metrics):
            first = islice(read_rows(folder.metrics, names), 1)
            for step, row in [*first, *read_rows(folder.metrics, names, size)]:
                loss.add(step, row)
                validation.add(step, row)
        if validation.last is not None or validation.name is None:
            break
    return step, loss, validation


def has_diverged(folder: RunFolder, loss: Series, validation_loss: Series) -> bool:
    """It was stopped for that, or its losses end far above the first one. One bad batch does not count."""
    lasts = [each.last for each in (loss, validation_loss) if each.last is not None]
    if folder.diverged.exists() or (lasts and not math.isfinite(lasts[-1])):
        return True
    first = loss.values[0] if loss.values else 0.0
    return first > 0 and all(each > _BLOW_UP * first for each in lasts)


@dataclass
class LoggedRun:
    name: str
    rate: Series
    loss: Series
    validation_loss: Series
    diagnostics: dict[str, Series]  # by their columns. The guard's `grad_norm` is one of them
    resumes: list[int] = field(default_factory=list)
    edits: list[tuple[int, str]] = field(default_factory=list)
    branches: list[tuple[int, str]] = field(default_factory=list)  # where it has left a trunk, and which
    skips: list[int] = field(default_factory=list)
    is_diverged: bool = False
    planned: Series = field(default_factory=lambda: Series(None))  # the rest of the run
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, name: str, path: str | Path, with_the_plan: bool = True) -> "LoggedRun":
        folder = RunFolder(path)
        if not folder.metrics.exists():
            raise ConfigError(f"{shown(str(path))} has no metrics.csv")
        columns = folder.columns()
        rate, loss, validation_loss = main_series(columns, folder.read_config() if folder.holds_a_run else {})
        diagnostics = {each: Series(each) for each in columns if each.partition("/")[0] in DIAGNOSTICS}
        run = cls(name, rate, loss, validation_loss, diagnostics)
        with in_file(folder.metrics):
            run._fill(folder)
        joints = [until for _, until in folder.metrics_files() if until]
        run.resumes = sorted({*folder.resumed_at(), *joints})
        run.edits = [(each.step, each.summary) for each in folder.accepted_requests()]
        try:
            if with_the_plan:
                run._add_the_plan(folder)
        except ConfigError as error:
            run.notes.append(f"the rest of its plan is not known: {error}")
        return run

    @property
    def last_step(self) -> int:
        return max(each.steps[-1] for each in (self.rate, self.loss, self.validation_loss) if each.steps)

    def _fill(self, folder: RunFolder) -> None:
        main, skipped = [self.rate, self.loss, self.validation_loss], Series("skipped")
        every = [*main, *self.diagnostics.values(), skipped]
        for step, row in self._rows(folder, [each.name for each in every if each.name]):
            for series in every:
                series.add(step, row)
        if not any(each.steps for each in main):
            raise ConfigError("has no rows with a learning rate or a loss yet")
        counts = zip(skipped.steps, skipped.values, [0.0, *skipped.values])
        self.skips = [step for step, count, before in counts if count > before]
        self.is_diverged = has_diverged(folder, self.loss, self.validation_loss)
        self.notes += ["it has diverged"] * self.is_diverged
        if self.skips:
            self.notes.append(f"the guard has skipped {skipped.last:,.0f} updates, the first at step {self.skips[0]:,}")
        broken = (each for each in main if each.broke_at not in (None, *self.skips))
        self.notes += [f"{each.name} is not finite at step {each.broke_at:,}" for each in broken]
        for series in every:
            series.thin()

    def _rows(self, folder: RunFolder, names: Sequence[str]) -> Iterator[tuple[int, Row]]:
        """A branch begins with the rows of its trunk."""
        parts = [(folder, math.inf)]
        while (trunk := parts[0][0].trunk()) and 0 < (fork := parts[0][0].first_step() or 0) < parts[0][1]:
            parts.insert(0, (trunk, fork))
            self.branches.insert(0, (fork, str(trunk.path)))
        for part, until in parts:
            yield from (each for each in part.rows(names) if each[0] < until)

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
