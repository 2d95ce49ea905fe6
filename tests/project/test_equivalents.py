"""Runs the table of docs/from-torch.md, as it is written there."""

import math
import re

import pytest
import torch
from torch.optim import lr_scheduler, swa_utils

import lightning_sched as ls

from support.harness import ROOT, first_rates

MODULES = {
    "transformers": "transformers.optimization",
    "timm": "timm.scheduler",
    "DeepSpeed": "deepspeed.runtime.lr_schedules",
}
PAGE = (ROOT / "docs" / "from-torch.md").read_text()
ROWS = [
    pytest.param(section.split()[0], theirs, ours, id=f"{section.split()[0]} {theirs}")
    for section in PAGE.split("\n## ")[1:]
    for theirs, ours in re.findall(r"^\| `(.*)` \| `(.*)` \|$", section, re.MULTILINE)
]


def names_of(peer):
    if peer == "torch":
        return vars(swa_utils) | vars(lr_scheduler)
    return vars(pytest.importorskip(MODULES[peer]))


@pytest.mark.filterwarnings("ignore:.*epoch parameter")
@pytest.mark.parametrize(
    "run", [{"lr": 0.1, "T": 100, "W": 10}, {"lr": 3e-3, "T": 370, "W": 37}], ids=["short", "long"]
)
@pytest.mark.parametrize(("peer", "theirs", "ours"), ROWS)
def test_both_sides_give_the_same_rates(peer, theirs, ours, run):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=run["lr"])
    scheduler, expected = eval(theirs, names_of(peer) | run | {"opt": optimizer}), []
    if peer == "DeepSpeed":  # it counts from -1
        scheduler.step()
    for t in range(run["T"]):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step(t + 1) if peer == "timm" else scheduler.step()
    schedule = ls.LrSchedulerConfig.parse(eval(ours, vars(ls) | run | {"math": math}))
    assert first_rates(schedule, run["T"], total_steps=run["T"]) == pytest.approx(expected, rel=0, abs=1e-12)


def test_no_peer_with_a_formula_is_missing():
    without_formula = {"LRScheduler", "ReduceLROnPlateau", "get_scheduler", "get_adafactor_schedule"}
    without_formula |= {"get_reduce_on_plateau_schedule", "get_greedy_schedule"}
    peers = {*lr_scheduler.__all__, *(name for name in names_of("transformers") if re.match("get_.*schedule", name))}
    assert peers - without_formula <= {row.values[1].partition("(")[0] for row in ROWS}
