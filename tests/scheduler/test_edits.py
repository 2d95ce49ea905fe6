"""`scale`, `cool_down` and a control folder under `Scheduler`."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_sched import Linear, Scheduler, ScheduleWarning
from lightning_sched.plan.edits import Request
from lightning_sched.plan.requests import RequestFolder

from support.harness import close
from support.loops import Weights, load, loop, save, update

EDITS = st.one_of(
    st.none(),
    st.tuples(st.just("scale"), st.sampled_from([0.5, 2.0]), st.integers(0, 4)),
    st.tuples(st.just("cool_down"), st.integers(1, 20)),
)


def build(schedule=0.1, **options):
    model = Weights()
    optimizer = torch.optim.SGD(model.parameters())
    return model, optimizer, Scheduler(optimizer, schedule, **options)


def modelled(edits):
    rates, scales, cooldown = [], [], None

    def unscaled(t):
        return cooldown[0] * (cooldown[2] - t) / (cooldown[2] - cooldown[1]) if cooldown else 0.1 * (1 - t / 20)

    for t, edit in enumerate(edits):
        if cooldown and t >= cooldown[2]:
            break
        if edit and edit[0] == "scale":
            scales.append((t, *edit[1:]))
        elif edit:
            cooldown = (unscaled(t), t, t + edit[1])
        rates.append(unscaled(t))
        for start, factor, over in scales:
            rates[-1] *= 1 + (factor - 1) * min((t - start) / over, 1) if over else factor
    return rates


@given(st.lists(EDITS, max_size=12), st.sets(st.integers(0, 12)), st.sampled_from(["config", "checkpoint", "error"]))
def test_any_edits_with_any_resumes(edits, resumes, policy):
    parts, rates = build(Linear(0.1, 0), total_steps=20), []
    for t, edit in enumerate(edits):
        if parts[2].finished:
            break
        if edit:
            getattr(parts[2], edit[0])(*edit[1:])
        if t in resumes:
            states, parts = save(*parts[1:]), build(Linear(0.1, 0), total_steps=20, on_resume=policy)
            load(parts[1:], states)
        rates += loop(*parts, 1)["w"]
    assert rates == close(modelled(edits))


def test_an_edit_between_the_two_steps_begins_with_the_next_update():
    model, optimizer, scheduler = parts = build(total_steps=1)
    update(model, optimizer)
    scheduler.cool_down(2)
    scheduler.step()
    assert (scheduler.metrics, scheduler.finished) == ({"lr": 0.1}, False)
    assert (loop(*parts, 2)["w"], scheduler.finished) == (close([0.1, 0.05]), True)


@pytest.mark.parametrize(("restarts", "saves_again", "last"), [("0", True, 0.1), ("1", True, 0.05), ("0", False, 0.05)])
def test_later_requests_are_made_again_unless_it_is_a_rollback(restarts, saves_again, last, eager_watch, monkeypatch):
    first = build(control="run")
    loop(*first, 1)
    states = save(*first[1:])
    loop(*first, 1)
    if saves_again:
        save(*first)
    RequestFolder("run").submit(Request(scale=0.5))
    assert loop(*first, 2)["w"] == close([0.1, 0.05])
    assert loop(*copy.deepcopy(first), 1)["w"] == close([0.05])

    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", restarts)
    second = build(control="run")
    load(second[1:], states)
    assert loop(*second, 3)["w"] == close([0.1, 0.1, last])
    with pytest.warns(ScheduleWarning, match="A newer run watches"):
        loop(*first, 1)
