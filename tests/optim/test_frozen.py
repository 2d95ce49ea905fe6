"""A parameter that is unfrozen trains under its rules. One that the optimizer has lost is refused."""

import copy
import gc
import weakref
from itertools import product

import lightning as L
import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import BaseFinetuning
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from lightning_sched import ConfigError, LBFGSConfig, Linear, ParamGroup, ScheduleCallback, Scheduler, SgdConfig

from support.harness import ManualProbe, Probe, close, fit
from support.loops import Weights, load, loop, save, update
from support.wrappers import WRAPPERS

HALVED = [ParamGroup(match="v", lr_scale=0.5)]


def with_v_frozen(named=True, **arguments):
    model = Weights("wv")
    model.v.requires_grad_(False)
    return model, SgdConfig(momentum=arguments.pop("momentum", None)).init(
        model if named else model.parameters(), **arguments
    )


def test_it_trains_under_its_rules_without_a_scheduler():
    model, optimizer = with_v_frozen(lr=0.2, groups=HALVED)
    assert update(model, optimizer) == {"w": 0.2, "v": 0}
    optimizer.param_groups[0]["lr"] = 0.1
    model.v.requires_grad_()
    assert update(model, optimizer) == close({"w": 0.1, "v": 0.05})


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_it_keeps_its_rate_and_its_moments_through_a_resume(named, scheduler_first):
    def build():
        model, optimizer = with_v_frozen(named, momentum=0.5)
        return model, optimizer, Scheduler(optimizer, Linear(0.4, 0, 4))

    first, second = build(), build()
    loop(*first, 1)
    first[0].v.requires_grad_()
    assert loop(*first, 1)["v"] == close([0.3])
    load(second, save(*first), scheduler_first)
    assert loop(*second, 2)["v"] == close([0.2 * 1.5, 0.1 * 1.75])


def test_its_first_gradient_is_unscaled():
    model, optimizer = with_v_frozen(lr=0.1)
    model.float().v.requires_grad_()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model()).backward()
    scaler.step(optimizer)
    assert model.read() == pytest.approx({"w": -0.1, "v": -0.1})


def test_it_follows_a_torch_scheduler_or_is_refused():
    for groups in ([], HALVED):
        model, optimizer = with_v_frozen(lr=0.4, groups=groups)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        loop(model, optimizer, scheduler, 1)
        model.v.requires_grad_()
        if groups:
            with pytest.raises(ConfigError, match="v is unfrozen and needs a group of its own"):
                update(model, optimizer)
        else:
            assert loop(model, optimizer, scheduler, 2)["v"] == close([0.2, 0.1])


class Unfreezes(L.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 2:
            module.v.requires_grad_()


def of_torch(module):
    return torch.optim.SGD([{"params": [module.w]}, {"params": [module.v], "lr_scale": 0.5}])


@pytest.mark.parametrize("make", [lambda module: SgdConfig().init(module, groups=HALVED), of_torch])
def test_under_a_trainer_it_stays_unfrozen_after_a_resume(make, caplog):
    def run(**arguments):
        model = Probe(make, "wv")
        model.v.requires_grad_(False)
        return fit(Linear(0.5, 0), model, max_steps=5, callbacks=[Unfreezes()], **arguments).moves["v"]

    assert run(save=True) == close([0, 0, 0.15, 0.1, 0.05])
    assert run(ckpt=3) == close([0.1, 0.05])
    assert "unfrozen, as in the saved run: v" in caplog.text


@pytest.mark.parametrize("name", ["Lookahead", "Plain", "AddsToTheInner", "Subclass", "Nested"])
def test_it_joins_within_a_wrapper_too(name):
    def run(**arguments):
        model = Probe(lambda module: WRAPPERS[name](SgdConfig().init(module, groups=HALVED)), "wv")
        model.v.requires_grad_(False)
        return fit(Linear(0.5, 0), model, max_steps=5, callbacks=[Unfreezes()], **arguments).moves["v"]

    assert run(save=True) == close([0, 0, 0.15, 0.1, 0.05])
    assert run(ckpt=3) == close([0.1, 0.05])
    model, inner = with_v_frozen(groups=HALVED)
    scheduler = Scheduler(optimizer := WRAPPERS[name](inner), Linear(0.4, 0, 4))
    loop(model, optimizer, scheduler, 1)
    model.v.requires_grad_()
    assert loop(model, optimizer, scheduler, 2)["v"] == close([0.15, 0.1])


def test_a_second_fit_leaves_it_frozen_if_the_program_has_frozen_it_again():
    model = Probe(of_torch, "wv")
    model.v.requires_grad_(False)
    fit(0.1, model, max_steps=4, callbacks=[Unfreezes()])
    model.v.requires_grad_(False)
    model.trainer.fit_loop.epoch_loop.max_steps = 6
    model.trainer.fit(model, torch.utils.data.DataLoader(range(8)))
    assert model.moves["v"] == close([0, 0, 0.05, 0.05, 0, 0])


@pytest.mark.parametrize("schedule", [0.1, None])
@pytest.mark.parametrize("backward_passes", [1, 2])
def test_a_toggle_keeps_another_optimizers_gradient_out_of_its_first_update(backward_passes, schedule):
    class Gan(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.generator, self.critic = False, Weights(), Weights("wv")
            self.critic.v.requires_grad_(False)

        def configure_optimizers(self):
            return [SgdConfig().init(each, lr=0.1) for each in (self.generator, self.critic)]

        def training_step(self, batch, batch_idx):
            self.critic.v.requires_grad_(batch_idx > 0)
            for optimizer, passes in zip(self.optimizers(), (backward_passes, 1)):
                self.toggle_optimizer(optimizer)
                for _ in range(passes):
                    self.manual_backward(self.generator() + self.critic())
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

    assert fit(schedule, Gan(), max_epochs=1, data=3).critic.read() == close({"w": -0.3, "v": -0.2})


def test_it_keeps_its_gradients_if_the_rest_is_frozen_in_its_place():
    model, optimizer = with_v_frozen(lr=0.1)
    model.w.requires_grad_(False), model.v.requires_grad_()
    model().backward()
    assert update(model, optimizer) == close({"w": 0, "v": 0.2})
    model().backward()
    model.w.requires_grad_()
    assert update(model, optimizer) == close({"w": 0.1, "v": 0.2})


@pytest.mark.parametrize("stages", [["uv"], ["u", "v"]])
def test_it_keeps_its_moments_through_a_distributed_checkpoint(stages):
    def build():
        model = Weights("wuv")
        model.u.requires_grad_(False), model.v.requires_grad_(False)
        optimizer = SgdConfig(momentum=0.5).init(model)
        return model, optimizer, Scheduler(optimizer, Linear(0.4, 0, 8), module=model)

    def state(model, optimizer, scheduler):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)), scheduler=scheduler)

    first, second = build(), build()
    for names in ["", *stages]:
        for model, name in product((first[0], second[0]), names):
            getattr(model, name).requires_grad_()
        loop(*first, 1)
    dcp.save(state(*first), checkpoint_id="saved")
    dcp.load(loaded := state(*second), checkpoint_id="saved")
    set_state_dict(*second[:2], model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    assert loop(*second, 2) == loop(*first, 2)
    still_frozen = build()
    dcp.load(loaded := state(*still_frozen), checkpoint_id="saved")
    with pytest.raises((RuntimeError, KeyError), match="'u'"):  # and its moments are not lost in silence
        set_state_dict(*still_frozen[:2], model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])


def test_one_without_a_gradient_does_not_stop_a_run_that_starts_at_rate_0():
    model, optimizer = with_v_frozen(momentum=0.5)
    scheduler = Scheduler(optimizer, Linear(0, 0.4, 4))
    model.v.requires_grad_()
    for _ in range(2):
        model.w.sum().backward()
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
    assert model.read() == close({"w": -0.15, "v": 0})


def test_one_that_another_optimizer_holds_is_left_to_it():
    class Shared(ManualProbe):
        def configure_optimizers(self):
            self.v.requires_grad_(False)
            return SgdConfig().init(self), torch.optim.SGD([self.v])

    model = fit(
        ScheduleCallback([0.1, 0.2]),
        Shared(lambda batch: (1, int(batch > 1))),
        max_epochs=1,
        data=4,
        callbacks=[Unfreezes()],
    )
    assert model.v.item() == close(-0.4)


def test_a_group_that_the_user_adds_gets_the_rules_and_is_split_by_them():
    model = Weights("wuv")
    model.u.requires_grad_(False), model.v.requires_grad_(False)
    optimizer = SgdConfig().init(model, lr=0.1, groups=[*HALVED, ParamGroup(match="u", weight_decay=0.25)])
    optimizer.add_param_group({"params": [model.u.requires_grad_(), model.v.requires_grad_()], "lr": 0.02})
    assert [(each["lr"], each["weight_decay"]) for each in optimizer.param_groups] == [
        (0.1, 0),
        (0.02, 0.25),
        (0.01, 0),
    ]
    assert update(model, optimizer) == close({"w": 0.1, "u": 0.02, "v": 0.01})


def test_the_model_does_not_keep_the_optimizer_alive():
    model, optimizer = with_v_frozen(lr=0.1)
    optimizer = weakref.ref(optimizer)
    gc.collect()
    assert optimizer() is None
    assert not model.v._post_accumulate_grad_hooks


def test_a_parameter_that_is_replaced_after_the_optimizer_was_built_is_refused():
    class Replaces(Probe):
        def on_train_start(self):
            self.v = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))

    with pytest.raises(ConfigError, match="v would never train"):
        fit(0.1, Replaces(names="wv"), max_steps=1)
    model = Weights()
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = Scheduler(optimizer, 0.1, module=model)
    model.load_state_dict({"w": torch.ones(1)}, assign=True)
    with pytest.raises(ConfigError, match="w would never train"):
        loop(model, optimizer, scheduler, 1)


@pytest.mark.parametrize("is_before_the_scheduler", [False, True])
def test_our_optimizer_knows_its_model_for_that(is_before_the_scheduler):
    optimizer = SgdConfig().init(model := Weights("wv"))
    scheduler = None if is_before_the_scheduler else Scheduler(optimizer, 0.1)
    model.v = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
    with pytest.raises(ConfigError, match="v would never train"):
        loop(model, optimizer, scheduler or Scheduler(optimizer, 0.1), 1)


def test_without_keeping_it_alive():
    scheduler = Scheduler(SgdConfig().init(model := Weights()), 0.1)
    model = weakref.ref(model)
    assert (model(), copy.deepcopy(scheduler).get_last_lr()) == (None, [0.1])


def test_so_is_one_that_is_replaced_in_mid_run_and_keeps_its_last_gradient():
    model = Weights("wv")
    scheduler = Scheduler(optimizer := torch.optim.SGD(model.parameters()), 0.1, module=model)
    loop(model, optimizer, scheduler, 5)
    model().backward()
    model.v = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
    with pytest.raises(ConfigError, match="v would never train"):
        loop(model, optimizer, scheduler, 100)


def test_a_probe_on_a_backbone_that_is_neither_frozen_nor_trained_is_not_refused():
    model = fit(0.1, Probe(lambda module: torch.optim.SGD([module.w]), "wv"), max_steps=2)
    assert model.rates == close([0.1, 0.1])


def test_a_changed_rule_reaches_it_at_a_resume(caplog):
    def build(decay):
        model, optimizer = with_v_frozen(groups={"match": "v", "weight_decay": decay})
        model.v.requires_grad_()
        return model, optimizer, Scheduler(optimizer, 0.1)

    first, second = build(0.1), build(0.5)
    loop(*first, 2)
    load(second, save(*first))
    assert loop(*second, 1)["v"] == close([0.1 * (1 + 0.5 * first[0].v.item())])
    assert "weight_decay: 0.1 -> 0.5" in caplog.text


def test_it_joins_a_copy_of_the_optimizer_too_and_lbfgs_refuses_it():
    model, optimizer = copy.deepcopy(with_v_frozen(lr=0.2, groups=HALVED))
    lbfgs = LBFGSConfig().init(model, lr=1)
    model.v.requires_grad_()
    assert update(model, optimizer) == close({"w": 0.2, "v": 0.1})
    for _ in range(2):  # a loop that catches the error must not go on without it
        with pytest.raises(ConfigError, match="LBFGS cannot take in v"):
            lbfgs.step(model)


class LeavesTheBiasOut(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(module.backbone)
            optimizer.add_param_group({"params": [module.backbone.weight], "lr": 0.01})


def test_a_finetuning_callback_says_what_trains_also_after_a_run_with_torchs_optimizer():
    def run(make, **arguments):
        model = Probe(make)
        model.backbone = torch.nn.Linear(1, 1).double()
        return fit(0.1, model, data=2, max_epochs=3, callbacks=[LeavesTheBiasOut()], **arguments).moves

    assert run(SgdConfig().init)["backbone.bias"] == [0] * 6
    run(lambda module: torch.optim.SGD([module.w]), save=True)
    assert run(SgdConfig().init, ckpt=3)["backbone.weight"] == close([0.01] * 3)


def test_a_head_that_is_replaced_after_freezing_the_model_is_refused():
    model = Weights("wv")
    scheduler = Scheduler(optimizer := torch.optim.SGD(model.parameters()), 0.1, module=model)
    model.requires_grad_(False)
    model.v = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
    with pytest.raises(ConfigError, match="v would never train"):
        loop(model, optimizer, scheduler, 1)


def test_an_outside_tensor_may_fall_idle_beside_a_parameter_that_is_left_out():
    model, outside = Weights("wv"), torch.zeros(1, requires_grad=True)
    scheduler = Scheduler(optimizer := torch.optim.SGD([model.w, outside]), 0.1, module=model)
    for step in range(110):
        optimizer.zero_grad()
        (model() + (outside.sum() if step < 5 else 0)).backward()
        optimizer.step(), scheduler.step()
    assert model.read() == close({"w": -11, "v": 0})


def test_an_unfrozen_parameter_may_get_an_optimizer_of_its_own():
    model = Weights("wv")
    model.v.requires_grad_(False)
    schedulers = [Scheduler(torch.optim.SGD([model.w]), 0.1, module=model)]
    schedulers.append(Scheduler(torch.optim.SGD([model.v.requires_grad_()]), 0.2, module=model))
    model().backward()
    for scheduler in schedulers:
        scheduler.optimizer.step(), scheduler.step()
    assert model.read() == close({"w": -0.1, "v": -0.2})
