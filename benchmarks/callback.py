"""The time that ScheduleCallback adds to a step, beside SequentialLR with LearningRateMonitor. Both log every step."""

import logging
import tempfile
import warnings
from functools import partial

import lightning as L
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers.logger import DummyLogger
from timing import describe_machine, interleaved
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from lightning_sched import Cosine, ScheduleCallback, Warmup

STEPS, WARMUP = 1000, 100
FOLDER = tempfile.TemporaryDirectory()


class Idle(torch.optim.SGD):
    """Updates nothing, so that the noise of the update does not hide what is measured."""

    def step(self, closure):
        return closure()

    def zero_grad(self):
        pass


class Module(L.LightningModule):
    def __init__(self, groups: int, is_stock: bool):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(1) for _ in range(groups))
        self.is_stock = is_stock

    def training_step(self, batch):
        return self.weights[0].sum()

    def configure_optimizers(self):
        optimizer = Idle([{"params": [weight]} for weight in self.weights], lr=0.1)
        if not self.is_stock:
            return optimizer
        phases = [LinearLR(optimizer, 0.01, total_iters=WARMUP), CosineAnnealingLR(optimizer, STEPS - WARMUP)]
        return [optimizer], [{"scheduler": SequentialLR(optimizer, phases, [WARMUP]), "interval": "step"}]


def fit(groups: int, kind: str) -> None:
    callbacks = {
        "bare": [],
        "stock": [LearningRateMonitor("step")],
        "ours": [ScheduleCallback(Warmup(Cosine(0.1), WARMUP))],
        "watching": [ScheduleCallback(Warmup(Cosine(0.1), WARMUP), control=FOLDER.name)],
        "counting": [
            ScheduleCallback(Warmup(Cosine(0.1), WARMUP), budget=f"{STEPS}k tokens", count_tokens=lambda _: 1000)
        ],
    }
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = L.Trainer(
        max_steps=STEPS, devices=1, logger=DummyLogger(), log_every_n_steps=1, callbacks=callbacks[kind], **quiet
    )
    trainer.fit(Module(groups, kind == "stock"), range(STEPS))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print(describe_machine())
    for groups in (1, 100):
        kinds = ("bare", "stock", "ours", "counting", "watching")
        times = interleaved({kind: partial(fit, groups, kind) for kind in kinds}, rounds=20)
        added = {kind: (times[kind] - times["bare"]) / STEPS * 1e6 for kind in kinds}
        for kind in kinds[2:]:
            ours, stock = added[kind], added["stock"]
            print(f"{groups:3} groups, {kind}: {ours:.0f} us a step, stock {stock:.0f} us: {ours / stock:.2f} of it")
