"""The time of Scheduler.step() beside SequentialLR's, alone and with what each adds to optimizer.step()."""

import tempfile
import warnings
from functools import partial

import torch
from timing import describe_machine, interleaved
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from lightning_sched import Cosine, Scheduler, Warmup

STEPS, ROUNDS, WARMUP = 2000, 40, 100
TOTAL = STEPS * (ROUNDS + 2)
FOLDER = tempfile.TemporaryDirectory()


class Idle(torch.optim.Optimizer):
    """Updates nothing, so that the noise of the update does not hide what is measured."""

    def step(self):
        pass


def make(groups: int, kind: str):
    optimizer = Idle([{"params": [torch.zeros(1)]} for _ in range(groups)], {"lr": 0.1})
    if kind == "ours":
        return optimizer, Scheduler(optimizer, Warmup(Cosine(0.1), WARMUP), total_steps=TOTAL)
    if kind == "watching":
        schedule = Warmup(Cosine(0.1), WARMUP)
        return optimizer, Scheduler(optimizer, schedule, total_steps=TOTAL, control=FOLDER.name)
    if kind == "stock":
        phases = [LinearLR(optimizer, 0.01, total_iters=WARMUP), CosineAnnealingLR(optimizer, TOTAL - WARMUP)]
        return optimizer, SequentialLR(optimizer, phases, [WARMUP])
    return optimizer, None


def steps_alone(optimizer, scheduler) -> None:
    for _ in range(STEPS):
        scheduler.step()


def whole_loop(optimizer, scheduler) -> None:
    for _ in range(STEPS):
        optimizer.step()
        if scheduler:
            scheduler.step()


def report(groups: int, what: str, loop, kinds) -> None:
    times = interleaved({kind: partial(loop, *make(groups, kind)) for kind in kinds}, ROUNDS)
    ours, stock = ((times[kind] - times.get("bare", 0)) / STEPS * 1e6 for kind in ("ours", "stock"))
    print(f"{groups:3} groups, {what}: ours {ours:.1f} us, SequentialLR {stock:.1f} us: {ours / stock:.2f} of theirs")


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # both warn of steps without an update
    print(describe_machine())
    for count in (1, 100):
        report(count, "step() alone", steps_alone, ("ours", "stock"))
        report(count, "added to a loop", whole_loop, ("ours", "stock", "bare"))
    times = interleaved({kind: partial(whole_loop, *make(1, kind)) for kind in ("ours", "watching")}, ROUNDS)
    print(f"Watching a folder adds {(times['watching'] - times['ours']) / STEPS * 1e6:.1f} us an update")
