"""`Start`: how a job takes up its folder. Nothing there changes before its first update, so a mistake is harmless."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from lightning_sched.cli.runs import slurm
from lightning_sched.cli.runs.folder import Moves, RunFolder
from lightning_sched.config.errors import printable


class StartKind(Enum):
    NEW = auto()  # a run of its own, perhaps in the folder of an earlier one
    RESUME = auto()  # from the folder's newest checkpoint
    ROLLBACK = auto()  # in the same run, from a checkpoint that the user has named


@dataclass(frozen=True)
class Start:
    folder: RunFolder
    kind: StartKind
    config: dict[str, Any]  # what `config.yaml` is to hold
    slurm_key: str | None = None

    def claim_if_empty(self) -> None:
        """A job that is killed while it starts can then be resumed too."""
        if self.kind is StartKind.NEW and not any(path.exists() for path in self._earlier_files()):
            self._change([], self.config)

    def commit(self, step: int) -> None:
        """`step` is that of the first row that the job logs."""
        folder, moves = self.folder, []
        began_from = Path(self.config["ckpt_path"] or "").resolve()
        folder.diverged.unlink(missing_ok=True)
        if self.kind is StartKind.RESUME:
            folder.go_on_from(step)
        elif self.kind is StartKind.ROLLBACK:
            moves = folder.rolled_back(step, began_from)
        elif any(path.exists() for path in self._earlier_files() if path != folder.config):
            stale = [folder.before_cooldown] if began_from.parent != folder.path else []
            moves = folder.keeping(*self._earlier_files(began_from, step), *stale)
        kept = {old: new for old, new in moves if old in self._earlier_files()}
        self._change(moves, self.config | {"ckpt_path": str(kept[began_from])} if began_from in kept else self.config)
        if kept:
            print(printable(f"The folder's earlier files are kept as {', '.join(new.name for new in kept.values())}."))

    def _earlier_files(self, start: Path | None = None, step: int = 0) -> list[Path]:
        return [self.folder.config, self.folder.metrics, self.folder.resumes, *self.folder.checkpoints(start, step)]

    def _change(self, moves: Moves, config: dict[str, Any]) -> None:
        own = self.folder.with_config(config, None if self.kind is StartKind.RESUME else self.config["ckpt_path"])
        self.folder.change([*moves, *(move for move in own if move[0] not in dict(moves))])
        if self.slurm_key:
            slurm.remember(self.slurm_key, self.folder, is_a_new_run=self.kind is StartKind.NEW)
