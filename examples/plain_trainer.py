"""A plain Trainer script: python examples/plain_trainer.py"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_sched import AdamWConfig, Cosine, ScheduleCallback, Warmup


class Regression(L.LightningModule):
    """Learns a sine."""

    def __init__(self, width: int = 32):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))

    def training_step(self, batch):
        x, y = batch
        loss = nn.functional.mse_loss(self.net(x), y)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def train_dataloader(self):
        x = torch.linspace(-3, 3, 640).unsqueeze(1)
        return DataLoader(TensorDataset(x, x.sin()), batch_size=32, shuffle=True)

    def configure_optimizers(self):
        return AdamWConfig(weight_decay=0.01).init(self, groups="no_decay")


if __name__ == "__main__":
    L.seed_everything(0)
    schedule = Warmup(Cosine(3e-2), "1ep")
    L.Trainer(max_epochs=5, devices=1, log_every_n_steps=1, callbacks=[ScheduleCallback(schedule)]).fit(Regression())
