"""What the guard and the diagnostics cost, and what the guard saves in a run with poisoned batches."""

import logging
import statistics
import time
import warnings

import lightning as L
import torch
from timing import describe_machine, interleaved

import lightning_sched as ls
from lightning_sched.cli.task import ByteTransformer
from lightning_sched.cli.text import TextData

SHAPES = {"27M parameters": [(512, 512), (2048, 512), (512,)] * 20, "400 tensors of 32 x 32": [(32, 32)] * 400}
SPIKES = dict.fromkeys([60, 130, 250, 251, 400], 100.0)
POISONS = {"clean": {}, "5 spikes": SPIKES, "5 spikes and 3 NaN": SPIKES | dict.fromkeys([90, 300, 500], torch.nan)}


class Idle(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1.0})

    def step(self, closure=None):
        pass


def cost_of_the_guard(shapes, max_norm):
    """Its time in `optimizer.step()` over that of `clip_grad_norm_` and the same step. The gradients start anew."""
    params = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    for each in params:
        each.grad = torch.randn_like(each)
    guarded, plain = Idle(params), Idle(params)
    schedulers = ls.Scheduler(guarded, 0.1, guard=ls.GradientGuard(max_norm)), ls.Scheduler(plain, 0.1)
    refill = lambda: params[0].grad.fill_(1.0)  # noqa: E731

    def ours():
        refill(), guarded.step(), schedulers[0].step()

    def torchs():
        refill(), torch.nn.utils.clip_grad_norm_(params, max_norm), plain.step(), schedulers[1].step()

    times = interleaved({"ours": ours, "torch": torchs}, rounds=100, warmup=130)
    return times["ours"] / times["torch"]


class Poisoned(ByteTransformer):
    """A poisoned batch is random bytes, and its loss is multiplied."""

    def __init__(self, poison):
        super().__init__(width=96, depth=2, heads=4, context=64)
        self.poison, self.times = poison, []

    def training_step(self, batch):
        if self.global_step in self.poison:
            return self._loss(torch.randint_like(batch, 256)) * self.poison[self.global_step]
        return self._loss(batch)

    def on_train_batch_end(self, *_):
        self.times.append(time.perf_counter())

    def configure_optimizers(self):
        return ls.RmsPropConfig(centered=True).init(self, groups="no_decay")


def demo(poison, **options):
    """The run of `make demo`. Return its last validation loss, and the time of each update but the first."""
    L.seed_everything(0, verbose=False)
    model, callback = Poisoned(poison), ls.ScheduleCallback(ls.Warmup(ls.Cosine(2e-3), "5%"), **options)
    trainer = L.Trainer(max_steps=600, callbacks=[callback], limit_val_batches=0, **QUIET)
    trainer.fit(model, data := TextData(None, 32, 64, 0))
    loss = L.Trainer(**QUIET).validate(model, data, verbose=False)[0]["val_loss"]
    return loss, dict(enumerate((b - a for a, b in zip(model.times, model.times[1:])), 1))


QUIET = {"devices": 1, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning_sched"):
        logging.getLogger(name).setLevel(logging.ERROR)
    print(describe_machine())
    for name, shapes in SHAPES.items():
        clipped, unclipped = (cost_of_the_guard(shapes, max_norm) for max_norm in (1.0, 1e9))
        print(f"{name}: the guard over clip_grad_norm_ is {clipped:.2f} if it clips, and {unclipped:.2f} if not")

    times = demo({}, diagnostics_every=2)[1]  # so that updates with and without them take turns
    diagnosed, others = (statistics.median(t for step, t in times.items() if step % 2 == odd) for odd in (1, 0))
    print(f"Diagnostics add {(diagnosed - others) * 1e3:.1f} ms to an update of {others * 1e3:.0f} ms. ", end="")
    print(f"Every 50 updates that is {(diagnosed / others - 1) / 50:.2%}.")

    clean = demo({})[0]
    for name, poison in POISONS.items():
        losses = [demo(poison, guard=True)[0], demo(poison)[0] if poison else clean]
        with_it, without = (f"{loss:.4f} ({loss / clean - 1:+.2%})" for loss in losses)
        print(f"{name}: the validation loss is {with_it} with the guard, and {without} without")
