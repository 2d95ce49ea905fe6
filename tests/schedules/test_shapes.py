import itertools
import json
import math
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lightning_sched as ls
from lightning_sched import (
    Composed,
    ConfigError,
    Cooldown,
    Cosine,
    LearningRate,
    Linear,
    LrSchedulerConfig,
    MultiStep,
    Noam,
    OneCycle,
    Piecewise,
    Polynomial,
    Repeat,
    Sequential,
    Step,
    Warmup,
)

from support import strategies
from support.harness import burn_lines, close, first_rates


@pytest.mark.parametrize("line", burn_lines("schedules.jsonl"))
def test_burns_rates_and_json(line):
    config = LrSchedulerConfig.parse(line["config"])
    assert [config.init().at(t) for t in line["steps"]] == pytest.approx(line["lrs"], rel=1e-9, abs=1e-15)
    assert json.loads(str(config)) == line["config"]


@pytest.mark.parametrize("line", burn_lines("refused.jsonl"))
def test_what_burn_refuses(line):
    with pytest.raises(ConfigError):
        LrSchedulerConfig.parse(line["config"])


@pytest.mark.parametrize(
    ("schedule", "total", "expected"),
    [
        (Linear(0, 2), 4, [0, 0.5, 1, 1.5, 2, 2]),
        (Cosine(1), 2, [1, 0.5, 0, 0]),
        (Cosine(1, 2), None, [1, 0.5, 0, 0.5, 1]),
        (Cosine(1, 2, hold=True), None, [1, 0.5, 0, 0]),
        (Polynomial(1, 2, 2, final_lr=0.2), None, [1, 0.4, 0.2, 0.2]),
        (MultiStep(1, [1, 3, 3], 0.5), None, [1, 0.5, 0.5, 0.125]),
        (Piecewise([1, 3, "100%"], [1, 2, 0]), 5, [1, 1, 1.5, 2, 1, 0, 0]),
        (Composed([0.5, Linear(1, 0, 4)], "min"), None, [0.5, 0.5, 0.5, 0.25]),
        (Composed([0.5, Linear(1, 0, 4)], "MAX"), None, [1, 0.75, 0.5, 0.5]),
        (Warmup(Linear(1, 0), 2), 6, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (Warmup(1, 2, initial_lr=0.5), None, [0.5, 0.75, 1]),
        (Warmup(Noam(1, 1, 1), 0), None, [1, 2**-0.5]),
        (Cooldown(Linear(1, 0), 2, final_lr=0.1), 4, [1, 0.75, 0.5, 0.3, 0.1, 0.1]),
        (Cooldown(1, 4, shape="sqrt"), 4, [1, 0.5, 1 - 0.5**0.5]),
        (Cooldown(1, 3, shape="cosine"), 4, [1, 1, 0.75, 0.25]),
        (Cooldown(1, 100), 2, [1, 0.5, 0]),
        (Cooldown(1, 0), None, [1, 1]),
        (Repeat(Linear(1, 0), 2, period_mult=2, gamma=0.5), None, [1, 0.5, 0.5, 0.375, 0.25, 0.125, 0.25]),
        (Sequential([Linear(1, 0), Linear(1, 0)], ["-25%"]), 8, [1, 5 / 6, 4 / 6, 0.5, 2 / 6, 1 / 6, 1, 0.5]),
        (Sequential([Cooldown(1, 2), 3], [3]), None, [1, 1, 0.5, 3]),
        (Sequential([1, MultiStep(2, [1])], [2]), None, [1, 1, 2, 0.2]),
        (Sequential([1, 2, 3], ["10%", "90%"]), 1, [2]),
        # A warmup moves no milestone, at any depth.
        (Warmup(MultiStep(1, [3, "50%"]), 2), 8, [0.5, 1, 1, 0.1, 0.01]),
        (Warmup(Sequential([MultiStep(1, [3]), 5], [4]), 2), None, [0.5, 1, 1, 0.1, 5]),
        (Warmup(Piecewise([2, 4], [1, 0]), 2), None, [0.5, 1, 1, 0.5, 0]),
        (Warmup(MultiStep(1, [-1]), 2), 5, [0.5, 1, 1, 1, 0.1]),
        (Warmup(Step(1, 2), 2), None, [0.5, 1, 1, 1, 0.1]),
    ],
    ids=repr,
)
def test_literal_values(schedule, total, expected):
    assert first_rates(schedule, len(expected), total_steps=total) == close(expected)


@pytest.mark.parametrize(
    ("schedule", "published"),
    [
        (Warmup(Linear(10, 0), 2, 0), [0, 5, 10, 8.75, 7.5, 6.25, 5, 3.75, 2.5, 1.25]),
        (Warmup(Cosine(10), 2, 0), [0, 5, 10, 9.61, 8.53, 6.91, 5, 3.08, 1.46, 0.38]),
        (Warmup(Polynomial(10, 2), 2, 0), [0, 5, 10, 7.656, 5.625, 3.906, 2.5, 1.406, 0.625, 0.156]),
        (Cooldown(Warmup(1, 2), "50%"), [0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]),
    ],
)
def test_figures_from_the_tests_of_transformers_and_torchtitan(schedule, published):
    assert first_rates(schedule, 10, total_steps=10) == pytest.approx(published, abs=0.01)


@pytest.mark.parametrize("child", [Noam(1), OneCycle(1), Warmup(1, 5), Cooldown(Warmup(1, 5), 5)])
def test_two_warmups_are_refused(child):
    with pytest.raises(ConfigError, match="warmup of its own"):
        Warmup(child, "5%")


@pytest.mark.parametrize(
    ("duration", "steps"), [(1e4, 10_000), ("1000", 1000), ("29%", 29), ("28.5%", 29), ("0.1%", 1), ("0.5EP", 4)]
)
def test_durations(duration, steps):
    rate = Step(1, duration).init(total_steps=100, steps_per_epoch=7)
    assert (rate.at(steps - 1), rate.at(steps)) == (1, 0.1)


@pytest.mark.parametrize("duration", [2.5, 0.1, 1.0, "1.0"])
def test_a_unit_is_never_guessed(duration):
    with pytest.raises(ConfigError, match=r'num_iters: .* write "100?%"'):
        Cosine(1, duration)


@pytest.mark.parametrize("duration", [True, "-5%", "0%", "ten", "5 epochs", 1e30])
def test_bad_lengths(duration):
    with pytest.raises(ConfigError, match="num_iters"):
        Cosine(1, duration)


def test_a_missing_length_names_the_field_that_needs_it():
    with pytest.raises(ConfigError, match=r"schedule\.schedulers\.1\.num_iters: .*total_steps"):
        Sequential([1, Cosine(1)], [5]).init()
    with pytest.raises(ConfigError, match=r"schedule\.scheduler\.step_size: .*steps_per_epoch"):
        Repeat(Step(1, "1ep"), 5).init(total_steps=10)


@pytest.mark.parametrize("mult", [2, 3, 10])
def test_repeat_finds_the_edges_of_far_cycles(mult):
    rate, start = Repeat(lambda t: t, 7, period_mult=mult).init(), 0
    for cycle in range(15):
        length = 7 * mult**cycle
        assert (rate.at(start), rate.at(start + length - 1)) == (0, length - 1)
        start += length


def test_a_far_step_costs_one_call():
    calls = []
    Repeat(lambda t: calls.append(t) or 1, 7).init().at(10**9)
    assert calls == [10**9 % 7]
    assert Cosine(1).init(10**9).at(10**9 - 1) == close((math.pi / 2e9) ** 2)


def test_learning_rate():
    assert LearningRate(0.1).at(10**9) == 0.1
    assert list(itertools.islice(LearningRate(lambda t: t), 3)) == [0.0, 1.0, 2.0]
    assert type(LearningRate(lambda t: 1).at(0)) is float
    assert pickle.loads(pickle.dumps(Cosine(1).init(2))).at(1) == 0.5


@pytest.mark.parametrize("value", [-1, math.nan, math.inf, None, "0.1"])
def test_a_callables_bad_value_is_refused(value):
    with pytest.raises(ConfigError, match="at step 3"):
        Composed([lambda t: value, lambda t: value]).init().at(3)


@given(strategies.schedules, st.sampled_from([1, 2, 7, 1000]))
def test_any_schedule_works_for_any_run_and_in_any_order(schedule, total):
    rate, steps = schedule.init(total, steps_per_epoch=1), [0, total // 2, total - 1, total, 3 * total]
    values = [rate.at(t) for t in steps]
    assert all(0 <= value < math.inf for value in values)
    assert [rate.at(t) for t in reversed(steps)] == values[::-1]


@pytest.mark.parametrize("total", [1000, 1001, 1002, 1003])
def test_periods_that_are_shares_end_with_the_run(total):
    rates = first_rates(ls.Repeat(ls.Cosine(0.1), "25%"), total, total_steps=total)
    restarts = [t for t, rate in enumerate(rates) if rate == 0.1]
    assert restarts == [int(total * i / 4 + 0.5) for i in range(4)]
    assert max(rates[t - 1] for t in restarts) < 1e-5
    assert first_rates(ls.Step(1.0, "25%", 0.5), total, total_steps=total)[-1] == 0.125


def test_the_rounding_of_periods_in_epochs_does_not_add_up():
    rates = first_rates(ls.Repeat(ls.Cosine(0.1), "0.25ep"), 1010, steps_per_epoch=101)
    assert [t for t, rate in enumerate(rates) if rate == 0.1] == [int(101 * i / 4 + 0.5) for i in range(40)]
    assert ls.Step(1.0, "2.4ep", 0.5).init(steps_per_epoch=6).at(143) == 0.5**9
