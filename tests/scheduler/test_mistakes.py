"""Loops that break the contract of `Scheduler.step()`, and loops that only look as if they did."""

import gc
import sys
import warnings

import pytest
import schedulefree
import torch

from lightning_sched import ConfigError, Cosine, Linear, Scheduler, ScheduleWarning, Warmup

from support.commands import run
from support.harness import close, cosine
from support.loops import Weights, loop, save


def build(schedule=None, **arguments):
    model = Weights().float()
    optimizer = torch.optim.SGD(model.parameters())
    return model, optimizer, Scheduler(optimizer, schedule or Cosine(0.1), **{"total_steps": 10} | arguments)


def play(events, scaler=None):
    """b is a backward pass, B one that overflows, u an update, z clears the gradients, and s is `Scheduler.step`."""
    model, optimizer, scheduler = build()
    scaler = torch.amp.GradScaler("cpu", enabled="B" in events)
    actions = {
        "b": lambda: scaler.scale(model()).backward(),
        "B": lambda: scaler.scale(model() * torch.inf).backward(),
        "u": lambda: (scaler.step(optimizer), scaler.update()),
        "c": lambda: optimizer.step(lambda: model().backward()),
        "z": optimizer.zero_grad,
        "0": lambda: optimizer.zero_grad(set_to_none=False),
        "s": scheduler.step,
    }
    for event in events.replace(" ", ""):
        actions[event]()
    return scheduler.metrics["lr"]


@pytest.mark.parametrize("events", ["bsu", "szbu", "sc", "Bsuz bsu", "sBuz sbu"])
def test_a_call_before_its_update_is_refused(events):
    with pytest.raises(ConfigError, match=r"came before optimizer\.step"):
        play(events)


@pytest.mark.parametrize(
    ("events", "step"),
    [
        ("Busz bus", 1),
        ("Buzs bus", 1),
        ("Bu0s Bu0s bus", 2),
        ("bzs bus", 1),
        ("bsz bus", 1),
        ("sss bus", 3),
        ("cs cs", 1),
    ],
)
def test_a_skipped_update_or_a_skip_ahead_is_not_taken_for_that(events, step):
    assert play(events) == close(cosine(0.1, 10)[step])


@pytest.mark.parametrize("after", [0, 3])
def test_a_loop_that_steps_another_optimizer_is_refused(after):
    model, optimizer, scheduler = build()
    loop(model, optimizer, scheduler, after)
    with pytest.raises(ConfigError, match="the weights move, and this Scheduler's optimizer makes no update"):
        loop(model, torch.optim.SGD(model.parameters()), scheduler, 5)


@pytest.mark.parametrize(("updates", "saves", "notices"), [(4, False, 1), (4, True, 0), (0, False, 0), (64, False, 0)])
def test_a_scheduler_that_is_dropped_before_its_end_gives_a_notice(updates, saves, notices):
    parts = build(Warmup(Cosine(0.1), "10%"), total_steps=64)
    gc.collect()
    loop(*parts, updates)
    if saves:
        save(*parts)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ScheduleWarning)
        del parts
    assert ["ended after 4 of its 64 updates" in str(each.message) for each in caught] == [True] * notices


def test_so_does_one_whose_process_ends():
    program = (
        "import torch, lightning_sched as ls; optimizer = torch.optim.SGD([torch.zeros(1)]); "
        "scheduler = ls.Scheduler(optimizer, ls.Cosine(0.1), total_steps=640); optimizer.step(); scheduler.step()"
    )
    assert run(sys.executable, "-c", program, warns="ended after 1 of its 640").stderr.count("did not finish") == 1


def test_a_schedulefree_optimizer_is_switched_as_its_module_is_called():
    def train(switches_itself):
        model = Weights()
        optimizer = schedulefree.SGDScheduleFree(model.parameters())
        scheduler = Scheduler(optimizer, Linear(0.4, 0.1), total_steps=6, module=None if switches_itself else model)
        seen = []
        for read in (lambda: model.eval()().item(), lambda: model.state_dict()["w"].item(), model.w.item):
            model.train()
            optimizer.train() if switches_itself else None
            loop(model, optimizer, scheduler, 2)
            optimizer.eval() if switches_itself else None
            with torch.no_grad():
                seen.append(read())
        return seen

    assert train(switches_itself=False) == close(train(switches_itself=True))
