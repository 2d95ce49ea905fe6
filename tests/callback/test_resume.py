import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from omegaconf import OmegaConf
from torch.optim import SGD
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_sched as ls
from lightning_sched import ConfigError, Cosine, Linear, ScheduleCallback, Step, Warmup

from support import strategies
from support.harness import (
    DATA,
    AddsGroup,
    ManualProbe,
    Probe,
    close,
    cosine,
    first_rates,
    fit,
    make_trainer,
    messages,
    needs,
)

KEY = "lightning_sched.ScheduleCallback"


def test_an_unchanged_resume_is_exact_and_silent(caplog):
    fit(Cosine(0.1), max_steps=10, save=True)
    callback = ScheduleCallback(Cosine(0.1), on_resume="error", resume_ramp=3)
    assert fit(callback, max_steps=10, ckpt=5).rates == close(cosine(0.1, 10, 5))
    assert not messages(caplog)


def test_a_changed_peak_applies_with_one_message(caplog):
    fit(Cosine(0.1, 10), max_steps=10, save=True)
    assert fit(Cosine(0.01, 10), max_steps=10, ckpt=5).rates == close(cosine(0.01, 10, 5))
    assert messages(caplog) == [
        "ScheduleCallback resumes at step 5:\n  schedule.initial_lr: 0.1 -> 0.01\n  rate: 0.05 -> 0.005"
    ]


def test_an_extended_run_falls_again(caplog):
    fit(Cosine(0.1), max_steps=10).trainer.save_checkpoint("end.ckpt")
    assert fit(Cosine(0.1), max_steps=20, ckpt="end.ckpt").rates == close(cosine(0.1, 20, 10))
    assert "total_steps: 10 -> 20\n  rate: 0 -> 0.05" in messages(caplog)[0]


def test_a_second_fit_of_one_trainer_goes_on(caplog):
    model = fit(Cosine(0.1), max_epochs=1)
    model.trainer.fit_loop.max_epochs = 2
    model.trainer.fit(model, DataLoader(range(8)))
    assert model.rates == close(cosine(0.1, 8) + cosine(0.1, 16, 8))
    assert "total_steps: 8 -> 16" in messages(caplog)[0]


def sgd(decay=0.0, scale=1.0):
    def make(module):
        return SGD([{"params": [module.w], "lr_scale": scale}], momentum=0.5, weight_decay=decay)

    return Probe(make)


def test_changed_settings_apply_and_moments_are_kept(caplog):
    fit(0.1, sgd(), max_steps=3, save=True)
    # After two updates the buffer is 1.5 and the weight -0.25.
    assert fit(0.1, sgd(decay=0.2, scale=2), max_steps=3, ckpt=2).rates == close([0.2 * (0.75 + 1 - 0.2 * 0.25)])
    assert "lr_scale: 1.0 -> 2.0\n  weight_decay: 0.0 -> 0.2" in messages(caplog)[0]


def test_the_other_policies(caplog):
    whole = fit(Cosine(0.1), sgd(), max_steps=6, save=True)
    kept = fit(ScheduleCallback(0.5, on_resume="checkpoint"), sgd(0.2, 2), max_steps=6, ckpt=2)
    assert kept.rates == close(whole.rates[2:])
    assert "ignored" in messages(caplog)[0]
    for model, steps, change in [(sgd(decay=0.2), 6, "weight_decay"), (sgd(), 7, "total_steps: 6 -> 7")]:
        with pytest.raises(ConfigError, match=change):
            fit(ScheduleCallback(Cosine(0.1), on_resume="error"), model, max_steps=steps, ckpt=2)


def two_rates():
    return Probe(lambda m: SGD([{"params": [m.w]}, {"params": [m.v], "lr_scale": 0.5}]), ("w", "v"))


def test_a_ramp_is_a_straight_line_that_a_requeued_job_goes_on_with():
    def ramped(**arguments):
        return fit(ScheduleCallback(Linear(1, 0), resume_ramp=4), two_rates(), max_steps=10, **arguments)

    fit(0.2, two_rates(), max_steps=2, save=True)
    expected = [0.2, 0.25, 0.3, 0.35, 0.4, 0.3, 0.2, 0.1]
    model = ramped(ckpt=2, save=True)
    assert (model.moves["w"], model.moves["v"]) == (close(expected), close([rate / 2 for rate in expected]))
    assert ramped(ckpt=4).rates == close(expected[2:])
    assert ramped(ckpt=7).rates == close(expected[5:])


@pytest.mark.parametrize("limit", [{"max_steps": 60}, {"max_steps": 1000}, {"max_epochs": -1}])
def test_a_cooldown_branches_from_a_trunk_and_stops_the_run(limit):
    def branch(length=10, **arguments):
        callback = ScheduleCallback(Warmup(0.1, "4%"), cooldown_from_checkpoint=length)
        return fit(callback, two_rates(), **limit, **arguments)

    fit(Warmup(0.1, "4%"), two_rates(), max_steps=50).trainer.save_checkpoint("trunk.ckpt")
    expected = [0.1 - 0.01 * t for t in range(10)]
    model = branch(ckpt="trunk.ckpt", save=True)
    assert (model.moves["w"], model.moves["v"]) == (close(expected), close([rate / 2 for rate in expected]))
    assert branch(ckpt=54).rates == close(expected[4:])
    assert branch(ckpt=60).rates == []
    assert branch(2, ckpt=54).rates == close([0.06, 0.03])


def test_a_cooldown_goes_on_without_its_argument_and_ends_with_it(caplog):
    fit(0.1, max_steps=2, save=True)
    fit(ScheduleCallback(0.1, cooldown_from_checkpoint=4), max_steps=9, ckpt=2, save=True)
    assert fit(0.1, max_steps=9, ckpt=4).rates == close([0.05, 0.025])
    assert fit(0.1, max_steps=8, ckpt=6).rates == close([0.1, 0.1])
    assert "leaving the checkpoint's cooldown" in messages(caplog)[-1]


def test_a_cooldown_runs_on_each_manual_clock():
    fit(0.1, ManualProbe(), max_steps=4).trainer.save_checkpoint("a.ckpt")
    model = fit(ScheduleCallback(0.1, cooldown_from_checkpoint=2), ManualProbe(), max_steps=8, ckpt="a.ckpt")
    assert model.moves["w"] == model.moves["v"] == close([0.1, 0.05])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_steps": 50}, "no checkpoint"),
        ({"ckpt": 4, "max_steps": 13}, "allow 9"),
        ({"ckpt": 4, "max_epochs": 1}, "allow 4"),
        ({"ckpt": 4, "max_steps": 4}, "leave no update"),
        ({"ckpt": 4, "max_steps": 50, "min_steps": 15}, "keep it going"),
        ({"ckpt": 4, "max_steps": 50, "min_epochs": 2}, "keep it going"),
    ],
)
def test_a_hindered_cooldown_is_refused(arguments, message):
    fit(0.1, max_steps=4, save=True)
    model = Probe()
    with pytest.raises(ConfigError, match=f"cooldown_from_checkpoint: .*{message}"):
        fit(ScheduleCallback(0.1, cooldown_from_checkpoint=10), model, **arguments)
    assert not model.batches


@pytest.mark.parametrize(
    "policy", [{"on_resume": "checkpoint"}, {"on_resume": "error"}, {"resume_ramp": 2}, {"cooldown_from_checkpoint": 2}]
)
def test_a_policy_that_needs_the_saved_plan_refuses_a_callable(policy):
    fit(lambda t: 0.1, max_steps=2, save=True)
    with pytest.raises(ConfigError, match="was a callable"):
        fit(ScheduleCallback(0.1, **policy), max_steps=9, ckpt=2)


def test_a_numpy_callable_resumes_and_a_changed_one_is_told(caplog):
    fit(lambda t: np.float64(0.1) / (t + 1), max_steps=2, save=True)
    assert fit(lambda t: np.float64(0.1) / (t + 1), max_steps=2, ckpt=1).rates == close([0.05])
    assert not messages(caplog)
    assert fit(lambda t: 0.3, max_steps=2, ckpt=1).rates == close([0.3])
    assert "different values" in messages(caplog)[0]


def with_(optimizer, **arguments):
    if isinstance(optimizer, ls.OptimizerConfig):
        return Probe(optimizer.init)
    return Probe(lambda module: optimizer(module.parameters(), **arguments))


@pytest.mark.parametrize("had_callback", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (lambda: with_(torch.optim.SGD), lambda: with_(torch.optim.Adam), "was sgd"),
        pytest.param(
            lambda: with_(torch.optim.AdamW), lambda: with_(ls.AdamConfig()), "was adamw", marks=needs(torch="2.6")
        ),
        (lambda: with_(torch.optim.Adam), lambda: with_(torch.optim.Adamax), "optimizer"),
        (lambda: with_(torch.optim.Adam), lambda: with_(torch.optim.Adam, amsgrad=True), "amsgrad needs"),
        (
            lambda: with_(torch.optim.RMSprop),
            lambda: with_(ls.RmsPropConfig(momentum=0, centered=True)),
            "centered needs",
        ),
        (lambda: with_(torch.optim.RMSprop), lambda: with_(torch.optim.RMSprop, momentum=0.5), "momentum needs"),
    ],
)
def test_state_that_does_not_carry_over_is_refused(old, new, message, had_callback):
    fit(0.1 if had_callback else None, old(), max_steps=1, save=True)
    with pytest.raises(ConfigError, match=message):
        fit(0.1, new(), max_steps=2, ckpt=1)


@pytest.mark.parametrize("ours", [True, False])
def test_moving_over_from_a_torch_scheduler(ours, caplog):
    def stock(module):
        optimizer = torch.optim.AdamW([module.w], lr=0.1, eps=1e-5, weight_decay=1e-4)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    whole = fit(None, Probe(stock), max_steps=10, save=True)
    model = with_(ls.AdamWConfig()) if ours else with_(torch.optim.AdamW, eps=1e-5, weight_decay=1e-4)
    assert fit(Cosine(0.1), model, max_steps=10, ckpt=5).rates == close(whole.rates[5:])
    assert messages(caplog)[0].endswith("takes over here\n  rate: 0.05 -> 0.05")


def test_a_checkpoint_without_the_callback_can_be_ramped_from_and_cooled():
    fit(None, with_(SGD, lr=0.4), max_steps=2, save=True)
    assert fit(ScheduleCallback(0.2, resume_ramp=2), max_steps=5, ckpt=2).rates == close([0.4, 0.3, 0.2])
    assert fit(ScheduleCallback(0.2, cooldown_from_checkpoint=2), max_steps=5, ckpt=2).rates == close([0.4, 0.2])
    with pytest.raises(ConfigError, match="without the callback"):
        fit(ScheduleCallback(0.2, on_resume="checkpoint"), max_steps=5, ckpt=2)


@pytest.mark.parametrize("builder", ["ours", "torch"])
def test_regrouped_parameters_keep_their_own_moments(builder):
    class Weighted(Probe):
        def loss(self):
            return (self.w + 10 * self.v).sum()

    def run(order, **arguments):
        def make(module):
            if builder == "torch":
                return SGD([{"params": [getattr(module, name)]} for name in order], momentum=0.5)
            return ls.SgdConfig(momentum=0.5).init(
                module, groups={"match": "v", "weight_decay": 1e-30 * (order == "wv")}
            )

        return fit(0.1, Weighted(make, ("w", "v")), max_steps=3, **arguments).moves

    whole = run("wv", save=True)
    assert run("vw", ckpt=2) == {name: close(moves[2:]) for name, moves in whole.items()}


@pytest.mark.parametrize(
    ("step", "change", "total"),
    [
        (3, {"data": 4}, 8),
        (3, {"data": 2}, 7),
        (3, {"data": 16}, 32),
        (3, {"accumulate_grad_batches": 2}, 10),
        (8, {"accumulate_grad_batches": 3}, 11),
        (11, {"data": 5}, 13),
    ],
)
def test_a_resume_with_other_batches_ends_with_its_schedule(step, change, total):
    fit(Cosine(0.1), max_epochs=2, save=True)
    assert fit(Cosine(0.1), max_epochs=2, ckpt=step, **change).rates == close(cosine(0.1, total, step))


def test_a_schedule_keeps_its_place_in_the_epochs_when_their_length_changes():
    fit(Step(1.0, "1ep"), max_epochs=2, save=True)
    assert fit(Step(1.0, "1ep"), max_epochs=3, ckpt=3, data=4).rates == close([1] + [0.1] * 4 + [0.01] * 4)


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 9}, {"max_epochs": 3, "max_steps": 99}], ids=str)
@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize(
    "hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_epoch_start"]
)
def test_the_schedule_ends_with_the_run_from_a_checkpoint_of_any_hook(hook, loader, limit, validate):
    """From some of these Lightning makes fewer updates than the unbroken run did."""
    saver = L.Callback()
    setattr(saver, hook, lambda trainer, *_: trainer.global_step == 3 and trainer.save_checkpoint("a.ckpt"))
    validate |= hook == "on_validation_end"
    fit(Cosine(0.1), data=loader(range(3)), validate=validate, callbacks=[saver], **limit)
    bare = fit(None, data=loader(range(3)), validate=validate, ckpt="a.ckpt", **limit)
    updates_without_the_callback = bare.trainer.global_step
    rates = fit(Cosine(0.1), data=loader(range(3)), validate=validate, ckpt="a.ckpt", **limit).rates
    assert rates == close(cosine(0.1, updates_without_the_callback, 3))


def test_a_stateful_loader_keeps_its_place():
    fit(Warmup(0.1, "20%"), data=StatefulDataLoader(range(10)), max_epochs=1, save=True)
    model = fit(Warmup(0.1, "20%"), data=StatefulDataLoader(range(10)), max_epochs=1, ckpt=4)
    assert [int(batch) for batch in model.batches] == [4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger])
def test_configs_in_hyperparameters_are_logged_and_load_weights_only(logger):
    class Saves(Probe):
        def __init__(self, schedule, others):
            super().__init__()
            self.save_hyperparameters()

    schedule = ls.LrSchedulerConfig.parse(
        OmegaConf.create({"type": "sequential", "schedulers": [0.1, 0.2], "milestones": [2]})
    )
    others = [
        Warmup(Cosine(1), "5%"),
        ls.SgdConfig(momentum=0.9),
        ls.MuonConfig(),
        ls.ParamGroup(match="a", schedule=1),
    ]
    for other in [*others, ls.Plateau("a"), ls.ModuleLrSchedulerConfig(1), ls.LayerDecay(0.5, "a"), ls.AdanConfig()]:
        fit(schedule, Saves(schedule, other), max_steps=3, logger=logger("logs")).trainer.save_checkpoint("a.ckpt")
        assert Saves.load_from_checkpoint("a.ckpt", weights_only=True).hparams == {
            "schedule": schedule,
            "others": other,
        }


def test_a_subclass_and_a_validation_leave_the_state_alone(caplog):
    class Mine(ScheduleCallback):
        pass

    fit(Cosine(0.1), max_steps=4, save=True)
    callback = Mine(Cosine(0.1), on_resume="error")
    assert fit(callback, max_steps=4, ckpt=2).rates == close(cosine(0.1, 4, 2))
    make_trainer(callback).validate(Probe(), DataLoader(range(1)), ckpt_path="2.ckpt", verbose=False)
    assert fit(callback, max_steps=3).rates == close(cosine(0.1, 3))
    assert not messages(caplog)


@needs(lightning="2.5.3")
def test_a_checkpoint_saved_on_an_exception_resumes():
    class Fails(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            assert trainer.global_step < 3

    saver = ModelCheckpoint(".", "crash", save_on_exception=True)
    with pytest.raises(AssertionError):
        fit(Cosine(0.1), max_epochs=1, callbacks=[Fails(), saver])
    assert fit(Cosine(0.1), max_epochs=1, ckpt="crash.ckpt").rates == close(cosine(0.1, 8, 3))


def format_1_run(**arguments):
    """Made `data/format_1.ckpt`, at step 5: in a ramp, after a plateau's cut."""
    rules = [{"name": "own", "match": "v", "schedule": Linear(0.2, 0.1)}]
    callback = ScheduleCallback(
        arguments.pop("schedule", Warmup(Cosine(0.1), "20%")),
        hyperparameters={"momentum": Linear(0.5, 0.1)},
        plateau=ls.Plateau("metric", factor=0.5, patience=0),
        resume_ramp=4,
        on_resume=arguments.pop("on_resume", "config"),
    )
    model = Probe(lambda module: ls.SgdConfig(momentum=0.5).init(module, groups=rules), ("w", "v"))
    return fit(callback, model, data=2, validate=True, max_steps=10, **arguments).moves


def test_a_checkpoint_of_format_1_opens_whole():
    format_1_run(schedule=0.3, save=True)
    expected = {name: close(moves[2:]) for name, moves in format_1_run(ckpt=3).items()}
    assert format_1_run(ckpt=DATA / "format_1.ckpt", on_resume="error") == expected


@pytest.mark.parametrize("number", [3, 4], ids=["with contents that it does not know", "with a higher number"])
def test_a_newer_format_is_refused_by_name(number):
    checkpoint = torch.load(DATA / "format_1.ckpt")
    checkpoint["callbacks"][KEY]["format"] = number
    torch.save(checkpoint, "new.ckpt")
    with pytest.raises(ConfigError, match=rf"has format {number}.*upgrade"):
        format_1_run(ckpt="new.ckpt")


@pytest.mark.filterwarnings("ignore:schedule:lightning_sched.ScheduleWarning")  # the plan check's
@given(schedule=strategies.schedules, data=st.data())
@settings(max_examples=60)
def test_any_run_gets_its_rates_and_resumes_from_any_update(schedule, data, tmp_path_factory):
    batches, epochs = data.draw(st.integers(1, 7)), data.draw(st.integers(1, 4))
    limit = data.draw(st.integers(1, batches))
    accumulation = data.draw(st.lists(st.integers(1, 3), min_size=epochs, max_size=epochs))
    is_scheduled, validate = data.draw(st.booleans()), data.draw(st.booleans())
    per_epoch = [-(-limit // count) for count in (accumulation if is_scheduled else accumulation[:1] * epochs)]
    max_steps = data.draw(st.sampled_from([-1, 3, 8]))
    total = sum(per_epoch) if max_steps == -1 else min(max_steps, sum(per_epoch))
    step, folder = data.draw(st.integers(1, total)), tmp_path_factory.mktemp("run")

    def run(**arguments):
        callbacks = [ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)]
        if is_scheduled:
            callbacks.append(GradientAccumulationScheduler(dict(enumerate(accumulation))))
        else:
            arguments["accumulate_grad_batches"] = accumulation[0]
        callback = ScheduleCallback(schedule, steps_per_epoch=2 if is_scheduled else None, on_resume="error")
        arguments |= {"max_epochs": epochs, "max_steps": max_steps, "limit_train_batches": limit}
        return fit(callback, data=batches, validate=validate, callbacks=callbacks, **arguments).rates

    expected = first_rates(schedule, total, total_steps=total, steps_per_epoch=2 if is_scheduled else per_epoch[0])
    assert run() == close(expected)
    assert run(ckpt=folder / f"step={step}.ckpt") == close(expected[step:])


def test_a_ramp_past_the_end_is_refused_and_a_change_that_a_cooldown_ignores_is_told(caplog):
    fit(0.1, sgd(), max_steps=2, save=True)
    with pytest.raises(ConfigError, match="resume_ramp: would last until step 102"):
        fit(ScheduleCallback(0.2, resume_ramp=100), sgd(), max_steps=4, ckpt=2)
    fit(ScheduleCallback(0.1, cooldown_from_checkpoint=2), sgd(scale=0.5), max_steps=4, ckpt=2)
    assert "without effect on the cooldown: group group0: lr_scale: 1.0 -> 0.5" in messages(caplog)[-1]


@pytest.mark.parametrize(
    ("policy", "main"),
    [
        ({"resume_ramp": 4}, [0.2, 0.25, 0.3, 0.35, 0.4, 0.4]),
        ({"cooldown_from_checkpoint": 5}, [0.2, 0.16, 0.12, 0.08, 0.04]),
    ],
    ids=["ramp", "cooldown"],
)
def test_a_group_added_during_a_ramp_or_cooldown_keeps_its_ratio_and_resumes(policy, main):
    def run(schedule, **arguments):
        model = Probe(lambda module: SGD([module.w]), ("w", "v"))
        adder = AddsGroup("on_train_batch_start", step=4, lr=max(main[2:]) / 10)
        return fit(schedule, model, callbacks=[adder], **arguments).moves

    run(0.2, max_steps=2, save=True)
    added = [0, 0, *(rate / 10 for rate in main[2:])]
    assert run(ScheduleCallback(0.4, **policy), max_steps=8, ckpt=2, save=True) == {"w": close(main), "v": close(added)}
    assert run(ScheduleCallback(0.4, **policy), max_steps=8, ckpt=5) == {"w": close(main[3:]), "v": close(added[3:])}


def test_a_second_fit_drops_the_groups_that_the_first_added(caplog):
    model = Probe(lambda module: SGD([module.w]), ("w", "v"))
    fit(0.1, model, data=4, max_epochs=1, callbacks=[AddsGroup("on_train_batch_start", lr_scale=0.5)])
    caplog.clear()
    model.trainer.fit_loop.max_epochs = 2
    model.trainer.fit(model, DataLoader(range(4)))
    assert model.moves == {"w": close([0.1] * 8), "v": close([0, 0, 0.05, 0.05, 0, 0, 0, 0])}
    assert not messages(caplog)


def test_a_changed_second_beta_applies_beside_a_scheduled_momentum():
    fit(None, with_(torch.optim.Adam), max_steps=1, save=True)
    callback = ScheduleCallback(0.1, hyperparameters={"momentum": 0.5})
    model = fit(callback, with_(torch.optim.Adam, betas=(0.9, 0.95)), max_steps=2, ckpt=1)
    assert model.trainer.optimizers[0].param_groups[0]["betas"] == (0.5, 0.95)


def test_a_resume_past_the_schedules_end_is_refused_if_no_update_would_train():
    fit(Cosine(0.1), max_steps=4, save=True)
    with pytest.raises(ConfigError, match="no update would train"):
        fit(ScheduleCallback(Cosine(0.1), total_steps=4), model := Probe(), max_steps=8, ckpt=4)
    assert not model.rates


def test_a_trained_optimizer_that_is_loaded_by_hand_is_refused_unless_only_its_moments_are():
    def make(module):
        return torch.optim.SGD([module.w], lr=0.1, momentum=0.5)

    state = fit(Cosine(0.1), Probe(make), max_steps=2).trainer.optimizers[0].state_dict()

    def loading(module):
        (optimizer := make(module)).load_state_dict(state)
        return optimizer

    class KeepsMoments(Probe):
        def on_train_start(self):
            optimizer = self.trainer.optimizers[0]
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state["state"]})

    with pytest.raises(ConfigError, match="loaded by hand"):
        fit(Cosine(0.1), Probe(loading), max_steps=2)
    assert fit(Cosine(0.1), KeepsMoments(make), max_steps=2).rates == close([0.1 * 1.75, 0.05 * 1.875])


def test_a_rate_that_is_set_before_training_is_refused():
    model = Probe()
    model.on_fit_start = lambda: model.trainer.optimizers[0].param_groups[0].update(lr=0.3)
    with pytest.raises(ConfigError, match=r"rate to 0\.3 before training, and the schedule would overwrite it"):
        fit(Cosine(0.1), model, max_steps=2)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
@pytest.mark.parametrize("options", [{"schedule": Cosine(0.1)}, {"schedule": Cosine(1), "relative": True}])
def test_a_trained_optimizer_that_is_loaded_in_a_hook_is_refused(hook, options):
    def make(module):
        return torch.optim.SGD([module.w], lr=0.1, momentum=0.5)

    state, model = fit(Cosine(0.1), Probe(make), max_steps=2).trainer.optimizers[0].state_dict(), Probe(make)
    setattr(model, hook, lambda: model.trainer.optimizers[0].load_state_dict(state))
    with pytest.raises(ConfigError, match="loaded by hand"):
        fit(ScheduleCallback(**options), model, max_steps=2)


def test_a_resume_may_peak_at_a_lower_groups_rate_only_if_it_keeps_its_ratios():
    def probe(rate):
        return Probe(lambda own: torch.optim.SGD([{"params": [own.w]}, {"params": [own.v], "lr": rate}], 0.1), "wv")

    fit(0.4, probe(0.4), max_steps=2, save=True)
    with pytest.raises(ConfigError, match="8 times lower"):
        fit(0.1, probe(0.8), max_steps=3, ckpt=2)
    assert fit(0.1, probe(0.4), max_steps=3, ckpt=2).moves == {"w": close([0.025]), "v": close([0.1])}
