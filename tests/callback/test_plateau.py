import dataclasses
import math
from pathlib import Path

import lightning as L
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from lightning_sched import ConfigError, Linear, Plateau, ScheduleCallback, Scheduler, SgdConfig, Warmup
from lightning_sched.plan.plateau import PlateauProgress

from support.harness import ManualProbe, Probe, close, fit, make_trainer, messages
from support.loops import Weights, load, loop, save

HALVES = Plateau("metric", factor=0.5, patience=1)


def run(schedule=0.1, plateau=HALVES, metrics=None, data=1, **arguments):
    callback = ScheduleCallback(schedule, plateau=plateau)
    return fit(callback, Probe(metrics=metrics), data=data, validate=True, **arguments).rates


def test_cuts_wait_for_the_warmup_and_persist():
    rates = run(Warmup(0.1, 4), max_epochs=10, num_sanity_val_steps=2)
    assert rates == close([0.025, 0.05, 0.075, 0.1, 0.1, 0.1, 0.05, 0.05, 0.025, 0.025])


def test_it_multiplies_a_falling_schedule():
    assert run(Linear(1, 0), max_epochs=5) == close([1, 0.8, 0.6, 0.2, 0.1])


def test_only_validations_that_ran_count():
    assert run(metrics=lambda model: -model.global_step, max_epochs=12, check_val_every_n_epoch=3) == close([0.1] * 12)


def test_nan_is_no_improvement():
    assert run(metrics=lambda model: math.nan, max_epochs=3) == close([0.1, 0.1, 0.05])


def test_a_metric_that_is_never_logged_is_an_error():
    with pytest.raises(ConfigError, match=r"'metrik' was not logged.*did you mean metric"):
        run(plateau={"monitor": "metrik"}, max_epochs=2)
    with pytest.raises(ConfigError, match="this run has no validation"):
        run(max_epochs=2, limit_val_batches=0)


@given(
    values=st.lists(st.sampled_from([-2.0, -1.0, 0.0, 1.0, 1.05, 2.0, math.nan]), max_size=30),
    mode=st.sampled_from(["min", "max"]),
    patience=st.integers(0, 2),
    cooldown=st.integers(0, 2),
)
def test_its_fields_mean_what_torchs_do(values, mode, patience, cooldown):
    settings = {"mode": mode, "factor": 0.5, "patience": patience, "threshold": 0.1, "cooldown": cooldown}
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs, ours = (
        torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, min_lr=0.1, **settings),
        PlateauProgress(Plateau("metric", min_scale=0.1, **settings)),
    )
    for value in values:
        theirs.step(value)
        ours = ours.after(value)
        assert ours.scale == optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("setup", "cuts"),
    [
        ({"max_epochs": 4}, [0, 0, 0, 0, 1, 1, 2, 2]),
        ({"max_steps": 8}, [0, 0, 0, 0, 1, 1, 2, 2]),
        ({"max_epochs": 4, "val_check_interval": 1}, [0, 0, 1, 2, 3, 4, 5, 6]),
        ({"max_epochs": 5, "check_val_every_n_epoch": 2}, [0, 0, 0, 0, 0, 0, 0, 0, 1, 1]),
        ({"max_steps": 8, "check_val_every_n_epoch": None, "val_check_interval": 3}, [0, 0, 0, 0, 0, 0, 1, 1]),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "hook", ["on_train_batch_end", "on_validation_batch_end", "on_validation_end", "on_train_epoch_end"]
)
def test_a_resume_from_any_checkpoint_has_the_rates_of_the_unbroken_run(hook, setup, cuts):
    steps, saver, plateau = set(), L.Callback(), HALVES.with_patience(0)

    def save(trainer, *_):
        steps.add(trainer.global_step)
        trainer.save_checkpoint(f"{trainer.global_step}.ckpt")

    setattr(saver, hook, save)
    whole = run(plateau=plateau, data=2, callbacks=[saver], **setup)
    assert whole == close([0.1 / 2**count for count in cuts])
    for step in sorted(steps):
        assert run(plateau=plateau, data=2, ckpt=step, **setup) == close(whole[step:]), step


def test_a_resume_without_it_drops_the_multiplier_and_says_so(caplog):
    run(max_epochs=5, save=True)
    assert run(plateau=None, max_epochs=5, ckpt=4) == close([0.1])
    assert "rate: 0.05 -> 0.1" in messages(caplog)[0]


@pytest.mark.parametrize("plateau", [None, HALVES.with_patience(0)])
@pytest.mark.parametrize("interval", [1.0, 2])
def test_a_job_that_is_requeued_after_every_update_equals_the_unbroken_run(plateau, interval):
    setup = {"schedule": Linear(0.1, 0), "plateau": plateau, "data": 3, "max_epochs": 3, "val_check_interval": interval}
    whole = run(save=True, **setup)
    for step in range(1, 9):
        for later in range(step + 1, 10):
            Path(f"{later}.ckpt").unlink()
        assert run(ckpt=step, save=True, **setup) == close(whole[step:])


def test_cuts_apply_during_a_ramp_and_a_raised_floor_applies():
    run(max_steps=1, save=True)
    callback = ScheduleCallback(0.2, plateau=HALVES.with_patience(0), resume_ramp=4)
    assert fit(callback, data=1, validate=True, max_steps=5, ckpt=1, save=True).rates == close(
        [0.1, 0.125 / 2, 0.15 / 4, 0.175 / 8]
    )
    assert run(0.2, HALVES.with_min_scale(0.5), max_steps=6, ckpt=5) == close([0.1])


def test_it_scales_a_groups_own_schedule_too():
    model = Probe(lambda module: SgdConfig().init(module, groups={"match": "v", "schedule": Linear(1, 0)}), ("w", "v"))
    fit(ScheduleCallback(0.1, plateau=HALVES), model, data=1, validate=True, max_epochs=5)
    assert model.moves["w"] == close([0.1, 0.1, 0.1, 0.05, 0.05])
    assert model.moves["v"] == close([1, 0.8, 0.6, 0.2, 0.1])


@pytest.mark.parametrize("change", [{"monitor": "other"}, {"mode": "max"}], ids=str)
def test_another_monitor_or_mode_resets_the_best_value_and_keeps_the_cuts(change):
    class TwoMetrics(Probe):
        def validation_step(self, batch, batch_idx):
            self.log_dict({"metric": 1.0, "other": 5.0}, batch_size=1)

    def rates(plateau, **arguments):
        return fit(ScheduleCallback(0.1, plateau=plateau), TwoMetrics(), data=1, validate=True, **arguments).rates

    eager = HALVES.with_patience(0)
    assert rates(eager, max_epochs=3, save=True) == close([0.1, 0.1, 0.05])
    # The first validation after the resume sets the new best value, so it makes no cut.
    assert rates(dataclasses.replace(eager, **change), max_epochs=5, ckpt=3) == close([0.05, 0.025])


@pytest.mark.parametrize("configured", [None, Plateau("metric", factor=0.9, patience=9)])
def test_the_checkpoint_policy_keeps_the_saved_plateau(configured):
    run(max_epochs=4, save=True)
    callback = ScheduleCallback(0.1, plateau=configured, on_resume="checkpoint")
    assert fit(callback, data=1, validate=True, max_epochs=8, ckpt=4).rates == close([0.05, 0.025, 0.025, 0.0125])


def test_a_subclass_with_a_field_of_its_own_resumes():
    @dataclasses.dataclass(frozen=True)
    class Annotated(Plateau):
        note: str = ""

    def rates(**arguments):
        callback = ScheduleCallback(0.1, plateau=Annotated("metric", 0.5, 0, note="a"), on_resume="error")
        return fit(callback, data=1, validate=True, max_epochs=4, **arguments).rates

    assert rates(save=True)[3:] == rates(ckpt=3) == close([0.025])


def test_a_cut_applies_to_every_optimizer():
    model = fit(ScheduleCallback(0.1, plateau=HALVES), ManualProbe(), 1, validate=True, max_epochs=4)
    assert model.moves == {"w": close([0.1, 0.1, 0.1, 0.05]), "v": close([0.1, 0.1, 0.1, 0.05])}


def test_a_validation_that_does_not_log_the_metric_does_not_count():
    class Seldom(Probe):
        def validation_step(self, *_):
            if self.current_epoch % 4 == 0:
                self.log("metric", -float(self.current_epoch))

    def rates(**arguments):
        return fit(ScheduleCallback(0.1, plateau=HALVES), Seldom(), 1, validate=True, max_epochs=9, **arguments).rates

    assert rates(save=True) == close([0.1] * 9)
    assert rates(ckpt=2) == close([0.1] * 7)


def test_it_goes_on_from_torchs_plateau():
    def with_torchs(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        theirs = ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
        return {"optimizer": optimizer, "lr_scheduler": theirs, "monitor": "metric"}

    data, trainer = DataLoader(range(1)), make_trainer(max_epochs=4)
    trainer.fit(Probe(with_torchs), data, data)
    trainer.save_checkpoint("torchs.ckpt")
    assert run(max_epochs=8, ckpt="torchs.ckpt") == close([0.05, 0.05, 0.05, 0.025])
    for higher in (0.15, 0.4):  # no whole number of cuts, and more than it had time for
        assert run(higher, max_epochs=5, ckpt="torchs.ckpt") == close([higher])

    optimizer = torch.optim.SGD((model := Weights()).parameters())
    scheduler = Scheduler(optimizer, 0.1, plateau=HALVES)
    load((optimizer, scheduler), save(trainer.optimizers[0], trainer.lr_scheduler_configs[0].scheduler))
    assert loop(model, optimizer, scheduler, 1)["w"] == close([0.05])


def test_an_early_stop_after_a_warmup_in_percent_leaves_nothing_unfinished():
    rates = run(Warmup(0.1, "4%"), max_epochs=50, callbacks=[EarlyStopping("metric", patience=2)])
    assert rates == close([0.05, 0.1, 0.1])
