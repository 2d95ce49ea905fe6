"""The built-in data: any file, or Python's own help texts, as windows of bytes. Saved configs name this module."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

_VALIDATION_SHARE = 0.05
_MOST_VALIDATION_WINDOWS = 1024


class Batches:
    """Shuffled passes over the windows, one after another. A count of windows is the whole of its state."""

    def __init__(self, windows: Tensor, batch_size: int, seed: int) -> None:
        self.windows, self.batch_size, self.seed = windows, batch_size, seed
        self.rank, self.ranks = 0, 1
        self._served = 0
        self._order = (-1, torch.empty(0))

    def __len__(self) -> int:
        return max(len(self.windows) // (self.batch_size * self.ranks), 1)

    def __iter__(self) -> Iterator[Tensor]:
        for _ in range(len(self)):
            first = self._served + self.rank * self.batch_size
            self._served += self.batch_size * self.ranks
            yield self.windows[[self._window_at(first + i) for i in range(self.batch_size)]].long()

    def _window_at(self, position: int) -> int:
        lap, index = divmod(position, len(self.windows))
        if self._order[0] != lap:
            generator = torch.Generator().manual_seed(hash((self.seed, lap)))
            self._order = (lap, torch.randperm(len(self.windows), generator=generator))
        return int(self._order[1][index])

    def state_dict(self) -> dict[str, Any]:
        return {"served": self._served}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._served = state_dict["served"]


class TextData(LightningDataModule):
    """The end of the text is held out for validation."""

    def __init__(self, path: str | None, batch_size: int, context: int, seed: int) -> None:
        super().__init__()
        # Many topics are the same text under another name, which would leak into the validation split.
        text = Path(path).expanduser().read_bytes() if path else "\n".join(dict.fromkeys(topics.values())).encode()
        windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, context + 1, context + 1)
        held_out = min(max(int(len(windows) * _VALIDATION_SHARE), 1), _MOST_VALIDATION_WINDOWS)
        self._batches = Batches(windows[:-held_out], batch_size, seed)
        self._validation: Any = windows[-held_out:].long()

    def train_dataloader(self) -> Batches:
        if self.trainer:
            self._batches.rank, self._batches.ranks = self.trainer.global_rank, self.trainer.world_size
        return self._batches

    def val_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self._validation, self._batches.batch_size)

    # Lightning restores a loader's own state only in the middle of an epoch.
    def state_dict(self) -> dict[str, Any]:
        return self._batches.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._batches.load_state_dict(state_dict)
