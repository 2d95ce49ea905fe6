"""The engine, on a bare optimizer."""

import gc
import weakref

import pytest
from torch.optim import SGD

from lightning_sched import ConfigError, Constant, Linear, Plateau, Warmup
from lightning_sched.config.errors import Messages
from lightning_sched.engine.engine import Engine
from lightning_sched.engine.ranks import Ranks
from lightning_sched.plan.options import Options
from lightning_sched.plan.resume import ResumePoint

from support.harness import close
from support.loops import Weights, update


def four_steps(*_):
    return {"total_steps": 4}


def start(schedule, **arguments):
    model = Weights("wv")
    engine = Engine(Messages(), Options(**arguments), schedule, [SGD([model.w], lr=1.0)], model, Ranks())
    engine.start(four_steps)
    engine.take_charge()
    return model, engine


def resume(engine, earlier):
    state = earlier.state()
    point = ResumePoint(earlier.first.step, state.first_optimizer, state.plateau, [0.1])
    engine.resume(state, {0: point}, four_steps)


def run(model, engine, count):
    moves = []
    for _ in range(count):
        engine.before_update()
        moves.append(update(model, engine.first.optimizer))
        engine.count_update(0)
        engine.after_update()
    return moves


def test_each_update_gets_its_value():
    model, engine = start(Linear(1, 0))
    assert [move["w"] for move in run(model, engine, 4)] == close([1, 0.75, 0.5, 0.25])
    assert engine.first.is_finished


def test_saving_includes_a_group_that_was_just_added_and_changes_nothing():
    model, engine = start(Linear(1, 0))
    run(model, engine, 2)
    engine.first.optimizer.add_param_group({"params": [model.v], "lr": 0.075})
    before = dict(vars(engine.first))
    assert [group.ratio for group in engine.state().first_optimizer.plan.groups] == close([1, 0.1])
    assert vars(engine.first) == before
    assert engine.first.optimizer.param_groups[1]["lr"] == 0.075


def test_saving_survives_what_the_next_update_refuses():
    model, engine = start(Warmup(1, 2, initial_lr=0))
    engine.before_update()
    engine.first.optimizer.add_param_group({"params": [model.v], "lr": 0})
    assert engine.state().first_optimizer.step == 0
    with pytest.raises(ConfigError, match="while the rate is 0"):
        engine.before_update()


def test_a_refused_resume_changes_nothing():
    model, first = start(Constant(0.1))
    run(model, first, 2)
    second = start(Constant(0.2), on_resume="error")[1]
    before = dict(vars(second.first))
    with pytest.raises(ConfigError, match=r"schedule\.lr: 0\.1 -> 0\.2"):
        resume(second, first)
    assert vars(second.first) == before


def test_a_plateau_makes_no_cut_during_a_cooldown():
    plateau = Plateau("loss", patience=0)
    first = start(Constant(0.1), plateau=plateau)[1]
    model, second = start(Constant(0.1), plateau=plateau, cooldown_from_checkpoint=2)
    resume(second, first)
    for value in (1, 2, 3):
        second.observe(value)
    assert second.plateau.scale == 1
    assert [move["w"] for move in run(model, second, 2)] == close([0.1, 0.05])


def test_the_engine_keeps_no_optimizer_alive():
    model, engine = start(Constant(0.1))
    run(model, engine, 1)
    optimizer = weakref.ref(engine.first.optimizer)
    del engine
    gc.collect()
    assert optimizer() is None
