"""A script for `test_long_runs.py`: a slow run of a user's own, on two processes, that watches the folder `run`."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from lightning.fabric import Fabric

import lightning_sched as ls

from support.harness import Probe, fit
from support.loops import Weights, loop

RULE = {"match": "v", "lr_scale": 0.5}


def with_a_trainer():
    model = Probe(lambda module: ls.SgdConfig().init(module, groups=RULE), ("w", "v"))
    model.on_train_batch_start = lambda *_: time.sleep(0.01)
    fit(ls.ScheduleCallback(0.1, control="run"), model, data=100, devices=2, strategy="ddp", max_steps=20_000)
    return model.moves


def with_a_scheduler():
    Fabric(accelerator="cpu", devices=2).launch()
    model, moves = Weights("wv"), {"w": [], "v": []}
    optimizer = ls.SgdConfig().init(model, groups=RULE)
    scheduler = ls.Scheduler(optimizer, 0.1, total_steps=20_000, control="run")
    while not scheduler.finished:
        time.sleep(0.01)
        for name, new in loop(model, optimizer, scheduler, 1).items():
            moves[name] += new
    return moves


if __name__ == "__main__":
    result = {"trainer": with_a_trainer, "scheduler": with_a_scheduler}[sys.argv[1]]()
    Path(f"moves.{torch.distributed.get_rank()}.json").write_text(json.dumps(result))
    torch.distributed.barrier()
    os._exit(0)  # a gloo thread can abort the interpreter's shutdown
