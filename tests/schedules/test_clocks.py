"""Durations in tokens, samples and time, and the one clock of a schedule."""

import math
import pickle
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lightning_sched as ls
from lightning_sched import Anneal, ConfigError, Cooldown, Cosine, Duration, Linear, LrSchedulerConfig, Warmup
from lightning_sched.config.base import _unpickle

from support.harness import close


@pytest.mark.parametrize(
    ("written", "size"),
    [
        ("2.5Btok", 2_500_000_000),
        (" 2.5 b TOKENS ", 2_500_000_000),
        ("1Ttok", 10**12),
        ("1e6tok", 10**6),
        ("10mtok", 10**7),
        ("1234567890124 tokens", 1_234_567_890_124),
        ("50k samples", 50_000),
        ("0.5s", 500),
        ("90min", 5_400_000),
        ("1.5H", 5_400_000),
        ("2d", 172_800_000),
    ],
)
def test_units(written, size):
    rate = Linear(1.0, 0.0).init(budget=written)
    assert (rate.at(size // 2), rate.at(size - 1) > 0, rate.at(size)) == (0.5, True, 0)


def test_equal_amounts_are_equal_configs():
    assert Warmup(1.0, "2000Mtok") == Warmup(1.0, "2B tokens")
    assert Warmup(1.0, "1.5h") == Warmup(1.0, "5400s")


@given(st.integers(1, 10**18), st.sampled_from(["tok", "samples", "e-3s"]), st.sampled_from(["json", "yaml"]))
def test_an_amount_comes_back_from_a_file_exactly(size, unit, suffix):
    ls.Step(1.0, f"{size}{unit}", 0.5).save(f"schedule.{suffix}")
    rate = LrSchedulerConfig.load(f"schedule.{suffix}").init()
    assert (rate.at(size - 1), rate.at(size)) == (1, 0.5)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("5m", "5Mtok or 5Msamples, or 5min for minutes"),
        ("2B", "a multiplier needs a unit"),
        ("1.5 tokens", "not a whole number of tokens"),
        ("5kmin", "expected a duration"),
        ("1,5h", "with a point"),
        ("-1h", "cannot be negative"),
        ("0tok", "above 0"),
        ("1e30tok", "too large"),
    ],
)
def test_bad_durations(written, message):
    with pytest.raises(ConfigError, match=f"num_iters: .*{message}"):
        Cosine(1.0, written)


@pytest.mark.parametrize("budget", [1000, "1000", "10%", "3ep", "5m", "0s", True])
def test_bad_budgets(budget):
    with pytest.raises(ConfigError, match=r"^budget: "):
        Cosine(1.0).init(budget=budget)


def test_a_run_has_one_length():
    with pytest.raises(ConfigError, match="budget: is the run's length, and so is total_steps"):
        Cosine(1.0).init(100, budget="1h")


def shapes(unit):
    """The same schedules with their numbers in `unit`."""
    return [
        Cooldown(Warmup(Cosine(0.1), f"10{unit}"), "20%", shape="sqrt"),
        ls.Sequential([Linear(0, 1), Cosine(1), 0.1], [f"20{unit}", f"-30{unit}"]),
        ls.Repeat(Cooldown(Anneal(1, 2), f"3{unit}"), f"8{unit}", period_mult=2),
        ls.Composed([ls.Step(1, f"9{unit}"), ls.InverseSqrt(1, "10%"), ls.Polynomial(1, 2), ls.OneCycle(1)]),
        Warmup(ls.MultiStep(1, [f"30{unit}", "-10%"]), "5%"),
        ls.Piecewise([0, f"10{unit}", "100%"], [0, 1, 0]),
    ]


@pytest.mark.parametrize("unit", ["tok", "samples", "e-3s"])
def test_the_curve_is_the_same_function_on_each_clock(unit):
    for in_updates, schedule in zip(shapes(""), shapes(unit)):
        rate = pickle.loads(pickle.dumps(schedule.init(budget=f"100{unit}")))
        assert [rate.at(t) for t in range(110)] == [in_updates.init(100).at(t) for t in range(110)]


def test_a_phase_that_ends_before_the_run_keeps_its_own_unit():
    assert ls.Repeat(Linear(1, 0), 10).init(budget="1h").at(15) == 0.5
    assert ls.Sequential([Linear(1, 0), 0.0], [10]).init(budget="1h").at(5) == 0.5


@pytest.mark.parametrize(
    ("schedule", "lengths", "message"),
    [
        (ls.MultiStep(1, ["1Mtok", "1h"]), {}, r"milestones.0: is in tokens .* schedule.milestones.1 is in time"),
        (Cooldown(1.0, 100), {"budget": "1Mtok"}, r"is in updates \(100\), but .* whose length is in tokens"),
        (Cooldown(1.0, "1Mtok"), {"total_steps": 9}, "in tokens .* in updates.* Give the run a budget"),
        (Cooldown(1.0, "1Mtok"), {}, "counts back from the end, which needs budget"),
        (Cooldown(ls.Exponential(1, 0.9), "10%"), {"budget": "1h"}, "exponential, which runs on updates.* in time"),
        (ls.Noam(1, "1%"), {"budget": "1Mtok"}, "noam, which runs on updates"),
        (ls.Composed([Cosine(1), lambda t: 1]), {"budget": "1Mtok"}, "in tokens, but .* is a function"),
        (ls.Repeat(Warmup(1.0, 5), "1Mtok"), {}, "Only an opening warmup"),
        (Warmup(Cosine(1), 5), {"budget": "1Mtok"}, "is in updates, and the rest of the schedule in tokens"),
    ],
)
def test_two_clocks_are_an_error_that_names_both(schedule, lengths, message):
    with pytest.raises(ConfigError, match=message):
        schedule.init(**lengths)


def test_a_users_shape_runs_on_updates_unless_it_says_otherwise(own_configs):
    @dataclass(frozen=True)
    class Fall(LrSchedulerConfig):
        num_iters: Duration | None = None

        def curve(self, phase):
            return lambda t: 1 - t / phase.steps(self.num_iters, "num_iters")

    @dataclass(frozen=True)
    class FallOnAny(Fall):
        any_clock = True

    @dataclass(frozen=True)
    class Wobbly(Cosine):
        def curve(self, phase):
            return lambda t: t % 2

    assert FallOnAny().init(budget="1k samples").at(250) == FallOnAny("1s").init().at(250) == 0.75
    for shape in (Fall(), Wobbly(1.0)):
        with pytest.raises(ConfigError, match="runs on updates unless its class sets any_clock = True"):
            shape.init(budget="1k samples")


def test_a_class_with_the_name_of_ours_works_and_unpickles_until_a_file_names_it(own_configs):
    @dataclass(frozen=True)
    class Anneal(LrSchedulerConfig):
        height: float

        def curve(self, phase):
            return lambda t: self.height

    both = [Anneal(2), ls.Anneal(1, 2)]
    assert (pickle.loads(pickle.dumps(both)), both[0].init().at(0)) == (both, 2)
    assert _unpickle("schedule", "anneal", {"height": 2}) == both[0], "format 1 saved no module"
    with pytest.raises(ConfigError, match="each define the type anneal; give your class another name"):
        LrSchedulerConfig.parse({"type": "anneal", "height": 2})


def test_anneal():
    rising, test = Anneal(0.04, 0.4).init(10), Anneal(1e-6, 1.0, 6, shape="geometric").init()
    assert [rising.at(t) for t in range(12)] == close(
        [0.4 + (0.04 - 0.4) * (1 + math.cos(math.pi * min(t, 10) / 10)) / 2 for t in range(12)]
    )
    assert [test.at(t) for t in range(8)] == close([1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1, 1])
    with pytest.raises(ConfigError, match="end: must be above 0"):
        Anneal(1, 0, shape="geometric")
    with pytest.raises(ConfigError, match=r"min_lr: must be at most initial_lr .* Anneal"):
        Cosine(0.04, min_lr=0.4)


@pytest.mark.parametrize(("budget", "axis", "end"), [("1Mtok", "tokens", 1e6), ("4h", "time (h)", 4)])
def test_a_plot_has_the_budgets_axis(budget, axis, end):
    (axes,) = Cooldown(0.1, "50%").plot(budget=budget).axes
    assert axes.get_xlabel() == axis
    assert axes.lines[0].get_xydata()[[0, -1]].ravel() == pytest.approx([0, 0.1, end, 0], rel=1e-5, abs=1e-5)
