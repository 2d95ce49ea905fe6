"""Runs whose checkpoints are kept as fixtures. `python -m support.released_runs FOLDER` records them.

Each is resumed from its checkpoint by the release that wrote it, and `outcomes.json` holds what that run did.
Later releases must do the same.
"""

import copy
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import lightning as L
import torch

import lightning_sched as ls
from lightning_sched import Cosine, Linear, ScheduleCallback, Warmup

from support.commands import COMMAND, command, train
from support.harness import AddsGroup, ManualProbe, Probe, fit, logged_rates
from support.loops import Weights, load, loop, save
from support.two_ranks import OPTIMIZERS, Network, train_network

STEP = 4


def two_groups():
    rule = {"name": "slow", "match": "v", "lr_scale": 0.5}
    return Probe(lambda module: ls.SgdConfig(momentum=0.5).init(module, groups=rule), ("w", "v"))


def groups(**arguments):
    rules = [{"name": "own", "match": "v", "schedule": Linear(0.2, 0.1)}, {"match": "u", "lr_scale": 0.25}]
    model = Probe(lambda m: torch.optim.AdamW(ls.param_groups(m, rules), lr=0.5), ("w", "v", "u"))
    callback = ScheduleCallback(
        Warmup(Cosine(1), "1ep"), relative=True, hyperparameters={"weight_decay": Linear(0.1, 0.2)}, on_resume="error"
    )
    return fit(callback, model, data=3, max_epochs=3, **arguments)


def added_group(**arguments):
    model = Probe(lambda module: torch.optim.SGD([module.w], momentum=0.5), ("w", "v"))
    adder = AddsGroup("on_train_batch_start", lr=0.01)
    return fit(ScheduleCallback(Cosine(0.1), on_resume="error"), model, max_steps=8, callbacks=[adder], **arguments)


def function(**arguments):
    return fit(lambda t: 0.1 / (t + 1), two_groups(), max_steps=8, **arguments)


def plateau(**arguments):
    callback = ScheduleCallback(0.1, plateau=ls.Plateau("metric", 0.5, patience=1, cooldown=1), on_resume="error")
    return fit(callback, two_groups(), data=1, validate=True, max_epochs=10, **arguments)


def branch(policy, ckpt=None, **arguments):
    """It leaves a constant trunk at step 2, so the checkpoint lies within the ramp or the cooldown."""
    if ckpt is None:
        fit(0.1, two_groups(), max_steps=2).trainer.save_checkpoint("trunk.ckpt")
    callback = ScheduleCallback(Cosine(0.5), **policy)
    return fit(callback, two_groups(), data=10, max_steps=10, ckpt=ckpt or "trunk.ckpt", **arguments)


def manual(**arguments):
    callback = ScheduleCallback([Cosine(0.1), Linear(0.2, 0)], total_steps=[12, 4], on_resume="error")
    return fit(callback, ManualProbe(lambda batch: (3, 1)), data=4, max_epochs=1, **arguments)


def budget(**arguments):
    """The checkpoint lies after an opening warmup on a clock of its own."""
    rule = {"match": "v", "hyperparameters": {"momentum": Linear(0.5, 0.9, "6 samples")}}
    model = Probe(lambda module: ls.SgdConfig(momentum=0.5).init(module, groups=rule), ("w", "v"))
    model.count_tokens, model.temperature = lambda batch: 13, 0.0
    values = {"temperature": ls.Anneal(1, 2)}
    callback = ScheduleCallback(Warmup(Cosine(0.1), 2), budget="100 tokens", values=values, on_resume="error")
    return fit(callback, model, **arguments)


def steered(ckpt=None, **arguments):
    """The checkpoint lies within a scale and a cooldown."""
    callback, edits = ScheduleCallback(Cosine(0.1), on_resume="error"), L.Callback()
    actions = {1: partial(callback.scale, 0.5, over=5), 3: partial(callback.cool_down, 4, "sqrt")}
    edits.on_train_batch_start = lambda trainer, *_: actions.get(trainer.global_step, int)()
    return fit(callback, two_groups(), max_steps=8, ckpt=ckpt, callbacks=[edits], **arguments)


def released(ckpt=None, **arguments):
    """The checkpoint is from after `release`."""
    callback, releases = ScheduleCallback(Cosine(0.1)), L.Callback()
    releases.on_train_batch_start = lambda trainer, *_: trainer.global_step == 2 and callback.release()
    return fit(callback, two_groups(), max_steps=8, ckpt=ckpt, callbacks=[releases], **arguments)


def guarded(**arguments):
    """The guard has skipped update 1, and a group has its own peak."""
    model = Probe(lambda module: ls.SgdConfig(momentum=0.5).init(module, groups={"match": "v", "lr": 0.3}), ("w", "v"))
    model.w.register_hook(lambda grad: grad * torch.nan if model.global_step == 1 else grad)
    callback = ScheduleCallback(Cosine(0.1), guard=ls.GradientGuard(max_norm=1), on_resume="error")
    return fit(callback, model, max_steps=8, **arguments)


def bfloat16(**arguments):
    model = Probe(ls.AdamWConfig().init)
    model.w.data.fill_(1)
    return fit(ScheduleCallback(1e-4, on_resume="error"), model, max_steps=8, precision="bf16-true", **arguments)


def optimizer(name, ckpt=None, save=False):
    model = train_network(Network(name), ckpt, save="." if save else None)
    if save:
        Path("step=2.ckpt").rename(f"{STEP}.ckpt")
    return model


RUNS = {
    "groups": groups,
    "added_group": added_group,
    "function": function,
    "plateau": plateau,
    "ramp": partial(branch, {"resume_ramp": 5}),
    "cooldown": partial(branch, {"cooldown_from_checkpoint": 6}),
    "manual": manual,
    "budget": budget,
    "steered": steered,
    "released": released,
    "guarded": guarded,
    "bfloat16": bfloat16,
    **{name: partial(optimizer, name) for name in OPTIMIZERS},
}


def in_a_loop(states=None):
    """`Scheduler`, in a ramp after a plateau's cut. Return its saved states and its moves from there on."""

    def parts(schedule):
        model = Weights("wv")
        optimizer = ls.SgdConfig(momentum=0.5).init(model, groups={"match": "v", "schedule": Linear(0.2, 0.1)})
        plateau = ls.Plateau("metric", factor=0.5, patience=0)
        return model, optimizer, ls.Scheduler(optimizer, schedule, total_steps=10, plateau=plateau, resume_ramp=4)

    if states is None:
        trunk, ramp = parts(0.1), parts(Cosine(0.5))
        loop(*trunk, 2)
        for value in (1, 2):
            trunk[2].observe(value)
        load(ramp, save(*trunk))
        loop(*ramp, STEP - 2)
        states = save(*ramp)
    resumed = parts(Cosine(0.5))
    load(resumed, copy.deepcopy(states))  # torch goes on with the very tensors that it is given
    return states, loop(*resumed, 10 - STEP)


def flat(weights):
    return [value for tensor in weights.values() for value in tensor.flatten().tolist()]


def resume(name, folder):
    """Each weight's moves, where the model records them, and the final weights."""
    model = RUNS[name](ckpt=folder / f"{name}.ckpt")
    return {**getattr(model, "moves", {}), "weights": flat(model.state_dict())}


def run_command(overrides, folder, **options):
    Path("text.bin").write_bytes(bytes(range(256)) * 2)  # the default text differs between Python versions
    recipe = "warmup=2 cooldown=20% optimizer=rmsprop groups=no_decay callback.total_steps=10 data.path=text.bin"
    train(f"{recipe} {overrides}", folder, **options)


def resume_command(folder):
    run_command(f"trainer.max_steps=10 callback.on_resume=error ckpt_path={folder}/command/last.ckpt", "resumed")
    weights = torch.load("resumed/last.ckpt")["state_dict"]
    return {"rates": logged_rates("resumed"), "weights": flat(weights)[::50]}


def record_a_killed_run(target):
    """A run's folder after a resume, and a request that came after its last checkpoint."""
    train("schedule=constant lr=0.01 data.path=text.bin trainer.max_steps=2", "killed")
    endless = ["trainer.max_steps=100000", "checkpoint_every=100000"]
    with subprocess.Popen([*COMMAND, "resume", "killed", *endless]) as process:
        try:
            while process.poll() is None and not Path("killed/resumes.txt").exists():
                time.sleep(0.05)
            command("steer killed scale=0.5")
        finally:
            process.kill()
    checkpoint = torch.load("killed/last.ckpt")
    torch.save(without_paths(checkpoint), "killed/last.ckpt")
    shutil.copytree("killed", target, ignore=shutil.ignore_patterns(".hydra", "*.log", "lock"))


def without_paths(checkpoint):
    """The other callbacks' states hold paths of the machine that recorded them."""
    ours = {key: state for key, state in checkpoint["callbacks"].items() if "Schedule" in key}
    return checkpoint | {"callbacks": ours}


def record(folder):
    outcomes = {}
    for name, run in RUNS.items():
        os.chdir(tempfile.mkdtemp())
        run(save=True)
        torch.save(without_paths(torch.load(f"{STEP}.ckpt")), folder / f"{name}.ckpt")
        outcomes[name] = resume(name, folder)

    run_command(f"trainer.max_steps={STEP}", "run", warns="set to make")
    (folder / "command").mkdir()
    for name in ("config.yaml", "last.ckpt", "metrics.csv"):
        shutil.copy(Path("run", name), folder / "command")
    outcomes["command"] = resume_command(folder)
    record_a_killed_run(folder / "killed_run")
    states, outcomes["scheduler"] = in_a_loop()
    torch.save(states, folder / "scheduler.pt")
    lines = (f"{json.dumps(name)}: {json.dumps(outcome)}" for name, outcome in outcomes.items())
    (folder / "outcomes.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    target.mkdir()
    record(target)
