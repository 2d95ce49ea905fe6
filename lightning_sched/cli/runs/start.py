"""`Start`: how a job takes up its folder. Nothing there changes before its first update, so a mistake is harmless."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from lightning_sched.cli.runs import slurm
from lightning_sched.cli.runs.folder import RunFolder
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
            self._write_config(self.config)

    def commit(self, step: int) -> None:
        """`step` is that of the first row that the job logs."""
        folder, moved = self.folder, {}
        began_from = Path(self.config["ckpt_path"] or "").resolve()
        if self.kind is StartKind.RESUME:
            folder.go_on_from(step)
        elif self.kind is StartKind.ROLLBACK:
            moved = folder.roll_back(step, began_from)
        elif any(path.exists() for path in self._earlier_files() if path != folder.config):
            moved = folder.keep(*self._earlier_files())
        if moved:
            print(printable(f"The folder's earlier files are kept as {', '.join(new.name for new in moved.values())}."))
        self._write_config(self.config | {"ckpt_path": str(moved[began_from])} if began_from in moved else self.config)

    def _earlier_files(self) -> list[Path]:
        return [self.folder.config, self.folder.metrics, self.folder.resumes, *self.folder.checkpoints()]

    def _write_config(self, config: dict[str, Any]) -> None:
        self.folder.write_config(config)
        if self.slurm_key:
            slurm.remember(self.slurm_key, self.folder, is_a_new_run=self.kind is StartKind.NEW)
