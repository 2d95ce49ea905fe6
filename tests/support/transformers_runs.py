"""Runs of transformers' Trainer. The loss is the sum of the weights, so under SGD each moves by its rate.

As a script, it makes the runs of one of two processes.
"""

import json
import os
from pathlib import Path
from unittest.mock import patch

from support import offline  # noqa: F401

# isort: split
import pytest
import torch
import transformers

import lightning_sched as ls
from lightning_sched.transformers import attach

from support.loops import Weights


class Model(Weights):
    def __init__(self, gradients=None, losses=None, largest_batch=99):
        super().__init__("wv")
        self.gradients, self.losses, self.largest_batch = gradients or {}, losses, largest_batch
        self.step = 0

    def forward(self, input_ids, attention_mask, labels):
        if len(input_ids) > self.largest_batch and self.step == 1:
            raise RuntimeError("CUDA out of memory.")
        if not self.training:
            return {"loss": torch.tensor(self.losses[self.step - 1])}
        return {"loss": super().forward() * self.gradients.get(self.step, 1)}


class Reads(transformers.TrainerCallback):
    """`actions` holds what to do after some steps."""

    def __init__(self, actions=None):
        self.actions = actions or {}

    def on_train_begin(self, args, state, control, model, **_):
        self.moves, model.step = {"w": [], "v": []}, state.global_step

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.before = model.read()

    def on_step_end(self, args, state, control, model, **_):
        for name, weight in model.read().items():
            self.moves[name].append(self.before[name] - weight)
        model.step = state.global_step
        self.actions.get(state.global_step, id)(self.attached)


def samples(count):
    """Sample `i` has `1 + i % 3` tokens."""
    return [{"input_ids": [5, 5, 5], "attention_mask": [1, i % 3 > 0, i % 3 > 1], "labels": 0} for i in range(count)]


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset) if isinstance(self.train_dataset, list) else None


def make_trainer(model=None, data=8, optimizer=None, actions=None, **arguments):
    defaults = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "max_grad_norm": 0, "optim": "sgd"}
    defaults |= {"logging_steps": 1, "use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    settings = transformers.TrainingArguments("run", **defaults | arguments)
    data = {"train_dataset": samples(data) if isinstance(data, int) else data, "eval_dataset": samples(2)}
    return InOrder(model or Model(), settings, **data, optimizers=(optimizer, None), callbacks=[Reads(actions)])


def train(schedule, options=None, resume=None, trainer=None, **arguments):
    """Return the Trainer, with the weights' moves as `moves` and those of `w` as `rates`."""
    trainer = trainer or make_trainer(**arguments)
    reads = next(each for each in trainer.callback_handler.callbacks if isinstance(each, Reads))
    reads.attached = schedule and attach(trainer, schedule, **options or {})
    trainer.train(resume and f"run/checkpoint-{resume}")
    trainer.moves, trainer.rates = reads.moves, reads.moves["w"]
    return trainer


def logged(trainer, key="learning_rate"):
    return [row[key] for row in trainer.state.log_history if key in row]


def unfrozen(rank, **arguments):
    """The moves of `v` in two calls of `train`. Its gradient is 1 on one rank and 3 on the other."""
    model = Model(dict.fromkeys(range(4), 1 + 2 * rank))
    model.v.requires_grad_(False)
    settings = {"optimizer": ls.SgdConfig().init(model), "actions": {1: lambda _: model.v.requires_grad_()}}
    trainer = train(0.1, model=model, gradient_accumulation_steps=2, **settings, **arguments)
    return trainer.moves["v"] + train(None, trainer=trainer).moves["v"]


if __name__ == "__main__":
    rank, two = int(os.environ["RANK"]), {"ddp_backend": "gloo", "data": 16}
    saving = {"save_strategy": "steps", "save_steps": 3, **two}
    plateau = {"plateau": ls.Plateau("loss", factor=0.5, patience=0)}
    runs = {
        "whole": train(ls.Cosine(0.1), **saving),
        "resumed": train(ls.Cosine(0.1), {"on_resume": "error"}, resume=3, **two),
        "tokens": train(ls.Linear(0.1, 0), {"budget": "20 tokens"}, **two),
        "guard": train(0.1, {"guard": True}, model=Model({2: torch.nan} if rank else {}), **two),
        "plateau": train(0.1, plateau, model=Model(losses=[1.0] * 8), eval_strategy="steps", eval_steps=3, **two),
    }
    rates = {name: run.rates for name, run in runs.items()} | {"unfrozen": unfrozen(rank, **two)}
    with patch("lightning_sched.engine.ranks._SECONDS_OF_LAG", 0), pytest.raises(ls.ConfigError, match="every rank"):
        train(0.1, actions={1: lambda attached: attached.scale(2 + rank)}, **two)
    Path(f"{rank}.json").write_text(json.dumps(rates))
    torch.distributed.barrier()
    os._exit(0)  # a gloo thread can abort the interpreter's shutdown
