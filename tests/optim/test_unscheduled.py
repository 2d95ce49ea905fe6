"""Groups with ratios or schedules, in a run that has none of our schedulers."""

import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch.optim import SGD
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.utils.data import DataLoader

from lightning_sched import ConfigError, Linear, ScheduleCallback, Scheduler, SgdConfig, param_groups

from support.harness import Probe, close, fit, make_trainer
from support.loops import Weights, load, loop, save, update

HALF = {"match": "v", "lr_scale": 0.5}
IGNORED = "group v is to get 0.5 times the rate, and nothing applies"
WITH_RATES = pytest.mark.parametrize(
    "make",
    [lambda model: SGD(param_groups(model, HALF, lr=0.1)), lambda model: SgdConfig().init(model, 0.1, HALF)],
    ids=["torch", "ours"],
)


class Fixed:
    def __init__(self, optimizer):
        pass

    def step(self):
        pass


class ByHand:
    """The warmup of many loops, which sets each group's rate itself."""

    def __init__(self, optimizer, reads_the_scale=False):
        self.optimizer, self.reads_the_scale, self.count = optimizer, reads_the_scale, 0
        self.step()

    def step(self):
        for group in self.optimizer.param_groups:
            group["lr"] = 0.1 * self.count * (group.get("lr_scale", 1) if self.reads_the_scale else 1)
        self.count += 1


def from_0(optimizer):
    return LambdaLR(optimizer, lambda t: t)


def one_cycle(optimizer):
    return OneCycleLR(optimizer, 0.1, total_steps=20)


@pytest.mark.parametrize("schedule", [Fixed, from_0, one_cycle, ByHand])
def test_a_ratio_that_nothing_applies_is_refused(schedule):
    model = Weights("wv")
    optimizer = SGD(param_groups(model, HALF), lr=0.1)
    with pytest.raises(ConfigError, match=IGNORED):
        loop(model, optimizer, schedule(optimizer), 6)


@pytest.mark.parametrize("schedule", [Fixed, from_0])
def test_also_if_its_group_is_the_only_one(schedule):
    model = Weights("v")
    optimizer = SGD(param_groups(model, HALF), lr=0.1)
    with pytest.raises(ConfigError, match=IGNORED):
        loop(model, optimizer, schedule(optimizer), 6)


def test_and_in_a_trainer_without_the_callback():
    with pytest.raises(ConfigError, match=IGNORED):
        fit(None, Probe(lambda module: SGD(param_groups(module, HALF), lr=0.1), "wv"), max_steps=5)


def test_and_after_a_resume():
    def build():
        return SGD(param_groups(model, HALF), lr=0.1)

    model = Weights("wv")
    load([optimizer := build()], save(build()))
    with pytest.raises(ConfigError, match=IGNORED):
        loop(model, optimizer, Fixed(optimizer), 5)


@pytest.mark.parametrize("rule", [{"schedule": 0.5}, {"hyperparameters": {"momentum": 0.5}}], ids=min)
def test_so_is_a_schedule_that_nothing_follows(rule):
    model = Weights("wv")
    optimizer = SGD(param_groups(model, {"match": "v"} | rule, lr=0.1))
    with pytest.raises(ConfigError, match="group v has a schedule of its own, and nothing follows it"):
        loop(model, optimizer, Fixed(optimizer), 5)


@WITH_RATES
@pytest.mark.parametrize(("schedule", "factors"), [(Fixed, [1] * 8), (from_0, range(8))])
def test_with_a_rate_the_groups_hold_their_ratios(make, schedule, factors):
    model = Weights("wv")
    optimizer = make(model)
    moves = loop(model, optimizer, schedule(optimizer), 8)
    assert moves == {"w": close([0.1 * each for each in factors]), "v": close([0.05 * each for each in factors])}


@WITH_RATES
@pytest.mark.parametrize("schedule", [one_cycle, ByHand])
def test_unless_all_are_then_given_one_rate(make, schedule):
    model = Weights("wv")
    optimizer = make(model)
    with pytest.raises(ConfigError, match=IGNORED):
        loop(model, optimizer, schedule(optimizer), 6)


@WITH_RATES
def test_that_rate_changes_nothing_under_our_scheduler(make):
    model = Weights("wv")
    optimizer = make(model)
    assert loop(model, optimizer, Scheduler(optimizer, 0.3), 8)["v"] == close([0.15] * 8)


def test_a_groups_own_rate_wins_over_it():
    groups = param_groups(Weights("wv"), [HALF, {"match": "v", "lr": 3}], lr=0.1)
    assert [group["lr"] for group in groups] == [0.1, 1.5]
    with pytest.raises(ConfigError, match=r"^lr: "):
        param_groups(Weights("wv"), HALF, lr=-1)


def test_a_loop_may_apply_the_ratios_itself():
    model = Weights("wv")
    optimizer = SGD(param_groups(model, HALF), lr=0.1)
    assert loop(model, optimizer, ByHand(optimizer, reads_the_scale=True), 8)["v"] == close([t / 20 for t in range(8)])


def test_a_few_trial_steps_and_any_without_gradients_may_come_before_the_scheduler():
    model = Weights("wv")
    optimizer = SGD(param_groups(model, HALF), lr=0.1)
    for _ in range(4):
        update(model, optimizer), optimizer.step(), optimizer.step()
    assert loop(model, optimizer, Scheduler(optimizer, 0.2), 8)["v"] == close([0.1] * 8)


def test_so_may_lightnings_finders():
    model = Probe(lambda module: SGD(param_groups(module, [HALF, {"match": "u", "schedule": 0.3}]), lr=0.1), "wvu")
    trainer = make_trainer(ScheduleCallback(Linear(0.2, 0)), max_steps=4, limit_val_batches=0)
    Tuner(trainer).lr_find(model, DataLoader(range(40)), num_training=30, update_attr=False, early_stop_threshold=None)
    trainer.fit(model, DataLoader(range(40)))
    assert model.moves["v"][-4:] == close([0.1, 0.075, 0.05, 0.025])


def test_the_groups_of_other_libraries_are_left_alone():
    model = Weights("wv")
    param_groups(model, HALF)
    optimizer = SGD([{"params": [model.w]}, {"params": [model.v], "lr_scale": 0.5}], lr=0.1)
    assert loop(model, optimizer, Fixed(optimizer), 8)["v"] == close([0.1] * 8)


@pytest.mark.parametrize("schedule", [Fixed, lambda optimizer: Scheduler(optimizer, 0.1)])
def test_no_hook_on_all_optimizers_is_left(schedule, global_hooks):
    model = Weights("wv")
    optimizer = SGD(param_groups(model, HALF, lr=0.1))
    assert global_hooks
    loop(model, optimizer, schedule(optimizer), 1)
    assert not global_hooks


def test_a_group_with_a_schedule_may_be_added_under_our_scheduler():
    model = Weights("wv")
    scheduler = Scheduler(optimizer := SGD([model.w]), 0.1)
    optimizer.add_param_group(param_groups(model, {"match": "v", "schedule": 0.3})[1])
    assert loop(model, optimizer, scheduler, 8)["v"] == close([0.3] * 8)


def test_torch_can_still_swap_the_parameters():
    groups = param_groups(model := Weights("wv"), HALF, lr=0.1)
    torch.utils.swap_tensors(model.v, torch.nn.Parameter(torch.ones_like(model.v)))
    assert update(model, SGD(groups)) == close({"w": 0.1, "v": 0.05})


def test_a_step_can_be_compiled():
    model = Weights("wv")
    optimizer = torch.optim.Adam(param_groups(model, HALF, lr=0.1))
    model().backward()
    torch.compile(optimizer.step, backend="eager")()
    assert model.read() == pytest.approx({"w": -0.1, "v": -0.05}, rel=1e-4)


def under_timm(model, optimizer):
    scheduler = pytest.importorskip("timm.scheduler").StepLRScheduler(optimizer, 1, warmup_t=2, warmup_lr_init=0.04)
    return [(scheduler.step(t), update(model, optimizer)["v"])[1] for t in [0] * 6 + [1, 2]]


def test_timms_schedulers_apply_the_ratios():
    model = Weights("wv")
    assert under_timm(model, SGD(param_groups(model, HALF), lr=0.1)) == close([0.02] * 6 + [0.035, 0.05])


@WITH_RATES
def test_so_timms_are_refused_for_rates_that_hold_them(make):
    model = Weights("wv")
    with pytest.raises(ConfigError, match="group v holds its lr_scale, and timm's scheduler applies that again"):
        under_timm(model, make(model))
