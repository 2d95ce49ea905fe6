import lightning as L
import pytest
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_sched import ConfigError, Cosine, Linear, MultiStep, ScheduleCallback, ScheduleWarning, Step, Warmup

from support.harness import Overstated, Probe, Stream, close, cosine, fit, make_trainer, messages, stream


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


def test_a_length_that_is_given_or_cannot_be_foreseen_stays_with_one_notice():
    one_warning("did not finish: .* 20 of its 100", Cosine(0.1), data=stream(20), max_steps=100, max_epochs=1)
    one_warning("gone past", ScheduleCallback(Cosine(0.1), total_steps=3), data=stream(9), max_epochs=1)
    one_warning("now set to make 6", ScheduleCallback(Cosine(0.1, 2), total_steps=2), max_steps=6)
    one_warning("now set to make 5", ScheduleCallback(Cosine(0.1), total_steps=9), max_steps=5)


def test_a_stream_that_ends_before_max_steps_is_planned_again_after_its_first_epoch(caplog):
    rates = fit(Cosine(0.1), data=stream(5), max_steps=100, max_epochs=3).rates
    assert rates == close(cosine(0.1, 100)[:5] + cosine(0.1, 15, 5))
    assert [each.splitlines()[1] for each in messages(caplog)] == ["  total_steps: 100 -> 15"]


def with_epochs_of(sizes, schedule, make_loader=lambda size: DataLoader(range(size)), ckpt=None, **arguments):
    class Changing(Probe):
        def train_dataloader(self):
            return make_loader(sizes[self.current_epoch])

    every = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1, auto_insert_metric_name=False)
    model, limits = Changing(), {"max_epochs": len(sizes), "limit_val_batches": 0} | arguments
    make_trainer(schedule, [every], reload_dataloaders_every_n_epochs=1, **limits).fit(model, ckpt_path=ckpt)
    return model.rates


@pytest.mark.parametrize(
    ("schedule", "sizes", "expected"),
    [
        (Cosine(0.1), [4, 2, 2], cosine(0.1, 12)[:4] + cosine(0.1, 8, 4)),
        (Cosine(0.1), [2, 4, 4], cosine(0.1, 6)[:2] + cosine(0.1, 10, 2)),
        (Warmup(Cosine(0.1), "25%"), [2, 2, 8, 8], [0.05, 0.1, *cosine(0.1, 6)[:2], *cosine(0.1, 18, 2)]),
        (MultiStep(1.0, ["2ep", "3ep"]), [4, 2, 3, 5], [1] * 6 + [0.1] * 3 + [0.01] * 5),
        (Warmup(Step(1.0, "1ep"), 2), [6, 1, 1], [0.5, 1, 1, 1, 1, 1, 1, 0.1]),
    ],
)
def test_a_reloaded_loader_of_another_size_is_planned_for_and_resumes(schedule, sizes, expected):
    assert with_epochs_of(sizes, schedule) == close(expected)
    assert with_epochs_of(sizes, schedule, ckpt="7.ckpt") == close(expected[7:])


def test_a_last_epoch_that_is_longer_than_the_others_keeps_the_rate_low_and_above_0():
    rates = with_epochs_of([5, 5, 8], Linear(1.0, 0), stream, max_steps=1000)
    assert rates[5:] == close([1 - t / 15 for t in range(5, 15)] + [1 / 16, 1 / 17, 1 / 18])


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


@pytest.mark.parametrize(("batches", "accumulation", "per_epoch"), [(4, 1, 4), (4, 2, 2), (5, 2, 2)])
def test_epochs_that_are_shorter_than_their_data_says_are_counted_as_they_are(batches, accumulation, per_epoch):
    setup = {"data": DataLoader(Overstated(batches, 8)), "max_epochs": 4, "accumulate_grad_batches": accumulation}
    expected = [1] * 2 * per_epoch + [0.1] * per_epoch + [0.01] * per_epoch
    assert fit(MultiStep(1.0, ["2ep", "3ep"]), **setup).rates == close(expected)
    assert fit(Cosine(0.1), **setup).rates[per_epoch:] == close(cosine(0.1, 4 * per_epoch, per_epoch))


def test_a_resume_knows_the_real_length_of_an_epoch(caplog):
    setup = {"data": DataLoader(Overstated(4, 8)), "max_epochs": 4}
    fit(Cosine(0.1), callbacks=[ModelCheckpoint(".", "{epoch}", save_top_k=-1)], **setup)
    strict = ScheduleCallback(Cosine(0.1), on_resume="error")
    assert fit(strict, ckpt="epoch=0.ckpt", **setup).rates[-12:] == close(cosine(0.1, 16, 4))


def test_epochs_that_the_module_ends_early_are_planned_for():
    class EndsEarly(Probe):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    assert fit(Cosine(0.1), EndsEarly(), max_epochs=4).rates == close(cosine(0.1, 32)[:3] + cosine(0.1, 12, 3))


def test_a_given_length_gets_a_notice_only_once_it_is_known_to_be_wrong(caplog):
    callback = ScheduleCallback(Cosine(0.1), total_steps=12)
    assert fit(callback, data=DataLoader(Overstated(3, 6)), max_epochs=4).rates == close(cosine(0.1, 12))
    assert messages(caplog) == ["The schedule keeps total_steps=12. With epochs like this one, the run would make 24."]
    assert with_epochs_of([2, 2, 8], callback) == close(cosine(0.1, 12))
    one_warning("planned for 12 updates, and the run has gone past", callback, data=stream(6), max_epochs=4)
    one_warning("ended after 8 of its 12", callback, data=DataLoader(Overstated(2, 3)), max_epochs=4)
    one_warning("now set to make 9", callback, data=DataLoader(Overstated(3, 3)), max_epochs=4, max_steps=9)
    one_warning("now set to make 24", callback, data=DataLoader(Overstated(6, 6)), max_epochs=4)
    one_warning("now set to make 32", callback, max_epochs=4)


def test_short_epochs_are_no_matter_to_a_run_that_max_steps_ends():
    assert fit(Cosine(0.1), data=DataLoader(Overstated(3, 6)), max_steps=10).rates == close(cosine(0.1, 10))


@pytest.mark.parametrize("short", [0, 1])
def test_one_short_epoch_does_not_shorten_the_others(short):
    class SkipsOnce(Probe):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.current_epoch, batch_idx) == (short, 2) else None

    rates = fit(Cosine(1.0), SkipsOnce(), data=20, max_epochs=4).rates
    known_from = 22 if short else 8  # without a longer epoch before it, the next one has to show that
    assert rates[known_from:] == close(cosine(1.0, 62, known_from))


def test_a_limit_that_is_raised_within_an_epoch_is_planned_for():
    class Extends(Probe):
        def on_train_batch_end(self, *_):
            self.trainer.fit_loop.epoch_loop.max_steps = 10 if self.global_step >= 3 else 5

    assert fit(Cosine(0.1), Extends(), data=50, max_steps=5).rates == close(cosine(0.1, 5)[:3] + cosine(0.1, 10, 3))


def test_a_dev_run_gets_no_notice_of_its_length():
    assert fit(ScheduleCallback(Cosine(0.1), total_steps=8), fast_dev_run=2).rates == close(cosine(0.1, 8)[:2])


def test_a_stop_within_the_last_epoch_is_not_blamed_on_max_epochs():
    stops = L.Callback()
    stops.on_train_batch_end = lambda trainer, *_: setattr(trainer, "should_stop", True)
    callback = ScheduleCallback(Cosine(0.1), budget="20 tokens", count_tokens=len)
    with pytest.warns(ScheduleWarning, match=r"lasts until 20 tokens\. It was stopped early"):
        fit(callback, max_epochs=1, callbacks=[stops])


@pytest.mark.parametrize(("step", "total"), [(4, 12), (8, 12), (9, 13)])
def test_a_resumed_epoch_is_planned_with_the_batches_that_its_stream_repeats(step, total):
    """Lightning counts on from the checkpoint's batch, and reads the stream from its start."""
    limits, at_the_end = {"max_epochs": 3, "max_steps": 99}, ModelCheckpoint(".", "end{step}", save_top_k=-1)
    fit(Cosine(0.1), data=stream(4), save=True, callbacks=[at_the_end], **limits)
    resumed = fit(Cosine(0.1), data=stream(4), ckpt=step if step % 4 else f"endstep={step}.ckpt", **limits)
    assert resumed.rates == close(cosine(0.1, total, step))


@pytest.mark.parametrize("keeps_its_place", [True, False])
def test_a_stream_whose_data_module_has_a_state_is_trusted_until_it_goes_past_its_end(keeps_its_place):
    class Data(L.LightningDataModule):
        skipped = 0

        def train_dataloader(self):
            return DataLoader(Resumes(8))

        def state_dict(self):
            return {"position": self.trainer.global_step % 8}

        def load_state_dict(self, state):
            Data.skipped = state["position"] * keeps_its_place

    class Resumes(Stream):
        def __iter__(self):
            skipped, Data.skipped = Data.skipped, 0
            return iter(range(skipped, self.size))

    def run(ckpt=None):
        saver = ModelCheckpoint(".", "{step}", every_n_train_steps=12, save_top_k=-1)
        trainer = make_trainer(Cosine(0.1), [saver], max_epochs=2, max_steps=99, limit_val_batches=0)
        trainer.fit(model := Probe(), Data(), ckpt_path=ckpt)
        return model.rates

    whole = run()
    assert run("step=12.ckpt") == close(whole[12:] + ([] if keeps_its_place else cosine(0.1, 20, 16)))


def test_a_short_epoch_after_a_resume_is_taken_for_an_exception_too():
    class SecondIsShort(Probe):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.current_epoch, batch_idx) == (1, 2) else None

    whole = fit(Cosine(0.1), SecondIsShort(), max_epochs=3, callbacks=[ModelCheckpoint(".", "{step}", save_top_k=-1)])
    assert whole.rates == close(cosine(0.1, 24)[:10] + cosine(0.1, 18, 10))
    assert fit(Cosine(0.1), SecondIsShort(), max_epochs=3, ckpt="step=8.ckpt").rates == close(whole.rates[8:])


@pytest.mark.parametrize("taken", [1, 4])
def test_a_step_that_fetches_its_own_batches(taken):
    class Fetches(Probe):
        def training_step(self, dataloader_iter):
            for _ in range(taken):
                next(dataloader_iter)
            return self.loss()

    rates = fit(Cosine(0.1), Fetches(), data=6 * taken, max_epochs=3).rates
    assert rates == close(cosine(0.1, 18 * taken)[:6] + cosine(0.1, 18, 6))


def test_a_sampler_whose_length_falls_from_epoch_to_epoch():
    class Shrinks:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return [8, 6, 3][self.epoch]

        def __iter__(self):
            return iter(range(len(self)))

    rates = fit(Cosine(0.1), data=DataLoader(range(8), sampler=Shrinks()), max_epochs=3).rates
    assert rates == close(cosine(0.1, 24)[:8] + cosine(0.1, 22)[8:14] + cosine(0.1, 17, 14))
    given = ScheduleCallback(Cosine(0.1), total_steps=17)
    assert fit(given, data=DataLoader(range(8), sampler=Shrinks()), max_epochs=3).rates == close(cosine(0.1, 17))


def test_an_epoch_that_is_given_and_is_not_the_runs_is_announced(caplog):
    callback = ScheduleCallback(Warmup(0.1, "1ep"), steps_per_epoch=8)
    assert fit(callback, max_epochs=5, accumulate_grad_batches=4).rates[:4] == close([0.0125, 0.025, 0.0375, 0.05])
    assert messages(caplog) == ["The schedule keeps steps_per_epoch=8, while the run makes 2 updates in an epoch."]
