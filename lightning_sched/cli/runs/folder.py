"""`RunFolder`: the files of a run. Whatever is replaced in it is kept under a number."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from lightning_sched import integrations
from lightning_sched.cli.runs.checkpoints import read_checkpoint
from lightning_sched.cli.runs.metrics import Row, read_columns, read_rows, write_rows
from lightning_sched.config import files
from lightning_sched.config.errors import ConfigError, in_file, printable, shown
from lightning_sched.config.readers import MAX_BYTES, check_bytes, check_tree, read_mapping
from lightning_sched.plan.requests import Accepted, RequestFolder

Moves = list[tuple[Path, Path]]

NEWER_KEYS: dict[str, Any] = {"budget": None, "keep_checkpoints": 2}  # which the config of an older format lacks
_STAGED = ".partial"  # the suffix of a new file, which may replace another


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
        self.next_checkpoint = self.path / "last.next.ckpt"  # only while another process keeps `last.ckpt` open
        self.before_cooldown = self.path / "before_cooldown.ckpt"
        self.resumes = self.path / "resumes.txt"  # the step of each, one on a line
        self.diverged = self.path / "diverged.txt"  # why the run has stopped
        self._origin = self.path / ".origin"  # the fingerprint of the checkpoint that the run began from
        self._journal = self.path / ".moves"  # of a change that has been decided, until it is done

    @property
    def holds_a_run(self) -> bool:
        return self.config.is_file()

    def read_config(self) -> dict[str, Any]:
        if not self.holds_a_run:
            raise ConfigError(f"{shown(str(self.path))} has no config.yaml, so it is not a folder that train has made")
        with in_file(self.config):
            try:  # `files.read_file` and libyaml refuse the escapes of a path that the locale could not decode
                with self.config.open("rb") as file:
                    check_bytes(data := file.read(MAX_BYTES + 1))
                loader = yaml.SafeLoader if b"\\uDC" in data else files.FAST_LOADER
                files.check_events(yaml.parse(data, loader))
                config = yaml.load(data, loader)
            except (yaml.YAMLError, RecursionError) as error:
                raise ConfigError(printable(f"is not valid YAML: {' '.join(str(error).split())[:200]}")) from None
            check_tree(config)
            return read_mapping(config)

    def with_config(self, config: dict[str, Any], began_from: str | None) -> Moves:
        """`began_from` is where the config's `ckpt_path` is now, unless the run goes on from it as before."""
        text = files.encode(config, "yaml").encode()
        moves = self.keeping(self.config) if self.config.exists() and self.config.read_bytes() != text else []
        moves.append(self._staged(self.config, text))
        return moves + ([self._staged(self._origin, _fingerprint(began_from))] if began_from else [])

    def newest_checkpoint(self) -> Path | None:
        own = [path for path in (self.checkpoint, self.previous_checkpoint) if path.exists()]
        others = [path for path in (self.next_checkpoint, *self.requeue_checkpoints()) if path.exists()]
        return max([*others, *own[:1]], key=lambda path: path.stat().st_mtime, default=None)

    def starting_checkpoint(self) -> str | None:
        """The checkpoint that the run began from. One within the folder is also found after the folder has moved."""
        start = self.read_config().get("ckpt_path")
        if not isinstance(start, str):
            return None
        moved = self.path / Path(start).name
        was_kept_here = len(moved.suffixes) > 1 or moved == self.before_cooldown
        return str(moved) if was_kept_here and moved.exists() and not Path(start).exists() else start

    def refuse_a_wrong_start(self) -> None:
        """Without a newest checkpoint, a run goes on from its start. That must be the same, and all that it has."""
        if self.newest_checkpoint():
            return
        start = self.starting_checkpoint()
        latest = max([*self.checkpoints_by_step(), *self.checkpoints_by_step("saved")], key=_step_of, default=None)
        is_its_own = start and Path(start).parent == self.path and Path(start).exists()
        # A rollback leaves those from before its start.
        if latest and not (is_its_own and _step_of(latest) <= read_checkpoint(str(start)).get("global_step", 0)):
            fix = f"name the checkpoint to go on from, as in ckpt_path={latest}"
            raise ConfigError(printable(f"the run's {self.checkpoint.name} is missing; {fix}"))
        if start and self._origin.exists() and self._origin.read_bytes() != _fingerprint(start) != b"":
            raise ConfigError(
                printable(f"the run has no checkpoint of its own yet, and {start} has changed since it began from ")
                + "that. Name the checkpoint to go on from with ckpt_path="
            )

    def checkpoint_to_resume(self) -> str | None:
        newest = self.newest_checkpoint()
        return str(newest) if newest else self.starting_checkpoint()

    def checkpoints(self, start: Path | None = None, step: int = 0) -> list[Path]:
        """Those of the run's present branch. If a job goes on from one of them, only those that it would replace."""
        newest = [self.checkpoint, self.previous_checkpoint, self.next_checkpoint, *self.requeue_checkpoints()]
        by_step = [*self.checkpoints_by_step(), *self.checkpoints_by_step("saved")]
        goes_on = start in (*newest, *by_step)
        return newest + [path for path in by_step if not goes_on or _step_of(path) > step]

    def checkpoint_at(self, step: int, kind: str = "step") -> Path:
        """The periodic ones before `last.ckpt` are of the kind `step`, and those that were asked for are `saved`."""
        return self.path / f"{kind}_{step}.ckpt"

    def checkpoints_by_step(self, kind: str = "step") -> list[Path]:
        """Oldest first."""
        steps = (path.stem.partition("_")[2] for path in self.path.glob(f"{kind}_*.ckpt"))
        return [self.checkpoint_at(step, kind) for step in sorted(map(int, filter(str.isdecimal, steps)))]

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

    def first_step(self) -> int | None:
        return next((_first_step(path) for path, _ in self.metrics_files()), None)

    def trunk(self) -> "RunFolder | None":
        """The run that this one has branched from, with the metrics that belong to the checkpoint."""
        start = Path((self.holds_a_run and self.starting_checkpoint()) or self.checkpoint)
        trunk = RunFolder(start.parent)
        trunk.metrics = trunk._metrics_of(start)
        return trunk if trunk.path != self.path and trunk.holds_a_run and trunk.metrics.exists() else None

    def _metrics_of(self, checkpoint: Path) -> Path:
        """A checkpoint that was kept under a number shares it with its metrics."""
        kept = self.path / f"metrics{Path(checkpoint.stem).suffix}.csv"
        is_of_a_branch = checkpoint.parent == self.path and checkpoint.name.startswith(("last.", "step_", "saved_"))
        return kept if is_of_a_branch and kept.exists() else self.metrics

    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for path, _ in self.metrics_files() for name in read_columns(path)))

    def go_on_from(self, step: int) -> None:
        """Leave the metrics before `step` in `metrics.csv`, and keep the later ones in a file of their own."""
        self.change([self._with_resume(step)])
        if self.metrics.exists():
            columns, replaced = self.columns(), self.path / "metrics.replaced.csv"
            if later := [each for each in read_rows(self.metrics) if each[0] >= step]:
                write_rows(_numbered(replaced, free_number(replaced)), columns, later)
            write_rows(self.metrics, columns, (each for each in self.rows() if each[0] < step))

    def rolled_back(self, step: int, checkpoint: Path) -> Moves:
        """Keep the branch that is left under one number, and take up that of `checkpoint`."""
        own = self._metrics_of(checkpoint)
        columns, rows = (self.columns(), self.rows()) if own == self.metrics else (read_columns(own), read_rows(own))
        write_rows(staged := self.metrics.with_suffix(_STAGED), columns, (each for each in rows if each[0] < step))
        return [
            self._with_resume(step),
            *self.keeping(self.metrics, *self.checkpoints(checkpoint, step)),
            (staged, self.metrics),
        ]

    def keeping(self, *paths: Path) -> Moves:
        """The moves that give those of these files that exist one new number."""
        number = free_number(*paths)
        return [(path, _numbered(path, number)) for path in paths if path.exists()]

    def change(self, moves: Moves) -> None:
        """Make all of these moves or, after a kill, none. Writing them down decides, and a resume can finish them."""
        with files.replacing(self._journal) as scratch:
            scratch.write_text(json.dumps([[source.name, target.name] for source, target in moves]))
        try:
            self.finish_change()
        except PermissionError:
            self._journal.unlink()
            raise

    def finish_change(self) -> None:
        for names in json.loads(self._journal.read_bytes()) if self._journal.exists() else ():
            source, target = (self.path / Path(name).name for name in names)
            if source.exists() and (source.suffix == _STAGED or not target.exists()):  # or else it has been made
                source.replace(target)
        self._journal.unlink(missing_ok=True)

    def finish_a_killed_change(self) -> None:
        if self._journal.exists():
            with RequestFolder(self.path).locked():
                self.finish_change()

    def _with_resume(self, step: int) -> tuple[Path, Path]:
        marks = {step, *self.resumed_at(), *(until for _, until in self.metrics_files() if until)}
        return self._staged(self.resumes, "".join(f"{mark}\n" for mark in sorted(marks) if mark <= step).encode())

    def _staged(self, path: Path, content: bytes) -> tuple[Path, Path]:
        with files.replacing(staged := path.with_suffix(_STAGED)) as scratch:
            scratch.write_bytes(content)
        return staged, path

    def _began_from_its_own_checkpoint(self) -> bool:
        """Whether `ckpt_path` lay in this folder. Format 1 saved that path as typed, relative to an unknown folder."""
        start = self.holds_a_run and self.starting_checkpoint()
        if not start:
            return False
        parts = Path(start).parent.parts
        return self.path.parts[-len(parts) :] == parts if parts else False


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.partition("_")[2])


def _first_step(path: Path) -> int | None:
    """That of the first update. From an epoch's end, a run begins with the validation of the update before."""
    updates = (step for step, row in read_rows(path) if not all(name.startswith(("epoch", "val")) for name in row))
    return next(updates, None)


def _fingerprint(checkpoint: str) -> bytes:
    """A checkpoint's file ends with the checksums of its parts. One that is not here has no fingerprint."""
    path = integrations.main_file_of(Path(checkpoint)) if Path(checkpoint).is_dir() else Path(checkpoint)
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2**20, 0))
        return hashlib.sha256(file.read()).hexdigest().encode()
