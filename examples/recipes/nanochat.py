"""nanochat's pretraining schedules, at a small size: Muon beside AdamW.

All rates share one warmup and one linear warmdown. Momentum and weight decay are scheduled for Muon's matrices alone.
"""

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_sched import AdamWConfig, Anneal, Cooldown, MuonConfig, ParamGroup, Piecewise, ScheduleCallback, Warmup

VOCABULARY, WIDTH, STEPS = 32, 32, 200
MATRIX_LR, EMBEDDING_LR, HEAD_LR = 0.02, 0.3, 0.008

# At full size, the rate warms up for 40 updates and the momentum for 400.
SCHEDULE = Cooldown(Warmup(MATRIX_LR, 4), "65%", final_lr=0.05 * MATRIX_LR)
MOMENTUM = Piecewise([0, 40, "-65%", "100%"], [0.85, 0.97, 0.97, 0.90])
GROUPS = [
    ParamGroup(name="embedding", match="embedding.*", lr_scale=EMBEDDING_LR / MATRIX_LR),
    ParamGroup(name="head", match="head.*", lr_scale=HEAD_LR / MATRIX_LR),
    ParamGroup(
        name="muon",
        match="blocks.*",
        optimizer=MuonConfig(),
        hyperparameters={"momentum": MOMENTUM, "weight_decay": Anneal(0.28, 0.0)},
    ),
]


class NextToken(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def training_step(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = x + block(nn.functional.rms_norm(x, [WIDTH])).relu().square()
        loss = nn.functional.cross_entropy(self.head(nn.functional.rms_norm(x, [WIDTH])), (tokens + 1) % VOCABULARY)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return AdamWConfig(beta_1=0.8, beta_2=0.95, epsilon=1e-10, weight_decay=0.0).init(self, groups=GROUPS)


if __name__ == "__main__":
    L.seed_everything(0)
    trainer = L.Trainer(
        max_steps=STEPS,
        callbacks=[ScheduleCallback(SCHEDULE)],
        logger=CSVLogger("outputs", "nanochat"),
        log_every_n_steps=1,
        devices=1,
    )
    trainer.fit(NextToken(), DataLoader(torch.randint(VOCABULARY, (STEPS * 16,)), batch_size=16))
