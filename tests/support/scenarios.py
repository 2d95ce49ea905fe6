"""The runs of the conformance suite. `python tests/scenarios.py FAMILY` makes them all, and writes what each rank saw.

Every rank has the same data, so the rates and the weights must be those of one process.
"""

import gc
import json
import logging
import os
import sys
import warnings
from functools import partial
from pathlib import Path

from support.families import FAMILIES, fsdp

# isort: split
import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import lightning_sched as ls

from support.harness import Memory, make_trainer

GROUPS = ["no_decay", {"name": "first", "match": "net.0.*", "lr_scale": 0.5}]
ADAMW = ls.AdamWConfig(weight_decay=0.5)
# Strategies differ in how they scale an accumulated gradient, which its sign does not show.
SIGNS = ls.LionConfig(beta_1=0, beta_2=0, weight_decay=0.5)
SCHEDULE = ls.Warmup(ls.Cosine(0.05), 2)
SHAPES = [(7, 6), (7,), (6, 7), (6,)]
WHOLE_TENSORS = {
    "clipped": (ls.SgdConfig(gradient_clipping=ls.GradientClippingConfig.Norm(0.05)), GROUPS),
    "lamb": (ls.LambConfig(), GROUPS),
    "adafactor": (ls.AdafactorConfig(), GROUPS),
    "muon": (ADAMW, [{"min_ndim": 2, "optimizer": ls.MuonConfig()}]),
}


class Network(L.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        self.make_optimizer, self.net, self.outputs = make_optimizer, None, None
        self.poison, self.is_frozen = {}, False

    def configure_model(self):
        """Layers that are built here never have their real shapes under DeepSpeed's stage 3."""
        if self.net is not None:
            return
        self.net = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 6))
        generator = torch.Generator().manual_seed(0)
        for param, shape in zip(self.net.parameters(), SHAPES):
            values = torch.randn(shape, generator=generator) / 2
            if hasattr(param, "ds_shape"):
                with sys.modules["deepspeed"].zero.GatheredParameters(param, modifier_rank=0):
                    param.data.copy_(values)
            else:
                param.data.copy_(values)
        self.net[0].requires_grad_(not self.is_frozen)
        if type(self.trainer.strategy).__name__ == "ModelParallelStrategy":
            from torch.distributed._composable.fsdp import fully_shard

            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return self.make_optimizer(self)

    def count_tokens(self, batch):
        return 12 // self.trainer.world_size

    def forward(self):
        return self.net(torch.eye(6, device=self.device, dtype=next(self.parameters()).dtype))

    def training_step(self, batch):
        is_last_rank = self.global_rank == self.trainer.world_size - 1
        return (self() - 1).square().mean() * (self.poison.get(self.global_step, 1) if is_last_rank else 1)

    def validation_step(self, batch):
        """It shows all the weights, however they are sharded."""
        self.outputs = self().flatten().tolist()


class Edits(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            trainer.callbacks[0].scale(0.5, over=2)
        if trainer.global_step == 4:
            trainer.callbacks[0].cool_down(2)


class Rates(Memory):
    """In their order, since two of DeepSpeed's updates can have one of Lightning's steps."""

    def __init__(self):
        super().__init__()
        self.rates = []

    def log_metrics(self, metrics, step=None):
        if "lr" in metrics:
            self.rates.append(metrics["lr"])


def train(family, make_optimizer=None, schedule=SCHEDULE, options=(), batches=8, callbacks=(), ckpt=None, **arguments):
    model, logger = Network(make_optimizer or (lambda module: ADAMW.init(module, groups=GROUPS))), Rates()
    model.is_frozen = arguments.pop("frozen", False)
    settings = {"max_epochs": 1, "use_distributed_sampler": False, "logger": logger, "log_every_n_steps": 1}
    settings |= {"val_check_interval": 1, "limit_val_batches": 1}
    callback = ls.ScheduleCallback(schedule, **dict(options))
    trainer = make_trainer(callback, callbacks, **settings | FAMILIES[family]() | arguments)
    trainer.fit(model, DataLoader(range(batches)), DataLoader(range(1)), ckpt_path=ckpt)
    return {"rates": trainer.strategy.broadcast(logger.rates), "outputs": model.outputs}


class Poisons(L.Callback):
    """On one rank alone."""

    def on_train_start(self, trainer, module):
        module.poison = {2: float("nan"), 10: 1e3}


class Unfreezes(L.Callback):
    def on_train_start(self, trainer, module):  # the ranks' gradients differ, and their mean is that of one process
        module.poison = dict.fromkeys(range(8), 1 + trainer.world_size)

    def on_train_batch_end(self, trainer, module, *_):  # after a validation, FSDP2 would show unsharded copies
        if trainer.global_step in (1, 2, 4):  # it is frozen again at the first checkpoint, and not at the second
            module.net[0].requires_grad_(trainer.global_step != 2)


def unfreezing(family):
    """The layer is frozen before the model is wrapped, as a user's is. Return two resumed runs."""

    def run(**arguments):
        return train(family, frozen=True, **arguments)

    folder = f"{family}_unfrozen"
    run(callbacks=[Unfreezes(), ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)])
    early = run(callbacks=[Unfreezes()], ckpt=f"{folder}/step=3.ckpt")
    return early | {"outputs": early["outputs"] + run(ckpt=f"{folder}/step=6.ckpt")["outputs"]}


def unfrozen_with_its_optimizer(family):
    """DDP has wrapped the model by then."""

    def make(module):
        module.poison = dict.fromkeys(range(8), 1 + module.trainer.world_size)
        return ADAMW.init(module.requires_grad_(), groups=GROUPS)

    return train(family, make, frozen=True)


def guarded(family, **arguments):
    """In the place of the rates, it gives all that is measured of the updates that are made."""
    logger, options = Memory(), {"guard": {"max_norm": 0.5}, "diagnostics_every": 4}
    rules = [{"module_type": "Linear", "match": "net.0.*", "lr": 0.1}]
    make = partial(ls.SgdConfig(momentum=0.9).init, groups=rules)
    outcome = train(family, make, options=options, batches=12, callbacks=[Poisons()], logger=logger, **arguments)
    measured = [each for key in sorted(logger.series) for step, each in logger.series[key].items() if step % 4 == 3]
    return outcome | {"measured": measured}


def scenarios(family):
    """Each is a function, in the order in which they must run."""

    def run(**arguments):
        return lambda: train(family, **arguments)

    def with_optimizer(config, groups=GROUPS):
        return lambda module: config.init(module, groups=groups)

    def of_torch(module, order=(0, 2)):
        """Its first two groups are of one size, so nothing but their names tells them apart."""
        groups = [{"params": [module.net[index].weight], "lr_scale": 1 / (1 + index)} for index in order]
        return torch.optim.AdamW([*groups, {"params": [module.net[0].bias, module.net[2].bias]}], weight_decay=0.5)

    def saver(name):
        return [ModelCheckpoint(f"{family}_{name}", "{step}", every_n_train_steps=3, save_top_k=-1)]

    ours, torchs = (f"{family}_{name}/step=3.ckpt" for name in ("ours", "torchs"))
    accumulating = partial(run, make_optimizer=with_optimizer(SIGNS), accumulate_grad_batches=4)
    lighter = with_optimizer(ADAMW.with_weight_decay(0.1))
    of_ddp = {"unfrozen_early": partial(unfrozen_with_its_optimizer, family)}
    return (of_ddp if family in ("one_process", "ddp") else {}) | {
        "groups": run(callbacks=saver("ours")),
        "bare_parameters": run(make_optimizer=lambda module: ADAMW.init(module.parameters(), groups="no_decay")),
        "torchs_optimizer": run(make_optimizer=of_torch, callbacks=saver("torchs")),
        "remainder": accumulating(batches=5, max_epochs=4),
        "remainder_by_steps": accumulating(batches=5, max_epochs=-1, max_steps=5),
        "carried": accumulating(batches=20),
        "tokens": accumulating(options={"budget": "100 tokens"}, accumulate_grad_batches=2, max_epochs=-1),
        "guarded": partial(guarded, family),
        "edits": run(callbacks=[Edits()]),
        "resumed": run(ckpt=ours, options={"on_resume": "error"}),
        "changed": run(ckpt=ours, make_optimizer=lighter, schedule=ls.Cosine(0.01), options={"resume_ramp": 2}),
        "change_refused": run(ckpt=ours, make_optimizer=lighter, options={"on_resume": "error"}),
        "regrouped": run(ckpt=ours, make_optimizer=with_optimizer(ADAMW, "no_decay")),
        "reordered": run(ckpt=torchs, make_optimizer=lambda module: of_torch(module, order=(2, 0))),
        "unfrozen": partial(unfreezing, family),
        **{name: run(make_optimizer=with_optimizer(*setup)) for name, setup in WHOLE_TENSORS.items()},
    }


def outcome_of(scenario):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ls.ScheduleWarning)
        try:
            outcome = scenario()
        except ls.ConfigError as error:
            outcome = {"refused": str(error)}
        except RuntimeError as error:  # it must not fail the family's other runs
            outcome = {"failed": str(error)}
    return outcome | {"warnings": [str(each.message) for each in caught if each.category is ls.ScheduleWarning]}


def deepspeeds_own():
    def with_its_scheduler():
        arguments = FAMILIES["deepspeed_2"]()
        arguments["strategy"].config["scheduler"] = {"type": "WarmupLR", "params": {}}
        return train("deepspeed_2", **arguments)

    def schedule_free(module):
        import schedulefree

        return schedulefree.AdamWScheduleFree(module.parameters())

    def with_a_rate(module):
        """DeepSpeed's trial step would halve the weights at this rate."""
        return ADAMW.init(module, lr=1.0, groups=GROUPS)

    def from_its_config(rate):
        arguments = FAMILIES["deepspeed_0"]()
        settings = {"lr": rate, "weight_decay": 0.5, "torch_adam": True}
        arguments["strategy"].config["optimizer"] = {"type": "AdamW", "params": settings}
        return train(
            "deepspeed_0", options={"relative": True}, schedule=0.01 / rate, precision="bf16-mixed", **arguments
        )

    return {
        "from_its_config": partial(from_its_config, 1.0),
        "from_its_config_at_a_low_rate": partial(from_its_config, 1e-6),
        "its_scheduler": with_its_scheduler,
        "schedule_free": lambda: train("deepspeed_2", schedule_free),
        "bfloat16": lambda: train("deepspeed_0", precision="bf16-mixed"),
        "bfloat16_with_a_rate": lambda: train("deepspeed_0", with_a_rate, precision="bf16-mixed"),
    }


def fsdps_own():
    def joined(groups):
        arguments = fsdp(use_orig_params=False, auto_wrap_policy={nn.Linear})
        return lambda: train("fsdp", lambda module: ADAMW.init(module, groups=groups), **arguments)

    def wrapped_after_the_optimizer():
        from torch.distributed.fsdp import FullyShardedDataParallel

        layer = nn.Linear(4, 4)
        optimizer = ls.LambConfig().init(layer, lr=0.1)
        model = FullyShardedDataParallel(layer, device_id=torch.device("cpu"), use_orig_params=True)
        model(torch.eye(4)).sum().backward()
        optimizer.step()
        return {}

    def with_a_frozen_heap(module):
        gc.freeze()
        return ADAMW.init(module, groups=GROUPS)

    def without_the_module():
        from torch.distributed.fsdp import FullyShardedDataParallel

        model = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"), use_orig_params=True)
        ADAMW.init(model.named_parameters(), groups="no_decay")
        return {}

    return {
        "guarded_joined": lambda: guarded("fsdp", **fsdp(use_orig_params=False, auto_wrap_policy={nn.Linear})),
        "guarded_replicas": lambda: guarded("fsdp", **fsdp(sharding_strategy="NO_SHARD")),
        "frozen_heap": lambda: train("fsdp", with_a_frozen_heap),
        "without_the_module": without_the_module,
        "joined_by_layer": joined(GROUPS[1:]),
        "apart_by_layer": lambda: train("fsdp", lambda module: ADAMW.init(module, groups=GROUPS[1:])),
        "joined_without_biases": joined({"match": "*", "exclude": "*.bias", "lr_scale": 0.5}),
        "torchs_adafactor": lambda: train("fsdp", lambda module: torch.optim.Adafactor(module.parameters())),
        "wrapped_after_the_optimizer": wrapped_after_the_optimizer,
    }


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    name = sys.argv[1]
    runs = {"deepspeeds_own": deepspeeds_own, "fsdps_own": fsdps_own}.get(name, partial(scenarios, name))()
    outcomes = {key: outcome_of(run) for key, run in runs.items() if key in sys.argv[2:] or not sys.argv[2:]}
    is_distributed = torch.distributed.is_initialized()
    Path(f"{name}.{torch.distributed.get_rank() if is_distributed else 0}.json").write_text(json.dumps(outcomes))
    if is_distributed:
        torch.distributed.barrier()
        os._exit(0)  # a gloo thread can abort the interpreter's shutdown
