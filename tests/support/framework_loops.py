"""Loops for `test_frameworks.py`. As a script, it runs them on two CPU processes."""

import json
import os
import warnings
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from accelerate.state import GradientState
from lightning.fabric import Fabric
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import lightning_sched as ls

from support.loops import Weights, load, loop, save, update

STEPS, SAVED_AT, ACCUMULATION = 8, 3, 8
OPTIMIZERS = {"torch": lambda model: torch.optim.SGD(model.parameters()), "ours": ls.SgdConfig().init}


def schedule(optimizer, model):
    return ls.Scheduler(optimizer, ls.Cosine(0.1), module=model, total_steps=STEPS, on_resume="error")


def in_fabric(model, optimizer, path, resumes, fabric=None):
    fabric = fabric or Fabric(accelerator="cpu", devices=1)
    model, optimizer = fabric.setup(model, optimizer)
    scheduler = schedule(optimizer, model)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if resumes:
        fabric.load(path, state)
    while not scheduler.finished:
        yield
        fabric.backward(model())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if scheduler.last_epoch == SAVED_AT:
            fabric.save(path, state)


def in_accelerate(model, optimizer, path, resumes):
    GradientState._reset_state()  # a Trainer that has stopped in its last batch would make every batch an update
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    # It may be given the optimizer before `prepare` or after it.
    scheduler = schedule(optimizer, model) if resumes else None
    model, optimizer = accelerator.prepare(model, optimizer)
    scheduler = scheduler or schedule(optimizer, model)
    accelerator.register_for_checkpointing(scheduler)
    if resumes:
        accelerator.load_state(path)
    while not scheduler.finished:
        yield
        for _ in range(ACCUMULATION):
            with accelerator.accumulate(model):
                accelerator.backward(model(None))
                optimizer.step()
                optimizer.zero_grad()
                if accelerator.sync_gradients:
                    scheduler.step()
        if scheduler.last_epoch == SAVED_AT:
            accelerator.save_state(path)
            accelerator.wait_for_everyone()


def in_distributed_checkpoint(model, optimizer, path, resumes):
    scheduler = schedule(optimizer, model)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "scheduler": scheduler}

    if resumes:
        loaded = state()
        dcp.load(loaded, checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    while not scheduler.finished:
        yield
        update(model, optimizer)
        scheduler.step()
        if scheduler.last_epoch == SAVED_AT:
            dcp.save(state(), checkpoint_id=path)


def run_and_resume(training_loop, optimizer, **arguments):
    """The weight's moves in both runs. A loop yields before each update."""
    moves = {}
    for name in ("whole", "resumed"):
        model, path = Weights(), f"{training_loop.__name__}_{optimizer}"
        steps = training_loop(model, OPTIMIZERS[optimizer](model), path, name == "resumed", **arguments)
        weights = [*(model.w.item() for _ in steps), model.w.item()]
        moves[name] = [before - after for before, after in pairwise(weights)]
    return moves


def plateau(rank):
    """Rank 0 sees its metric improve, and rank 1 sees it worsen by more."""
    model, rates = Weights(), []
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = ls.Scheduler(optimizer, 0.1, plateau=ls.Plateau("metric", factor=0.5, patience=0))
    for step in range(4):
        rates += loop(model, optimizer, scheduler, 1)["w"]
        scheduler.observe(10.0 + step * (2 if rank else -1))
    return rates


def zero():
    """It writes the loaded settings into its groups after the load hooks have run."""

    def parts(peak):
        model = Weights()
        optimizer = ZeroRedundancyOptimizer([model.w], torch.optim.SGD, lr=1.0)
        return model, optimizer, ls.Scheduler(optimizer, ls.Cosine(peak), total_steps=STEPS)

    first, second = parts(0.1), parts(0.01)
    loop(*first, SAVED_AT)
    for rank in (0, 1):
        first[1].consolidate_state_dict(rank)
        if rank == torch.distributed.get_rank():
            states = save(*first)
    load(second, states, scheduler_first=True)
    return loop(*second, STEPS - SAVED_AT)["w"]


def unfreezing(rank, wrap):
    """The ranks' gradients are 1 and 3, so both weights should move by twice the rate."""

    def build():
        (model := Weights("wv")).v.requires_grad_(False)
        optimizer, wrapped = ls.SgdConfig().init(model), wrap(model)
        return model, wrapped, optimizer, ls.Scheduler(optimizer, 0.1, module=wrapped)

    def moves(model, wrapped, optimizer, scheduler):
        before = model.read()
        with getattr(wrapped, "no_sync", nullcontext)():
            (wrapped(None) * (rank + 0.5)).backward()
        (wrapped(None) * (rank + 0.5)).backward()
        seen = model.v.grad is not None and model.v.grad.item()  # as clipping would see it
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
        return [seen, *(before[name] - after for name, after in model.read().items())]

    first, resumed = build(), build()
    report = moves(*first)
    first[0].v.requires_grad_()
    with torch.inference_mode():
        first[1](None)
    report += moves(*first)
    if rank == 0:  # as for a picture of the gradients
        torch.autograd.grad(first[0](), first[0].w)
    load(resumed[2:], save(*first[2:]))
    return report + moves(*resumed)


def unfrozen_too_early():
    (model := Weights("wv")).v.requires_grad_(False)
    ls.Scheduler(torch.optim.SGD(model.parameters()), 0.1, module=DistributedDataParallel(model).requires_grad_())


def steered(ranks, factor, times=1):
    model = DistributedDataParallel(Weights())
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = ls.Scheduler(optimizer, 0.1, module=model)
    for step in range(8):
        for _ in range(times if step == 6 and torch.distributed.get_rank() in ranks else 0):
            scheduler.scale(factor)
        model(None).backward()
        optimizer.step(), scheduler.step()
    return scheduler.metrics["lr"]


@patch("lightning_sched.engine.ranks._SECONDS_OF_LAG", 0)
def steered_on_one_rank():
    steered([0], 0.25)


@patch("lightning_sched.engine.ranks._SECONDS_OF_LAG", 0)
def steered_twice_on_one_rank():
    steered([0], 0.75, times=2)


@patch("lightning_sched.engine.ranks._SECONDS_OF_LAG", 0)
def joined(rank):
    """Rank 0 has run out of data by the time of the edit."""
    model = DistributedDataParallel(Weights())
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = ls.Scheduler(optimizer, 0.1, module=model)
    with Join([model]):
        for step in range(8 if rank else 3):
            if step == 4:
                scheduler.scale(0.5)
            model(None).backward()
            optimizer.step(), scheduler.step()
    return scheduler.metrics["lr"]


@patch("lightning_sched.engine.ranks._SECONDS_OF_LAG", 0)
def rolled_back(rank):
    """A load undoes an edit that only rank 0 has made, before it is compared."""
    model = DistributedDataParallel(Weights())
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = ls.Scheduler(optimizer, 0.1, module=model)
    states = save(optimizer, scheduler)
    for step in range(16):
        if step == 5 and rank == 0:
            scheduler.scale(0.125)
        model(None).backward()
        optimizer.step(), scheduler.step()
        if step == 5:
            load((optimizer, scheduler), states)
    return scheduler.metrics["lr"]


def prepared_by_mistake():
    model = Weights()
    optimizer = torch.optim.SGD(model.parameters())
    _, optimizer, scheduler = Accelerator(cpu=True).prepare(model, optimizer, ls.Scheduler(optimizer, 0.1))
    loop(model, optimizer, scheduler, 40)


if __name__ == "__main__":
    warnings.simplefilter("error", ls.ScheduleWarning)
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    os.environ["RANK"] = str(fabric.global_rank)  # for Accelerate
    report = {"plateau": plateau(fabric.global_rank), "zero": zero(), "steered": steered([0, 1], 0.5)}
    report |= {"joined": joined(fabric.global_rank), "rolled_back": rolled_back(fabric.global_rank)}
    wraps = [DistributedDataParallel, fabric.setup_module]
    wraps.append(lambda model: torch.compile(DistributedDataParallel(model), backend="eager"))
    report["unfreezing"] = [unfreezing(fabric.global_rank, wrap) for wrap in wraps]
    for kind in OPTIMIZERS:
        report[f"fabric {kind}"] = run_and_resume(in_fabric, kind, fabric=fabric)
        report[f"accelerate {kind}"] = run_and_resume(in_accelerate, kind)
        report[f"checkpoint {kind}"] = run_and_resume(in_distributed_checkpoint, kind)
    for mistake in (prepared_by_mistake, unfrozen_too_early, steered_on_one_rank, steered_twice_on_one_rank):
        try:
            mistake()
        except ls.ConfigError as error:
            report[mistake.__name__] = str(error)
    Path(f"{fabric.global_rank}.json").write_text(json.dumps(report))
    fabric.barrier()
    os._exit(0)  # a gloo thread can abort the interpreter's shutdown
