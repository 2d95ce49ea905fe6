"""`scale`, `cool_down` and a control folder under a Trainer, read from the weights."""

import json
import math
import os
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_sched as ls
from lightning_sched import ConfigError, Linear, ScheduleCallback, ScheduleWarning
from lightning_sched.plan.edits import Request
from lightning_sched.plan.requests import RequestFolder

from support.harness import ManualProbe, Memory, Probe, close, fit, messages

pytestmark = pytest.mark.usefixtures("eager_watch")


class At(L.Callback):
    """Calls each action once, in `hook`, when `global_step` is its key."""

    def __init__(self, actions, hook="on_train_batch_start"):
        def act(trainer, *_):
            pending.pop(trainer.global_step, lambda callback: None)(trainer.callbacks[0])

        pending = dict(actions)
        setattr(self, hook, act)


def two_groups():
    return Probe(lambda module: ls.SgdConfig().init(module, groups={"match": "v", "lr_scale": 0.5}), ("w", "v"))


@pytest.mark.parametrize(
    "hook", ["on_train_batch_start", "on_before_backward", "on_before_optimizer_step", "on_train_batch_end"]
)
def test_scales_multiply_from_the_coming_update(hook, caplog):
    actions, logger = {2: lambda callback: callback.scale(0.5), 3: lambda callback: callback.scale(3, over=2)}, Memory()
    model = fit(0.1, two_groups(), max_steps=7, callbacks=[At(actions, hook)], logger=logger, log_every_n_steps=1)
    expected = [0.1, 0.1, 0.05, 0.05, 0.1, 0.15, 0.15]
    assert model.moves == {"w": close(expected), "v": close([rate / 2 for rate in expected])}
    assert logger.values("lr") == close(expected)
    assert messages(caplog)[0] == "The run is steered: from step 2, all rates are multiplied by 0.5."


def test_an_optimizer_that_has_read_its_rate_gets_the_edit_with_the_next_update(caplog):
    model = Probe(lambda module: torch.optim.LBFGS(module.parameters(), max_iter=1))
    fit(0.1, model, max_steps=3, callbacks=[At({1: lambda callback: callback.scale(0.5)}, "on_before_backward")])
    assert model.rates == close([0.1, 0.1, 0.05])
    assert "from step 2" in messages(caplog)[0]


@pytest.mark.parametrize(
    ("shape", "fall"),
    [("linear", lambda p: 1 - p), ("sqrt", lambda p: 1 - p**0.5), ("cosine", lambda p: math.cos(math.pi * p / 2) ** 2)],
)
def test_a_cooldown_falls_from_the_coming_rates_and_stops_the_run(shape, fall):
    actions = {2: lambda callback: callback.cool_down("40%", shape)}
    model = fit(Linear(0.1, 0), two_groups(), max_steps=10, callbacks=[At(actions)])
    expected = [0.1, 0.09, *(0.08 * fall(k / 4) for k in range(4))]
    assert model.moves == {"w": close(expected), "v": close([rate / 2 for rate in expected])}


def test_a_second_cooldown_replaces_the_first_and_a_scale_multiplies_both():
    actions = {
        1: lambda callback: callback.cool_down(4),
        2: lambda callback: callback.scale(2),
        3: lambda callback: callback.cool_down(5),
    }
    rates = fit(0.1, max_epochs=-1, callbacks=[At(actions)]).rates
    assert rates == close([0.1, 0.1, 0.15, 0.1, 0.08, 0.06, 0.04, 0.02])


def test_a_cooldown_overrides_the_budget_even_after_its_last_update():
    callback = ScheduleCallback(0.1, budget="3 samples")
    actions = At({3: lambda callback: callback.cool_down("2 samples")}, "on_train_batch_end")
    assert fit(callback, callbacks=[actions]).rates == close([0.1, 0.1, 0.1, 0.1, 0.05])


def test_each_optimizer_is_steered():
    actions = At({2: lambda callback: callback.cool_down(2)})
    model = fit(ScheduleCallback([0.1, 0.2]), ManualProbe(), max_epochs=1, callbacks=[actions])
    assert model.moves == {"w": close([0.1, 0.1, 0.05]), "v": close([0.2, 0.2, 0.1])}


@pytest.mark.parametrize(
    ("action", "limits", "message"),
    [
        (lambda each: each.cool_down(5), {"max_steps": 6}, "needs 5 more updates.* allow 4"),
        (lambda each: each.cool_down(5), {"max_epochs": 2, "data": 3}, "needs 5 more updates.* allow 4"),
        (lambda each: each.cool_down(2), {"max_steps": 6, "min_steps": 5}, "min_steps"),
        (lambda each: each.cool_down("1h"), {"max_steps": 6}, "is in time, which this run does not count"),
        (lambda each: each.cool_down(2, "square"), {"max_steps": 6}, "shape: 'square' is not an option"),
        (lambda each: each.scale(0), {"max_steps": 6}, "scale: must be above 0"),
        (lambda each: each.scale(1e300), {"max_steps": 6}, "the limits are"),
    ],
)
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
def test_an_edit_that_cannot_be_honoured_changes_nothing(action, limits, message, hook):
    def refused(callback):
        with pytest.raises(ConfigError, match=message):
            action(callback)

    assert fit(0.1, callbacks=[At({2: refused}, hook)], **limits).rates == close([0.1] * 6)


def test_only_a_running_fit_can_be_steered():
    with pytest.raises(ConfigError, match="only a run that is training"):
        ScheduleCallback(0.1).scale(0.5)


@pytest.mark.parametrize("policy", ["config", "checkpoint", "error"])
def test_edits_survive_every_policy(policy, caplog):
    actions = {1: lambda callback: callback.scale(0.5, over=4), 3: lambda callback: callback.cool_down(4)}
    whole = fit(Linear(0.1, 0), max_steps=10, save=True, callbacks=[At(actions)]).rates
    callback = ScheduleCallback(Linear(0.1, 0), on_resume=policy)
    assert fit(callback, max_steps=10, ckpt=4).rates == close(whole[4:])
    assert fit(callback, max_steps=10, ckpt=7).rates == []
    assert "branch from an earlier checkpoint" in messages(caplog)[-1]


def test_a_ramp_and_a_cooldown_from_a_checkpoint_start_from_the_scaled_rate():
    fit(0.1, max_steps=2, save=True, callbacks=[At({1: lambda callback: callback.scale(0.5)})])
    assert fit(ScheduleCallback(0.3, resume_ramp=2), max_steps=5, ckpt=2).rates == close([0.05, 0.1, 0.15])
    branch = ScheduleCallback(0.1, cooldown_from_checkpoint=10)
    edit = At({4: lambda callback: callback.cool_down(2)})
    assert fit(branch, ckpt=2, save=True, callbacks=[edit]).rates == close([0.05, 0.045, 0.04, 0.02])
    assert fit(branch, ckpt=5).rates == close([0.02]), "a requeue keeps the edit that replaced that cooldown"


def test_the_state_grows_with_edits_and_not_with_updates():
    def size(steps, actions=()):
        callback = ScheduleCallback(0.1, control="run")
        fit(callback, max_steps=steps, callbacks=[At(actions)])
        return len(json.dumps(callback.state_dict()))

    assert size(10) == size(90) < size(90, {1: lambda callback: callback.scale(2)})


# A control folder


def submit(**keys):
    return lambda callback: RequestFolder("run").submit(Request(**keys))


def watched(actions=(), callbacks=(), **arguments):
    return fit(
        ScheduleCallback(0.1, control="run"), callbacks=[At(actions), *callbacks], **{"max_steps": 6} | arguments
    ).rates


def answers(kind):
    return [json.loads(path.read_text()) for path in sorted(Path("run/requests", kind).iterdir())]


def test_two_requests_at_once():
    def both(callback):
        submit(scale=0.5)(callback)
        submit(cooldown=2)(callback)

    assert watched({1: both}) == close([0.1, 0.1, 0.05, 0.025])
    assert [answer["step"] for answer in answers("accepted")] == [2, 2]


BAD_FILES = {
    "half-written": lambda path: path.write_text('{"scale": 0.'),
    "empty": Path.touch,
    "oversized": lambda path: path.write_text('{"scale": 0.5}' + " " * 10**6),
    "binary": lambda path: path.write_bytes(bytes(range(256))),
    "deep": lambda path: path.write_text("[" * 4000),
    "a list": lambda path: path.write_text("[0.5]"),
    "unknown key": lambda path: path.write_text('{"_target_": "os.abort"}'),
    "both": lambda path: path.write_text('{"scale": 0.5, "cooldown": 2}'),
    "not a number": lambda path: path.write_text('{"scale": NaN}'),
    "too long": lambda path: path.write_text('{"cooldown": 500}'),
    "a folder": Path.mkdir,
    "a pipe": os.mkfifo,
    "a broken link": lambda path: path.symlink_to("nowhere"),
}


@pytest.mark.parametrize("make", BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_request_is_refused_and_the_next_is_taken(make):
    actions = {1: lambda callback: make(Path("run/requests/new/bad.json")), 3: submit(scale=0.5)}
    assert watched(actions) == close([0.1] * 4 + [0.05] * 2)
    assert len(answers("refused")) == 1


def test_a_request_is_never_made_twice():
    def drop(callback):
        Path("run/requests/new/same.json").write_text('{"scale": 0.5}')

    assert watched({1: drop, 3: drop}) == close([0.1] * 2 + [0.05] * 4)


def test_what_an_earlier_run_has_left_is_not_made(caplog):
    watched({1: submit(scale=0.5)})
    submit(scale=0.1)(None)
    assert watched() == close([0.1] * 6)
    assert messages(caplog)[-1].endswith("are set aside:\n  scale=0.5 at step 2")


def test_a_folder_that_vanishes_gets_a_warning():
    with pytest.warns(ScheduleWarning, match="cannot be taken"):
        assert watched({1: lambda callback: Path("run").rename("gone")}) == close([0.1] * 6)


@pytest.mark.parametrize("how", ["newest", "requeue"])
def test_a_run_that_goes_on_makes_its_later_requests_again(how, caplog, monkeypatch):
    requests = {0: submit(scale=0.5), 2: submit(scale=0.2), 3: submit(cooldown=2)}
    only_once = ModelCheckpoint(".", "2", every_n_train_steps=2, monitor="loss", enable_version_counter=False)
    whole, checkpoint = watched(requests, **{"newest": {"callbacks": [only_once]}, "requeue": {"save": True}}[how]), 2
    assert whole == close([0.1, 0.05, 0.05, 0.01, 0.01, 0.005])
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1" if how == "requeue" else "0")
    for _ in range(2):
        assert watched(ckpt=checkpoint) == close(whole[2:])
    assert any(each.endswith("again:\n  scale=0.2 at step 3\n  cooldown=2 at step 4") for each in messages(caplog))


def test_a_named_checkpoint_is_a_rollback(caplog):
    watched({0: submit(scale=0.5), 2: submit(scale=0.2)}, save=True)
    assert watched(ckpt=2) == close([0.05] * 4)
    assert messages(caplog)[-1].endswith("are set aside:\n  scale=0.2 at step 3")
    assert watched(ckpt=Path("2.ckpt").rename("last.ckpt")) == close([0.05] * 4)


def test_a_start_that_fails_before_its_first_update_sets_nothing_aside():
    only_once = ModelCheckpoint(".", "2", every_n_train_steps=2, monitor="loss")
    whole = watched({2: submit(scale=0.5)}, callbacks=[only_once])
    with pytest.raises(ZeroDivisionError):
        watched({0: lambda callback: 1 / 0})
    assert watched(ckpt=2) == close(whole[2:])


def test_an_earlier_checkpoint_is_a_rollback_whatever_its_name():
    watched({2: submit(scale=0.5)}, save=True)
    assert watched(ckpt=Path("2.ckpt").rename("last.ckpt"))[:3] == close([0.1] * 3)


def test_a_newer_cooldown_wins_over_one_that_would_be_made_again():
    only_once = ModelCheckpoint(".", "1", every_n_train_steps=1, monitor="loss")
    watched({3: submit(cooldown=1)}, callbacks=[only_once])
    assert watched({1: submit(cooldown=4)}, ckpt=1) == close([0.1, 0.1, 0.075, 0.05, 0.025])


def test_a_folder_that_cannot_be_made():
    Path("run").touch()
    with pytest.raises(ConfigError, match=r"control: .*run cannot be written"):
        watched()
