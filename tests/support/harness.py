"""Trainers and probes. `Probe` has the loss `w` and plain SGD, so a weight moves by exactly the rate."""

import csv
import json
import math
from collections import defaultdict
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning_utilities.core.imports import RequirementCache
from torch.utils.data import DataLoader, IterableDataset

from lightning_sched import ScheduleCallback

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
BURN = DATA / "burn"
WEIGHTS_ONLY = {} if L.__version__.startswith("2.5.") else {"weights_only": True}


def needs(**versions):
    """Skips a test on a torch or a Lightning that is too old for its set-up."""
    too_old = [name for name, least in versions.items() if not RequirementCache(f"{name}>={least}")]
    return pytest.mark.skipif(bool(too_old), reason=f"needs {versions}")


def burn_lines(name):
    lines = [json.loads(line) for line in (BURN / name).read_text().splitlines()]
    return [pytest.param(line, id=line["name"]) for line in lines]


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-13)


def cosine(peak, total, start=0):
    return [peak * (1 + math.cos(math.pi * t / total)) / 2 for t in range(start, total)]


def first_rates(schedule, count, **lengths):
    rate = schedule.init(**lengths)
    return [rate.at(t) for t in range(count)]


class Probing:
    def __init__(self, make_optimizer=None, names=("w",), metrics=None):
        super().__init__()
        for name in names:
            self.register_parameter(name, torch.nn.Parameter(torch.zeros(1, dtype=torch.float64)))
        self.make_optimizer = make_optimizer or (lambda module: torch.optim.SGD(module.parameters(), lr=1.0))
        self.metrics = metrics
        self.moves = defaultdict(list)
        self.batches = []

    @property
    def rates(self):
        return self.moves["w"]

    def configure_optimizers(self):
        return self.make_optimizer(self)

    def loss(self):
        return sum(weight.sum() for weight in self.parameters())

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        self.log("loss", 1.0, batch_size=1)
        return self.loss()

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
        before = {name: weight.item() for name, weight in self.named_parameters()}
        self.gradients = {}
        optimizer.step(closure=optimizer_closure)
        # The gradient is 1, but for the remainder of an accumulation.
        for name, weight in self.named_parameters():
            self.moves[name].append((before[name] - weight.item()) / self.gradients.get(name, 1))

    def on_before_optimizer_step(self, optimizer):
        self.gradients = {name: w.grad.item() for name, w in self.named_parameters() if w.grad is not None}

    def validation_step(self, batch, batch_idx):
        self.log("metric", self.metrics(self) if self.metrics else 1.0, batch_size=1)


class Probe(Probing, L.LightningModule):
    pass


class ManualProbe(Probe):
    """An optimizer for each weight. `pattern(batch)` says how often each steps."""

    def __init__(self, pattern=lambda batch: (1, 1), raw=False):
        super().__init__(lambda module: [torch.optim.SGD([w], lr=1.0) for w in module.parameters()], ("w", "v"))
        self.automatic_optimization = False
        self.pattern, self.raw = pattern, raw

    def training_step(self, batch, batch_idx):
        optimizers = self.optimizers(use_pl_optimizer=not self.raw)
        counts = self.pattern(self.trainer.fit_loop.total_batch_idx)
        for (name, weight), optimizer, count in zip(self.named_parameters(), optimizers, counts):
            for _ in range(count):
                before = weight.item()
                optimizer.zero_grad()
                self.manual_backward(weight.sum())
                optimizer.step()
                self.moves[name].append(before - weight.item())


class AddsGroup(L.Callback):
    """Adds the weight `v` to the optimizer in `hook`, before update `step`."""

    def __init__(self, hook, step=2, **keys):
        def add(trainer, module, *_):
            if trainer.global_step == step and len(trainer.optimizers[0].param_groups) == 1:
                trainer.optimizers[0].add_param_group({"params": [module.v], **keys})
                module.zero_grad()

        setattr(self, hook, add)


class RaisesAt(L.Callback):
    """Raises in `hook`, once `global_step` has reached `step`."""

    def __init__(self, hook, step, exception=RuntimeError):
        def raise_if_due(trainer, *_):
            if trainer.global_step >= step:
                raise exception

        setattr(self, hook, raise_if_due)


class Stream(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


class Overstated(Stream):
    def __init__(self, size, stated):
        self.size, self.stated = size, stated

    def __len__(self):
        return self.stated


def stream(size):
    return DataLoader(Stream(size))


class Memory(Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.series = defaultdict(dict)

    def log_metrics(self, metrics, step=None):
        for key, value in metrics.items():
            self.series[key][step] = value

    def log_hyperparams(self, params):
        pass

    def values(self, key):
        return list(self.series[key].values())


QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def make_trainer(schedule=None, callbacks=(), package=L, **arguments):
    if schedule is not None:
        callbacks = [*callbacks, schedule if isinstance(schedule, ScheduleCallback) else ScheduleCallback(schedule)]
    saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
    return package.Trainer(callbacks=list(callbacks), **(QUIET | {"enable_checkpointing": saves} | arguments))


def fit(schedule, model=None, data=8, validate=False, ckpt=None, save=False, callbacks=(), **arguments):
    """Train a probe and return it. `save` writes `1.ckpt`, `2.ckpt`, ... and `ckpt` resumes from one."""
    model = Probe() if model is None else model
    if save:
        every = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1, auto_insert_metric_name=False)
        callbacks = [*callbacks, every]
    trainer = make_trainer(schedule, callbacks, **({} if validate else {"limit_val_batches": 0}) | arguments)
    loader = DataLoader(range(data)) if isinstance(data, int) else data
    path = f"{ckpt}.ckpt" if isinstance(ckpt, int) else ckpt
    trainer.fit(model, loader, DataLoader(range(2)), ckpt_path=path, **WEIGHTS_ONLY)
    return model


def messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "lightning_sched"]


def column(path, name):
    """A column of Lightning's `metrics.csv`, by step."""
    with Path(path).open() as file:
        return {int(row["step"]): float(row[name]) for row in csv.DictReader(file) if row.get(name)}


def logged_rates(folder="run", name="lr"):
    return list(column(Path(folder, "metrics.csv"), name).values())
