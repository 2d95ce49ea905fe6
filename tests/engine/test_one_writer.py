"""A scheduled value has one writer, until `release()` hands the optimizer over. Under both adapters."""

import copy
import gc
import io
import json
import weakref

import lightning as L
import pytest
import torch
from torch.optim import SGD, lr_scheduler
from torch.optim.swa_utils import SWALR

import lightning_sched as ls
from lightning_sched import ConfigError, Cosine, Linear, ScheduleCallback, Scheduler, ScheduleWarning

from support.harness import Memory, Probe, close, cosine, fit, messages
from support.loops import Weights, load, loop, save, update

TORCHS = [lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.9), lambda optimizer: SWALR(optimizer, 0.01, 5)]
ORDERS = {"optimizer first": (0, 1, 2), "optimizer last": (0, 2, 1)}


def build(schedule=0.1, **arguments):
    model = Weights()
    optimizer = SGD(model.parameters(), lr=1.0)
    return model, optimizer, Scheduler(optimizer, schedule, **arguments)


class At(L.Callback):
    """Calls `action(callback, optimizer)` before update `step`."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.action(trainer.callbacks[0], trainer.optimizers[0])


@pytest.mark.parametrize("steps_ours", [True, False])
@pytest.mark.parametrize("updates", [0, 2])
@pytest.mark.parametrize("make", TORCHS)
def test_a_torch_scheduler_beside_a_scheduler_is_refused_before_the_next_update(make, updates, steps_ours):
    model, optimizer, scheduler = build()
    loop(model, optimizer, scheduler, updates)
    theirs, before = make(optimizer), model.read()
    with pytest.raises(ConfigError, match=r"has a scheduler.*as Scheduler does.*call release\(\)"):
        loop(model, optimizer, scheduler if steps_ours else theirs, 1)
    assert model.read() == before


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_a_load_does_not_hide_a_torch_scheduler(order):
    states, parts = save(*build()), build()
    SWALR(parts[1], 0.01)
    for index in order:
        parts[index].load_state_dict(states[index])
    with pytest.raises(ConfigError, match="has a scheduler"):
        loop(*parts, 1)


def test_a_torch_scheduler_that_joins_a_fit_is_refused_before_the_next_update():
    model = Probe()
    with pytest.raises(ConfigError, match=r"as ScheduleCallback does.*call release\(\)"):
        fit(0.1, model, max_steps=4, callbacks=[At(2, lambda _, optimizer: lr_scheduler.LinearLR(optimizer))])
    assert model.rates == close([0.1, 0.1])


@pytest.mark.parametrize("make", [torch.optim.AdamW, ls.AdamWConfig().init])
def test_an_optimizer_that_is_loaded_at_its_own_rate_does_not_start_over(make):
    update(model := Weights(), trained := make(model.parameters(), lr=0.1))

    def loaded(module):
        load([optimizer := make(module.parameters(), lr=0.1)], save(trained))
        return optimizer

    with pytest.raises(ConfigError, match="loaded by hand"):
        fit(0.1, Probe(loaded), max_steps=1)


class Decoupled(SGD):
    """Like Composer's and flashoptim's optimizers, it scales its decay by `lr / initial_lr`."""

    def __init__(self, model, is_a_default=False):
        super().__init__([{"params": [model.w]}, {"params": [model.v], "lr": 0.05}], lr=0.1)
        self.defaults |= {"initial_lr": 0.1} if is_a_default else {}
        for group in self.param_groups:
            group["initial_lr"] = self.defaults.get("initial_lr", group["lr"])


@pytest.mark.parametrize("is_a_default", [False, True])
def test_an_optimizers_own_initial_lr_is_no_scheduler_and_survives_a_resume(is_a_default, caplog):
    model, make = Weights("wv"), lambda module: Decoupled(module, is_a_default)
    optimizer, resumed = make(model), make(model)
    scheduler = Scheduler(optimizer, Cosine(0.1), total_steps=6)
    loop(model, optimizer, scheduler, 2), update(model, optimizer)
    states, scheduler = save(optimizer, scheduler), Scheduler(resumed, Cosine(0.1), total_steps=6)
    load((resumed, scheduler), states)
    assert loop(model, resumed, scheduler, 3)["w"] == close(cosine(0.1, 6, 3))
    fit(Cosine(0.1), Probe(make, "wv"), max_steps=6, save=True)
    probe = fit(Cosine(0.1), Probe(make, "wv"), max_steps=6, ckpt=3)
    assert (probe.rates, messages(caplog)) == (close(cosine(0.1, 6, 3)), [])
    assert [each.param_groups[0]["initial_lr"] for each in (resumed, *probe.trainer.optimizers)] == [0.1, 0.1]


def test_also_for_a_second_scheduler_after_an_added_group():
    model = Weights("wvu")
    first = Scheduler(optimizer := Decoupled(model), Linear(0.1, 0.0, 4))
    loop(model, optimizer, first, 1)
    optimizer.add_param_group({"params": [model.u], "lr_scale": 0.1, "initial_lr": 0.1})
    loop(model, optimizer, first, 1)
    assert loop(model, optimizer, Scheduler(optimizer, 0.2), 1) == {
        "w": close([0.2]),
        "v": close([0.1]),
        "u": close([0.02]),
    }


def test_also_after_a_search_for_the_rate():
    model = Probe(Decoupled, "wv")
    model.lr, finder = 0.1, L.pytorch.callbacks.LearningRateFinder(num_training_steps=20, update_attr=False)
    assert fit(Cosine(0.1), model, max_steps=6, callbacks=[finder]).rates[-6:] == close(cosine(0.1, 6))


@pytest.mark.parametrize("make", TORCHS)
def test_and_hides_none(make):
    model = Weights("wv")
    scheduler = Scheduler(optimizer := Decoupled(model), 0.1)
    theirs = make(optimizer)
    with pytest.raises(ConfigError, match="has a scheduler"):
        loop(model, optimizer, theirs, 2)
    with pytest.raises(ConfigError, match="has a scheduler"):
        Scheduler(optimizer, 0.1)
    assert scheduler.last_epoch == 0


def test_a_loop_that_stops_stepping_and_writes_its_own_rate_is_overruled_and_told_of_release():
    model, optimizer, scheduler = build()
    loop(model, optimizer, scheduler, 2)
    update(model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.7
    with pytest.warns(ScheduleWarning, match=r"put back. .*release\(\)"):
        assert update(model, optimizer)["w"] == close(0.1)


def test_an_overwritten_hyperparameter_is_put_back():
    model, optimizer, scheduler = build(hyperparameters={"momentum": 0})
    loop(model, optimizer, scheduler, 1)
    optimizer.param_groups[0]["momentum"] = 0.5
    with pytest.warns(ScheduleWarning, match="overwrote the momentum of group group0: 0.0 became 0.5"):
        update(model, optimizer)
    assert (optimizer.param_groups[0]["momentum"], optimizer.state) == (0, {})


def test_after_release_nothing_is_written_or_checked():
    model = Weights()
    model.p, optimizer = 0.0, SGD(model.parameters())
    scheduled = {"hyperparameters": {"dampening": Linear(1, 0)}, "values": {"p": Linear(0, 1)}, "module": model}
    scheduler = Scheduler(optimizer, Linear(1, 0), total_steps=10, **scheduled)
    loop(model, optimizer, scheduler, 2)
    scheduler.release()
    assert loop(model, optimizer, scheduler, 2)["w"] == close([0.8, 0.8])
    assert [optimizer.param_groups[0]["dampening"], model.p] == close([0.8, 0.2])
    optimizer.param_groups[0]["lr"] = 0.3
    assert [update(model, optimizer)["w"] for _ in range(70)] == close([0.3] * 70)
    assert (scheduler.metrics["lr"], scheduler.get_last_lr(), scheduler.last_epoch) == (0.3, [0.3], 4)
    with pytest.raises(ConfigError, match=r"release\(\) has handed over"):
        scheduler.scale(0.5)


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("is_format_2", [False, True])
@pytest.mark.parametrize("make", TORCHS)
@pytest.mark.parametrize("schedule", [0.1, lambda t: 0.1 / (t + 1)])
def test_a_changed_over_run_resumes_with_the_other_schedulers_rates(schedule, make, is_format_2, order, caplog):
    first, second = build(schedule), build(schedule)
    loop(*first, 3)
    first[2].release()
    theirs = make(first[1])
    loop(*first[:2], theirs, 2)
    states = copy.deepcopy([part.state_dict() for part in (*first, theirs)])  # SWALR may not load weights-only
    if is_format_2:  # which let go without being asked
        state = json.loads(states[2]["state"])
        del state["optimizers"][0]["release"]
        states[2] |= {"format": 2, "state": json.dumps(state | {"format": 2})}
    resumed = make(second[1])
    for index in order:
        second[index].load_state_dict(states[index])
    resumed.load_state_dict(states[3])
    assert loop(*second[:2], resumed, 40)["w"] == close(loop(*first[:2], theirs, 40)["w"])
    assert "as release() does" in messages(caplog)[-1]


def test_a_rollback_to_before_the_release_takes_charge_again():
    parts = build(Cosine(0.1), total_steps=6)
    loop(*parts, 2)
    states = save(*parts)
    parts[2].release()
    loop(*parts, 2)
    load(parts, states)
    assert loop(*parts, 4)["w"] == close(cosine(0.1, 6, 2))


def test_a_rollback_to_before_the_release_checks_the_pace_again():
    parts = build(Cosine(0.1), total_steps=100)
    states = save(*parts)
    parts[2].release()
    load(parts, states)
    with pytest.raises(ConfigError, match="falls behind"):
        for _ in range(40):
            update(*parts[:2])


def test_a_released_run_keeps_its_rate_and_values_when_only_the_scheduler_is_loaded_or_skips_ahead():
    def build_with_a_value():
        model = Weights()
        model.p, optimizer = 9.0, SGD(model.parameters())
        table = [1.0, 0.8, 0.6].__getitem__  # which has no rate for the updates after the release
        return model, optimizer, Scheduler(optimizer, table, total_steps=10, module=model, values={"p": Linear(0, 1)})

    first, second = build_with_a_value(), build_with_a_value()
    loop(*first, 2)
    first[2].release()
    loop(*first, 4)
    second[2].load_state_dict(first[2].state_dict())
    assert [*loop(*second, 2)["w"], second[0].p] == close([0.6, 0.6, 0.2])
    second[1].param_groups[0]["lr"] = 0.01
    second[2].load_state_dict({}, step=9)
    assert loop(*second, 2)["w"] == close([0.01, 0.01])


@pytest.mark.parametrize(
    ("schedule", "arguments", "named"),
    [(lambda t: 0.5, {}, "function now gives"), (lambda t: 0.1, {"hyperparameters": {"momentum": 0.5}}, "momentum")],
)
def test_a_released_run_refuses_what_it_could_not_apply(schedule, arguments, named):
    parts = build(lambda t: 0.1)
    loop(*parts, 2)
    parts[2].release()
    with pytest.raises(ConfigError, match=rf"(?s)had called release\(\).*{named}"):
        load(build(schedule, **arguments), save(*parts))


def test_a_run_that_is_released_within_its_cooldown_resumes_with_the_same_options():
    trunk, branch, resumed = build(), build(cooldown_from_checkpoint=4), build(cooldown_from_checkpoint=4)
    loop(*trunk, 2)
    load(branch, save(*trunk))
    loop(*branch, 1)
    branch[2].release()
    load(resumed, save(*branch))
    assert loop(*resumed, 2)["w"] == close(loop(*branch, 2)["w"])


def test_the_rate_of_an_optimizer_that_has_been_replaced_is_not_logged():
    class Replaces(L.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 2:
                trainer.callbacks[0].release()
                trainer.optimizers = [SGD(module.parameters(), lr=0.01)]

    logger = Memory()
    model = fit(0.1, max_steps=4, callbacks=[Replaces()], logger=logger, log_every_n_steps=1)
    assert (model.rates, logger.values("lr")) == (close([0.1, 0.1, 0.01, 0.01]), [0.1, 0.1])


def test_a_misspelt_argument_is_blamed_on_the_public_class():
    with pytest.raises(TypeError, match=r"^ScheduleCallback.__init__.*total_step"):
        ScheduleCallback(0.1, total_step=3)


def test_the_callback_releases_also_across_a_resume_and_still_logs():
    def hand_over(callback, optimizer):
        callback.release()
        lr_scheduler.ConstantLR(optimizer, 0.5)

    logger, expected = Memory(), cosine(0.1, 6)[:2] + [cosine(0.1, 6)[2] / 2] * 4
    model = fit(Cosine(0.1), max_steps=6, save=True, callbacks=[At(2, hand_over)], logger=logger, log_every_n_steps=1)
    assert model.rates == close(expected)
    assert logger.values("lr") == close(expected)
    assert fit(Cosine(0.1), max_steps=8, ckpt=4).rates == close(expected[2:])
    assert fit(Cosine(0.1), max_steps=6, ckpt=1).rates == close(cosine(0.1, 6, 1))
    for callback in (ScheduleCallback(Cosine(0.2)), ScheduleCallback(Cosine(0.1), cooldown_from_checkpoint=2)):
        with pytest.raises(ConfigError, match=r"had called release\(\), so a new schedule or a cooldown"):
            fit(callback, max_steps=8, ckpt=4)


def test_a_budget_ends_a_released_run_and_the_next_fit_is_scheduled_again():
    callback = ScheduleCallback(Linear(1, 0), budget="4 samples")
    model = fit(callback, max_epochs=-1, callbacks=[At(1, lambda callback, _: callback.release())])
    assert model.rates == close([1, 0.75, 0.75, 0.75])
    assert fit(callback, max_epochs=-1).rates == close([1, 0.75, 0.5, 0.25])
    with pytest.raises(ConfigError, match="only a run that is training"):
        callback.release()


@pytest.mark.parametrize("make", [ls.SgdConfig().init, lambda model, groups: SGD(ls.param_groups(model, groups))])
def test_a_groups_function_is_freed_with_its_optimizer_and_saved_as_plain_text(make):
    class Model(Weights):
        def rate(self, t):
            return 1 / (t + 1)

    model, file = Model(), io.BytesIO()
    optimizer = make(model, groups=ls.ParamGroup(schedule=model.rate, hyperparameters={"dampening": model.rate}))
    assert loop(model, optimizer, Scheduler(optimizer, 0.1), 2)["w"] == close([1, 0.5])
    torch.save(optimizer.state_dict(), file)
    assert b"lightning_sched" not in file.getvalue()
    assert type(save(optimizer)[0]["param_groups"][0]["lr_schedule"]) is str
    reference = weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert reference() is None
