"""Groups that are added or rescaled mid-run, and what the user is shown of their rates."""

import copy
import logging
import re

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from torch.optim import SGD

from lightning_sched import (
    ConfigError,
    Constant,
    Cosine,
    LayerDecay,
    ScheduleCallback,
    Scheduler,
    ScheduleWarning,
    SgdConfig,
    Warmup,
)
from lightning_sched import param_groups as grouped
from lightning_sched.config.errors import Messages
from lightning_sched.engine.engine import Engine
from lightning_sched.engine.ranks import Ranks
from lightning_sched.plan.options import Options

from support.harness import AddsGroup, Probe, close, cosine, fit, messages
from support.loops import Weights, load, loop, save
from support.wrappers import Chain


class Rescales(L.Callback):
    def __init__(self, scales, hook="on_train_batch_start"):
        def rescale(trainer, *_):
            if trainer.global_step in scales:
                trainer.optimizers[0].param_groups[-1]["lr_scale"] = scales[trainer.global_step]

        setattr(self, hook, rescale)


def two_groups(model, second=0.25):
    return SGD([{"params": [model.w]}, {"params": [model.v], "lr": second}], lr=1.0)


def scheduled(second=0.25, **options):
    model = Weights("wv")
    optimizer = two_groups(model, second)
    return model, optimizer, Scheduler(optimizer, 0.1, **options)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end", "on_before_backward"])
def test_an_lr_scale_that_is_set_mid_run_applies_is_announced_and_resumes(hook, caplog):
    expected = cosine(0.1, 6)[:2] + cosine(0.05, 6, 2)
    assert fit(Cosine(0.1), max_steps=6, callbacks=[Rescales({2: 0.5}, hook)], save=True).rates == close(expected)
    assert messages(caplog) == ["From step 2 on:\n  group group0: lr_scale: 1.0 -> 0.5"]
    caplog.clear()
    assert fit(ScheduleCallback(Cosine(0.1), on_resume="error"), max_steps=6, ckpt=4).rates == close(expected[4:])
    assert messages(caplog) == []


def test_a_scale_can_be_changed_and_removed_also_after_a_resume():
    model, optimizer, scheduler = scheduled()
    for scale in (2, 0):
        optimizer.param_groups[1]["lr_scale"] = scale
        assert scheduler.get_last_lr() == close([0.1, 0.1 * scale])
        assert loop(model, optimizer, scheduler, 1)["v"] == close([0.1 * scale])
    resumed = scheduled()
    load(resumed, save(model, optimizer, scheduler))
    assert loop(*resumed, 1)["v"] == [0]
    del resumed[1].param_groups[1]["lr_scale"]
    assert loop(*resumed, 1)["v"] == close([0.025])


def test_a_ratio_that_is_changed_in_the_config_wins_over_a_scale_from_mid_run(caplog):
    first, second = scheduled(), scheduled(second=0.75)
    first[1].param_groups[1]["lr_scale"] = 0.5
    loop(*first, 1)
    load(second, save(*first))
    assert loop(*second, 1)["v"] == close([0.075])
    assert "group group1: lr_scale: 0.5 -> 0.75" in messages(caplog)[-1]


def test_a_scale_acts_within_a_cooldown():
    first, (model, optimizer, scheduler) = scheduled(), scheduled(cooldown_from_checkpoint=4)
    loop(*first, 1)
    load([model, optimizer, scheduler], save(*first))
    assert loop(model, optimizer, scheduler, 2)["v"] == close([0.025, 0.01875])
    optimizer.param_groups[1]["lr_scale"] = 1
    assert loop(model, optimizer, scheduler, 2) == {"w": close([0.05, 0.025]), "v": close([0.05, 0.025])}


def test_a_scale_that_changes_at_every_update_is_announced_ten_times(caplog):
    scales = {step: 1 / (step + 2) for step in range(20)}
    model = fit(1.0, data=20, max_steps=20, callbacks=[Rescales(scales)])
    assert model.rates == close(list(scales.values()))
    assert ["are not announced" in message for message in messages(caplog)] == [False] * 9 + [True]


@pytest.mark.parametrize("scale", [-1, float("nan"), "half"])
def test_a_bad_scale_stops_the_run(scale):
    with pytest.raises(ConfigError, match=r"^group group0\.lr_scale: "):
        fit(0.1, max_steps=4, callbacks=[Rescales({2: scale})])


def only_w(model):
    return SGD([model.w], lr=0.7)


class Unfreezes(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 0:
            self.unfreeze_and_add_param_group(module.backbone, optimizer, lr=1e-4, initial_denom_lr=1)


def test_a_group_that_joins_in_the_warmup_peaks_at_its_own_rate(caplog):
    model = Probe(only_w)
    model.backbone = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    fit(Warmup(1e-3, 100), model, 101, max_steps=101, callbacks=[Unfreezes()])
    assert model.moves["backbone.weight"] == pytest.approx([1e-6 * min(t + 1, 100) for t in range(101)])
    assert messages(caplog) == [
        "Group group1 was added at step 0, and follows the schedule at a ratio of 0.1. Its rate is 1e-06 now, and "
        "peaks at 0.0001. For another ratio, give it an lr_scale in the place of an lr."
    ]


ADDS = {
    "a fraction": (lambda own, *parts: own.unfreeze_and_add_param_group(*parts), 0.01),
    "the whole": (lambda own, *parts: own.unfreeze_and_add_param_group(*parts, initial_denom_lr=1), 0.1),
    "a rate": (lambda own, *parts: own.unfreeze_and_add_param_group(*parts, lr=0.02), 0.02),
    "a rate, by the class": (lambda _, *parts: BaseFinetuning.unfreeze_and_add_param_group(*parts, lr=0.02), 0.02),
    "a fraction, by the class": (lambda _, *parts: BaseFinetuning.unfreeze_and_add_param_group(*parts), 0.01),
    "a fraction, by hand": (
        lambda own, layer, opt: own.unfreeze_and_add_param_group(layer, opt, lr=opt.param_groups[0]["lr"] / 5),
        0.02,
    ),
    "the default": (lambda own, *parts: own.unfreeze_and_add_param_group(*parts, lr=0.7), 0.1),
    "no rate": (lambda _, layer, opt: opt.add_param_group({"params": layer.requires_grad_().parameters()}), 0.1),
}


@pytest.mark.parametrize(("add", "peak"), ADDS.values(), ids=ADDS)
def test_finetuning_in_the_warmup_keeps_a_fraction_and_peaks_at_a_given_rate(add, peak):
    class Later(Unfreezes):
        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:  # where the rate is 0.03
                add(self, module.backbone, optimizer)
                assert not hasattr(copy.deepcopy(self).unfreeze_and_add_param_group, "remove")

    model, callback = Probe(only_w), Later()
    model.backbone = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    fit(Warmup(0.1, 10), model, 2, max_epochs=6, callbacks=[callback])
    assert model.moves["backbone.weight"][2:10] == close([peak * (t + 1) / 10 for t in range(2, 10)])
    assert model.moves["w"][:10] == close([0.01 * (t + 1) for t in range(10)])
    assert not {"on_train_epoch_start", "unfreeze_and_add_param_group"} & {*vars(callback)}


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
@pytest.mark.parametrize("step", [2, 6])
def test_finetuning_from_another_hook_of_a_second_callback_keeps_its_fraction(step, hook):
    class Idle(Unfreezes):
        def finetune_function(self, *_):
            pass

    def unfreeze(self, trainer, module, *_):
        if trainer.global_step == step:
            owner = BaseFinetuning if "epoch" in hook else self
            owner.unfreeze_and_add_param_group(module.backbone, trainer.optimizers[0])

    model, callbacks = Probe(only_w), [Idle(), type("Second", (Idle,), {hook: unfreeze})()]
    model.backbone = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    moves = fit(Warmup(Cosine(0.1), 4), model, 2, max_steps=10, callbacks=callbacks).moves
    assert moves["backbone.weight"][step:] == close([rate / 10 for rate in moves["w"][step:]])


def test_a_group_that_is_added_to_an_optimizer_without_a_rate_peaks_at_its_own():
    def make(model):
        optimizer = SgdConfig().init([model.w])
        optimizer.add_param_group({"params": [model.v], "lr": 0.01})
        return optimizer

    expected, model = {"w": close(cosine(0.1, 4)), "v": close(cosine(0.01, 4))}, Weights("wv")
    optimizer = make(model)
    assert loop(model, optimizer, Scheduler(optimizer, Cosine(0.1), total_steps=4), 4) == expected
    assert fit(Cosine(0.1), Probe(make, "wv"), max_steps=4, save=True).moves == expected
    assert fit(Cosine(0.1), Probe(make, "wv"), max_steps=4, ckpt=2).moves["v"] == close(cosine(0.01, 4, 2))


def test_the_same_in_a_loop_whose_warmup_starts_at_0():
    model = Weights("wv")
    optimizer = SGD([model.w], lr=0.7)
    scheduler = Scheduler(optimizer, Warmup(0.1, 2, initial_lr=0))
    optimizer.add_param_group({"params": [model.v], "lr": 0.02})
    assert loop(model, optimizer, scheduler, 4)["v"] == close([0, 0.01, 0.02, 0.02])


@pytest.mark.parametrize("keys", [{}, {"lr": 0.7}, {"lr": float("0.7")}])
def test_a_rate_that_equals_the_optimizers_default_is_inherited(keys, caplog):
    model = fit(Cosine(0.1), Probe(only_w, "wv"), max_steps=4, callbacks=[AddsGroup("on_train_batch_start", **keys)])
    assert model.moves["v"][2:] == close(cosine(0.1, 4, 2))
    assert messages(caplog) == [
        "Group group1 was added at step 2, and follows the schedule at a ratio of 1, since its rate is the optimizer's "
        "default. Its rate is 0.05 now, and peaks at 0.05."
    ]


@pytest.mark.parametrize(("schedule", "rate", "ratio"), [(Cosine(0.1), 0.2, 4), (Warmup(0.1, 3), 0.01, 0.1)])
def test_a_group_that_cannot_outgrow_its_rate_or_the_schedule_is_only_announced(schedule, rate, ratio, caplog):
    fit(schedule, Probe(only_w, "wv"), max_steps=4, callbacks=[AddsGroup("on_train_batch_start", lr=rate)])
    assert f"at a ratio of {ratio}. Its rate is {rate} now" in messages(caplog)[0]


def test_base_finetunings_tenth_is_kept_even_if_it_is_the_optimizers_default():
    class AtATenth(Unfreezes):
        def finetune_function(self, module, epoch, optimizer):
            self.unfreeze_and_add_param_group(module.backbone, optimizer)

    model = Probe(lambda module: SGD([module.w], lr=1e-3))
    model.backbone = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    assert fit(1e-2, model, max_steps=2, callbacks=[AtATenth()]).moves["backbone.weight"] == close([1e-3] * 2)


def test_a_schedule_in_a_group_that_is_written_by_hand():
    def probe(key, own=None):
        return Probe(lambda model: SGD([{"params": [model.w]}, {"params": [model.v], key: own or Cosine(0.5)}]), "wv")

    for own in (Cosine(0.5), 0.5, {"type": "constant", "lr": 0.5}, lambda t: 0.5):
        with pytest.raises(ConfigError, match="has no effect in a parameter group; name it lr_schedule"):
            fit(0.1, probe("schedule", own), max_steps=4)
    assert fit(0.1, probe("lr_schedule", 0.5), max_steps=2).moves["v"] == close([0.5, 0.5])
    with pytest.raises(ConfigError, match="name it lr_schedule"):
        fit(0.1, Probe(only_w, "wv"), max_steps=4, callbacks=[AddsGroup("on_train_batch_start", schedule=Cosine(0.5))])
    assert fit(0.1, probe("lr_schedule"), max_steps=4, save=True).moves["v"] == close(cosine(0.5, 4))
    assert fit(0.1, probe("lr_schedule"), max_steps=4, ckpt=2).moves["v"] == close(cosine(0.5, 4, 2))


def test_a_scale_from_before_the_first_update_may_change_at_a_resume():
    assert fit(0.1, max_steps=2, callbacks=[Rescales({0: 0.5}, "on_fit_start")], save=True).rates == close([0.05] * 2)
    assert fit(0.1, max_steps=3, callbacks=[Rescales({0: 0.1}, "on_fit_start")], ckpt=2).rates == close([0.01])


def test_a_scheduler_starts_with_the_table_of_its_groups(caplog):
    caplog.set_level(logging.INFO, "lightning_sched")
    model = Weights("wvu")
    groups = [{"params": [model.w]}, {"params": [model.v], "lr": 0.25, "weight_decay": 0.1}]
    groups += grouped(torch.nn.Linear(100, 10), [{"name": "head", "schedule": 0.5}])
    Scheduler(SGD(groups, lr=1.0), Warmup(0.1, 2))
    assert [re.split(r"\s{2,}", line) for line in messages(caplog)[0].splitlines()[1:]] == [
        ["group", "optimizer", "parameters", "follows", "first rate", "peak", "decay"],
        ["group0", "sgd", "1", "schedule", "0.05", "0.1", "0"],
        ["group1", "sgd", "1", "schedule x 0.25", "0.0125", "0.025", "0.1"],
        ["head", "sgd", "1,010", "own schedule", "0.5", "0.5", "0"],
    ]


def test_a_changed_layer_decay_is_summed_up_in_short_numbers(caplog):
    def build(decay, weight_decay):
        model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(12)))
        optimizer = SGD(grouped(model, [LayerDecay(decay, "*")]), lr=1.0, weight_decay=weight_decay)
        return optimizer, Scheduler(optimizer, 0.1)

    load(build(0.75, 0.2), save(*build(0.8, 0.1)))
    assert messages(caplog)[-1].splitlines()[1:3] == [
        "  lr_scale of 12 groups: from 0.06872 -> 0.03168 (layer0) to 0.8 -> 0.75 (layer11)",
        "  weight_decay of 12 groups: 0.1 -> 0.2",
    ]


def test_an_added_group_is_announced_with_its_rates_from_here_on_under_the_plateau(caplog):
    model = Weights("wvu")
    optimizer = only_w(model)
    scheduler = Scheduler(optimizer, Cosine(0.8), total_steps=4, plateau={"monitor": "m", "factor": 0.5, "patience": 0})
    loop(model, optimizer, scheduler, 2)
    for _ in range(2):
        scheduler.observe(1.0)
    optimizer.add_param_group({"params": [model.v], "lr_scale": 0.5})
    optimizer.add_param_group({"params": [model.u], "lr_schedule": lambda t: [1, 1, 0.2, 0.6][t]})
    scheduler.get_last_lr()
    assert [message.partition(", and ")[2] for message in messages(caplog)] == [
        "follows the schedule at a ratio of 0.5. Its rate is 0.1 now, and peaks at 0.1.",
        "follows its own schedule at a ratio of 1. Its rate is 0.1 now, and peaks at 0.3.",
    ]


def test_a_scale_that_was_constructed_can_be_removed():
    optimizer = SGD([{"params": [torch.zeros(1)], "lr_scale": 0.5}])
    scheduler = Scheduler(optimizer, 0.1)
    del optimizer.param_groups[0]["lr_scale"]
    assert scheduler.get_last_lr() == [0.1]


def test_a_group_that_inherits_the_rate_of_the_optimizer_inside_a_wrapper():
    model = Weights("wv")
    optimizer = Chain(only_w(model))
    optimizer.defaults = {}
    scheduler = Scheduler(optimizer, 0.1)
    optimizer.add_param_group({"params": [model.v]})
    assert loop(model, optimizer, scheduler, 1)["v"] == close([0.1])


def test_one_group_may_have_a_tensor_as_its_rate_and_another_a_number():
    model = Weights("wv")
    optimizer = two_groups(model, torch.tensor(0.25, dtype=torch.float64))
    assert loop(model, optimizer, Scheduler(optimizer, 0.1), 1) == {"w": close([0.1]), "v": close([0.025])}


def test_under_a_scheduler_an_added_groups_overwritten_rate_is_put_back():
    model = Weights("wv")
    optimizer = only_w(model)
    scheduler = Scheduler(optimizer, 0.1)
    optimizer.add_param_group({"params": [model.v], "lr": torch.tensor(0.05, dtype=torch.float64)})
    loop(model, optimizer, scheduler, 1)
    optimizer.param_groups[1]["lr"].fill_(0.5)
    with pytest.warns(ScheduleWarning, match="overwrote the rate of group group1"):
        assert loop(model, optimizer, scheduler, 1)["v"] == close([0.05])


def test_a_group_that_is_added_at_rate_0_is_refused_with_its_step():
    with pytest.raises(ConfigError, match="added at step 0, while the rate is 0"):
        adds = AddsGroup("on_train_batch_start", 0, lr=0)
        fit(Warmup(0.1, 2, initial_lr=0), Probe(only_w, "wv"), max_steps=4, callbacks=[adds])


def test_the_table_names_a_foreign_optimizer_by_its_class_and_number():
    optimizers = [torch.optim.NAdam([torch.zeros(1)]) for _ in range(2)]
    engine = Engine(Messages(), Options(), Constant(0.1), optimizers, None, Ranks())
    engine.start(lambda *_: {})
    assert [line.split()[1] for line in engine.group_table().splitlines()[1:]] == ["optimizer", "NAdam", "NAdam-1"]


def test_an_added_group_peaks_at_its_rate_even_if_a_function_has_a_narrow_peak():
    model = Weights("wv")
    optimizer = torch.optim.SGD([model.w])
    scheduler = Scheduler(optimizer, lambda t: 0.1 * min((t + 1) / 10, 10 / (t + 1)), total_steps=10**6)
    optimizer.add_param_group({"params": [model.v], "lr": 0.01})
    scheduler.get_last_lr()
    assert max(loop(model, optimizer, scheduler, 20)["v"]) == close(0.01)
    scheduler.release()


@pytest.mark.parametrize(("keys", "rate"), [({"lr": 1e-3}, 1e-3), ({}, 0.1)])
def test_an_added_group_may_be_given_the_number_that_is_the_constructors_default(keys, rate):
    model = Weights("wv")
    optimizer = SGD([model.w])
    scheduler = Scheduler(optimizer, 0.1)
    loop(model, optimizer, scheduler, 2)
    optimizer.add_param_group({"params": [model.v], **keys})
    assert loop(model, optimizer, scheduler, 2)["v"] == close([rate] * 2)


@pytest.mark.parametrize("peak", [7e-4, 5e-4, 3e-4])
def test_a_function_is_not_taken_to_mean_one_of_many_layers_rates(peak):
    model = Weights("abcdefgh")
    optimizer = SGD([{"params": [each], "lr": 1e-3 * 0.8**k} for k, each in enumerate(model.parameters())])
    assert loop(model, optimizer, Scheduler(optimizer, lambda t: peak), 1)["b"] == close([0.8 * peak])
