"""The engine's planning half: pure functions, with no optimizer."""

import dataclasses
import json

import pytest
import torch
from hypothesis import given

from lightning_sched import ConfigError, Constant, Cosine, Linear, Plateau
from lightning_sched.plan.options import Options
from lightning_sched.plan.plan import GroupPlan
from lightning_sched.plan.planner import check_plan, make_plan
from lightning_sched.plan.plateau import PlateauProgress
from lightning_sched.plan.resume import ResumePoint, reconcile
from lightning_sched.plan.state import CALLBACK_KEY, History, OptimizerState, State, read_state, write_state

from support import strategies
from support.harness import DATA, close

GROUPS = (GroupPlan("a", ("w",), {"momentum": 0.5}), GroupPlan("b", ("v",), {"momentum": 0.5}, 0.5, Linear(1, 0)))


def plan_of(schedule, total_steps=10, groups=GROUPS, **options):
    return make_plan(schedule, Options(**options), {"total_steps": total_steps, "steps_per_epoch": 2}, groups, 0.5)


def saved_at(step, plan):
    return OptimizerState(step, plan, "SGD", {}, (), tuple(plan.lengths_used), tuple(plan.function_values(step)))


def resume(saved, plan, plateau=None, **options):
    return reconcile(ResumePoint(saved.step, saved, plateau, ()), plan, Options(**options), [])


def test_a_groups_rate_is_its_schedule_times_its_ratio_times_the_plateau():
    values = plan_of(Cosine(0.2), relative=True).rates_at({"updates": 5}, plateau_scale=0.1)
    assert (values.main, values.groups) == (close(0.005), close([0.005, 0.025]))


def test_a_plan_never_changes():
    plan = plan_of(Constant(0.1))
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.total_steps = 5
    longer = plan.with_group(2, GroupPlan("c", ("u",), {}, 3.0), {"updates": 0})
    assert (plan.rates_at({"updates": 0}).groups, longer.rates_at({"updates": 0}).groups) == (
        [0.1, 0.5],
        close([0.1, 0.5, 0.3]),
    )


def test_the_check_covers_every_schedule_of_a_plan():
    swings = Cosine(0.5, 2)
    plan = plan_of(swings, groups=[GroupPlan("a", (), {}, schedule=swings)], hyperparameters={"momentum": swings})
    places = [warning.partition(".num_iters")[0] for warning in check_plan(plan)]
    assert places == ["schedule", "groups.a.schedule", "hyperparameters.momentum"]


def test_a_ramp_leads_each_regrouped_parameter_from_its_own_rate():
    groups = [GroupPlan("b", ("v",), {}), GroupPlan("a", ("w",), {}), GroupPlan("new", ("u",), {}, 2.0)]
    plan, _, lines = resume(saved_at(4, plan_of(Constant(0.1))), plan_of(Constant(0.2), groups=groups), resume_ramp=2)
    assert [plan.rates_at({"updates": t}).groups for t in (4, 5, 6)] == [
        close([0.3, 0.1, 0.2]),
        close([0.25, 0.15, 0.3]),
        close([0.2, 0.2, 0.4]),
    ]
    assert lines[-3:] == [
        "'u' has joined the optimizer",
        "ramping to the new schedule, which is reached at step 6",
        "rate: 0.1 -> 0.1",
    ]


def test_a_length_that_only_a_hyperparameter_uses_is_reported_and_starts_no_ramp():
    old, new = (plan_of(Constant(0.1), n, GROUPS[:1], hyperparameters={"momentum": Linear(0, 0.9)}) for n in (10, 20))
    plan, _, lines = resume(saved_at(4, old), new, resume_ramp=2)
    assert (plan.transition, lines) == (None, ["total_steps: 10 -> 20", "rate: 0.1 -> 0.1"])


@given(strategies.schedules)
def test_a_state_comes_back_from_json_as_it_was(schedule):
    plan = resume(saved_at(4, plan_of(Constant(0.1))), plan_of(schedule), cooldown_from_checkpoint=3)[0]
    state = State((None, saved_at(5, plan)), PlateauProgress(Plateau("loss"), 0.5, 2.0, 1, 1), {}, 7, True)
    data = json.loads(json.dumps(write_state(state)))
    assert write_state(read_state(data)) == data
    assert read_state(data).optimizers[1].plan.schedule == schedule
    assert read_state(data).optimizers[1].plan.rates_at({"updates": 5}) == plan.rates_at({"updates": 5})


def test_a_schedule_that_cannot_be_restored_is_kept_and_compared():
    data = write_state(State([saved_at(4, plan_of(Constant(0.1)))]))
    data["optimizers"][0]["plan"]["schedule"] = {"type": "unheard_of", "peak": 1}
    state = read_state(data)
    assert write_state(state) == data
    point = ResumePoint(4, state.optimizers[0], None, [0.7, 0.3])
    lines = reconcile(point, plan_of(Constant(0.1)), Options(), [])[2]
    assert lines == ["schedule: unheard_of(peak=1) -> constant(lr=0.1)", "rate: 0.7 -> 0.1"]
    with pytest.raises(ConfigError, match=r"resume_ramp needs the saved plan.*'unheard_of' is not a type"):
        reconcile(point, plan_of(Constant(0.1)), Options(resume_ramp=2), [])


@pytest.mark.parametrize("name", ["groups", "added_group", "function", "plateau", "ramp", "cooldown", "manual"])
def test_format_1_migrates_to_what_format_2_saves_of_the_same_run(name):
    old, new = (torch.load(DATA / f"format_{n}" / f"{name}.ckpt")["callbacks"][CALLBACK_KEY] for n in (1, 2))
    migrated, saved = read_state(old), read_state(new)
    for optimizer, expected in zip(migrated.optimizers, saved.optimizers, strict=True):
        plan = dataclasses.replace(optimizer.plan, key=expected.plan.key)
        assert optimizer.history == History(known_since=optimizer.step), "format 1 has no record of the past"
        assert dataclasses.replace(optimizer, plan=plan, history=expected.history) == expected
    assert dataclasses.replace(migrated, optimizers=saved.optimizers) == saved
