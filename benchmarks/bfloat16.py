"""The built-in task, fine-tuned with a cooldown in float32 and under `bf16-true`. Both are validated in float32."""

import copy
import logging
import warnings

import lightning as L
import torch
from timing import describe_machine

import lightning_sched as ls
from lightning_sched.cli.task import ByteTransformer
from lightning_sched.cli.text import TextData

OURS, TORCHS = ls.AdamWConfig(epsilon=1e-8, weight_decay=0.01), torch.optim.AdamW
RUNS = {"float32": (OURS, "32-true"), "ours": (OURS, "bf16-true"), "torch's AdamW": (TORCHS, "bf16-true")}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def train(start: ByteTransformer, make_optimizer, precision: str, schedule, steps: int) -> ByteTransformer:
    model = copy.deepcopy(start)
    model.configure_optimizers = lambda: make_optimizer(model.parameters())
    callbacks = [ls.ScheduleCallback(schedule)]
    trainer = L.Trainer(
        devices=1, max_steps=steps, precision=precision, callbacks=callbacks, limit_val_batches=0, **QUIET
    )
    trainer.fit(model, TextData(None, batch_size=32, context=64, seed=steps))
    model.trainer = None
    del model.configure_optimizers
    return model.float()


def loss(model: ByteTransformer) -> float:
    data = TextData(None, batch_size=32, context=64, seed=0)
    return L.Trainer(devices=1, **QUIET).validate(copy.deepcopy(model), data, verbose=False)[0]["val_loss"]


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print(describe_machine("cuda" if torch.cuda.is_available() else "cpu"))
    torch.manual_seed(0)
    pretrained = train(ByteTransformer(width=96, depth=2, heads=4, context=64), OURS, "32-true", 1e-3, 200)
    print(f"{'before':14} {loss(pretrained):.4f}")
    losses = {}
    for name, (make_optimizer, precision) in RUNS.items():
        losses[name] = loss(train(pretrained, make_optimizer, precision, ls.Cooldown(5e-5, "20%"), 1000))
        print(f"{name:14} {losses[name]:.4f}  {losses[name] / losses['float32'] - 1:+.2%}", flush=True)
