"""The promise, on drawn loops: each update gets the rate of an independent model of the loop, whatever is said.

A loop with a mistake must be refused within its first few updates instead.
"""

import math
import os
import warnings
from dataclasses import dataclass, replace
from random import Random

import pytest
import torch

import lightning_sched as ls

from support.loops import Weights, load, save

PEAK = 0.1
MISTAKES = ["steps first", "steps another optimizer", "loads only the optimizer", "has a torch scheduler"]


@dataclass(frozen=True)
class Expected:
    """All that decides a rate. It shares no code with the package."""

    total: int
    warmup: int
    t: int = 0
    edits: tuple = ()  # each a step and a factor

    @property
    def scale(self):
        return math.prod(factor for _, factor in self.edits)

    def rate(self):
        if self.t < self.warmup:
            return self.scale * PEAK * (self.t + 1) / self.warmup
        return self.scale * (0.01 + (PEAK - 0.01) * max(1 - (self.t - self.warmup) / (self.total - self.warmup), 0))

    def with_total(self, total):
        return replace(self, total=total, warmup=self.warmup if self.t >= self.warmup else quarter(total))


def quarter(total):
    return math.floor(total / 4 + 0.5)


class Loop:
    def __init__(self, random, total):
        self.random, self.is_ours, self.clears_early = random, random.random() < 0.5, random.random() < 0.5
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=random.random() < 0.5)
        self.options = {"guard": random.random() < 0.5, "diagnostics_every": random.choice([None, 2])}
        self.build(total)

    def build(self, total):
        self.model = Weights("wv").float()
        groups = ls.param_groups(self.model, {"match": "v", "lr_scale": 0.5})
        self.optimizer = ls.SgdConfig().init(groups) if self.is_ours else torch.optim.SGD(groups, lr=0.777)
        schedule = ls.Warmup(ls.Linear(PEAK, 0.01), "25%")
        self.scheduler = ls.Scheduler(self.optimizer, schedule, total_steps=total, **self.options)

    @property
    def parts(self):
        return self.optimizer, self.scheduler

    def update(self, overflows=False, before_the_update=lambda: None):
        """Return how far the weights have moved."""
        self.model.load_state_dict({name: torch.zeros(1) for name in "wv"})
        self.optimizer.zero_grad()
        self.scaler.scale(self.model() * (torch.inf if overflows else 1)).backward()
        before_the_update()
        self.scaler.step(self.optimizer)
        self.scaler.update(4.0)
        if self.clears_early:
            self.optimizer.zero_grad()
        return [-weight for weight in self.model.read().values()]


def run_with_a_mistake(loop, mistake):
    if mistake == "steps another optimizer":
        loop.optimizer = torch.optim.SGD(loop.model.parameters(), lr=0.5)
        loop.model.load_state_dict = lambda _: None
    elif mistake == "loads only the optimizer":
        for _ in range(3):
            loop.update(), loop.scheduler.step()
        state = loop.optimizer.state_dict()
        loop.build(40)
        loop.optimizer.load_state_dict(state)
    elif mistake == "has a torch scheduler":
        torch.optim.lr_scheduler.LinearLR(loop.optimizer)
    for _ in range(5):
        loop.update(before_the_update=loop.scheduler.step if mistake == "steps first" else lambda: None)
        loop.scheduler.step() if mistake != "steps first" else None


@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWN_RUNS", "150"))))
def test_each_update_gets_its_rate_or_the_loop_is_refused_at_once(seed):
    random = Random(seed)
    if random.random() < 0.15:
        with pytest.raises(ls.ConfigError):
            run_with_a_mistake(Loop(random, 40), random.choice(MISTAKES))
        return
    total = random.randint(8, 24)
    loop, expected = Loop(random, total), Expected(total, quarter(total))
    checkpoints, unused = [], ()  # the scales that no update has used yet
    updates = total + random.choice([0, 0, -3, 3])  # the length may turn out wrong
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The schedule was planned for", ls.ScheduleWarning)
        for _ in range(updates):
            overflows = (loop.scaler.is_enabled() or loop.options["guard"]) and random.random() < 0.2
            rate = 0 if overflows else expected.rate()
            assert loop.update(overflows) == pytest.approx([rate, rate / 2], rel=1e-5), expected
            expected, unused = replace(expected, t=expected.t + 1), ()
            if expected.t <= expected.total and random.random() < 0.15:
                is_a_scalers_skip = overflows and loop.scaler.is_enabled()  # which only its call makes an update
                checkpoints.append((save(*loop.parts), replace(expected, t=expected.t - is_a_scalers_skip)))
            loop.scheduler.step()
            if random.random() < 0.15:
                checkpoints.append((save(*loop.parts), expected))
            if random.random() < 0.1:
                factor = random.choice([0.5, 0.7, 1.5])
                loop.scheduler.scale(factor)
                unused = ((expected.t, factor),)
                expected = replace(expected, edits=expected.edits + unused)
            if checkpoints and random.random() < 0.2:
                states, saved = random.choice(checkpoints)
                if random.random() < 0.5:  # a new process, perhaps with another length
                    total, unused = random.choice([total, total, total + random.randint(1, 30)]), ()
                    loop.build(total)
                load(loop.parts, states, scheduler_first=random.random() < 0.5)
                unused = tuple(edit for edit in unused if edit not in saved.edits)  # the checkpoint has made it already
                expected = replace(saved.with_total(total), edits=saved.edits + tuple((saved.t, f) for _, f in unused))
