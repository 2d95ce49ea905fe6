"""The recipes in examples/recipes, each against the formula that its project has published."""

import math
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from support.commands import fork
from support.harness import ROOT, close, column

ON_THE_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def logs_of(name, *arguments):
    fork(sys.executable, ROOT / "examples" / "recipes" / f"{name}.py", *arguments, env=ON_THE_CPU)
    return lambda key: list(column(f"outputs/{name}/version_0/metrics.csv", key).values())


def falling(start, end, p):
    return end + (start - end) * (1 + math.cos(math.pi * p)) / 2


@pytest.mark.parametrize("devices", [1, 2])
def test_litgpt(devices):
    logged = logs_of("litgpt", "--devices", devices)
    warmup, total = 10 * 2, 12_800 // (64 * devices)  # in micro-batches of one device
    assert logged("lr") == close(
        [
            4e-4 * i / warmup if i < warmup else falling(4e-4, 4e-5, (i - warmup) / (total - warmup))
            for i in range(0, total, 2)
        ]
    )
    assert logged("consumed/tokens") == list(range(0, 12_800, 128 * devices))
    assert logged("loss")[-1] < logged("loss")[0]


def test_nanochat():
    logged, steps = logs_of("nanochat"), np.arange(200)
    left = np.minimum((200 - steps) / 130, 1)  # of the warmdown
    multiplier = np.minimum((steps + 1) / 4, 1) * (left + (1 - left) * 0.05)
    for group, peak in {"muon": 0.02, "embedding": 0.3, "head": 0.008}.items():
        assert logged(f"lr/{group}") == close(peak * multiplier)
    assert logged("momentum/muon") == close(np.where(steps < 40, 0.85 + 0.12 * steps / 40, 0.90 + 0.07 * left))
    assert logged("weight_decay/muon") == close([falling(0.28, 0, step / 200) for step in steps])
    assert logged("train_loss")[-1] < 0.05

    (checkpoint,) = Path("outputs/nanochat/version_0/checkpoints").iterdir()
    embedding, muon, head = torch.load(checkpoint, weights_only=True)["optimizer_states"][0]["param_groups"]
    assert (muon["momentum"], muon["weight_decay"]) == (logged("momentum/muon")[-1], logged("weight_decay/muon")[-1])
    assert [(tuple(group["betas"]), group["weight_decay"]) for group in (embedding, head)] == [((0.8, 0.95), 0)] * 2


def test_dinov2():
    logged = logs_of("dinov2")
    rates = [*np.linspace(0, 4e-3, 40), *(falling(4e-3, 1e-6, step / 160) for step in range(160))]
    assert logged("lr") == logged("lr/default") == close(rates)
    assert logged("lr/last_layer") == close([0] * 20 + rates[20:])
    assert logged("weight_decay") == close([falling(0.04, 0.4, step / 200) for step in range(200)])
    assert logged("teacher_momentum") == close([falling(0.992, 1, step / 200) for step in range(200)])
    assert logged("teacher_temperature") == close([*np.linspace(0.04, 0.07, 60), *[0.07] * 140])
