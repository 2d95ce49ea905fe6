"""Schedules for a module's attributes, and for the settings of single groups and optimizers."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import lightning_sched as ls
from lightning_sched import ConfigError, Linear, ParamGroup, ScheduleCallback, Scheduler, ScheduleWarning, param_groups

from support.harness import ManualProbe, Memory, Probe, close, fit, make_trainer, messages, needs
from support.loops import Weights, load, loop, save, update


class WithValues(Probe):
    def __init__(self):
        super().__init__()
        self.temperature, self.encoder, self.seen = 9.0, nn.Sequential(nn.Dropout(0.9)), []
        self.register_buffer("momentum", torch.zeros((), dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        self.seen.append((self.temperature, self.encoder[0].p, self.momentum.item()))
        return super().training_step(batch, batch_idx)


VALUES = {"temperature": Linear(1.0, 5.0), "encoder.0.p": Linear(0.4, 0.0), "momentum": Linear(0.5, 0.9)}


def test_attributes_are_set_before_each_batch_and_logged():
    model, logger = WithValues(), Memory()
    buffer = model.momentum
    callback = ScheduleCallback(0.1, values=VALUES, plateau=ls.Plateau("metric", patience=0))
    limits = {"max_steps": 4, "accumulate_grad_batches": 2, "data": 2, "validate": True}
    fit(callback, model, logger=logger, log_every_n_steps=1, **limits)
    assert model.seen == [close((1 + t, 0.4 - t / 10, 0.5 + t / 10)) for t in range(4) for _ in range(2)]
    assert model.momentum is buffer
    assert logger.values("encoder.0.p") == close([0.4, 0.3, 0.2, 0.1])
    assert model.rates[-1] < 0.1, "the plateau has cut the rate, and left the values alone"


def test_values_are_checked_on_a_resume(caplog):
    whole = fit(ScheduleCallback(0.1, values=VALUES), WithValues(), max_steps=4, save=True)
    resume = {"max_steps": 4, "ckpt": 2}
    assert fit(ScheduleCallback(0.1, values=VALUES, on_resume="error"), WithValues(), **resume).seen == whole.seen[2:]
    changed = VALUES | {"momentum": 0.25}
    assert fit(ScheduleCallback(0.1, values=changed), WithValues(), **resume).seen[0][2] == 0.25
    assert "values.momentum: linear(" in messages(caplog)[-1]
    assert fit(ScheduleCallback(0.1, on_resume="checkpoint"), WithValues(), **resume).seen == whole.seen[2:]


def test_values_follow_the_first_scheduled_optimizer_and_may_have_their_own_clock():
    model, seen = ManualProbe(lambda batch: (1, 2)), []
    model.by_updates = model.by_samples = 0
    model.on_train_batch_end = lambda *_: seen.append((model.by_updates, model.by_samples))
    values = {"by_updates": Linear(0, 10, 10), "by_samples": Linear(0, 10, "10 samples")}
    fit(ScheduleCallback([None, 0.1], values=values), model, data=3, max_epochs=1)
    assert seen == [close((0, 0)), close((2, 1)), close((4, 2))]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("temperatur", "WithValues has no attribute temperatur; did you mean temperature"),
        ("encoder.1.p", "Sequential has no attribute 1"),
        ("encoder", "only a number or a tensor"),
        ("training", "only a number or a tensor"),
        ("global_rank", "cannot be set"),
    ],
)
def test_what_cannot_be_scheduled(path, message):
    model = WithValues()
    with pytest.raises(ConfigError, match=f"^values.{path}: .*{message}"):
        fit(ScheduleCallback(0.1, values={path: 0.5}), model, max_steps=1)
    assert not model.rates


def test_a_tensor_that_would_round():
    with pytest.raises(ConfigError, match=r"values\.momentum: is a tensor of torch\.bfloat16"):
        fit(ScheduleCallback(0.1, values={"momentum": 0.999}), WithValues(), max_steps=1, precision="bf16-true")


@pytest.mark.parametrize("wrap", [lambda module: module, checkpoint_wrapper, torch.compile])
def test_a_scheduler_sets_the_module_within_a_wrapper(wrap):
    def build():
        model = Weights()
        model.temperature = None
        optimizer = torch.optim.SGD(model.parameters())
        values = {"temperature": Linear(1.0, 5.0)}
        return model, optimizer, Scheduler(optimizer, 0.1, module=wrap(model), values=values, total_steps=4)

    first, second = build(), build()
    assert first[0].temperature == 1
    loop(*first, 2)
    assert (first[0].temperature, first[2].metrics) == (3, {"lr": 0.1, "temperature": 2})
    load(second[1:], save(*first[1:]))
    assert second[0].temperature == 3
    with pytest.raises(ConfigError, match="pass module="):
        Scheduler(first[1], 0.1, values={"temperature": 1})


def grouped(rules, ours=True, **options):
    model = Weights("wv")
    if ours:
        optimizer = ls.AdamWConfig(weight_decay=0.1).init(model, groups=rules)
    else:
        optimizer = torch.optim.AdamW(ls.param_groups(model, rules), weight_decay=0.1)
    return model, optimizer, Scheduler(optimizer, 0.1, total_steps=4, **options)


def settings(optimizer):
    return [(*group["betas"], group["weight_decay"]) for group in optimizer.param_groups]


@pytest.mark.parametrize("ours", [True, False])
def test_a_groups_schedule_wins_for_its_parameters_only(ours, caplog):
    own = {"momentum": Linear(0.1, 0.5), "weight_decay": Linear(0.8, 0.0)}
    rules, shared = [ParamGroup(match="v", hyperparameters=own)], {"momentum": 0.7, "beta_2": Linear(0.9, 0.5)}
    first = grouped(rules, ours, hyperparameters=shared)
    loop(*first, 2)
    assert settings(first[1]) == [close((0.7, 0.7, 0.1)), close((0.3, 0.7, 0.4))]
    logged = {"momentum": 0.7, "beta_2": 0.8, "momentum/v": 0.2, "weight_decay/v": 0.6}
    assert first[2].metrics == close({"lr": 0.1, "lr/default": 0.1, "lr/v": 0.1, **logged})

    same, without = grouped(rules, ours, hyperparameters=shared, on_resume="error"), grouped([], ours)
    load(same[1:], save(*first[1:]))
    assert settings(same[1]) == settings(first[1])
    load(without[1:], save(*first[1:]))
    assert settings(without[1]) == [(0.9, 0.999, 0.1)]
    assert "group default: hyperparameters.momentum: removed" in messages(caplog)[-1]


def test_the_last_rule_decides_between_a_decay_and_its_schedule():
    scheduled, fixed = ParamGroup(hyperparameters={"weight_decay": 0.5}), ParamGroup(match="v", weight_decay=0.0)
    assert [group["weight_decay"] for group in grouped([scheduled, fixed])[1].param_groups] == [0.5, 0]
    assert {group["weight_decay"] for group in grouped([fixed, scheduled])[1].param_groups} == {0.5}


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"alpha": 0.5}, "groups.v.hyperparameters.alpha: this group has no such number"),
        ({"beta_2": Linear(0.9, 1.1)}, "beta_2: is 1 at step 2, and must stay below 1"),
        ({"lr": 0.5}, "a group's rate follows its field schedule"),
    ],
)
def test_mistakes_in_a_groups_schedules(own, message):
    with pytest.raises(ConfigError, match=message):
        grouped([ParamGroup(match="v", hyperparameters=own)])


def test_a_rule_with_schedules_comes_back_from_a_file():
    rule = ParamGroup(match="v", hyperparameters={"momentum": Linear(0.1, 0.5, "1Mtok")})
    rule.save("rule.yaml")
    assert {ParamGroup.load("rule.yaml")} == {rule}


def test_each_optimizer_takes_its_own_hyperparameters():
    model = fit(ScheduleCallback(0.1, hyperparameters=[None, {"momentum": 0.5}]), ManualProbe(), data=2, max_epochs=1)
    assert model.moves == {"w": close([0.1, 0.1]), "v": close([0.1, 0.15])}
    for schedule, hyperparameters, message in [(0.1, [{}], "1 entries"), ([0.1, None], [{}, {"eps": 1}], "no effect")]:
        with pytest.raises(ConfigError, match=f"hyperparameters.*{message}"):
            fit(ScheduleCallback(schedule, hyperparameters=hyperparameters), ManualProbe(), max_epochs=1)


def test_a_group_with_its_own_decay_does_not_set_the_others_ratios():
    rule = ParamGroup(match="v", weight_decay=0.5, hyperparameters={"weight_decay": 0.3})
    optimizer = grouped([rule], hyperparameters={"weight_decay": 0.04})[1]
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.04, 0.3]


def test_a_groups_schedules_need_a_scheduler():
    model = Weights("wv")
    optimizer = ls.AdamWConfig().init(model, lr=0.1, groups=ParamGroup(match="v", hyperparameters={"momentum": 0.5}))
    with pytest.raises(ConfigError, match="a group with schedules of its own"):
        optimizer.step()
    assert Scheduler(optimizer, 0.5, relative=True).get_last_lr() == close([0.05, 0.05])


def test_a_value_and_a_hyperparameter_of_one_name_are_both_logged():
    logger, callback = Memory(), ScheduleCallback(0.1, values={"momentum": 0.996}, hyperparameters={"momentum": 0.5})
    fit(callback, WithValues(), max_steps=1, logger=logger, log_every_n_steps=1)
    assert (logger.values("momentum"), logger.values("values/momentum")) == ([0.5], [0.996])


def test_a_value_that_would_not_reach_the_batch():
    class Computed(WithValues):
        tau = property(lambda self: self.momentum.exp())
        alias = property(lambda self: self.momentum)

        def on_train_batch_start(self, batch, batch_idx):
            self.temperature = 7

    with pytest.warns(ScheduleWarning, match="values.temperature: something else has set it to 7"):
        fit(ScheduleCallback(0.1, values={"temperature": 1}), Computed(), max_steps=2)
    for values, message in [({"tau": 1}, "computed anew"), ({"momentum": 1, "alias": 2}, "the same tensor as")]:
        with pytest.raises(ConfigError, match=message):
            fit(ScheduleCallback(0.1, values=values), Computed(), max_steps=2)


@pytest.mark.parametrize("is_format_2", [False, True])
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_an_evaluation_from_a_checkpoint_has_its_values(stage, is_format_2):
    def model():
        probe = Probe(metrics=lambda module: module.share)
        probe.share, probe.test_step = 9.0, probe.validation_step
        return probe

    callback = ScheduleCallback(0.1, values={"share": Linear(1.0, 0.0)})
    fit(callback, model(), max_steps=4, save=True)
    if is_format_2:
        checkpoint = torch.load("3.ckpt")
        del checkpoint["callbacks"][callback.state_key]["optimizers"][0]["values"]
        torch.save(checkpoint, "3.ckpt")
    evaluate = getattr(make_trainer(callback), stage)
    assert evaluate(model(), torch.utils.data.DataLoader(range(2)), ckpt_path="3.ckpt", verbose=False) == [
        {"metric": 0.5}
    ]


@needs(torch="2.7")
def test_a_tensor_beta_is_filled_and_each_group_has_its_own():
    model, betas = Weights("wv"), (torch.tensor(0.9), torch.tensor(0.99))
    groups = param_groups(model, {"match": "v", "hyperparameters": {"momentum": 0.25}})
    optimizer = torch.optim.Adam(groups, betas=betas, foreach=False)
    scheduler = Scheduler(optimizer, 0.1, hyperparameters={"momentum": Linear(0.5, 0, 4)})
    captured = [group["betas"][0] for group in optimizer.param_groups]
    loop(model, optimizer, scheduler, 1)
    assert [each.item() for each in (*captured, betas[0])] == pytest.approx([0.375, 0.25, 0.9])


def test_the_hooks_before_a_batch_see_its_values_and_cannot_replace_them():
    class Hooked(WithValues):
        def on_train_epoch_start(self):
            at_the_start.append(self.temperature)

        def on_train_batch_start(self, batch, batch_idx):
            self.momentum.data.fill_(7)

    at_the_start = []
    model = fit(ScheduleCallback(0.1, values=VALUES), Hooked(), data=2, max_steps=4)
    assert at_the_start == close([1, 3])
    assert [momentum for *_, momentum in model.seen] == close([0.5, 0.6, 0.7, 0.8])
    assert "on_train_batch_start" not in vars(model.trainer.strategy)


def test_a_hook_may_put_a_scheduled_tensor_into_the_graph():
    class Early(WithValues):
        def on_train_batch_start(self, batch, batch_idx):
            self.product = self.w * self.momentum

        def loss(self):
            return self.product.sum()

    model = fit(ScheduleCallback(0.1, values=VALUES), Early(), max_steps=4)
    assert model.w.item() == close(-0.1 * (0.5 + 0.6 + 0.7 + 0.8))


def test_a_trainer_that_is_copied_in_mid_fit_goes_on_with_its_own_values():
    class Copies(WithValues):
        def on_train_epoch_end(self):
            copies.append(None if copies else copy.deepcopy(self.trainer))

    copies = []
    whole = fit(ScheduleCallback(0.1, values=VALUES), Copies(), data=2, max_steps=4)
    trainer = copies[0]
    trainer.fit(trainer.lightning_module, torch.utils.data.DataLoader(range(2)), [0])
    assert trainer.lightning_module.seen == whole.seen


def test_a_tensor_is_filled_in_inference_mode_too():
    model = Weights()
    model.register_buffer("momentum", torch.tensor(0.5))
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = ls.Scheduler(optimizer, 0.1, module=model, values={"momentum": ls.Linear(1, 0, 4)})
    update(model, optimizer)
    with torch.inference_mode():  # as around a teacher's update
        scheduler.step()
    assert model.momentum.item() == 0.75


@pytest.mark.parametrize(("batches", "refused_in"), [([0], 0), (range(30, 250), 101), ([100, 201], None)])
def test_a_tensor_that_batches_keep_overwriting_is_refused(batches, refused_in):
    (model := Weights()).register_buffer("tau", torch.tensor(0.0))
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = Scheduler(optimizer, 0.1, module=model, values={"tau": 1})

    @model.register_forward_pre_hook
    def overwrite(*_):
        if scheduler.last_epoch in batches:
            model.tau.fill_(7)

    with nullcontext() if refused_in is None else pytest.raises(ConfigError, match="for a batch that was to get 1"):
        loop(model, optimizer, scheduler, 250)
    assert scheduler.last_epoch == (250 if refused_in is None else refused_in)


@pytest.mark.parametrize("batch", [0, 2])
def test_a_value_that_a_batch_overwrites_is_refused(batch):
    class Overwrites(WithValues):
        calls = 0

        def loss(self):
            self.calls += 1
            self.temperature = 7 if self.calls > batch else self.temperature
            return super().loss()

    problem = r"values\.temperature: something else has set it to 7 for a batch that was to get 1"
    with pytest.raises(ConfigError, match=problem):
        fit(ScheduleCallback(0.1, values={"temperature": 1}), Overwrites(), max_steps=batch + 1)
    optimizer = torch.optim.SGD((model := Overwrites()).parameters())
    scheduler = Scheduler(optimizer, 0.1, module=model, values={"temperature": 1})
    with pytest.raises(ConfigError, match=problem):
        [(model.loss().backward(), optimizer.step(), scheduler.step()) for _ in range(batch + 1)]


def test_also_in_manual_optimization():
    model = ManualProbe()
    model.temperature, model.on_before_backward = 1.0, lambda _: setattr(model, "temperature", 7)
    with pytest.raises(ConfigError, match="has set it to 7 for a batch"):
        fit(ScheduleCallback(0.1, values={"temperature": 1}), model, max_epochs=1)
    assert len(model.rates) == 1


def test_also_at_the_update_where_a_teacher_would_use_it():
    class Late(WithValues):
        def on_before_optimizer_step(self, optimizer):
            self.momentum.fill_(0.996)

    with pytest.raises(ConfigError, match=r"values\.momentum: something else has set it"):
        fit(ScheduleCallback(0.1, values=VALUES), Late(), max_steps=1)


def test_but_not_at_the_dummy_step_of_a_distributed_checkpoint():
    optimizer = torch.optim.Adam((model := WithValues()).parameters())
    scheduler = Scheduler(optimizer, Linear(0, 1, 4), module=model, values={"momentum": Linear(0.5, 0.9, 4)})
    model.momentum.fill_(0.7)  # as the module's load does
    get_optimizer_state_dict(model, optimizer)
    scheduler.load_state_dict({}, step=2)
    model.loss().backward(), optimizer.step(), scheduler.step()
    assert model.momentum.item() == close(0.8)


def test_nor_after_a_cast_or_for_a_property_that_depends_on_the_mode():
    class WithModes(WithValues):
        noise = property(lambda self: self.temperature * self.training, lambda self, x: setattr(self, "temperature", x))

    optimizer = torch.optim.SGD((model := WithModes().float().eval()).parameters())
    scheduler = Scheduler(optimizer, 0.1, module=model, values={"momentum": 0.1, "noise": 0.3})
    model.double().train().loss().backward(), optimizer.step()
    assert (model.momentum.item(), model.noise, scheduler.last_epoch) == (pytest.approx(0.1), 0.3, 0)


def test_also_if_it_is_a_tensor():
    class Overwrites(WithValues):
        def loss(self):
            self.momentum.fill_(7)
            return super().loss()

    with pytest.raises(ConfigError, match=r"values\.momentum: something else has set it to"):
        fit(ScheduleCallback(0.1, values={"momentum": 0.9}), Overwrites(), max_steps=3)
    fit(ScheduleCallback(0.1, values={"momentum": Linear(0.1, 0.9)}), model := WithValues().float(), max_steps=4)
    assert [each[2] for each in model.seen] == pytest.approx([0.1, 0.3, 0.5, 0.7])


def test_so_is_a_hyperparameter_that_is_written_too_late_to_be_put_back():
    class Overwrites(Probe):
        def on_before_optimizer_step(self, optimizer):
            optimizer.param_groups[0]["momentum"] = 0.5

    with pytest.raises(ConfigError, match=r"At step 0 .* momentum of group group0: 0\.8 became 0\.5"):
        fit(ScheduleCallback(0.1, hyperparameters={"momentum": 0.8}), Overwrites(), max_steps=2)
