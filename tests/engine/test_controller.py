"""The controller, on a bare optimizer."""

import gc
import weakref

import pytest
from torch.optim import SGD

from lightning_sched import ConfigError, Constant, Linear, Plateau, Warmup
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.groups import Snapshot
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.options import Options
from lightning_sched.engine.planner import make_plan
from lightning_sched.engine.resume import ResumePoint

from harness import close
from loops import Weights, update


def control(schedule, **arguments):
    model, options = Weights("wv"), Options(**arguments)
    snapshot = Snapshot.take(SGD([model.w], lr=1.0), model)
    plan = make_plan(schedule, options, {"total_steps": 4}, snapshot.plan_groups(), snapshot.own_rate)
    return model, Controller(snapshot, plan, options, Messages("Test", is_rank_zero=True))


def run(model, controller, count):
    moves = []
    for _ in range(count):
        controller.before_update()
        moves.append(update(model, controller.optimizer))
        controller.verify()
        controller.advance()
    return moves


def test_each_update_gets_its_value():
    model, controller = control(Linear(1, 0))
    assert [move["w"] for move in run(model, controller, 4)] == close([1, 0.75, 0.5, 0.25])
    assert controller.is_finished


def test_saving_includes_a_group_that_was_just_added_and_changes_nothing():
    model, controller = control(Linear(1, 0))
    run(model, controller, 2)
    controller.optimizer.add_param_group({"params": [model.v], "lr": 0.075})
    before = dict(vars(controller))
    assert [group.ratio for group in controller.state().plan.groups] == close([1, 0.1])
    assert vars(controller) == before
    assert controller.optimizer.param_groups[1]["lr"] == 0.075


def test_saving_survives_what_the_next_update_refuses():
    model, controller = control(Warmup(1, 2, initial_lr=0))
    controller.before_update()
    controller.optimizer.add_param_group({"params": [model.v], "lr": 0.1})
    assert controller.state().step == 0
    with pytest.raises(ConfigError, match="while the rate is 0"):
        controller.before_update()


def test_a_refused_resume_changes_nothing():
    model, first = control(Constant(0.1))
    run(model, first, 2)
    second = control(Constant(0.2), on_resume="error")[1]
    before = dict(vars(second))
    with pytest.raises(ConfigError, match=r"schedule\.lr: 0\.1 -> 0\.2"):
        second.resume(ResumePoint(2, first.state(), None, [0.1]))
    assert vars(second) == before


def test_a_plateau_makes_no_cut_during_a_cooldown():
    plateau = Plateau("loss", patience=0)
    first = control(Constant(0.1), plateau=plateau)[1]
    model, second = control(Constant(0.1), plateau=plateau, cooldown_from_checkpoint=2)
    second.resume(ResumePoint(0, first.state(), first.plateau, [0.1]))
    for value in (1, 2, 3):
        second.observe(value)
    assert second.plateau.scale == 1
    assert [move["w"] for move in run(model, second, 2)] == close([0.1, 0.05])


def test_the_engine_keeps_no_optimizer_alive():
    model, controller = control(Constant(0.1))
    run(model, controller, 1)
    optimizer = weakref.ref(controller.optimizer)
    del controller
    gc.collect()
    assert optimizer() is None
