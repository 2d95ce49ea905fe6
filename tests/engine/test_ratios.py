"""Constructed rates set the groups' ratios, and must not lower every rate in silence. Under both adapters."""

import pytest
import torch
from torch.optim import SGD

from lightning_sched import (
    Composed,
    ConfigError,
    Cosine,
    Exponential,
    Linear,
    OneCycle,
    ScheduleCallback,
    Scheduler,
    ScheduleWarning,
    Warmup,
)

from support.harness import Probe, close, cosine, fit
from support.loops import Weights, loop


def in_a_loop(groups, schedule, **options):
    model = Weights("wv")
    optimizer = SGD(groups(model), lr=1e-3)
    return loop(model, optimizer, Scheduler(optimizer, schedule, **{"total_steps": 4} | options), 4)


def in_a_fit(groups, schedule, **options):
    model = Probe(lambda module: SGD(groups(module), lr=1e-3), ("w", "v"))
    return fit(ScheduleCallback(schedule, **options), model, max_steps=4).moves


def lora_plus(**keys):
    return lambda model: [{"params": [model.w]}, {"params": [model.v], "lr": 1.6e-2, **keys}]


pytestmark = pytest.mark.parametrize("run", [in_a_loop, in_a_fit])


@pytest.mark.parametrize("schedule", [1e-3, Cosine(1e-3), Warmup(Cosine(1e-3), 2), lambda t: 1e-3 * min(t / 2, 1)])
def test_a_schedule_that_peaks_at_a_lower_groups_rate_is_refused(run, schedule):
    with pytest.raises(ConfigError, match=r"16 times lower.*relative=True.*lr_scale"):
        run(lora_plus(), schedule)


@pytest.mark.parametrize(
    ("groups", "peak", "options"),
    [(lora_plus(), 1, {"relative": True}), (lora_plus(lr_scale=16), 1e-3, {}), (lora_plus(), 1.6e-2, {})],
)
def test_each_way_to_say_what_is_meant_keeps_the_constructed_rates(run, groups, peak, options):
    assert run(groups, Cosine(peak), **options) == {"w": close(cosine(1e-3, 4)), "v": close(cosine(1.6e-2, 4))}


@pytest.mark.parametrize(
    "schedule", [OneCycle(1e-3), Composed([Linear(0.1, 1, 2), Exponential(1e-3, 0.9)]), lambda t: 0.999e-3]
)
def test_so_is_one_that_is_written_with_that_rate_and_stays_just_below_it(run, schedule):
    with pytest.raises(ConfigError, match="16 times lower"):
        run(lora_plus(), schedule)


@pytest.mark.parametrize(
    "schedule", [Composed([Warmup(1.0, 2), Linear(1e-3, 0, 10)]), lambda t: 1e-3 * (t + 1) / 2 * (1 - t / 10) * (t < 2)]
)
def test_one_whose_warmup_hides_the_highest_rate_is_not_taken_for_the_next_layers(run, schedule):
    moves = run(lambda model: [{"params": [model.w]}, {"params": [model.v], "lr": 9e-4}], schedule)
    assert (moves["w"][1], moves["v"][1]) == (close(9e-4), close(8.1e-4))


def test_the_constructors_own_default_is_no_groups_rate(run, monkeypatch):
    monkeypatch.setitem(globals(), "SGD", lambda groups, lr: torch.optim.SGD(groups))
    moves = run(lambda model: [{"params": [model.w], "lr": 3e-4}, {"params": [model.v], "lr_scale": 0.1}], 1e-3)
    assert moves == {"w": close([1e-3] * 4), "v": close([1e-4] * 4)}


def test_a_groups_own_rate_beside_scaled_groups_is_not_raised_to_theirs(run):
    def groups(model):
        return [{"params": [model.w], "lr_scale": 1}, {"params": [model.v], "lr": 1e-5}]

    with pytest.raises(ConfigError, match="100 times higher"):
        run(groups, 1e-3)
    assert run(groups, 1e-5)["v"] == close([1e-5] * 4)


def test_no_ratio_rests_on_the_constructors_own_default(run, monkeypatch):
    def backbone(**keys):
        return lambda model: [{"params": [model.w]}, {"params": [model.v], **keys}]

    assert run(backbone(lr=1e-5), 3e-4)["v"] == close([3e-6] * 4)  # both rates are the user's
    monkeypatch.setitem(globals(), "SGD", lambda groups, lr: torch.optim.SGD(groups))
    with pytest.raises(ConfigError, match=r"rate 1e-05 and another has none.*SGD's default of 0.001"):
        run(backbone(lr=1e-5), 3e-4)
    assert run(backbone(lr=1e-5), 1e-3) == {"w": close([1e-3] * 4), "v": close([1e-5] * 4)}
    assert run(backbone(lr_scale=0.1), 3e-4) == {"w": close([3e-4] * 4), "v": close([3e-5] * 4)}
    assert run(backbone(lr=0), 3e-4) == {"w": close([3e-4] * 4), "v": [0] * 4}


def test_under_a_relative_schedule_an_lr_scale_does_not_multiply_another_groups_rate(run):
    def groups(first, second):
        return lambda model: [{"params": [model.w], **first}, {"params": [model.v], **second}]

    with pytest.raises(ConfigError, match=r"another group's rate, 0\.01, and not the optimizer's, 0\.001"):
        run(groups({"lr_scale": 0.1}, {"lr": 1e-2}), 1, relative=True)
    for first, second in [({}, {"lr_scale": 10}), ({"lr": 1e-4, "lr_scale": 0.01}, {"lr": 1e-2})]:
        moves = run(groups({"lr_scale": 0.1} | first, second), 1, relative=True)
        assert moves == {"w": close([1e-4] * 4), "v": close([1e-2] * 4)}


def one_group(**keys):
    return lambda model: [{"params": model.parameters(), **keys}]


def factor(t):
    return min(t / 2, 1)


@pytest.mark.parametrize("schedule", [factor, Cosine(1), 1])
def test_a_factor_does_not_replace_a_low_rate(run, schedule):
    with pytest.raises(ConfigError, match=r"peaks at 1, as a factor does.*rate of 0\.001\. Pass relative=True"):
        run(one_group(), schedule)
    assert max(run(one_group(), schedule, relative=True)["w"]) == close(1e-3)
    assert max(run(one_group(lr=1), schedule)["w"]) == close(1)


def test_nor_in_a_trial_that_ends_within_its_warmup(run):
    with pytest.raises(ConfigError, match="as a factor does"):
        run(one_group(), Warmup(1, 2000), total_steps=1500)


def test_a_range_test_may_rise_to_1(run):
    assert run(one_group(), Linear(1e-3, 1, 3))["w"] == close([0.001, 0.334, 0.667, 1])
    assert run(one_group(), lambda t: (1e-4, 1e-4, 0.01, 1)[t])["w"] == close([1e-4, 1e-4, 0.01, 1])
    assert run(one_group(), lambda t: 1e-4 + 0.3 * t)["w"][-1] == close(0.9001)


def test_a_function_with_state_is_refused_before_these_checks_change_it(run):
    passed = set()
    with pytest.raises(ConfigError, match="two different rates for one step"):
        run(one_group(), lambda t: passed.update({2} & {t}) or 0.1 ** (3 + len(passed)))


def warmup_times_line(peak):
    return lambda t: peak * min((t + 1) / 1e5, 1) * (1 - t / 1e6)


def narrow(peak):
    return lambda t: peak * min((t + 1) / 100, (100 / (t + 1)) ** 0.5)


@pytest.mark.parametrize("shape", [narrow, warmup_times_line, lambda peak: Warmup(Cosine(peak), 2000)])
def test_neither_a_long_run_nor_a_long_warmup_hides_the_peak(run, shape):
    with pytest.raises(ConfigError, match="as a factor does"):
        run(one_group(), shape(1), total_steps=10**6)
    with pytest.raises(ConfigError, match="16 times lower"):
        run(lora_plus(), shape(1e-3), total_steps=10**6)


def test_beside_a_high_rate_only_a_function_is_suspect(run, monkeypatch):
    monkeypatch.setitem(globals(), "SGD", lambda groups, lr: torch.optim.SGD(groups, lr=0.1))
    with pytest.warns(ScheduleWarning, match="factor of the optimizer's 0.1, as for LambdaLR, pass relative=True"):
        assert run(one_group(), factor)["w"] == close([0, 0.5, 1, 1])
    assert run(one_group(), Cosine(1))["w"] == close(cosine(1, 4))


def test_two_low_rates_are_not_multiplied(run):
    with pytest.raises(ConfigError, match=r"by the optimizer's 0.001, to 3e-07\. Leave relative=True out"):
        run(one_group(), Warmup(Cosine(3e-4), 2), relative=True)
    assert run(one_group(lr=0.5), 0.5, relative=True)["w"] == close([0.25] * 4)


@pytest.mark.filterwarnings("ignore:.*the whole run is warmup")
@pytest.mark.parametrize("schedule", [Warmup(1.0, 5000), Linear(2e-4, 1.0, 4999), lambda t: (t + 1) / 5000])
def test_nor_is_a_factor_refused_that_a_short_run_never_reaches(run, schedule):
    assert run(one_group(lr=5e-3), schedule, relative=True)["w"] == close([1e-6, 2e-6, 3e-6, 4e-6])


def test_a_relative_schedule_may_peak_anywhere(run):
    assert run(lora_plus(), 1 / 16, relative=True)["v"] == close([1e-3] * 4)


def test_rates_up_to_1_are_ratios(run):
    moves = run(lambda model: [{"params": [model.w], "lr": 1.0}, {"params": [model.v], "lr": 0.1}], 0.1)
    assert moves == {"w": close([0.1] * 4), "v": close([0.01] * 4)}


def test_an_empty_group_sets_no_ratio(run):
    moves = run(lambda model: [{"params": [model.w, model.v]}, {"params": [], "lr": 5e-2}], 1e-3)
    assert moves["w"] == close([1e-3] * 4)


def test_a_group_may_be_given_the_number_that_is_the_constructors_default(run, monkeypatch):
    monkeypatch.setitem(globals(), "SGD", lambda groups, lr: torch.optim.SGD(groups))
    moves = run(lambda model: [{"params": [model.w], "lr": 1e-3}, {"params": [model.v], "lr": 1e-4}], 5e-4)
    assert moves == {"w": close([5e-4] * 4), "v": close([5e-5] * 4)}
