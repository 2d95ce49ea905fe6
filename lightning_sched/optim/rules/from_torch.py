"""The rules that torch computes as Burn does. We only choose its kernel."""

from functools import partial

import torch
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from lightning_sched.optim.batch import Batch, Group, Path, UpdateRule


def _adagrad(batch: Batch, group: Group, lr: float) -> None:
    adagrad(
        batch.params,
        batch.grads,
        batch.moments["sum"],
        batch.steps,
        fused=batch.path is Path.CPU,
        foreach=batch.path is Path.CUDA,
        lr=lr,
        weight_decay=group["weight_decay"],
        lr_decay=group["lr_decay"],
        eps=group["eps"],
        maximize=False,
    )


def _sgd(batch: Batch, group: Group, lr: float) -> None:
    batch.count_update()
    sgd(
        batch.params,
        batch.grads,
        batch.moments.get("momentum_buffer") or [None] * len(batch.params),  # type: ignore[arg-type]
        fused=batch.is_fast,
        foreach=False,
        lr=lr,
        weight_decay=group["weight_decay"],
        momentum=group["momentum"],
        dampening=0.0 if batch.is_first else group["dampening"],  # the buffer starts as the gradient
        nesterov=group["nesterov"],
        maximize=False,
    )


def _adam(batch: Batch, group: Group, lr: float, decoupled: bool) -> None:
    decay, steps = group["weight_decay"], batch.steps
    if decoupled and decay and group["cautious_weight_decay"]:
        _decay_cautiously(batch, group["betas"][0], lr * decay)
        decay = 0.0
    if batch.path is Path.CUDA:  # its kernel reads the counts on the device: one copy takes them all
        steps = list(torch.stack(steps).to(batch.params[0].device, non_blocking=True))
        batch.count_update()
    adam(
        batch.params,
        batch.grads,
        batch.moments["exp_avg"],
        batch.moments["exp_avg_sq"],
        batch.moments.get("max_exp_avg_sq", []),
        steps,
        fused=batch.is_fast,
        foreach=False,
        decoupled_weight_decay=decoupled,
        amsgrad=group["amsgrad"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=lr,
        weight_decay=decay,
        eps=group["eps"],
        maximize=False,
    )


def _decay_cautiously(batch: Batch, beta_1: float, amount: float) -> None:
    for params, grads, averages in batch.blocks(batch.params, batch.grads, batch.moments["exp_avg"]):
        for param, updated in zip(params, torch._foreach_lerp(averages, grads, 1 - beta_1)):
            param.addcmul_(param, (param >= 0) == (updated >= 0), value=-amount)


def _adam_moments(group: Group) -> list[str]:
    return ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"] if group["amsgrad"] else ["exp_avg", "exp_avg_sq"]


ADAGRAD = UpdateRule(lambda group: ["sum"], _adagrad)
SGD = UpdateRule(lambda group: ["momentum_buffer"] if group["momentum"] else [], _sgd, half_on_cuda=True)
ADAM = UpdateRule(_adam_moments, partial(_adam, decoupled=False), half_on_cuda=True)
ADAMW = UpdateRule(_adam_moments, partial(_adam, decoupled=True), half_on_cuda=True)
