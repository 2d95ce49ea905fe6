"""Resumes from checkpoints that were saved at awkward moments, or into a run of another length."""

import re
from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

import lightning_sched as ls
from lightning_sched import ConfigError, Linear, Plateau, ScheduleCallback, ScheduleWarning

from support.harness import Probe, RaisesAt, close, cosine, fit, messages, stream


def crash_and_resume(make_callback, hook, step, **arguments):
    """The rates before and after the crash."""
    model = Probe()
    with pytest.raises(RuntimeError):
        fit(make_callback(), model, callbacks=[OnExceptionCheckpoint("."), RaisesAt(hook, step)], **arguments)
    return model.rates, fit(make_callback(), ckpt="on_exception.ckpt", **arguments).rates


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward", "on_before_optimizer_step"])
def test_a_crash_in_an_epochs_last_batch(hook, validate, caplog):
    before, after = crash_and_resume(lambda: Linear(0.8, 0), hook, 3, data=4, max_epochs=2, validate=validate)
    assert (before, after) == (close([0.8, 0.7, 0.6]), close([0.5, 0.4, 0.3, 0.2, 0.1]))
    assert messages(caplog) == []


@pytest.mark.parametrize("step", [3, 4, 6])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward", "on_train_batch_end"])
def test_a_crash_moves_no_validation_that_is_counted_across_epochs(hook, step):
    def callback():
        return ScheduleCallback(1.0, plateau=Plateau("metric", factor=0.5, patience=0))

    setup = {"data": 5, "validate": True, "val_check_interval": 3, "check_val_every_n_epoch": None, "max_steps": 14}
    before, after = crash_and_resume(callback, hook, step, **setup)
    assert before + after == close([1] * 6 + [0.5] * 3 + [0.25] * 3 + [0.125] * 2)


@pytest.mark.parametrize("total", [40, 200, 1000])
def test_a_finished_warmup_keeps_its_updates_through_every_later_resume(total, caplog):
    schedule = ls.Warmup(ls.Cosine(0.1), "5%")
    fit(schedule, data=30, max_steps=100, save=True)
    fit(schedule, data=30, max_steps=total, ckpt=20).trainer.save_checkpoint("end.ckpt")
    assert "schedule.num_iters: the warmup is over, and keeps its 5 updates" in messages(caplog)[0]
    assert fit(schedule, data=30, max_steps=total + 10, ckpt="end.ckpt").rates[-5:] == close(
        cosine(0.1, total + 5, total)
    )
    assert fit(schedule, data=30, max_steps=total, ckpt=20).rates == close(cosine(0.1, total - 5, 15))


@pytest.mark.parametrize(
    ("old", "new", "step", "expected"),
    [
        (ls.Noam(1.0, "10%"), None, 39, (512 * 40) ** -0.5),
        (ls.Warmup(lambda t: 1.0, "5%"), None, 20, 1.0),
        (ls.Composed([0.5, ls.Warmup(1.0, "5%")]), None, 20, 0.5),
        (ls.Warmup(1.0, "5%"), ls.Warmup(2 / 3, "5%"), 20, 2 / 3),
        (ls.Warmup(1.0, "5%"), None, 3, 4 / 50),
        (ls.Warmup(1.0, "5%"), ls.Warmup(1.0, "30%"), 19, 20 / 300),
    ],
)
def test_only_a_warmup_that_is_finished_and_not_edited_is_kept(old, new, step, expected):
    assert resumed(old, new or old, step)[1] == close([expected])


@pytest.mark.parametrize(
    "schedule",
    [ls.Sequential([ls.Linear(0.0, 1.0), ls.Linear(1.0, 0.0)], ["10%"]), ls.Piecewise([0, "10%", "100%"], [0, 1, 0])],
)
def test_so_is_one_that_is_written_as_a_rising_line(schedule):
    assert resumed(schedule, schedule, 40) == (close([1 - 30 / 90]), close([1 - 30 / 990]))
    assert resumed(schedule, schedule, 5)[1] == close([5 / 100])


def test_but_not_a_rise_that_starts_late():
    schedule = ls.Piecewise(["20%", "30%", "100%"], [0.5, 1, 1])
    with pytest.warns(ScheduleWarning, match="enters a phase again"):
        assert resumed(schedule, schedule, 40)[1] == [0.5]


def resumed(old, new, step, total=1000, **options):
    """A `Scheduler` that has gone on at `step` from a run of 100 updates."""
    first = ls.Scheduler(torch.optim.SGD([torch.zeros(1)]), old, total_steps=100)
    first.load_state_dict({}, step=step)
    second = ls.Scheduler(torch.optim.SGD([torch.zeros(1)]), new, total_steps=total, **options)
    second.load_state_dict(first.state_dict())
    second.optimizer.step()
    return first.get_last_lr(), second.get_last_lr()


@pytest.mark.parametrize(
    ("schedule", "step", "fix", "fixed"),
    [
        (ls.MultiStep(1.0, ["30%", "60%"]), 40, "schedule.milestones=[30,60]", ls.MultiStep(1.0, [30, 60])),
        (ls.Step(1.0, "30%", 0.5), 40, "schedule.step_size=30", ls.Step(1.0, 30, 0.5)),
        (ls.Sequential([1.0, 0.1], ["50%"]), 60, "schedule.milestones=[50]", ls.Sequential([1.0, 0.1], [50])),
        (ls.Repeat(ls.Cosine(1.0), "25%"), 30, "schedule.period=25", ls.Repeat(ls.Cosine(1.0), 25)),
        (
            ls.Warmup(ls.MultiStep(1.0, ["30%"]), 10),
            40,
            "schedule.scheduler.milestones=[30]",
            ls.Warmup(ls.MultiStep(1.0, [30]), 10),
        ),
    ],
)
def test_any_finished_phase_that_is_entered_again_is_told_and_the_fix_keeps_the_rate(schedule, step, fix, fixed):
    with pytest.warns(
        ScheduleWarning, match=f"enters a phase again that it had finished.*in updates: {re.escape(fix)}$"
    ):
        resumed(schedule, schedule, step)
    before, after = resumed(schedule, fixed, step)
    assert after == close(before)


@pytest.mark.parametrize(
    ("schedule", "fix"),
    [(ls.Cooldown(1.0, "20%"), "from a checkpoint of step 80 or before"), (ls.OneCycle(1.0), "lower pct_start")],
)
def test_a_cooldown_or_a_cycle_that_is_left_for_an_earlier_phase_is_told(schedule, fix):
    with pytest.warns(ScheduleWarning, match=fix):
        resumed(schedule, schedule, 81)


@pytest.mark.parametrize(
    ("old", "new", "step", "options"),
    [
        (ls.Warmup(1.0, "5%"), None, 3, {}),
        (ls.Warmup(1.0, "5%"), None, 50, {}),
        (ls.Warmup(1.0, "5%"), None, 20, {"resume_ramp": 10}),
        (ls.Warmup(1.0, "5%"), None, 20, {"total": 50}),
        (ls.Warmup(1.0, 5), ls.Warmup(1.0, 50), 20, {}),
        (ls.Cooldown(1.0, "20%"), None, 80, {}),
        (ls.Cosine(1.0), None, 100, {}),
    ],
)
def test_a_resume_that_enters_no_finished_phase_or_means_to_gets_no_warning(old, new, step, options, recwarn):
    resumed(old, new or old, step, **options)
    assert not recwarn.list


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_users_shape_that_reads_the_length_is_seen_to_depend_on_it(is_lazy, own_configs):
    @dataclass(frozen=True)
    class HalvedMidway(ls.LrSchedulerConfig):
        def curve(self, phase):
            if is_lazy:
                return lambda t: 1.0 if t < phase.length // 2 else 0.5
            middle = phase.length // 2
            return lambda t: 1.0 if t < middle else 0.5

    shape = HalvedMidway()
    assert fit(shape, max_steps=4, save=True).rates == close([1, 1, 0.5, 0.5])
    with pytest.raises(ConfigError, match="total_steps: 4 -> 8"):
        fit(ScheduleCallback(shape, on_resume="error"), max_steps=8, ckpt=3)
    with pytest.raises(ConfigError, match="needs total_steps, but the training data has no length"):
        fit(shape, data=stream(4), max_epochs=1)


@pytest.mark.parametrize(("warmup", "step", "left"), [("2.5ep", 20, 12), ("2.5ep", 22, 12), ("0.5ep", 5, 20)])
def test_a_finished_warmup_stays_so_if_lightning_starts_a_shorter_epoch_over(warmup, step, left):
    schedule = ls.Warmup(ls.Cosine(1), warmup)
    fit(schedule, data=8, max_epochs=5, save=True)
    rates = fit(schedule, data=4, max_epochs=5, ckpt=step, save=True).rates
    assert rates == close(cosine(1, left))
    assert fit(schedule, data=4, max_epochs=5, ckpt=f"{step + 6}-v1.ckpt").rates == close(rates[6:])


@pytest.mark.parametrize("warmup", ["0.5ep", "25%"])
def test_the_warmup_of_a_cycle_that_begins_at_the_resume_is_not_over(warmup):
    schedule = ls.Repeat(ls.Warmup(1.0, warmup), "2ep", 2)
    fit(schedule, max_epochs=2, callbacks=[ModelCheckpoint(".", "end")])
    rates = fit(schedule, max_epochs=6, ckpt="end.ckpt").rates
    assert rates == close([min((t + 1) / 4, 1) for t in range(32)])


def test_noam_goes_on_falling_if_lightning_starts_a_shorter_epoch_over():
    schedule = ls.Noam(1, "0.5ep", 1)
    fit(schedule, max_epochs=2, save=True)
    rates = fit(schedule, data=4, max_epochs=2, ckpt=6, save=True).rates
    assert rates == close([(t + 1) ** -0.5 for t in range(6, 14)])
    assert fit(schedule, data=4, max_epochs=2, ckpt="11-v1.ckpt").rates == close(rates[5:])


def test_a_cycle_that_moves_back_with_its_epoch_gets_a_notice_and_the_fix_keeps_the_rate():
    schedule = ls.Repeat(ls.Warmup(1.0, "0.5ep"), "2ep")
    fit(schedule, max_epochs=2, save=True)
    with pytest.warns(ScheduleWarning, match="enters a phase again.*write all of the schedule's durations in updates"):
        assert fit(schedule, data=4, max_epochs=2, ckpt=6).rates == close([0.25, 0.5, 0.75] + [1] * 5)
    assert fit(ls.Repeat(ls.Warmup(1.0, 4), 16), data=4, max_epochs=2, ckpt=6).rates == close([1] * 8)


@pytest.mark.parametrize("step", [6, 46])
def test_the_warmup_of_any_cycle_keeps_its_updates_if_epochs_grow(step):
    def scheduler(per_epoch):
        schedule = ls.Repeat(ls.Warmup(1.0, "1ep"), 20)
        return ls.Scheduler(torch.optim.SGD([torch.zeros(1)]), schedule, steps_per_epoch=per_epoch)

    first, second, rates = scheduler(4), scheduler(16), []
    first.load_state_dict({}, step=step)
    second.load_state_dict(first.state_dict())
    for _ in range(20):
        rates += second.get_last_lr()
        second.optimizer.step(), second.step()
    assert rates == close([1] * 14 + [0.25, 0.5, 0.75, 1, 1, 1])


def test_a_later_cycle_is_compared_with_itself():
    growing = ls.Cooldown(ls.Repeat(ls.Warmup(1.0, 10), 20, period_mult=2), "10%")
    assert resumed(growing, growing, 24) == (close([0.5]), close([0.5]))
    moving = ls.Repeat(ls.Warmup(1.0, 5), "25%")
    with pytest.warns(ScheduleWarning, match="at step 31 the run enters a phase again"):
        assert resumed(moving, moving, 31, total=112) == (close([1]), close([0.8]))


def test_a_phase_in_epochs_that_longer_epochs_enter_again_is_told_by_its_key():
    def scheduler(per_epoch):
        schedule = ls.Composed([1.0, ls.Step(1.0, "1ep")])
        return ls.Scheduler(torch.optim.SGD([torch.zeros(1)]), schedule, total_steps=100, steps_per_epoch=per_epoch)

    first = scheduler(10)
    first.load_state_dict({}, step=10)
    with pytest.warns(
        ScheduleWarning, match=r"^schedule\.schedulers\.1: the new length \(steps_per_epoch 10 -> 30\) moves"
    ):
        (second := scheduler(30)).load_state_dict(first.state_dict())
        second.optimizer.step()
