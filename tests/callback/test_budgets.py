"""Runs in tokens, samples and time, read from the weights."""

import copy
import warnings
from dataclasses import make_dataclass
from itertools import accumulate

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.utils.data import DataLoader

import lightning_sched as ls
from lightning_sched import ConfigError, Cooldown, Cosine, Linear, ScheduleCallback, ScheduleWarning, Warmup

from support.harness import AddsGroup, ManualProbe, Memory, Probe, RaisesAt, close, fit, make_trainer, messages, stream

LINE = Linear(0.1, 0.0)


def line(positions, total, start=0):
    return close([0.1 * (total - t) / (total - start) for t in positions])


def in_tokens(schedule=LINE, budget="100 tokens", size=10, **options):
    return ScheduleCallback(schedule, budget=budget, count_tokens=lambda batch: size, **options)


class Takes(L.Callback):
    """Each batch takes `seconds(step)`."""

    def __init__(self, clock, seconds=lambda step: 1, validation=0):
        self.on_before_backward = lambda trainer, *_: clock.wait(seconds(trainer.global_step))
        self.on_validation_start = lambda *_: clock.wait(validation)


@pytest.mark.parametrize("unit", ["tokens", "samples"])
def test_uneven_batches_and_accumulation_that_changes(unit):
    sizes, logger = [3, 1, 4, 1, 5], Memory()
    data = DataLoader([torch.zeros(size) for size in sizes], batch_size=None)
    callback = ScheduleCallback(LINE, budget=f"40 {unit}", **{f"count_{unit}": torch.numel})
    more = [GradientAccumulationScheduler({1: 2, 2: 3})]
    model = fit(callback, data=data, callbacks=more, logger=logger, log_every_n_steps=1)
    before = list(accumulate([*sizes, 4, 5, 5, 8], initial=0))
    assert model.rates == line(before, 40)
    assert logger.values(f"consumed/{unit}") == before
    assert logger.values("lr") == line(before, 40)


def test_a_batch_that_is_doubled_at_a_resume_leaves_the_curve_where_it_is(caplog):
    fit(in_tokens(), save=True)
    assert fit(in_tokens(size=20), ckpt=5).rates == line([50, 70, 90], 100)
    assert not messages(caplog)


def test_the_modules_method_counts_and_the_argument_wins():
    model = Probe()
    model.count_tokens = lambda batch: np.int64(50)
    assert fit(ScheduleCallback(LINE, budget="100tok"), copy.deepcopy(model)).rates == line([0, 50], 100)
    assert fit(in_tokens(size=torch.tensor(25.0)), model).rates == line([0, 25, 50, 75], 100)


def test_a_run_that_uses_no_other_clock_counts_nothing(monkeypatch):
    model, logger = Probe(), Memory()
    model.count_tokens = model.count_samples = pytest.fail
    monkeypatch.setattr("lightning_sched.engine.meter.time", None)
    fit(LINE, model, max_steps=3, logger=logger, log_every_n_steps=1)
    assert set(logger.series) == {"lr", "loss", "epoch"}


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (-1, "must be 0 or more"),
        (2.5, "expected a whole number"),
        (float("nan"), "expected a finite number"),
        ("12", "expected one whole number"),
        (None, "expected one whole number"),
        (True, "expected a number"),
        (torch.ones(2), "expected one whole number"),
        (torch.tensor(300, dtype=torch.bfloat16), "is a tensor of torch.bfloat16"),
    ],
)
def test_a_bad_count_stops_the_run(count, message):
    model = Probe()
    with pytest.raises(ConfigError, match=f"count_tokens: {message}"):
        fit(in_tokens(size=count), model)
    assert len(model.rates) == 1


class ReadsItsOwn(Probe):
    def training_step(self, dataloader_iter):
        return self.loss()


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (lambda: ScheduleCallback(LINE, budget="9tok"), {}, "never guessed"),
        (lambda: in_tokens(total_steps=5), {}, "budget: is the run's length, and so is total_steps"),
        (lambda: ScheduleCallback(LINE, count_tokens=512), {}, "count_tokens: expected a function"),
        (in_tokens, {"min_steps": 3}, "budget: .*min_steps or min_epochs"),
        (in_tokens, {"min_epochs": 1}, "budget: .*min_steps or min_epochs"),
        (in_tokens, {"model": ReadsItsOwn()}, "dataloader_iter"),
        (
            lambda: ScheduleCallback(LINE, budget="9samples"),
            {"data": DataLoader("ab")},
            "count_samples: .*no first dim",
        ),
        (
            lambda: ScheduleCallback(LINE, budget="9samples"),
            {"data": [DataLoader(range(4)), DataLoader(range(8), batch_size=2)]},
            "count_samples: there are several loaders",
        ),
    ],
)
def test_refusals(make, arguments, message):
    with pytest.raises(ConfigError, match=message):
        fit(make(), **arguments)


def test_a_budget_lifts_the_default_of_1000_epochs():
    assert len(fit(in_tokens(budget="1002tok", size=1), data=1).rates) == 1002


def test_a_limit_that_comes_first_gets_a_warning():
    with pytest.warns(ScheduleWarning, match="ended after 30 tokens, and its budget lasts until 100 tokens"):
        assert fit(in_tokens(), max_steps=3).rates == line([0, 10, 20], 100)


def test_a_spent_budget_makes_no_update_and_a_larger_one_goes_on(caplog):
    fit(in_tokens(), save=True)
    assert fit(in_tokens(), ckpt=10).rates == []
    assert "was used up by step 10" in messages(caplog)[-1]
    assert fit(in_tokens(budget="120tok"), ckpt=10).rates == line([100, 110], 120)
    assert "budget: 100 tokens -> 120 tokens" in messages(caplog)[-1]
    assert fit(in_tokens(budget=None, on_resume="checkpoint"), ckpt=8, max_steps=50).rates == line([80, 90], 100)


def test_a_checkpoint_must_have_counted_the_unit():
    fit(0.1, max_steps=2, save=True)
    with pytest.raises(ConfigError, match="did not count tokens"):
        fit(in_tokens(), ckpt=2)
    fit(in_tokens(0.1, budget=None), max_steps=4, ckpt=2, save=True)
    with pytest.raises(ConfigError, match="counted tokens only from step 2"):
        fit(in_tokens(), ckpt=4)


def test_a_count_that_was_only_given_serves_a_later_budget():
    fit(in_tokens(0.1, budget=None), max_steps=8, save=True)
    assert fit(in_tokens(), ckpt=8).rates == line([80, 90], 100)


def test_an_update_that_was_made_before_an_exception_is_counted():
    model = Probe()
    step = model.optimizer_step

    def optimizer_step(*arguments):
        step(*arguments)
        if len(model.rates) == 3:
            model.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()
            raise RuntimeError

    model.optimizer_step = optimizer_step
    with pytest.raises(RuntimeError):
        fit(in_tokens(), model)
    model.trainer.save_checkpoint("3.ckpt")
    assert fit(in_tokens(), ckpt=3).rates == line(range(30, 100, 10), 100)


def test_optimizers_in_manual_optimization_share_the_count():
    model = fit(in_tokens([LINE, LINE], "40tok"), ManualProbe(lambda batch: (2, batch % 2)))
    assert model.moves == {"w": line([0, 0, 10, 10, 20, 20, 30, 30], 40), "v": line([10, 30], 40)}


# An opening warmup on a clock of its own


def test_a_warmup_in_updates_before_a_line_in_tokens(caplog):
    rates = fit(in_tokens(Warmup(LINE, 2), size=15), save=True).rates
    assert (rates[:2], rates[2:]) == (close([0.05, 0.1]), line(range(30, 100, 15), 100, start=30))
    for step in (1, 2, 3):
        assert fit(in_tokens(Warmup(LINE, 2), size=15), ckpt=step).rates == close(rates[step:])
    assert fit(in_tokens(Warmup(LINE, 2), size=40), ckpt=3).rates == line([45, 85], 100, start=30)
    assert not messages(caplog)


def test_a_warmup_in_tokens_before_a_function_of_updates(caplog):
    schedule = Warmup(lambda t: 0.1 / (1 + t), "25tok", initial_lr=0)
    rates = fit(in_tokens(schedule, None), max_steps=6, save=True).rates
    assert rates == close([0, 0.04, 0.08, 0.1, 0.05, 0.1 / 3])
    for step in (2, 3, 4):
        assert fit(in_tokens(schedule, None), max_steps=6, ckpt=step).rates == close(rates[step:])
    assert not messages(caplog)


def test_milestones_count_from_the_runs_start():
    schedule = Warmup(ls.MultiStep(0.1, ["40tok"], 0.5), 2)
    assert fit(in_tokens(schedule, "60tok")).rates == close([0.05, 0.1, 0.1, 0.1, 0.05, 0.05])


def test_a_cooldown_that_falls_due_during_the_warmup(caplog):
    schedule = Cooldown(Warmup(0.1, 10), "65%")
    expected = [0.01, 0.02, 0.03, 0.04, *(0.05 * left / 60 for left in range(60, 0, -10))]
    assert fit(in_tokens(schedule), save=True).rates == close(expected)
    assert ["the cooldown is due at step 4" in each for each in messages(caplog)] == [True]
    for step in (4, 6):
        assert fit(in_tokens(schedule), ckpt=step).rates == close(expected[step:])


def test_a_warmup_that_outlasts_the_budget():
    with pytest.warns(
        ScheduleWarning, match="last update is at step 9, so all of the run lies within this warmup of 50"
    ):
        fit(in_tokens(Warmup(LINE, 50)))


def test_a_warmup_that_is_changed_at_a_resume(caplog):
    fit(in_tokens(Warmup(LINE, 2)), save=True)
    assert fit(in_tokens(Warmup(LINE, 4)), ckpt=8).rates == line([80, 90], 100, start=40)
    assert "taken to have ended at 40 tokens" in messages(caplog)[-1]
    assert fit(in_tokens(Warmup(LINE, 5)), ckpt=3).rates[:3] == close([0.08, 0.1, 0.1])


@pytest.mark.parametrize(
    ("schedule", "budget", "message"),
    [
        (Warmup(0.1, 2000), "100tok", "the warmup lasts until step 2000"),
        (Warmup(0.1, "200tok"), None, "the warmup lasts until 200 tokens"),
        (Linear(0.1, 0.0, "30tok"), None, "the rate is 0 from 30 tokens"),
        (Warmup(ls.Sequential([0.1, 0.01], ["20tok"]), 5), "100tok", "schedulers.0: this phase is never reached"),
        (Cooldown(0.1, "5%"), "100tok", "missed its cooldown: the last update began at 90 tokens"),
    ],
)
def test_what_only_the_end_of_the_run_shows(schedule, budget, message):
    with pytest.warns(ScheduleWarning, match=message) as caught:
        fit(in_tokens(schedule, budget), max_steps=10)
    assert [each.category for each in caught].count(ScheduleWarning) == 1


@pytest.mark.parametrize(("budget", "ramp", "made"), [(900, 1000, 5), (900, 86, 5), (80, 4, 3), (60, 2, 1)])
def test_a_ramp_that_outlasts_the_budget_is_refused_once_the_pace_is_known(budget, ramp, made):
    fit(in_tokens(0.1), save=True)
    with pytest.raises(ConfigError, match=f"would last until step {5 + ramp}, past the end of the run at {budget} tok"):
        fit(in_tokens(0.2, f"{budget}tok", resume_ramp=ramp), model := Probe(), ckpt=5)
    assert len(model.rates) == made


@pytest.mark.parametrize(("size", "updates"), [(10, 15), (2, 75), (20, 8)])
def test_but_not_one_that_ends_with_it_at_a_new_batch_size(size, updates):
    fit(in_tokens(0.1), save=True)
    rates = fit(in_tokens(0.2, "200tok", size, resume_ramp=updates), ckpt=5).rates
    assert rates == close([0.1 + 0.1 * t / updates for t in range(updates)])


def test_nor_one_whose_first_batches_are_not_typical():
    fit(in_tokens(0.1), save=True)
    sizes = iter([20] * 5 + [5] * 10)
    callback = ScheduleCallback(0.2, budget="200tok", count_tokens=lambda _: next(sizes), resume_ramp=9)
    assert fit(callback, ckpt=5).rates == close([0.1 + min(t, 9) / 90 for t in range(15)])


def test_each_optimizers_ramp_is_checked_at_its_own_pace():
    def run(rates, **arguments):
        fit(in_tokens(rates, "400tok", resume_ramp=40), ManualProbe(lambda batch: (5, 1)), **arguments)

    run([0.1, 0.1], save=True)
    with pytest.raises(ConfigError, match="resume_ramp: would last until step 45"):
        run([0.1, 0.2], ckpt=30)


def test_a_ramp_in_time_leaves_room_for_the_validations_that_the_run_has_timed(clock):
    def run(rate, ramp=0, **arguments):
        callback = ScheduleCallback(rate, resume_ramp=ramp, hyperparameters={"momentum": Linear(0.0, 0.0, "1h")})
        return fit(callback, validate=True, callbacks=[Takes(clock, lambda step: 1, validation=20)], **arguments)

    run(0.1, max_steps=9, save=True)
    assert run(0.2, "40s", ckpt=9, max_steps=33).rates[-1] == close(0.2)
    with pytest.raises(ConfigError, match=r"resume_ramp: would last until .* pace will change, give it in updates"):
        run(0.2, "1h", ckpt=9, max_steps=33)


@pytest.mark.parametrize("option", ["resume_ramp", "cooldown_from_checkpoint"])
@pytest.mark.parametrize(("unit", "fits"), [("tok", 100), ("s", 10)])
def test_a_unit_that_the_saved_run_has_not_counted_must_fit_too(clock, option, unit, fits):
    def run(length, model):
        callback = ScheduleCallback(0.2, count_tokens=lambda _: 10, **{option: f"{length}{unit}"})
        slow_start = Takes(clock, lambda step: 60 if step == 5 and length > fits else 1)
        return fit(callback, model, ckpt=5, max_steps=15, callbacks=[slow_start]).rates

    fit(0.1, max_steps=5, save=True)
    slope = 0.01 if option == "resume_ramp" else -0.01
    assert run(fits, Probe()) == close([0.1 + slope * t for t in range(10)])
    with pytest.raises(ConfigError, match=f"^{option}: "):
        run(fits * 8, model := Probe())
    assert len(model.rates) == 5


def test_a_cooldown_that_is_asked_for_after_one_update_is_judged_by_the_runs_mean():
    class CoolsDown(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.callbacks[0].cool_down("100tok")

    with pytest.raises(ConfigError, match="needs another 100 tokens"):
        fit(in_tokens(0.1), model := Probe(), max_steps=9, callbacks=[CoolsDown()])
    assert len(model.rates) == 1


def test_an_optimizer_that_has_made_no_update_has_no_pace():
    class CoolsDown(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 1:
                trainer.callbacks[0].cool_down("30tok")

    model = fit(in_tokens([0.1, 0.1]), ManualProbe(lambda batch: (1, 0)), max_epochs=1, callbacks=[CoolsDown()])
    assert model.rates == close([0.1, 0.1, 0.2 / 3, 0.1 / 3])


def test_one_that_code_asks_for_before_any_update_is_judged_by_the_fifth():
    class CoolsDown(L.Callback):
        def on_train_start(self, trainer, _):
            trainer.callbacks[0].cool_down("110tok")

    fit(in_tokens(0.1), save=True)
    assert fit(in_tokens(0.1), ckpt=5, max_steps=16, callbacks=[CoolsDown()]).rates == line(range(11), 11)
    with pytest.raises(ConfigError, match=r"^cooldown: the cooldown needs another 60 tokens"):
        fit(in_tokens(0.1), ckpt=5, max_steps=15, callbacks=[CoolsDown()])


def test_a_ramp_that_a_later_pace_cuts_short_gets_a_notice_and_a_requeued_job_goes_on():
    fit(in_tokens(0.1), save=True)
    fit(in_tokens(0.2, "200tok", resume_ramp=15), ckpt=5, save=True)
    with pytest.warns(ScheduleWarning, match="The ramp did not finish: the run has ended before step 20"):
        rates = fit(in_tokens(0.2, "200tok", 20, resume_ramp=15), ckpt=11).rates
    assert rates == close([0.1 + t / 150 for t in range(6, 11)])


@pytest.mark.parametrize(("size", "updates"), [(10, 8), (20, 4), (4, 20)])
def test_a_cooldown_in_tokens_must_fit_the_updates_that_are_left(size, updates):
    def run(length, allowed):
        callback = in_tokens(0.1, size=size, cooldown_from_checkpoint=length)
        return fit(callback, ckpt=5, max_steps=5 + allowed).rates

    fit(in_tokens(0.1), save=True)
    assert run("80tok", updates) == line(range(updates), updates)
    for length, allowed in [("80tok", 3), ("400tok", 19), ("3000tok", 4)]:
        with pytest.raises(ConfigError, match=r"^cooldown_from_checkpoint: .* needs another .* tokens, .* allow"):
            run(length, allowed)


def test_it_leaves_room_for_a_planned_change_of_the_accumulation():
    fit(in_tokens(0.1), save=True)
    callback, more = in_tokens(0.1, cooldown_from_checkpoint="270tok"), [GradientAccumulationScheduler({2: 4})]
    rates = fit(callback, ckpt=5, max_steps=20, callbacks=more).rates
    assert rates == line([*range(0, 110, 10), 110, 150, 190, 230], 270)


def test_a_stop_at_the_moment_of_that_check_is_no_error():
    class Stops(L.Callback):
        def on_before_backward(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 9

    fit(in_tokens(0.1), save=True)
    with pytest.warns(ScheduleWarning, match="did not finish"):
        model = fit(in_tokens(0.1, cooldown_from_checkpoint="100tok"), ckpt=5, callbacks=[Stops()])
    assert model.rates == line(range(5), 10)


def test_a_changed_budget_is_a_change_even_for_a_constant():
    fit(in_tokens(0.1), save=True)
    with pytest.raises(ConfigError, match="budget: 100 tokens -> 200 tokens"):
        fit(in_tokens(0.1, "200tok", on_resume="error"), ckpt=5)


def test_a_budget_that_the_saved_plan_overrules_must_leave_the_run_an_end():
    fit(LINE, max_steps=10, save=True)
    with pytest.raises(ConfigError, match="nothing would end the run; set the Trainer's max_steps to 10"):
        fit(in_tokens(on_resume="checkpoint"), ckpt=5)
    assert fit(in_tokens(on_resume="checkpoint"), ckpt=5, max_steps=10).rates == line(range(5, 10), 10)


def test_a_dev_run_gets_no_warning():
    assert fit(in_tokens(), fast_dev_run=True).rates == close([0.1])


def test_counts_of_zero_are_refused_at_the_start_and_get_a_warning_later():
    with pytest.raises(ConfigError, match="the first 10 updates had 0 tokens"):
        fit(in_tokens(size=0))
    counts = iter([1] + [0] * 100)
    with pytest.raises(ScheduleWarning, match="The last 100 updates had 0 tokens"):
        fit(ScheduleCallback(Cosine(0.1), budget="100tok", count_tokens=lambda batch: next(counts)))


def test_a_group_that_joins_before_the_first_batch_follows_a_schedule_in_tokens():
    model = Probe(lambda module: torch.optim.SGD([module.w]), "wv")
    adds = AddsGroup("on_fit_start", step=0, lr_scale=0.5)
    fit(in_tokens(Linear(1, 0), "40tok"), model, callbacks=[adds])
    assert model.moves["v"] == close([0.5, 0.375, 0.25, 0.125])


def test_a_function_that_fills_one_tensor_for_each_batch():
    count = torch.zeros(())
    callback = ScheduleCallback(LINE, budget="30tok", count_tokens=lambda batch: count.fill_(9 if batch % 2 else 1))
    assert fit(callback, accumulate_grad_batches=2).rates == line([0, 10, 20], 30)


# Time


def test_a_validation_that_covers_the_cooldown(clock):
    callback = ScheduleCallback(Cooldown(0.1, "10%"), budget="100s")
    with pytest.warns(ScheduleWarning, match="missed its cooldown"):
        fit(callback, data=88, validate=True, callbacks=[Takes(clock, validation=15)])


def test_a_max_time_that_is_used_up_or_too_short_for_a_cooldown(clock, caplog):
    limits = {"max_time": "00:00:00:10", "callbacks": [Takes(clock)]}
    fit(LINE, save=True, **limits)
    assert fit(LINE, ckpt=10, **limits).rates == []
    assert "max_time is used up" in messages(caplog)[-1]
    with pytest.raises(ConfigError, match="needs 4s, but the Trainer's max_time leaves 2s"):
        fit(ScheduleCallback(LINE, cooldown_from_checkpoint="4s"), ckpt=8, **limits)


@pytest.mark.parametrize("by", ["budget", "max_time"])
def test_the_cooldown_ends_with_the_time_despite_a_slowdown_and_a_resume(by, clock):
    def run(*others, **arguments):
        callback = ScheduleCallback(Cooldown(Warmup(0.1, 5), "20%"), budget="10min" if by == "budget" else None)
        limit = {"max_time": "00:00:10:00"} if by == "max_time" else {}
        takes = Takes(clock, lambda step: 2 if step < 100 else 4, validation=3)
        return fit(callback, data=50, validate=True, callbacks=[takes, *others], **limit, **arguments)

    start, first = clock.now, Probe()
    with pytest.raises(RuntimeError):
        run(RaisesAt("on_train_batch_start", 150), model=first)
    first.trainer.save_checkpoint("stopped.ckpt")
    clock.wait(9999)  # in the queue
    rates = first.rates + run(ckpt="stopped.ckpt").rates

    # A validation is counted with the update after it.
    lengths = [(2 if step < 100 else 4) + (3 if step and step % 50 == 0 else 0) for step in range(300)]
    before = [t for t in accumulate(lengths, initial=0) if t < 600]
    assert rates[5:] == close([0.1 * min((600 - t) / 120, 1) for t in before[5:]])
    last_validation = 3
    assert clock.now - start - 9999 - last_validation == pytest.approx(600, rel=0.01)


def test_max_time_is_no_budget_beside_another_limit_or_for_a_schedule_without_a_length(clock):
    limits = {"max_time": "00:00:00:04", "callbacks": [Takes(clock)]}
    with pytest.warns(ScheduleWarning, match="did not finish"):
        assert fit(LINE, max_steps=10, **limits).rates == line(range(4), 10)
    logger = Memory()
    assert len(fit(0.1, logger=logger, log_every_n_steps=1, **limits).rates) == 4
    assert "consumed/seconds" not in logger.series


def test_a_timer_that_stops_an_accumulation_gets_no_warning(clock):
    model = fit(LINE, data=stream(99), max_time="00:00:00:05", accumulate_grad_batches=2, callbacks=[Takes(clock)])
    assert model.rates == line([0, 2], 5)


def test_the_time_of_a_run_that_only_had_a_timer_is_taken_over(clock):
    fit(0.1, max_time="00:00:00:03", callbacks=[Takes(clock)], save=True)
    assert fit(LINE, max_time="00:00:00:05", callbacks=[Takes(clock)], ckpt=3).rates == line([3, 4], 5)


def test_a_second_fit_goes_on_with_the_timer(clock):
    model, trainer = Probe(), make_trainer(LINE, [Takes(clock)], max_time="00:00:00:06", limit_val_batches=0)
    model.on_train_batch_end = lambda *_: setattr(trainer, "should_stop", trainer.should_stop or len(model.rates) == 2)
    with pytest.warns(ScheduleWarning, match="did not finish"):
        trainer.fit(model, DataLoader(range(2)))
    clock.wait(100)
    trainer.should_stop = False  # which Lightning 2.5.0 does not reset
    trainer.fit(model, DataLoader(range(2)))
    assert model.rates == line(range(6), 6)


# The other features, on each clock. An update is 10 tokens, 10 samples or 10 seconds.


@pytest.fixture(params=["tok", "samples", "s"])
def unit(request):
    return request.param


@pytest.fixture
def run(unit, clock):
    def run(schedule, options=None, budget=100, **arguments):
        counters = {"tok": {"count_tokens": lambda batch: 10}, "samples": {"count_samples": lambda batch: 10}, "s": {}}
        callback = ScheduleCallback(schedule, budget=budget and f"{budget}{unit}", **counters[unit], **options or {})
        return fit(callback, callbacks=[Takes(clock, lambda step: 10)], **arguments).rates

    return run


@pytest.mark.parametrize("length", ["40{}", "40%", "4"])
def test_a_ramp(run, unit, length):
    run(0.1, save=True)
    options = {"resume_ramp": length.format(unit)}
    assert run(0.5, options, ckpt=4, save=True) == close([0.1, 0.2, 0.3, 0.4, 0.5, 0.5])
    assert run(0.5, options, ckpt="6-v1.ckpt") == close([0.3, 0.4, 0.5, 0.5])


def test_a_ramp_in_updates_heads_for_the_present_value(run):
    run(0.1, save=True)
    assert run(LINE, {"resume_ramp": 2}, ckpt=5)[:3] == close([0.1, (0.1 + 0.04) / 2, 0.03])


@pytest.mark.parametrize("length", ["40{}", "40%", "4"])
def test_a_cooldown_from_a_checkpoint_overrides_the_budget(run, unit, length):
    run(0.1, save=True)
    options = {"cooldown_from_checkpoint": length.format(unit)}
    assert run(0.1, options, ckpt=10, save=True) == close([0.1, 0.075, 0.05, 0.025])
    assert run(0.1, options, ckpt=12) == close([0.05, 0.025])
    assert run(0.1, options, ckpt=14) == []


def test_a_cooldown_in_a_unit_that_the_trunk_did_not_count(run, unit):
    fit(0.1, max_steps=3, save=True)
    assert run(0.1, {"cooldown_from_checkpoint": f"20{unit}"}, budget=None, ckpt=3) == close([0.1, 0.05])


@pytest.mark.parametrize("warmup", ["30%", 3])
def test_a_plateau_waits_for_the_warmup(run, warmup):
    options = {"plateau": ls.Plateau("metric", factor=0.5, patience=0)}
    assert run(Warmup(0.1, warmup), options, budget=100, data=1, validate=True)[3:6] == close([0.1, 0.05, 0.025])


def test_the_plan_check_speaks_in_the_unit(run, unit):
    place = {"tok": "50 tokens", "samples": "50 samples", "s": "50s"}[unit]
    with pytest.warns(ScheduleWarning, match=f"the cosine ends at {place} and will rise again"):
        run(Cosine(0.1, f"50{unit}"))


def test_a_larger_budget_keeps_the_finished_warmup(run, unit):
    schedule = Warmup(0.1, "20%")
    run(schedule, save=True)
    assert run(schedule, budget=200, ckpt=3)[:2] == close([0.1, 0.1])


@pytest.mark.gpu
def test_counting_waits_for_the_device_only_for_a_count_that_is_on_it():
    def syncs(count):
        callback, model = ScheduleCallback(LINE, budget="60 tokens", count_tokens=count), Probe()
        model.training_step = lambda batch: model.loss()
        model.optimizer_step = lambda *arguments: L.LightningModule.optimizer_step(model, *arguments)
        model.on_before_optimizer_step = lambda optimizer: None
        watch, data = L.Callback(), DataLoader(torch.full((12,), 5, device="cuda"))
        watch.on_train_epoch_start = lambda *_: torch.cuda.set_sync_debug_mode("warn")
        watch.on_train_epoch_end = lambda *_: torch.cuda.set_sync_debug_mode("default")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(callback, model, data, callbacks=[watch], accelerator="cuda", devices=1)
        return sum("lightning_sched/" in each.filename and "synchronizing" in str(each.message) for each in caught)

    assert (syncs(lambda batch: 5), syncs(torch.sum)) == (0, 12)


@pytest.mark.parametrize("length", [2, 7])
def test_batches_with_time_first_are_refused_without_a_count(length):
    model, data = Probe(), DataLoader(torch.zeros(12, length), 4, collate_fn=lambda rows: torch.stack(rows).T)
    with pytest.raises(ConfigError, match=f"first dimension is {length}, and the loader's batch_size is 4"):
        fit(ScheduleCallback(LINE, budget="12 samples"), model, data)
    assert not model.rates


def test_also_if_the_first_is_as_long_as_it_is_wide():
    lengths = iter([4, 3, 2])
    data = DataLoader(range(12), 4, collate_fn=lambda rows: {"text": torch.zeros(next(lengths), len(rows))})
    with pytest.raises(ConfigError, match="first dimension is 3, and the loader's batch_size is 4"):
        fit(ScheduleCallback(LINE, budget="12 samples"), data=data)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "collate",
    [
        lambda size: torch.zeros(size, 4),
        lambda size: (np.array(1), "text", {"x": torch.zeros(size)}),
        lambda size: torch.nested.nested_tensor([torch.zeros(2)] * size),
        lambda size: type("Dotted", (dict,), {"__getattr__": dict.get, "to": lambda self, _: self})(x=torch.ones(size)),
        lambda size: make_dataclass("Batch", ["x"])(torch.zeros(size)),
    ],
    ids=["square", "mixed", "nested", "dotted", "dataclass"],
)
def test_a_batch_that_has_lost_a_sample_counts_as_it_is(collate):
    data = DataLoader(range(80), 4, collate_fn=lambda rows: collate(3 if 40 in rows else 4))
    rates = fit(ScheduleCallback(LINE, budget="51 samples"), data=data).rates
    assert rates == line([*range(0, 41, 4), 43, 47], 51)


def test_a_last_batch_that_is_smaller_counts_as_it_is():
    assert fit(ScheduleCallback(LINE, budget="12 samples"), data=DataLoader(range(6), 4)).rates == line(
        [0, 4, 6, 10], 12
    )
