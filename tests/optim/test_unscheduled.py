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


def test_and_if_the_rates_are_made_level_only_after_the_first_update():
    optimizer = SgdConfig().init(model := Weights("wv"), 0.1, HALF)
    update(model, optimizer)
    with pytest.raises(ConfigError, match=IGNORED):
        loop(model, optimizer, ByHand(optimizer), 6)


def test_and_in_the_second_of_two_optimizers():
    first, second = param_groups(model := Weights("wv"), [HALF, {"match": "w", "lr_scale": 2}])
    scheduler, other = Scheduler(optimizer := SGD([first]), 0.1), SGD([second], lr=0.1)
    optimizer.register_step_post_hook(lambda *_: other.step())
    with pytest.raises(ConfigError, match=IGNORED):
        loop(model, optimizer, scheduler, 5)


def test_and_in_a_second_stage():
    model = Weights("wv")
    loop(model, first := SGD(model.parameters()), Scheduler(first, 0.1), 2)
    with pytest.raises(ConfigError, match=IGNORED):
        loop(model, SGD(param_groups(model, HALF), lr=0.1), Fixed(None), 5)


def test_but_not_if_another_group_has_that_rate_by_chance():
    model = Weights("wvu")
    optimizer = SgdConfig().init(model, 0.1, [HALF, {"match": "u", "lr": 0.05}])
    optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 0.05})
    assert loop(model, optimizer, Fixed(None), 8)["v"] == close([0.05] * 8)


def test_nor_in_a_wrapper_that_hides_it_from_our_scheduler():
    class Hides(SGD):
        def step(self):
            inner.step()

    inner = SGD(param_groups(model := Weights("wv"), {"match": "v", "schedule": 0.3}))
    scheduler = Scheduler(optimizer := Hides(inner.param_groups), 0.1)
    param_groups(model, HALF)  # as to print them
    assert loop(model, optimizer, scheduler, 8)["v"] == close([0.3] * 8)


def test_nor_after_a_resume_in_which_all_groups_are_at_one_floor():
    def build():
        return SgdConfig(momentum={"momentum": 1e-15, "dampening": 0}).init(model, 0.1, HALF)

    model = Weights("wv")
    loop(model, optimizer := build(), Fixed(None), 5)
    for group in optimizer.param_groups:
        group["lr"] = 0.01
    load([resumed := build()], save(optimizer))
    assert loop(model, resumed, Fixed(None), 8)["v"] == close([0.01] * 8)


@pytest.mark.parametrize("rule", [{"schedule": 0.5}, {"hyperparameters": {"momentum": 0.5}}], ids=min)
def test_so_is_a_schedule_that_nothing_follows(rule):
    model = Weights("wv")
    optimizer = SGD(param_groups(model, {"match": "v"} | rule), lr=0.1)
    with pytest.raises(ConfigError, match="group v has a schedule of its own, and nothing follows it"):
        loop(model, optimizer, Fixed(optimizer), 5)


@pytest.mark.parametrize(("schedule", "factors"), [(Fixed, [1] * 8), (from_0, range(8))])
def test_our_optimizers_rates_hold_the_ratios(schedule, factors):
    optimizer = SgdConfig().init(model := Weights("wv"), 0.1, HALF)
    moves = loop(model, optimizer, schedule(optimizer), 8)
    assert moves == {"w": close([0.1 * each for each in factors]), "v": close([0.05 * each for each in factors])}


@pytest.mark.parametrize("lr", [0.1, None])
@pytest.mark.parametrize("schedule", [one_cycle, ByHand])
def test_unless_all_are_then_given_one_rate(lr, schedule):
    optimizer = SgdConfig().init(model := Weights("wv"), lr, HALF)
    with pytest.raises(ConfigError, match=IGNORED):
        loop(model, optimizer, schedule(optimizer), 6)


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


@pytest.mark.parametrize("has_the_callback", [False, True])
def test_so_may_lightnings_finder(has_the_callback):
    model = Probe(lambda module: SGD(param_groups(module, [HALF, {"match": "u", "schedule": 0.3}]), lr=0.1), "wvu")
    trainer = make_trainer(ScheduleCallback(Linear(0.2, 0)), max_steps=4, limit_val_batches=0)
    tuner = Tuner(trainer if has_the_callback else make_trainer(limit_val_batches=0))
    tuner.lr_find(model, DataLoader(range(40)), num_training=30, update_attr=False, early_stop_threshold=None)
    trainer.fit(model, DataLoader(range(40)))
    assert model.moves["v"][-4:] == close([0.1, 0.075, 0.05, 0.025])


def test_and_its_search_for_a_batch_size():
    class Sized(Probe):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(range(400), batch_size=self.batch_size)

        val_dataloader = train_dataloader

    model = Sized(lambda module: SGD(param_groups(module, HALF), lr=0.1), "wv")
    Tuner(make_trainer(limit_val_batches=0)).scale_batch_size(model, max_trials=3)
    assert fit(0.2, model, max_steps=6).moves["v"][-6:] == close([0.1] * 6)


def test_the_groups_of_other_libraries_are_left_alone():
    model = Weights("wv")
    param_groups(model, HALF)
    optimizer = SGD([{"params": [model.w]}, {"params": [model.v], "lr_scale": 0.5}], lr=0.1)
    assert loop(model, optimizer, Fixed(optimizer), 8)["v"] == close([0.1] * 8)


@pytest.mark.parametrize("schedule", [Fixed, lambda optimizer: Scheduler(optimizer, 0.1)])
def test_no_hook_on_all_optimizers_is_left(schedule, global_hooks):
    model = Weights("wv")
    optimizer = SgdConfig().init(model, 0.1, HALF)
    assert global_hooks
    loop(model, optimizer, schedule(optimizer), 5)
    assert not global_hooks


def test_a_group_with_a_schedule_may_be_added_under_our_scheduler():
    model = Weights("wv")
    scheduler = Scheduler(optimizer := SGD([model.w]), 0.1)
    optimizer.add_param_group(param_groups(model, {"match": "v", "schedule": 0.3})[1])
    assert loop(model, optimizer, scheduler, 8)["v"] == close([0.3] * 8)


def test_torch_can_still_swap_the_parameters():
    groups = param_groups(model := Weights("wv"), HALF)
    torch.utils.swap_tensors(model.v, torch.nn.Parameter(torch.ones_like(model.v)))
    assert loop(model, optimizer := SGD(groups), Scheduler(optimizer, 0.1), 1)["v"] == close([0.05])


def test_a_step_can_be_compiled():
    model = Weights("wv")
    optimizer = torch.optim.Adam(param_groups(model, HALF))
    ByHand(optimizer, reads_the_scale=True).step()
    update(model, optimizer), model().backward()
    torch.compile(optimizer.step, backend="eager")()
    assert model.read() == pytest.approx({"w": -0.2, "v": -0.1}, rel=1e-4)


def under_timm(model, optimizer):
    scheduler = pytest.importorskip("timm.scheduler").StepLRScheduler(optimizer, 1, warmup_t=2, warmup_lr_init=0.04)
    return [(scheduler.step(t), update(model, optimizer)["v"])[1] for t in [0] * 6 + [1, 2]]


def test_timms_schedulers_apply_the_ratios():
    model = Weights("wv")
    assert under_timm(model, SGD(param_groups(model, HALF), lr=0.1)) == close([0.02] * 6 + [0.035, 0.05])


def test_so_timms_are_refused_for_rates_that_hold_them():
    model = Weights("wv")
    with pytest.raises(ConfigError, match="group v holds its lr_scale, and timm's scheduler applies that again"):
        under_timm(model, SgdConfig().init(model, 0.1, HALF))
    optimizer = SgdConfig().init(model, 0.1, HALF)
    assert loop(model, optimizer, from_0(optimizer), 8)["v"] == close([t / 20 for t in range(8)])
