"""A script for `test_distributed.py`: the scenarios that `argv` names, on two CPU processes."""

import atexit
import itertools
import json
import logging
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

import lightning_sched as ls
from lightning_sched.engine import meter
from lightning_sched.engine.ranks import GroupRanks, _on_the_cpu

from support.harness import WEIGHTS_ONLY, Probe, fit, make_trainer
from support.loops import Weights, loop

NORM = ls.GradientClippingConfig.Norm(0.05)
OPTIMIZERS = {
    "adagrad": ls.AdaGradConfig(grad_clipping=NORM),
    "rmsprop": ls.RmsPropConfig(grad_clipping=NORM, alpha=0.9),
    "sgd": ls.SgdConfig(momentum=0.9, gradient_clipping=NORM),
    "adam": ls.AdamConfig(amsgrad=True),
    "adamw": ls.AdamWConfig(weight_decay=0.1, cautious_weight_decay=True),
    "adan": ls.AdanConfig(),
    "lion": ls.LionConfig(weight_decay=0.1),
    "lamb": ls.LambConfig(weight_decay=0.1, grad_clipping=NORM),
    "adafactor": ls.AdafactorConfig(weight_decay=0.1),
    "muon": ls.MuonConfig(),
    "lbfgs": ls.LBFGSConfig(max_iter=2),
}


def report(name, trainer, value):
    Path(f"{name}.{trainer.global_rank}.json").write_text(json.dumps(value))


class Reports(L.Callback):
    def __init__(self, name):
        self.name = name

    def on_train_end(self, trainer, module):
        report(self.name, trainer, module.rates)
        if self.name.startswith("spawn"):
            atexit.register(os._exit, 0)  # as at the end of this file


class Network(L.LightningModule):
    """Every rank sees the same data, so the weights must equal those of one process."""

    def __init__(self, optimizer, sharded=False, rules=({"match": "net.0.*", "lr_scale": 0.5},)):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 7, bias=False), nn.Tanh(), nn.Linear(7, 6, bias=False))
        self.config, self.sharded, self.rules = OPTIMIZERS[optimizer], sharded, () if optimizer == "lbfgs" else rules

    def configure_model(self):
        if self.sharded:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return self.config.init(self, groups=self.rules)

    def training_step(self, batch):
        loss = (self.net(torch.eye(6)) - torch.eye(6)).square().mean()
        # On the CPU, FSDP2 of torch 2.8 sums the ranks' gradients where it should average them.
        return loss / 2 if self.sharded and torch.__version__ < "2.9" else loss

    def weights(self):
        return [x for p in self.parameters() for x in (p.full_tensor() if self.sharded else p).flatten().tolist()]


def train_network(model, ckpt=None, save=None, **arguments):
    savers = [ModelCheckpoint(save, "{step}", every_n_train_steps=2, save_top_k=-1)] if save else []
    trainer = make_trainer(ls.Cosine(0.03), savers, max_steps=5, **arguments)
    trainer.fit(model, DataLoader(range(12)), ckpt_path=ckpt, **WEIGHTS_ONLY)
    return model


def rates(name, strategy, make_optimizer=None):
    """8 samples on 2 ranks for 2 epochs; then the same again from step 3, with a lower peak."""
    on_two = {"devices": 2, "strategy": strategy, "max_epochs": 2}
    saver = ModelCheckpoint(name, "{step}", every_n_train_steps=3, save_top_k=-1)
    fit(ls.Cosine(0.1), Probe(make_optimizer), callbacks=[Reports(name), saver], **on_two)
    fit(
        ls.Cosine(0.01),
        Probe(make_optimizer),
        ckpt=f"{name}/step=3.ckpt",
        callbacks=[Reports(f"{name}_resumed")],
        **on_two,
    )


def plain_sgd(module):
    return torch.optim.SGD(module.parameters())


def spawn():
    rates("spawn", "ddp_spawn", plain_sgd)


def ddp():
    rates("ddp", "ddp")
    rates("zero", "ddp", lambda module: ZeroRedundancyOptimizer([module.w], torch.optim.SGD, lr=1.0))
    on_two, rank = {"devices": 2, "strategy": "ddp"}, torch.distributed.get_rank()

    # Rank 0 sees its metric improve, and rank 1 sees it worsen by more.
    model = Probe(metrics=lambda module: 10.0 + module.global_step * (2 if rank else -1))
    halves = ls.Plateau("metric", factor=0.5, patience=0)
    callback = ls.ScheduleCallback(0.1, plateau=halves)
    fit(callback, model, data=2, validate=True, max_epochs=4, callbacks=[Reports("plateau")], **on_two)

    # Epochs of 3 and 4 batches, so the ranks would validate at other steps.
    uneven, model = {"data": 3 + rank, "use_distributed_sampler": False, "max_steps": 8, "validate": True}, Probe()
    try:
        fit(ls.ScheduleCallback(0.1, plateau=halves), model, **uneven, **on_two)
    except ls.ConfigError as error:
        report("uneven", model.trainer, str(error))
    by_steps = {"val_check_interval": 2, "check_val_every_n_epoch": None, "callbacks": [Reports("uneven_by_steps")]}
    fit(ls.ScheduleCallback(0.1, plateau=halves), **uneven, **by_steps, **on_two)

    model = Probe()
    model.on_train_batch_end = lambda *_: model.log("train", 10.0 + model.global_step * (2 if rank else -1))
    callback = ls.ScheduleCallback(0.1, plateau=halves.with_monitor("train"))
    fit(callback, model, data=2, max_epochs=4, callbacks=[Reports("training_plateau")], **on_two)

    disagreements = {
        "schedules": ls.Cosine(0.1 * (1 + rank)),
        "callables": lambda t: t * 0.01 * (1 + rank),
        "one_fails": ls.Composed([0.1] * rank),
    }
    for name, schedule in disagreements.items():
        model = Probe()
        try:
            fit(schedule, model, max_steps=4, **on_two)
        except ls.ConfigError as error:
            report(name, model.trainer, [str(error), model.rates])

    fit(ls.Cosine(0.1, 2), max_steps=4, **on_two)  # earns a warning
    for name in OPTIMIZERS:
        model = train_network(Network(name), **on_two)
        report(f"ddp_{name}", model.trainer, model.weights())
    model = train_network(Network("adamw"), precision="bf16-true", **on_two)
    report("ddp_bf16", model.trainer, model.weights())


def uneven_tokens(rank, batch):
    return 10 + 7 * rank + batch % 3


def budgets():
    on_two = {"devices": 2, "strategy": "ddp", "max_epochs": -1, "data": 100, "use_distributed_sampler": False}

    def run(name, count=uneven_tokens, budget="400 tokens", callbacks=(), **arguments):
        model = Probe()
        model.count_tokens = lambda batch: count(model.global_rank, model.trainer.fit_loop.batch_idx)
        callback = ls.ScheduleCallback(ls.Linear(0.1, 0.0), budget=budget)
        try:
            fit(callback, model, callbacks=[Reports(name), *callbacks], **on_two, **arguments)
        except ls.ConfigError as error:
            report(name, model.trainer, str(error))

    saver = ModelCheckpoint("tokens", "{step}", every_n_train_steps=3, save_top_k=-1)
    mid = ModelCheckpoint("mid", "{step}")
    mid.on_train_batch_end = lambda trainer, *args: args[-1] == 4 and trainer.save_checkpoint("mid.ckpt")
    with patch.object(GroupRanks, "sum", autospec=True, side_effect=GroupRanks.sum) as collectives:
        run("tokens", accumulate_grad_batches=2, callbacks=[saver, mid])
    rank = torch.distributed.get_rank()
    Path(f"collectives.{rank}.json").write_text(json.dumps(collectives.call_count))
    run("mid_resumed", accumulate_grad_batches=2, ckpt="mid.ckpt")
    run("tokens_resumed", accumulate_grad_batches=2, ckpt="tokens/step=3.ckpt")
    run("bad_count", count=lambda rank, batch: -rank)

    def scales(amount, edit="scale"):
        callback = L.Callback()
        callback.on_train_epoch_start = lambda trainer, _: getattr(trainer.callbacks[0], edit)(amount)
        return callback

    run("scaled_alike", callbacks=[scales(0.5)], max_steps=4, budget=None)
    with patch("lightning_sched.engine.ranks._SECONDS_OF_LAG", 0):
        run("scaled_apart", callbacks=[scales(2 + rank)], max_steps=4, budget=None)
        run("cooled_apart", callbacks=[scales(3 + rank, "cool_down")], max_steps=4, budget=None)

    # As under NCCL, where the counts take a group of their own. Each reading of rank 1's clock is an hour later.
    ticks = itertools.count(step=3600 if rank else 1)
    with (
        patch.object(torch.distributed, "get_backend", return_value="nccl"),
        patch.object(meter, "time", SimpleNamespace(monotonic=lambda: next(ticks))),
    ):
        run("time", budget="4s")
        model = Weights()
        optimizer = torch.optim.SGD(model.parameters())
        moves = loop(model, optimizer, ls.Scheduler(optimizer, ls.Linear(0.1, 0.0), budget="4s"), 4)["w"]
    Path(f"scheduler_time.{rank}.json").write_text(json.dumps(moves))

    # Rank 0 is in one more group than rank 1, which would make torch give a new group two names.
    torch.distributed.new_group([0])
    both = torch.distributed.new_group([0, 1], timeout=timedelta(seconds=77))
    with patch.object(torch.distributed, "get_backend", return_value="nccl"):
        scheduler = ls.Scheduler(optimizer, 0.1, plateau=ls.Plateau("loss"), process_group=both, control="watched")
        scheduler.observe(rank)
        loop(model, optimizer, scheduler, 6)
        assert _on_the_cpu(both).options._timeout == timedelta(seconds=77)
    Path(f"observed.{rank}.json").write_text(json.dumps(json.loads(scheduler.state_dict()["state"])["plateau"]["best"]))

    parallel = nn.parallel.DistributedDataParallel(model)
    for name, length in {"differ": {"total_steps": 10 + rank}, "own_counts": {"budget": "99 tokens"}}.items():
        scheduler = ls.Scheduler(optimizer, ls.Cosine(0.1), **length)
        try:
            for _ in range(10):
                parallel(0).backward()
                optimizer.step()
                scheduler.step(tokens=3 + rank)
        except ls.ConfigError as error:
            Path(f"{name}.{rank}.json").write_text(json.dumps([scheduler.last_epoch, str(error)[:34]]))

    # A loop's ranks may have uneven inputs, or models of their own. Neither makes their edits a mistake.
    parallel, scheduler = nn.parallel.DistributedDataParallel(model), ls.Scheduler(optimizer, 0.1)
    for _ in range(2):
        scheduler.scale(0.5)
        with Join([parallel]):
            for _ in range(5 + rank):
                parallel(0).backward()
                optimizer.step(), optimizer.zero_grad(), scheduler.step()
    scheduler.scale(2 + rank)
    Path(f"uneven.{rank}.json").write_text(json.dumps(loop(model, optimizer, scheduler, 4)["w"]))
    if rank == 0:  # nothing waits for the others
        loop(model, optimizer, ls.Scheduler(optimizer, 0.1), 5)

    # Under tensor parallelism both ranks have the same batch.
    on_two["strategy"] = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    Probe.configure_model = lambda self: None
    run("tensor_parallel", count=lambda rank, batch: 100)


def odd_shapes(name, is_sharded):
    """Three steps on tensors that leave a rank without a shard, as a ViT's class token does."""
    torch.manual_seed(0)
    model = nn.Module()
    for index, shape in enumerate(
        [(1, 8), (1, 1, 4), (1, 3, 4), (1, 1), (1,), (1, 8, 1, 1), (3, 1), (3, 1, 4), (3, 4, 1), (8, 4), (9, 1)]
    ):
        model.register_parameter(f"p{index}", nn.Parameter(torch.randn(shape)))
    if is_sharded:
        fully_shard(model)
    optimizer = OPTIMIZERS[name].init(model, lr=0.1)
    for step in range(3):
        for param in model.parameters():
            param.grad = param.detach().square() - step
        optimizer.step()
    return [x for p in model.parameters() for x in (p.full_tensor() if is_sharded else p).flatten().tolist()]


def fsdp():
    def run(name, optimizer, distributed=True, rules=None, **arguments):
        strategy = ModelParallelStrategy(
            data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=distributed
        )
        model = Network(optimizer, sharded=True, **({"rules": rules} if rules else {}))
        train_network(model, devices=2, strategy=strategy, **arguments)
        report(name, model.trainer, model.weights())

    for name in [each for each in OPTIMIZERS if each != "lbfgs"]:
        run(f"fsdp_{name}", name, save=name)
        run(f"fsdp_{name}_resumed", name, ckpt=f"{name}/step=2.ckpt")
    run("fsdp_full", "adamw", distributed=False, save="full")
    run("fsdp_full_resumed", "adamw", distributed=False, ckpt="full/step=2.ckpt")
    run("fsdp_regrouped", "adamw", ckpt="adamw/step=2.ckpt", rules=[{"match": "net.2.*", "lr_scale": 0.5}])
    for name, optimizer, rules in [("fsdp_retyped", "adan", None), ("fsdp_split", "adamw", Network("sgd").rules)]:
        run("fsdp_one_group", "adamw", rules=[{"lr_scale": 1}], save=name)
        try:
            run(name, optimizer, rules=rules, ckpt=f"{name}/step=2.ckpt")
        except ls.ConfigError as error:
            Path(f"{name}.txt").write_text(str(error))
    for name in ("adamw", "lamb", "adafactor", "muon"):
        run(f"bf16_{name}", name, save=f"bf16_{name}", precision="bf16-true")
        run(f"bf16_{name}_resumed", name, ckpt=f"bf16_{name}/step=2.ckpt", precision="bf16-true")
    for name in ("lamb", "adafactor"):
        Path(f"odd_{name}.{torch.distributed.get_rank()}.json").write_text(json.dumps(odd_shapes(name, True)))
    run("fsdp_clipped", "sgd", gradient_clip_val=0.01)


if __name__ == "__main__":
    warnings.simplefilter("always", ls.ScheduleWarning)
    logging.getLogger("lightning.pytorch").setLevel(logging.INFO)
    {"ddp": ddp, "spawn": spawn, "fsdp": fsdp, "budgets": budgets}[sys.argv[1]]()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # so that both ranks have written their reports
        os._exit(0)  # a gloo thread can abort the interpreter's shutdown
