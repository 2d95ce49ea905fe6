"""The built-in model: a small transformer that predicts the next byte. Saved configs name this module."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional

_BYTES = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))  # type: ignore[no-any-return]


class ByteTransformer(LightningModule):
    """It has no dropout, so a resumed run needs no random state to end at the same weights."""

    def __init__(self, width: int, depth: int, heads: int, context: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Embedding(_BYTES, width)
        self.position = nn.Embedding(context, width)
        self.backbone = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, _BYTES)

    def forward(self, text: Tensor) -> Tensor:
        x = self.embedding(text) + self.position(torch.arange(text.shape[1], device=text.device))
        return self.head(self.norm(self.backbone(x)))  # type: ignore[no-any-return]

    def training_step(self, batch: Tensor) -> Tensor:
        loss = self._loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Tensor) -> None:
        self.log("val_loss", self._loss(batch), prog_bar=True, sync_dist=True, batch_size=len(batch))

    def count_tokens(self, batch: Tensor) -> int:
        """The bytes that are predicted."""
        return batch[:, 1:].numel()

    def _loss(self, batch: Tensor) -> Tensor:
        return functional.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
