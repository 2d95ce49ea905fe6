"""`RunFolder`: the files of a run. Whatever is replaced in it is kept under a number."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from lightning_sched.cli.runs.metrics import Row, read_columns, read_rows, write_rows
from lightning_sched.config import files
from lightning_sched.config.errors import ConfigError, in_file, printable, shown
from lightning_sched.config.readers import check_tree, read_mapping
from lightning_sched.plan.requests import Accepted, RequestFolder


def _numbered(path: Path, number: int) -> Path:
    """`last.ckpt` becomes `last.1.ckpt`."""
    return path.with_stem(f"{path.stem}.{number}")


def free_number(*paths: Path) -> int:
    """One more than the highest number that a kept copy of any of these files has."""
    kept = [each.suffixes[-2][1:] for path in paths for each in path.parent.glob(f"{path.stem}.*{path.suffix}")]
    return max((int(number) for number in kept if number.isdecimal()), default=0) + 1


class RunFolder:
    def __init__(self, path: files.FilePath) -> None:
        self.path = Path(path).expanduser().resolve()
        self.config = self.path / "config.yaml"  # `Job.resolved`
        self.metrics = self.path / "metrics.csv"
        self.checkpoint = self.path / "last.ckpt"
        self.previous_checkpoint = self.path / "last.previous.ckpt"  # only while a sharded one is being replaced
        self.before_cooldown = self.path / "before_cooldown.ckpt"
        self.resumes = self.path / "resumes.txt"  # the step of each, one on a line

    @property
    def holds_a_run(self) -> bool:
        return self.config.is_file()

    def read_config(self) -> dict[str, Any]:
        if not self.holds_a_run:
            raise ConfigError(f"{shown(str(self.path))} has no config.yaml, so it is not a folder that train has made")
        with in_file(self.config):
            try:  # not `files.read_file`, which refuses the escapes of a path that the locale could not decode
                config = yaml.safe_load(self.config.read_bytes())
            except (yaml.YAMLError, RecursionError) as error:
                raise ConfigError(printable(f"is not valid YAML: {' '.join(str(error).split())[:200]}")) from None
            check_tree(config)
            return read_mapping(config)

    def write_config(self, config: dict[str, Any]) -> None:
        text = files.encode(config, "yaml").encode()
        with files.replacing(self.config) as scratch:
            scratch.write_bytes(text)
            if self.config.exists() and (old := self.config.read_bytes()) != text:
                _numbered(self.config, free_number(self.config)).write_bytes(old)

    def newest_checkpoint(self) -> Path | None:
        own = [path for path in (self.checkpoint, self.previous_checkpoint) if path.exists()]
        return max([*own[:1], *self.requeue_checkpoints()], key=lambda path: path.stat().st_mtime, default=None)

    def starting_checkpoint(self) -> str | None:
        """The checkpoint that the run began from. One within the folder is also found after the folder has moved."""
        start = self.read_config().get("ckpt_path")
        if not isinstance(start, str):
            return None
        moved = self.path / Path(start).name
        was_kept_here = len(moved.suffixes) > 1 or moved == self.before_cooldown
        return str(moved) if was_kept_here and moved.exists() and not Path(start).exists() else start

    def checkpoint_to_resume(self) -> str | None:
        newest = self.newest_checkpoint()
        return str(newest) if newest else self.starting_checkpoint()

    def checkpoints(self) -> list[Path]:
        """The checkpoints among which `resume` looks for the newest."""
        return [self.checkpoint, self.previous_checkpoint, *self.requeue_checkpoints()]

    def requests(self) -> RequestFolder:
        callback = self.read_config().get("callback") if self.holds_a_run else None
        control = callback.get("control") if isinstance(callback, dict) else None
        return RequestFolder(control if isinstance(control, str) else self.path)

    def requeue_checkpoints(self) -> list[Path]:
        """The checkpoints that Lightning has saved on Slurm's signal, in a folder of format 1."""
        return [path for path in self.path.glob("hpc_ckpt_*.ckpt") if len(path.suffixes) == 1]

    def accepted_requests(self) -> list[Accepted]:
        return self.requests().accepted()[0]

    def resumed_at(self) -> list[int]:
        lines = self.resumes.read_text(encoding="utf-8", errors="replace").split() if self.resumes.exists() else []
        return [int(line) for line in lines if line.isdecimal()]

    def metrics_files(self) -> list[tuple[Path, int | None]]:
        """The run's, oldest first, each with the step from which the next one replaces it.

        There are several if `train` was given a checkpoint of this folder, since it then starts a new file.
        """
        found: list[tuple[Path, int | None]] = [(self.metrics, None)] if self.metrics.exists() else []
        if not found or not self._began_from_its_own_checkpoint():
            return found
        kept = [path for path in self.path.glob("metrics.*.csv") if path.suffixes[0][1:].isdecimal()]
        for earlier in sorted(kept, key=lambda path: -int(path.suffixes[0][1:])):
            if not (first_step := _first_step(found[0][0])):
                break
            if (_first_step(earlier) or 0) < first_step:
                found.insert(0, (earlier, first_step))
        return found

    def rows(self, only: Sequence[str] | None = None) -> Iterator[tuple[int, Row]]:
        for path, until in self.metrics_files():
            yield from (each for each in read_rows(path, only) if until is None or each[0] < until)

    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for path, _ in self.metrics_files() for name in read_columns(path)))

    def go_on_from(self, step: int) -> None:
        """Leave the metrics before `step` in `metrics.csv`, and keep the later ones in a file of their own."""
        self.note_resume(step)
        if self.metrics.exists():
            columns, replaced = self.columns(), self.path / "metrics.replaced.csv"
            if later := [each for each in read_rows(self.metrics) if each[0] >= step]:
                write_rows(_numbered(replaced, free_number(replaced)), columns, later)
            write_rows(self.metrics, columns, (each for each in self.rows() if each[0] < step))

    def roll_back(self, step: int, checkpoint: Path) -> dict[Path, Path]:
        """Keep the branch that is left under one number, and take up that of `checkpoint`. Return the new names."""
        self.note_resume(step)
        own = checkpoint.with_name(checkpoint.name.replace("last.", "metrics.", 1)).with_suffix(".csv")
        if (
            checkpoint.parent == self.path
            and checkpoint.name.startswith("last.")
            and own != self.metrics
            and own.exists()
        ):
            columns, rows = read_columns(own), read_rows(own)  # it was kept together with that checkpoint
        else:
            columns, rows = self.columns(), self.rows()
        next_metrics = self.path / ".metrics.csv"
        write_rows(next_metrics, columns, (each for each in rows if each[0] < step))
        moved = self.keep(self.metrics, *self.checkpoints())
        next_metrics.replace(self.metrics)
        return moved

    def note_resume(self, step: int) -> None:
        marks = {*self.resumed_at(), *(until for _, until in self.metrics_files() if until)}
        with files.replacing(self.resumes) as scratch:
            lines = (f"{mark}\n" for mark in sorted({*marks, step}) if mark <= step)
            scratch.write_text("".join(lines), encoding="utf-8")

    def keep(self, *paths: Path) -> dict[Path, Path]:
        """Rename those of these files that exist, all with one number. Return their new names."""
        number = free_number(*paths)
        return {path: path.rename(_numbered(path, number)) for path in paths if path.exists()}

    def _began_from_its_own_checkpoint(self) -> bool:
        """Whether `ckpt_path` lay in this folder. Format 1 saved that path as typed, relative to an unknown folder."""
        start = self.holds_a_run and self.starting_checkpoint()
        if not start:
            return False
        parts = Path(start).parent.parts
        return self.path.parts[-len(parts) :] == parts if parts else False


def _first_step(path: Path) -> int | None:
    return next((step for step, _ in read_rows(path, ())), None)
