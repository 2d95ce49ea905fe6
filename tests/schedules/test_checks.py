import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_sched import (
    Composed,
    ConfigError,
    Constant,
    Cooldown,
    Cosine,
    Exponential,
    Linear,
    MultiStep,
    Noam,
    OneCycle,
    Piecewise,
    Repeat,
    ScheduleWarning,
    Sequential,
    Step,
    Warmup,
)
from lightning_sched.schedules.checks import check_schedule
from lightning_sched.schedules.resolved import ResolvedSchedule

from support import strategies
from support.harness import fit


@pytest.mark.parametrize(
    ("schedule", "key", "words"),
    [
        (Warmup(Cosine(0.1, 50), 10), "schedule.scheduler.num_iters", "step 60 and will rise again"),
        (Repeat(Cosine(0.1, 10), 10, period_mult=2), "schedule.scheduler.num_iters", "step 20 and will rise again"),
        (Sequential([0.1, 0.01], [200]), "schedule.schedulers.1", "never reached; it would start at step 200"),
        (Sequential([0.1, 0.2, 0.3], [50, "10%"]), "schedule.schedulers.1", "never reached"),
        (MultiStep(0.1, [50, 150]), "schedule.milestones.1", "step 150 is never reached"),
        (MultiStep(0.1, [2, 4]), "schedule.milestones", "meant as epochs, write ['2ep', '4ep']"),
        (Cooldown(Warmup(0.1, 10), "100%"), "schedule.num_iters", "starts at step 0"),
        (Warmup(MultiStep(0.1, [5, 50]), 10), "schedule.scheduler.milestones.0", "step 5 lies within the warmup"),
        (Composed([Exponential(0.1, 0.5), Linear(0.5, 1.0)]), "schedule.schedulers.0", "from step 27 for the rest"),
        (Warmup(0.1, 100), "schedule.num_iters", "warmup lasts until step 100"),
        (Noam(1.0), "schedule.warmup_steps", "warmup lasts until step 4000"),
        (Linear(0.1, 0, 37), "schedule", "0 from step 37 for the rest of the run"),
        (Exponential(0.1, 0.5), "schedule", "below 1e-09 from step 27 for the rest of the run"),
        (Warmup(Step(0.1, 3, 0.05), 2), "schedule.scheduler", "below 1e-09 from step 23 for the rest of the run"),
        (Sequential([0.1, 0], [90]), "schedule.schedulers.1", "0 from step 90"),
        (Warmup(Cosine(1e3), 10, 0), "schedule.scheduler.initial_lr", "100 or more from step 1,"),
        (Step(0.1, 10, 4), "schedule.gamma", "100 or more from step 50"),
        (Composed([Warmup(1e-3, 10), Cosine(1e-3)]), "schedule.schedulers", "(0.001 x 0.001) gives 1e-07 at step 0"),
    ],
)
def test_one_warning_names_key_and_step(schedule, key, words):
    (warning,) = check_schedule(ResolvedSchedule(schedule, 100))
    assert warning.startswith(f"{key}: ")
    assert words in warning


@pytest.mark.parametrize("total", [100, 10**9])
@pytest.mark.parametrize(
    "schedule",
    [
        Constant(1.0),
        Warmup(Cosine(3e-4), "5%"),
        Warmup(Linear(3e-4, 0), "5%", initial_lr=0),
        Cooldown(Warmup(3e-4, "2%"), "20%", shape="cosine"),
        Cooldown(Cosine(0.1, "80%"), "20%", final_lr=1e-9),
        Cosine(0.1, "100%"),
        Repeat(Cosine(0.1), "10%", period_mult=2),
        OneCycle(0.1),
        Noam(2.0, "10%"),
        Warmup(MultiStep(0.1, ["30%", "60%"]), "5%"),
        MultiStep(0.1, ["1%", "2%"]),
        MultiStep(0.01, [2, 4], gamma=3),
        Piecewise([0, "10%", "100%"], [0, 0.1, 0]),
        Composed([Linear(0.001, 1.0, "10%"), Cosine(1e-3)]),
        Composed([0.1, Cosine(1e-3)]),
        Sequential([Linear(1e-5, 0.01), Cosine(0.01)], ["10%"]),
    ],
    ids=repr,
)
def test_ordinary_recipes_get_no_warning(schedule, total):
    assert check_schedule(ResolvedSchedule(schedule, total)) == []


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (Step(1, 1, 10), "schedule.gamma: the value would overflow at step 39"),
        (Repeat(1, 10, gamma=1e10), "schedule.gamma: the value would overflow at step 40"),
        (Composed([1e200, 1e200]), "would overflow at step 0"),
        (Warmup(Composed(), 5), "schedule.scheduler.schedulers: is empty, so it would train at 1"),
    ],
)
def test_errors(schedule, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        check_schedule(ResolvedSchedule(schedule, 10**6))


@pytest.mark.parametrize(
    ("schedule", "key"),
    [
        (Cooldown(Warmup(Cosine(3e-4), 2, 0.01), 2), "scheduler.initial_lr: 0.01"),
        (Cooldown(3e-4, 2, 0.1), "final_lr: 0.1"),
    ],
)
def test_a_factor_in_the_place_of_an_end_gets_a_notice(schedule, key):
    with pytest.warns(ScheduleWarning, match=f"schedule.{key} lies above the peak of 0.0003"):
        fit(schedule, max_steps=8)


def test_a_run_of_unknown_length_is_checked_as_far_as_it_can_be():
    assert check_schedule(ResolvedSchedule(Warmup(Exponential(0.1, 0.5), 50_000))) == []
    assert "minus sign" in check_schedule(ResolvedSchedule(Warmup(1e3, 50)))[0]


@given(strategies.schedules, st.sampled_from([1, 3, 50, 10**9]))
def test_the_stretches_of_any_plan_tile_its_run(schedule, total):
    plan = ResolvedSchedule(schedule, total, steps_per_epoch=4)
    check_schedule(plan)
    found = plan.stretches
    assert [0, *(each.stop for each in found)] == [*(each.start for each in found), total]


def test_plot_keeps_a_short_warmup_visible():
    whole, zoom = Warmup(Cosine(0.1), 100).plot(total_steps=10**9).axes
    assert whole.lines[0].get_xdata()[-1] == 10**9 - 1
    assert list(zoom.lines[0].get_ydata()[:2]) == pytest.approx([0.001, 0.002])


def test_points_that_come_out_of_order_are_refused_but_not_in_a_dev_run():
    schedule = Piecewise([0, 80, "60%"], [0.1] * 3)
    with pytest.raises(
        ConfigError, match=r"schedule\.milestones\.2: step 60 lies before the previous point, at step 80"
    ):
        fit(schedule, max_steps=100)
    assert fit(schedule, fast_dev_run=True).rates == [0.1]


def test_a_decay_in_epochs_is_not_asked_whether_it_means_epochs():
    assert not check_schedule(ResolvedSchedule(Step(5e-3, "3ep", 0.1), 1000, 10))


@pytest.mark.parametrize("total", [1000, 1005])
def test_a_warmup_may_last_until_the_next_phase_and_no_longer(total):
    def warnings(schedule):
        return check_schedule(ResolvedSchedule(schedule, total))

    assert not warnings(Cooldown(Warmup(0.1, "10%"), "90%"))
    assert not warnings(Sequential([Warmup(0.1, 100), Cosine(0.1)], [100]))
    assert "never reached" in warnings(Cooldown(Warmup(0.1, "20%"), "90%"))[0]
    assert "never reached" in warnings(Cooldown(Warmup(Cosine(0.1), "10%"), "90%"))[0]
