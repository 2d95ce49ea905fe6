import lightning as L
import pytest
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.utils.data import DataLoader

from lightning_sched import ConfigError, Cosine, MultiStep, ScheduleCallback, ScheduleWarning, Warmup

from support.harness import Overstated, Probe, close, cosine, fit, make_trainer, stream


@pytest.mark.parametrize(
    ("arguments", "total"),
    [
        ({"max_steps": 11}, 11),
        ({"max_epochs": 2}, 16),
        ({"max_epochs": 2, "max_steps": 100}, 16),
        ({"max_epochs": 9, "max_steps": 10}, 10),
        ({"max_epochs": 2, "accumulate_grad_batches": 4}, 4),
        ({"max_epochs": 2, "accumulate_grad_batches": 3}, 6),
        ({"max_epochs": 2, "limit_train_batches": 3}, 6),
        ({"max_epochs": 2, "limit_train_batches": 0.5}, 8),
        ({"max_epochs": 3, "overfit_batches": 2}, 6),
        ({"fast_dev_run": True}, 1),
        ({"fast_dev_run": 3}, 3),
        ({"max_steps": 5, "barebones": True, "logger": None}, 5),
        ({"max_steps": 5, "max_time": "01:00:00:00"}, 5),
        ({"max_steps": 12, "data": stream(5)}, 12),
        ({"max_epochs": 2, "limit_train_batches": 4, "data": stream(50)}, 8),
        ({"max_epochs": 4, "callbacks": [GradientAccumulationScheduler({0: 1, 1: 4})]}, 14),
        ({"max_epochs": 3, "callbacks": [GradientAccumulationScheduler({1: 3, 2: 2, 9: 8})]}, 15),
    ],
)
def test_the_schedule_spans_the_run(arguments, total):
    assert fit(Cosine(0.1), **arguments).rates == close(cosine(0.1, total))


@pytest.mark.parametrize(
    ("schedule", "arguments", "message"),
    [
        (Warmup(0.1, "10%"), {"max_epochs": 2, "data": stream(5)}, "has no length; pass total_steps"),
        (
            Warmup(0.1, "10%"),
            {"max_time": "00:00:01:00", "max_epochs": 2, "data": stream(5)},
            "no length; pass total_steps",
        ),
        (Cosine(0.1), {}, "neither max_steps nor max_epochs; pass total_steps"),
        (Cosine(0.1), {"max_epochs": -1}, "pass total_steps"),
        (Warmup(0.1, "1ep"), {"max_steps": 9, "data": stream(5)}, "pass steps_per_epoch"),
        (
            Warmup(0.1, "1ep"),
            {"max_epochs": 3, "callbacks": [GradientAccumulationScheduler({1: 2})]},
            "differ in their number of updates; pass steps_per_epoch",
        ),
    ],
)
def test_an_unknown_length_is_refused_before_the_first_update(schedule, arguments, message):
    model = Probe()
    with pytest.raises(ConfigError, match=rf"schedule\.num_iters: .*{message}"):
        fit(schedule, model, **arguments)
    assert not model.batches


def test_a_thousand_epochs_that_were_asked_for_are_a_limit():
    assert fit(Cosine(0.1), data=1, max_epochs=1000).rates == close(cosine(0.1, 1000))


def test_given_lengths_settle_it_and_a_schedule_without_one_never_asks():
    callback = ScheduleCallback(Warmup(Cosine(0.1), "0.4ep"), total_steps=10, steps_per_epoch=5)
    assert fit(callback, data=stream(5), max_epochs=2).rates == close([0.05, 0.1, *cosine(0.1, 8)])
    assert fit(Warmup(0.1, 2), data=stream(3), max_epochs=1).rates == close([0.05, 0.1, 0.1])


def test_epochs_are_counted_in_updates():
    rates = fit(Warmup(MultiStep(0.1, ["2ep"]), "1ep"), max_epochs=3, accumulate_grad_batches=4).rates
    assert rates == close([0.05, 0.1, 0.1, 0.1, 0.01, 0.01])


def one_warning(match, *arguments, **keywords):
    with pytest.warns(ScheduleWarning, match=match) as caught:
        fit(*arguments, **keywords)
    assert [each.category for each in caught].count(ScheduleWarning) == 1


def test_a_run_that_departs_from_its_plan_gets_one_warning():
    one_warning("did not finish: .* 20 of its 100", Cosine(0.1), data=stream(20), max_steps=100, max_epochs=1)
    one_warning("now set to make 15", Cosine(0.1), data=stream(5), max_steps=100, max_epochs=3)
    one_warning("gone past", ScheduleCallback(Cosine(0.1), total_steps=3), data=stream(9), max_epochs=1)
    one_warning("now set to make 6", ScheduleCallback(Cosine(0.1, 2), total_steps=2), max_steps=6)
    one_warning("now set to make 5", ScheduleCallback(Cosine(0.1), total_steps=9), max_steps=5)


@pytest.mark.parametrize(
    ("schedule", "match"), [(Cosine(0.1), "set to make 8"), (Warmup(0.1, "1ep"), "an epoch has 2")]
)
def test_a_reloaded_loader_of_another_size_is_noticed_at_once(schedule, match):
    class Shrinking(L.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(range(2 if self.trainer.current_epoch else 4))

    model = Probe()
    trainer = make_trainer(schedule, max_epochs=3, reload_dataloaders_every_n_epochs=1, limit_val_batches=0)
    with pytest.raises(ScheduleWarning, match=match):  # the test settings make it an error
        trainer.fit(model, Shrinking())
    assert len(model.rates) == 4


def test_the_plan_is_checked_before_the_first_update():
    one_warning("will rise again", Cosine(0.1, 3), max_steps=8)
    model = Probe()
    with pytest.raises(ConfigError, match=r"gave -1\.0 at step 2"):
        fit(lambda t: 0.1 if t < 2 else -1, model, max_steps=5)
    assert model.rates == close([0.1, 0.1])


def test_the_default_epoch_limit_is_no_length_also_with_a_late_timer():
    class Timed(Probe):
        def configure_callbacks(self):
            return L.pytorch.callbacks.Timer("00:01:00:00")

    with pytest.raises(ConfigError, match="neither max_steps nor max_epochs"):
        fit(Cosine(0.1), Timed())


@pytest.mark.parametrize("accumulation", [1, 2])
def test_epochs_that_are_shorter_than_their_data_says_are_told_after_the_first(accumulation):
    schedule, model, per_epoch = MultiStep(1.0, ["2ep", "3ep"]), Probe(), 4 // accumulation
    setup = {"data": DataLoader(Overstated(4, 8)), "max_epochs": 4, "accumulate_grad_batches": accumulation}
    hint = f"pass steps_per_epoch={per_epoch} to ScheduleCallback"
    with pytest.raises(ScheduleWarning, match=f"Epoch 0 made {per_epoch} updates, .* on {2 * per_epoch}. .*{hint}"):
        fit(schedule, model, **setup)
    assert len(model.rates) == per_epoch
    followed = fit(ScheduleCallback(schedule, steps_per_epoch=per_epoch), **setup)
    assert followed.rates == close([1] * 2 * per_epoch + [0.1] * per_epoch + [0.01] * per_epoch)


def test_epochs_that_the_module_ends_early_are_told_with_the_real_length():
    class EndsEarly(Probe):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    with pytest.raises(ScheduleWarning, match=r"Epoch 0 made 3 updates.*pass steps_per_epoch=3 and total_steps=12 to"):
        fit(Cosine(0.1), EndsEarly(), max_epochs=4)
    followed = ScheduleCallback(Cosine(0.1), steps_per_epoch=3, total_steps=12)
    assert fit(followed, EndsEarly(), max_epochs=4).rates == close(cosine(0.1, 12))


def test_a_given_length_is_believed_over_a_streams_until_an_epoch_has_run():
    callback, model = ScheduleCallback(Cosine(0.1), total_steps=12), Probe()
    assert fit(callback, data=DataLoader(Overstated(3, 6)), max_epochs=4).rates == close(cosine(0.1, 12))
    with pytest.raises(ScheduleWarning, match="planned for 12 updates, but the run is now set to make 24"):
        fit(callback, model, DataLoader(Overstated(6, 6)), max_epochs=4)
    assert len(model.rates) == 6


def test_short_epochs_are_no_matter_to_a_run_that_max_steps_ends():
    assert fit(Cosine(0.1), data=DataLoader(Overstated(3, 6)), max_steps=10).rates == close(cosine(0.1, 10))
