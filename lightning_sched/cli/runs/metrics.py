"""`metrics.csv`: Lightning's columns, with one row for each update."""

import csv
import io
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_sched.config import files
from lightning_sched.config.errors import ConfigError, in_file, shown

Row = dict[str, str]

_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def read_columns(path: Path) -> list[str]:
    with in_file(path), _open(path) as file:
        columns = next(csv.reader(file), [])
        if columns and "step" not in columns:
            raise ConfigError("has no column step, so it is not a log of Lightning's")
    return columns


def read_rows(path: Path, only: Sequence[str] | None = None, end: int | None = None) -> Iterator[tuple[int, Row]]:
    """Each step with its cells that are not empty. Neighbouring rows of one step are joined.

    With `end`, only so many of the file's last bytes are read.
    """
    columns = read_columns(path)
    wanted = [(name, index) for index, name in enumerate(columns) if name != "step" and (only is None or name in only)]
    with in_file(path), _open(path) as file:
        file.seek(start := max(path.stat().st_size - end, 0) if end else 0)
        next(file if start else csv.reader(file), None)  # a part of a row, or the header
        reader = csv.reader(_whole_lines(file))
        step, at = None, columns.index("step") if columns else 0
        row: Row = {}
        try:
            for cells in filter(None, reader):
                if (number := int(cells[at])) != step:
                    if step is not None:
                        yield step, row
                    step, row = number, {}
                row.update({name: cells[index] for name, index in wanted if cells[index]})
        except (csv.Error, IndexError, ValueError):
            place = "a line near its end" if start else f"line {reader.line_num + 1}"
            raise ConfigError(f"{place} is not a row with a step and {len(columns)} cells") from None
        if step is not None:
            yield step, row


def write_rows(path: Path, columns: Iterable[str], rows: Iterable[tuple[int, Row]]) -> None:
    with files.replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, sorted({"step", *columns}))
        writer.writeheader()
        writer.writerows({**row, "step": step} for step, row in rows)


def _whole_lines(file: Iterable[str]) -> Iterator[str]:
    """A crash may leave a last line that is cut short, even within a number, or zeros in its place."""
    for line in file:
        if line.endswith(("\n", "\r")):
            yield line.replace("\0", "")


def _open(path: Path) -> io.TextIOWrapper:
    try:
        return path.open(encoding="utf-8-sig", errors="replace", newline="")
    except OSError as error:
        raise ConfigError(f"{shown(path.name)} cannot be read: {error.strerror}") from None


class MetricsFile:
    """Replaces `CSVLogger`'s writer, which keeps rows in memory and deletes an earlier file.

    Each value is on disk once it is logged. The file is left alone until `open`.
    """

    metrics = ()  # `CSVLogger` takes their number for a step that is not given

    def __init__(self, path: Path) -> None:
        self._path = path
        self._early: list[tuple[Mapping[str, Any], int]] | None = []
        self._hparams: dict[str, Any] = {}
        self._columns: list[str] = []
        self._step: int | None = None  # of the last row, which may still get more cells
        self._row: Row = {}
        self._row_offset = 0

    def open(self) -> None:
        """Go on after the rows that `write_rows` has left in the file."""
        early, self._early = self._early or [], None
        self._columns = read_columns(self._path) if self._path.exists() else []
        if self._columns and (last := deque(read_rows(self._path), maxlen=1)):  # a repeated validation adds to it
            self._step, self._row = last[0]
            self._row_offset = self._path.stat().st_size - len(self._last_line())
        self.log_hparams({})
        for metrics, step in early:
            self.log_metrics(metrics, step)

    def log_metrics(self, metrics: Mapping[str, Any], step: int) -> None:
        if self._early is not None:
            self._early.append((metrics, step))
            return
        cells = {_as_text(name): as_cell(value) for name, value in metrics.items() if name != "step"}
        if not cells.keys() <= set(self._columns) or not self._columns:
            self._add_columns(cells)
        if step != self._step:
            self._step, self._row, self._row_offset = step, {}, self._path.stat().st_size
        self._row.update(cells)
        self._write_last_row()

    def log_hparams(self, hparams: Mapping[str, Any]) -> None:
        from lightning.pytorch.core.saving import save_hparams_to_yaml

        self._hparams.update(hparams)
        if self._early is None:  # a resume that is refused must leave the earlier ones
            save_hparams_to_yaml(self._path.with_name("hparams.yaml"), self._hparams)

    def save(self) -> None:
        """Do nothing, since every value is on disk already."""

    def _add_columns(self, names: Iterable[str]) -> None:
        self._columns = sorted({"step", *self._columns, *names})
        write_rows(self._path, self._columns, read_rows(self._path) if self._path.exists() else [])
        if self._step is not None:
            self._row_offset = self._path.stat().st_size - len(self._last_line())

    def _last_line(self) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns).writerow({**self._row, "step": self._step})
        return text.getvalue().encode()

    def _write_last_row(self) -> None:
        with self._path.open("r+b") as file:
            file.seek(self._row_offset, os.SEEK_SET)
            file.write(self._last_line())
            file.truncate()


def as_cell(value: Any) -> str:
    return _as_text(value) if isinstance(value, str) else str(value.item() if hasattr(value, "item") else value)


def _as_text(text: str) -> str:
    """Escape text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.startswith(_STARTS_A_FORMULA) else text
