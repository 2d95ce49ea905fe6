"""DINOv2's five schedules, at a small size: a student learns from a teacher that is its own moving average.

They are the rate, a rising weight decay, the teacher's momentum and temperature, and a last layer that starts frozen.
"""

import copy

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_sched import AdamWConfig, Anneal, Composed, Cosine, Linear, ParamGroup, ScheduleCallback, Sequential

EPOCHS, EPOCH = 10, 20  # at full size, 100 epochs of 1,250 updates
PEAK, WARMUP, TEMPERATURE_WARMUP = 4e-3, 2 * EPOCH, 3 * EPOCH

# DINOv2's straight rises reach their top one update before they end.
RATE = Sequential([Linear(0.0, PEAK, WARMUP - 1), Cosine(PEAK, min_lr=1e-6)], [WARMUP])
VALUES = {"teacher_momentum": Anneal(0.992, 1.0), "teacher_temperature": Linear(0.04, 0.07, TEMPERATURE_WARMUP - 1)}
FROZEN_AT_FIRST = Composed([RATE, Sequential([0.0, 1.0], ["1ep"])])


class SelfDistillation(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 16, bias=False))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.register_buffer("center", torch.zeros(16))
        self.teacher_momentum = self.teacher_temperature = 0.0  # the callback sets them before each batch

    def training_step(self, points):
        one_view, other_view = (points + 0.1 * torch.randn_like(points) for _ in range(2))
        scores = self.teacher(one_view)
        targets = ((scores - self.center) / self.teacher_temperature).softmax(-1)
        self.center.lerp_(scores.mean(0), 0.1)
        loss = nn.functional.cross_entropy(self.student(other_view) / 0.1, targets)
        self.log("train_loss", loss)
        return loss

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        for teacher, student in zip(self.teacher.parameters(), self.student.parameters()):
            teacher.lerp_(student, 1 - self.teacher_momentum)

    def configure_optimizers(self):
        last_layer = ParamGroup(name="last_layer", match="student.2.*", schedule=FROZEN_AT_FIRST)
        return AdamWConfig(epsilon=1e-8, weight_decay=0.04).init(self, groups=["no_decay", last_layer])


if __name__ == "__main__":
    L.seed_everything(0)
    trainer = L.Trainer(
        max_epochs=EPOCHS,
        callbacks=[ScheduleCallback(RATE, hyperparameters={"weight_decay": Anneal(0.04, 0.4)}, values=VALUES)],
        gradient_clip_val=3.0,
        logger=CSVLogger("outputs", "dinov2"),
        log_every_n_steps=1,
        devices=1,
    )
    trainer.fit(SelfDistillation(), DataLoader(torch.randn(EPOCH * 16, 8), batch_size=16))
