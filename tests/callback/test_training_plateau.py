"""A plateau on a metric of the training loop, beside `ReduceLROnPlateau` under Lightning."""

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_sched import ConfigError, Plateau, ScheduleCallback, ScheduleWarning

from support.harness import Overstated, Probe, RaisesAt, close, fit, messages, stream

# The mean stops improving after the third epoch. The last batch is worse in every epoch.
LOSSES = [[9, 1], [6, 2], [3, 3], [3, 4], [2, 5], [1, 6]]
RATES = [1] * 8 + [0.5] * 2 + [0.25] * 2


class Logs(Probe):
    def __init__(self, peer=None, is_torchmetric=False, **how):
        super().__init__()
        self.peer, self.how, self.mean = peer, how, MeanMetric() if is_torchmetric else None

    def training_step(self, batch, batch_idx):
        value = float(LOSSES[self.current_epoch][batch_idx % 2])
        if self.mean is not None:
            self.mean(value)
        self.log("train_loss", value if self.mean is None else self.mean, batch_size=1, **self.how)
        return self.loss()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if not self.peer:
            return optimizer
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": self.peer}}


def halving(monitor="train_loss"):
    return ScheduleCallback(1.0, plateau=Plateau(monitor, factor=0.5, patience=0))


@pytest.mark.parametrize("validation", [{}, {"validate": True}, {"validate": True, "check_val_every_n_epoch": 2}])
@pytest.mark.parametrize(
    ("monitor", "how", "rates"),
    [
        ("train_loss", {"on_step": True, "on_epoch": True}, RATES),
        ("train_loss_epoch", {"on_step": True, "on_epoch": True}, RATES),
        ("train_loss", {"on_step": False, "on_epoch": True}, RATES),
        ("train_loss", {"on_step": False, "on_epoch": True, "is_torchmetric": True}, RATES),
        ("train_loss", {}, [1] * 4 + [0.5] * 2 + [0.25] * 2 + [0.125] * 2 + [0.0625] * 2),
    ],
)
def test_it_is_read_once_an_epoch_as_reduce_lr_on_plateau_reads_it(monitor, how, rates, validation):
    ours = fit(halving(monitor), Logs(**how), 2, max_epochs=6, **validation).rates
    assert ours == close(rates)
    assert ours == close(fit(None, Logs(monitor, **how), 2, max_epochs=6, **validation).rates)


def test_with_validations_inside_an_epoch_it_is_read_at_each_of_them():
    model = fit(halving(), Logs(on_step=True, on_epoch=True), 2, validate=True, val_check_interval=1, max_epochs=2)
    assert model.rates == close([1, 1, 1, 0.5])


@pytest.mark.parametrize("step", range(4, 10))
def test_a_resume_keeps_the_batches_of_its_epoch_so_far(step):
    fit(halving(), Logs(on_epoch=True), 2, max_epochs=6, save=True)
    assert fit(halving(), Logs(on_epoch=True), 2, max_epochs=6, ckpt=step).rates == close(RATES[step:])


def test_a_torchmetric_that_a_resume_has_reset_is_announced(caplog):
    how = {"on_step": False, "on_epoch": True, "is_torchmetric": True}
    fit(halving(), Logs(**how), 2, max_epochs=2, save=True)
    fit(halving(), Logs(**how), 2, max_epochs=2, ckpt=3)
    assert messages(caplog) == [
        "The plateau has 'train_loss' only of the batches since the resume, so it leaves out this epoch."
    ]


class LogsAtEpochEnd(Probe):
    def on_train_epoch_end(self):
        self.log("train_loss", sum(LOSSES[self.current_epoch]) / 2)


@pytest.mark.parametrize("validate", [False, True])
def test_a_metric_from_the_end_of_the_epoch_counts_too(validate):
    assert fit(halving(), LogsAtEpochEnd(), 2, max_epochs=6, validate=validate).rates == close(RATES)


def test_an_epoch_whose_metric_a_crash_has_lost_gets_a_warning():
    with pytest.raises(RuntimeError):
        crashes = [OnExceptionCheckpoint("."), RaisesAt("on_train_batch_end", 4)]
        fit(halving(), LogsAtEpochEnd(), 2, max_epochs=6, callbacks=crashes)
    with pytest.warns(ScheduleWarning, match="the plateau has skipped that epoch"):
        fit(halving(), LogsAtEpochEnd(), 2, max_epochs=6, ckpt="on_exception.ckpt")


def test_a_misspelt_metric_is_an_error_after_the_first_epoch():
    model = Logs(on_epoch=True)
    with pytest.raises(ConfigError, match=r"was not logged in the last epoch.*did you mean train_loss"):
        fit(halving("train_los"), model, 2, max_epochs=6)
    assert len(model.rates) == 2


def test_a_run_within_one_epoch_is_told_that_its_plateau_has_no_effect():
    with pytest.warns(ScheduleWarning, match="reads 'train_loss' once an epoch, and most of this run lies within"):
        fit(halving(), Logs(on_epoch=True), 100, max_steps=10)


class LogsInBothLoops(Logs):
    def validation_step(self, batch, batch_idx):
        self.log("train_loss", 100.0 - self.current_epoch, batch_size=1)


@pytest.mark.parametrize("every", [1, 2])
def test_of_a_name_in_both_loops_the_validations_counts(every):
    model = fit(halving(), LogsInBothLoops(on_epoch=True), 2, True, max_epochs=6, check_val_every_n_epoch=every)
    assert model.rates == close([1] * 12)


def test_cuts_from_before_the_first_validation_of_such_a_name_are_undone(caplog):
    model = fit(halving(), LogsInBothLoops(on_epoch=True), 2, True, max_epochs=6, check_val_every_n_epoch=5)
    assert model.rates == close([1] * 8 + [0.5] * 2 + [1] * 2)
    assert "undoes the cuts" in messages(caplog)[0]


@pytest.mark.parametrize("validation", [{}, {"validate": True, "check_val_every_n_epoch": 2}])
def test_a_metric_that_is_logged_in_some_epochs_counts_once_each_time(validation):
    class EverySecondEpoch(Probe):
        def on_train_epoch_end(self):
            if self.current_epoch % 2 == 0:
                self.log("train_loss", [3.0, 2.0, 2.0][self.current_epoch // 2])

    assert fit(halving(), EverySecondEpoch(), 2, max_epochs=6, save=True, **validation).rates == close(
        [1] * 10 + [0.5] * 2
    )
    assert fit(halving(), EverySecondEpoch(), 2, max_epochs=6, ckpt=3, **validation).rates[-3:] == close([1, 0.5, 0.5])


@pytest.mark.parametrize("validation", [{}, {"val_check_interval": 2}])
def test_a_stream_that_is_validated_once_an_epoch(validation):
    assert fit(halving(), Logs(on_epoch=True), stream(2), True, max_epochs=6, **validation).rates == close(RATES)


@pytest.mark.parametrize(
    "setup", [{"data": DataLoader(Overstated(2, 4))}, {"data": stream(2), "val_check_interval": 3}]
)
def test_a_validation_that_is_never_reached_is_refused(setup):
    with pytest.raises(ConfigError, match="ended before its validation was due, so the plateau has no 'metric'"):
        fit(halving("metric"), validate=True, max_epochs=3, **setup)
    followed = fit(halving("metric"), validate=True, max_epochs=3, **setup | {"val_check_interval": 2})
    assert followed.rates == close([1] * 4 + [0.5] * 2)


def test_an_epoch_value_cannot_be_read_inside_its_epoch():
    with pytest.raises(ConfigError, match="so log it with on_step=True"):
        fit(halving(), Logs(on_step=False, on_epoch=True), 2, True, max_epochs=2, val_check_interval=1)
