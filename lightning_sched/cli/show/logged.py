"""`LoggedRun`: the rates that a run really used and its loss, from its folder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.cli.show.saved import SavedRun
from lightning_sched.config.errors import ConfigError, in_file, shown
from lightning_sched.schedules.clocks import UPDATES

_MOST_POINTS = 2000  # of a curve. More cannot be told apart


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
