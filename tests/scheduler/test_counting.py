"""`Scheduler` on the other clocks."""

import copy
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_sched import ConfigError, Cooldown, Linear, Plateau, Scheduler, ScheduleWarning, Warmup

from support.harness import close, messages
from support.loops import Weights, load, loop, save, update

LINE = Linear(0.1, 0.0)


def build(schedule=LINE, **options):
    model = Weights()
    optimizer = torch.optim.SGD(model.parameters())
    return model, optimizer, Scheduler(optimizer, schedule, **options)


def train(parts, sizes, unit="tokens"):
    model, optimizer, scheduler = parts
    rates = []
    for size in sizes:
        if not scheduler.finished:
            rates.append(update(model, optimizer)["w"])
            scheduler.step(**{unit: size})
    return rates


@given(
    sizes=st.lists(st.integers(0, 30), min_size=4, max_size=12),
    unit=st.sampled_from(["tokens", "samples"]),
    warmup=st.integers(0, 3),
    stop=st.integers(0, 12),
    scheduler_first=st.booleans(),
)
def test_each_update_has_the_value_at_the_amount_before_it(sizes, unit, warmup, stop, scheduler_first):
    before = list(accumulate(sizes, initial=0))
    total, start = before[-1] + 1, before[warmup]
    expected = [0.1 * (k + 1) / warmup for k in range(warmup)]
    expected += [0.1 * (total - t) / (total - start) for t in before[warmup:-1]]
    first, second = (build(Warmup(LINE, warmup), budget=f"{total} {unit}", on_resume="error") for _ in range(2))
    rates = train(first, sizes[:stop], unit)
    load(second[1:], save(*first[1:]), scheduler_first)
    assert rates + train(second, sizes[stop:], unit) == close(expected)


def test_the_end_and_the_metrics(caplog):
    parts = model, optimizer, scheduler = build(budget="100 tokens")
    assert train(parts, [60, 60, 60]) == close([0.1, 0.04])
    assert scheduler.metrics == close({"lr": 0.04, "consumed/tokens": 60})
    load(build(budget="100tok")[1:], save(optimizer, scheduler))
    assert ["budget of 100 tokens was used up" in each for each in messages(caplog)] == [True]
    update(model, optimizer)
    with pytest.warns(ScheduleWarning, match="a budget of 100 tokens, and the run has gone past it"):
        scheduler.step(tokens=1)


@pytest.mark.parametrize(
    ("counts", "message"),
    [({}, r"call scheduler.step\(tokens=...\)"), ({"samples": 3}, "planned in tokens"), ({"tokens": 0.5}, "whole")],
)
def test_a_count_that_is_missing_or_bad_changes_nothing(counts, message):
    scheduler = build(budget="100 tokens")[2]
    state = scheduler.state_dict()
    with pytest.raises(ConfigError, match=message):
        scheduler.step(**counts)
    assert scheduler.state_dict() == state


def test_counts_that_were_given_without_need_serve_a_later_budget_unless_one_is_missing():
    trunk, branch = build(0.1), build(budget="100 tokens")
    train(trunk, [30, 30])
    load(branch[1:], save(*trunk[1:]))
    assert branch[2].get_last_lr() == close([0.04])
    train(trunk, [None, 30])
    with pytest.raises(ConfigError, match="only from step 3"):
        load(branch[1:], save(*trunk[1:]))


def test_a_step_says_nothing_of_the_tokens():
    with pytest.raises(ConfigError, match="did not count tokens"):
        build(budget="100 tokens")[2].load_state_dict({}, step=5)


def test_time_with_a_slowdown_a_resume_and_a_copy(clock):
    def run(parts, seconds, count):
        rates = []
        while len(rates) < count and not parts[2].finished:
            clock.wait(seconds)
            rates += loop(*parts, 1)["w"]
        return rates

    first, second = (build(Cooldown(0.1, "50%"), budget="1min") for _ in range(2))
    rates = run(first, 10, 3)
    clock.wait(6)  # a validation
    states = save(*first[1:])
    clock.wait(9999)
    load(second[1:], states)
    rates += run(copy.deepcopy(second), 6, 99)
    assert rates == close([0.1 * min((60 - t) / 30, 1) for t in (0, 10, 20, 30, 42, 48, 54)])


def test_a_plateau_that_gets_no_value():
    with pytest.warns(ScheduleWarning, match="After 2 updates, the plateau has had no value"):
        train(build(0.1, budget="100 tokens", plateau=Plateau("loss")), [40, 40])


def test_also_in_a_run_without_a_length():
    silent, observed = (build(0.1, plateau=Plateau("loss")) for _ in range(2))
    loop(*silent, 3), loop(*observed, 3), observed[2].observe(1)
    with pytest.warns(ScheduleWarning, match="After 3 updates, the plateau has had no value") as caught:
        del silent, observed
    assert len(caught) == 1


def test_a_group_that_is_added_with_a_unit_that_was_not_counted():
    parts = build(0.1)
    loop(*parts, 2)
    parts[1].add_param_group({"params": [torch.zeros(1)], "lr_schedule": Linear(0.1, 0, "1Mtok")})
    with pytest.raises(ConfigError, match="a schedule in tokens, which this run has not counted"):
        loop(*parts, 1)
