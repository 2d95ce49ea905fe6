import json

import pytest
import schedulefree
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import SGD, lr_scheduler

import lightning_sched as ls
from lightning_sched import ConfigError, Cosine, Linear, ScheduleCallback, Scheduler, ScheduleWarning, Warmup

from support import strategies
from support.harness import Probe, close, cosine, fit, messages, needs
from support.loops import Weights, load, loop, save, update

EITHER_ORDER = pytest.mark.parametrize("scheduler_first", [False, True], ids=["optimizer first", "scheduler first"])


def build(schedule, decay=0.0, scale=0.5, momentum=0.0, **arguments):
    model = Weights("wv")
    groups = [{"params": [model.w]}, {"params": [model.v], "lr_scale": scale}]
    optimizer = SGD(groups, lr=1.0, momentum=momentum, weight_decay=decay)
    return model, optimizer, Scheduler(optimizer, schedule, **arguments)


def checkpoint(parts, step):
    loop(*parts, step)
    return save(*parts)


def resumed(parts, states, scheduler_first, count):
    load(parts, states, scheduler_first)
    assert [float(group["lr"]) for group in parts[1].param_groups] == close(parts[2].get_last_lr())
    return loop(*parts, count)


def test_the_state_has_fixed_keys_and_saving_changes_nothing():
    parts = build(Cosine(0.1), total_steps=4)
    fresh = parts[2].state_dict()
    loop(*parts, 2)
    state = parts[2].state_dict()
    assert list(fresh) == list(state) == ["format", "last_epoch", "state"]
    assert (state["format"], state["last_epoch"]) == (3, 2)
    assert json.loads(state["state"])["optimizers"][0]["plan"]["total_steps"] == 4
    assert parts[2].state_dict() == state


@EITHER_ORDER
def test_an_unchanged_resume_is_exact_and_silent(scheduler_first, caplog):
    def parts():
        schedules = {"hyperparameters": {"momentum": Linear(0.5, 0.9)}, "total_steps": 10}
        return build(Warmup(Cosine(0.1), 2, initial_lr=0), 0.1, momentum=0.5, on_resume="error", **schedules)

    whole = loop(*parts(), 10)
    for step in range(11):
        moves = resumed(parts(), checkpoint(parts(), step), scheduler_first, 10 - step)
        assert moves == {name: each[step:] for name, each in whole.items()}
    assert not messages(caplog)


@EITHER_ORDER
def test_changes_apply_with_one_message(scheduler_first, caplog):
    states = checkpoint(build(0.1, momentum=0.5), 2)
    moves = resumed(build(0.2, decay=0.2, scale=2, momentum=0.5), states, scheduler_first, 1)
    # After two updates the buffers are 1.5, and the weights -0.25 and -0.125.
    assert moves == {"w": close([0.2 * (1.75 - 0.2 * 0.25)]), "v": close([0.4 * (1.75 - 0.2 * 0.125)])}
    (message,) = messages(caplog)
    assert message.startswith("Scheduler resumes at step 2:\n  schedule.lr: 0.1 -> 0.2\n  group group1: lr_scale")
    assert message.endswith("weight_decay: 0.0 -> 0.2\n  rate: 0.1 -> 0.2")


@EITHER_ORDER
def test_the_other_policies(scheduler_first):
    states = checkpoint(build(Cosine(0.1), total_steps=6), 2)
    parts = build(0.5, decay=0.2, scale=2, total_steps=99, on_resume="checkpoint")
    assert resumed(parts, states, scheduler_first, 4) == {"w": close(cosine(0.1, 6, 2)), "v": close(cosine(0.05, 6, 2))}
    assert parts[2].finished
    parts = build(Cosine(0.1), total_steps=7, on_resume="error")
    with pytest.raises(ConfigError, match="total_steps: 6 -> 7"):
        load(parts, states, scheduler_first)
    assert (parts[2].last_epoch, parts[2].get_last_lr()) == (0, [0.1, 0.05])


@EITHER_ORDER
@pytest.mark.parametrize(
    ("policy", "rates"),
    [
        ({"resume_ramp": 4}, [0.2, 0.25, 0.3, 0.35, 0.4]),
        ({"cooldown_from_checkpoint": 5}, [0.2, 0.16, 0.12, 0.08, 0.04]),
    ],
    ids=["ramp", "cooldown"],
)
def test_a_ramp_or_cooldown_starts_and_a_requeued_job_goes_on_with_it(policy, rates, scheduler_first):
    first, second = build(0.4, **policy), build(0.4, **policy)
    assert resumed(first, checkpoint(build(0.2), 2), scheduler_first, 2)["w"] == close(rates[:2])
    assert resumed(second, save(*first), scheduler_first, 3)["v"] == close([rate / 2 for rate in rates[2:]])
    assert second[2].finished == ("cooldown_from_checkpoint" in policy)


def test_a_cooldown_needs_a_checkpoint_and_a_loop_that_stops():
    parts = build(0.1, cooldown_from_checkpoint=2)
    with pytest.raises(ConfigError, match="no checkpoint to cool down from"):
        loop(*parts, 1)
    assert parts[0].read() == {"w": 0, "v": 0}
    with pytest.warns(ScheduleWarning, match=r"cooldown ended at step 3.*scheduler.finished"):
        resumed(build(0.1, cooldown_from_checkpoint=2), checkpoint(build(0.1), 1), False, 3)


@EITHER_ORDER
def test_a_live_run_can_be_rolled_back(scheduler_first):
    parts = build(Cosine(0.1), total_steps=8, plateau=ls.Plateau("loss", patience=0))
    states = checkpoint(parts, 2)
    loop(*parts, 3)
    parts[2].observe(1), parts[2].observe(2)
    assert resumed(parts, states, scheduler_first, 6)["w"] == close(cosine(0.1, 8, 2))


@EITHER_ORDER
def test_an_added_group_resumes_once_it_is_added_again(scheduler_first, caplog):
    def parts():
        model = Weights("wv")
        optimizer = SGD([model.w], lr=1.0)
        return model, optimizer, Scheduler(optimizer, Warmup(0.1, 4, initial_lr=0))

    first, second = parts(), parts()
    loop(*first, 2)
    for model, optimizer, _ in (first, second):
        optimizer.add_param_group({"params": [model.v], "lr": 0.005})
    states = save(*first)
    second[2].state_dict()  # as torch.distributed.checkpoint asks for it
    assert resumed(second, states, scheduler_first, 3)["v"] == close([0.0025, 0.00375, 0.005])
    assert not messages(caplog)
    with pytest.raises(ConfigError, match="add that group before"):
        parts()[2].load_state_dict(states[2])


@EITHER_ORDER
@pytest.mark.parametrize(
    "make", [ls.SgdConfig(momentum=0.5).init, "param_groups", "bare"], ids=["ours", "named", "bare"]
)
def test_regrouped_parameters_keep_their_own_momentum_or_are_refused(make, scheduler_first):
    def parts(first):
        model = Weights("wv")
        model.forward = lambda: (model.w + 10 * model.v).sum()
        groups = [{"params": [getattr(model, name)], "parameter_names": [name]} for name in (first, *{*"wv"} - {first})]
        if make == "bare":
            groups = [{"params": group["params"]} for group in groups]
        optimizer = SGD(groups, momentum=0.5) if isinstance(make, str) else make(groups)
        return model, optimizer, Scheduler(optimizer, 0.1, module=model)

    states = checkpoint(parts("w"), 2)
    if make == "bare":
        with pytest.raises(ConfigError, match="grouped differently"):
            load(parts("v"), states, scheduler_first)
    else:
        assert resumed(parts("v"), states, scheduler_first, 1) == {"w": close([0.175]), "v": close([1.75])}


def test_names_may_change_with_a_wrapper_or_be_left_out(caplog):
    def parts(name_by):
        model = Weights("wv")
        optimizer = SGD([{"params": [model.w]}, {"params": [model.v], "lr": 0.5}], lr=1.0)
        return model, optimizer, Scheduler(optimizer, Cosine(0.1), module=name_by(model), total_steps=4)

    states = checkpoint(parts(lambda model: model), 2)
    for name_by in (torch.nn.Sequential, lambda model: None):
        assert resumed(parts(name_by), states, False, 2)["v"] == close(cosine(0.05, 4, 2))
    assert not messages(caplog)


def torchs_checkpoint(step, make=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10)):
    model = Weights("wv")
    optimizer = SGD([{"params": [model.w]}, {"params": [model.v], "lr": 0.05}], lr=0.1)
    return checkpoint((model, optimizer, make(optimizer)), step)


@EITHER_ORDER
def test_a_torch_schedulers_state_is_taken_over(scheduler_first, caplog):
    moves = resumed(build(Cosine(0.1), total_steps=10), torchs_checkpoint(5), scheduler_first, 5)
    assert moves == {"w": close(cosine(0.1, 10, 5)), "v": close(cosine(0.05, 10, 5))}
    (message,) = messages(caplog)
    assert "last_epoch is read as updates" in message
    assert message.endswith("rate: 0.05 -> 0.05")

    parts = build(0.15, decay=1e-30, resume_ramp=2)
    assert resumed(parts, torchs_checkpoint(5), scheduler_first, 3)["v"] == close([0.025, 0.05, 0.075])
    assert "weight_decay: 0 -> 1e-30" in messages(caplog)[-1]
    assert [group["weight_decay"] for group in parts[1].param_groups] == [1e-30] * 2
    with pytest.raises(ConfigError, match="needs the saved plan, and the checkpoint is from another scheduler"):
        load(build(0.1, on_resume="error"), torchs_checkpoint(5), scheduler_first)


def test_step_overrides_the_saved_position():
    for state in (torchs_checkpoint(2)[2], checkpoint(build(Cosine(0.1), total_steps=10), 2)[2], {}):
        parts = build(Cosine(0.1), total_steps=10)
        parts[2].load_state_dict(state, step=6)
        assert loop(*parts, 4)["w"] == close(cosine(0.1, 10, 6))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 4, "state": b"\0"}, "has format 4.*upgrade"),
        ({"state": '{"optimizers": [{"step'}, "damaged"),
        ({"state": "[]"}, "damaged"),
        ({"state": '{"optimizers": []}'}, "damaged"),
        ({"last_epoch": -1}, "last_epoch: must be 0 or more"),
    ],
)
def test_a_bad_state_is_refused(change, message):
    scheduler = build(0.1)[2]
    with pytest.raises(ConfigError, match=message):
        scheduler.load_state_dict(scheduler.state_dict() | change)
    with pytest.raises(ConfigError, match=r"no last_epoch.*step="):
        scheduler.load_state_dict({"t_initial": 3})


@pytest.mark.parametrize(("schedule", "momentum"), [(Cosine(0.1), 0), (0.1, 0.5)], ids=["by its rates", "by its state"])
def test_a_trained_optimizer_that_is_loaded_alone_into_a_new_run_is_refused(schedule, momentum):
    first, parts = (build(schedule, momentum=momentum, total_steps=4) for _ in range(2))
    parts[1].load_state_dict(checkpoint(first, 2)[1])
    with pytest.raises(ConfigError, match=r"load_state_dict\(\{\}, step=N\)"):
        loop(*parts, 1)
    assert parts[0].read()["w"] == 0
    parts[2].load_state_dict({}, step=0)
    loop(*parts, 1)
    assert parts[2].metrics["lr"] == 0.1


def test_an_optimizer_that_is_rolled_back_alone_keeps_the_schedule(caplog):
    parts = build(Cosine(0.1), total_steps=4)
    early = checkpoint(parts, 1)[1]
    loop(*parts, 1)
    parts[1].load_state_dict(early)
    assert loop(*parts, 2)["w"] == close(cosine(0.1, 4, 2))
    assert "stays at step 2" in messages(caplog)[0]


@EITHER_ORDER
def test_a_tensor_rate_stays_the_same_tensor(scheduler_first):
    def parts():
        model = Weights()
        optimizer = SGD(model.parameters(), lr=torch.tensor(1.0, dtype=torch.float64))
        return model, optimizer, Scheduler(optimizer, Cosine(0.1), total_steps=4)

    second = parts()
    rate = second[1].param_groups[0]["lr"]
    assert resumed(second, checkpoint(parts(), 2), scheduler_first, 2)["w"] == close(cosine(0.1, 4, 2))
    assert second[1].param_groups[0]["lr"] is rate


RULES = st.builds(
    dict, lr_scale=st.none() | strategies.shares, schedule=st.none() | strategies.shapes, weight_decay=st.just(0.1)
)
POLICIES = st.sampled_from([{}, {"on_resume": "checkpoint"}, {"resume_ramp": 3}, {"cooldown_from_checkpoint": 2}])


@pytest.mark.filterwarnings("ignore:(schedule|groups|resume_ramp|The sch):lightning_sched.ScheduleWarning")
@given(schedules=st.tuples(*[strategies.schedules] * 2), rules=st.tuples(RULES, RULES), policy=POLICIES, data=st.data())
@settings(max_examples=60)
def test_the_callback_and_the_scheduler_make_the_same_updates(schedules, rules, policy, data, tmp_path_factory):
    """A first run is interrupted, and a second one resumes it, unchanged or with another schedule and groups."""
    total, folder = data.draw(st.integers(3, 12)), tmp_path_factory.mktemp("run")
    step, second = data.draw(st.integers(1, total - 2)), data.draw(st.sampled_from([0, 1]))
    is_ours, scheduler_first = data.draw(st.booleans()), data.draw(st.booleans())
    metrics = data.draw(st.lists(st.sampled_from([1.0, 2.0, 3.0]), min_size=total, max_size=total))
    shared = {
        "steps_per_epoch": 2,
        "relative": data.draw(st.booleans()),
        "hyperparameters": data.draw(st.sampled_from([None, {"momentum": Linear(0.1, 0.5)}])),
        "plateau": data.draw(st.sampled_from([None, ls.Plateau("metric", factor=0.5, patience=0)])),
    }

    def make_optimizer(module, run):
        rule = {"match": "v", **rules[run]}
        if is_ours:
            return ls.SgdConfig(momentum=0.5).init(module, lr=0.5, groups=rule)
        return SGD(ls.param_groups(module, rule), lr=0.5, momentum=0.5)

    def under_the_callback(run, arguments, **fit_arguments):
        model = Probe(lambda module: make_optimizer(module, run), "wv", lambda module: metrics[module.global_step - 1])
        callback = ScheduleCallback(schedules[run], **shared, **arguments)
        return fit(callback, model, data=1, validate=True, max_epochs=total, **fit_arguments).moves

    def in_a_loop(run, arguments, stop, states=None):
        model = Weights("wv")
        optimizer = make_optimizer(model, run)
        scheduler = Scheduler(optimizer, schedules[run], total_steps=total, **shared, **arguments)
        if states:
            load((model, optimizer, scheduler), states, scheduler_first)
        moves = {"w": [], "v": []}
        while not scheduler.finished and scheduler.last_epoch < stop:
            for name, move in loop(model, optimizer, scheduler, 1).items():
                moves[name] += move
            if shared["plateau"]:
                scheduler.observe(metrics[scheduler.last_epoch - 1])
        return {name: close(each) for name, each in moves.items()}, save(model, optimizer, scheduler)

    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, save_on_train_epoch_end=True)
    assert under_the_callback(0, {}, callbacks=[saver]) == in_a_loop(0, {}, total)[0]
    states = in_a_loop(0, {}, step)[1]
    assert (
        under_the_callback(second, policy, ckpt=folder / f"step={step}.ckpt")
        == in_a_loop(second, policy, total, states)[0]
    )


@pytest.mark.parametrize("make", [SGD, torch.optim.Adam])
def test_an_optimizer_that_was_loaded_before_construction_is_refused_if_it_has_lost_its_rate(make):
    model = Weights()
    first, second = make(model.parameters(), lr=0.5), make(model.parameters(), lr=0.5)
    states = checkpoint((model, first, Scheduler(first, Linear(1, 0), total_steps=4, relative=True)), 2)
    second.load_state_dict(states[1])
    scheduler = Scheduler(second, Linear(1, 0), total_steps=4, relative=True)
    scheduler.load_state_dict(states[2])
    before = model.read()
    with pytest.raises(ConfigError, match="Construct Scheduler first"):
        loop(model, second, scheduler, 1)
    assert model.read() == before


@EITHER_ORDER
def test_the_right_order_is_not_taken_for_the_wrong_one(scheduler_first):
    def parts(unused_decay):
        model = Weights()
        optimizer = SGD([{"params": [model.w], "lr": 0.1, "weight_decay": 0}], weight_decay=unused_decay)
        return model, optimizer, Scheduler(optimizer, 0.1)

    assert resumed(parts(0.2), checkpoint(parts(0.1), 2), scheduler_first, 1)["w"] == close([0.1])


@pytest.mark.parametrize("is_optimizer_first", [True, False])
def test_a_step_without_a_state_takes_over_from_a_loaded_optimizer(is_optimizer_first, caplog):
    parts, state = build(1.0, decay=1e-30, resume_ramp=2), torchs_checkpoint(5)[1]
    loads = [lambda: parts[1].load_state_dict(state), lambda: parts[2].load_state_dict({}, step=5)]
    for each in loads if is_optimizer_first else reversed(loads):
        each()
    assert loop(*parts, 3)["w"] == close([0.05, 0.525, 1])
    assert "weight_decay: 0 -> 1e-30" in messages(caplog)[0]


def test_skipping_ahead_keeps_the_plan_and_the_cuts(caplog):
    parts = build(Linear(1, 0), total_steps=10, plateau=ls.Plateau("loss", patience=0), on_resume="error")
    parts[2].observe(1), parts[2].observe(2)
    parts[2].load_state_dict({}, step=5)
    assert (loop(*parts, 1)["w"], messages(caplog)) == (close([0.05]), [])
    parts = build(Linear(1, 0), total_steps=10, cooldown_from_checkpoint=2)
    parts[2].load_state_dict({}, step=5)
    assert loop(*parts, 2)["w"] == close([0.5, 0.25])


@needs(torch="2.6")
def test_names_that_torch_stores_may_change_too():
    def parts(wrap):
        model = Weights("wv")
        optimizer = SGD(wrap(model).named_parameters(), momentum=0.5)
        return model, optimizer, Scheduler(optimizer, 0.1, on_resume="error")

    states = checkpoint(parts(torch.nn.Sequential), 2)
    assert resumed(parts(lambda model: model), states, False, 1)["w"] == close([0.175])


def test_the_running_state_that_an_earlier_phase_left_in_the_groups_is_no_setting(caplog):
    def second_phase(first_phase):
        model = Weights()
        optimizer = schedulefree.SGDScheduleFree(model.parameters())
        optimizer.train()
        if first_phase:
            loop(model, optimizer, Scheduler(optimizer, 0.1), first_phase)
        return model, optimizer, Scheduler(optimizer, 0.05)

    whole = second_phase(5)
    states = checkpoint(whole, 2)
    assert resumed(second_phase(0), states, False, 2) == loop(*whole, 2)
    assert not messages(caplog)


@pytest.mark.parametrize("decay", [0.2, 0.4])
def test_an_optimizer_that_was_loaded_before_construction_is_right_unless_its_settings_have_changed(decay, caplog):
    def make(decay):
        model = Weights("wv")
        return model, SGD([{"params": [model.w]}, {"params": [model.v], "lr": 0.25}], lr=1.0, weight_decay=decay)

    def schedule(optimizer):
        falling = {"weight_decay": Linear(0.1, 0)}
        return Scheduler(optimizer, ls.Sequential([0.1, 0, 0.2], [1, 2]), total_steps=4, hyperparameters=falling)

    first, second = make(0.2), make(decay)
    states = checkpoint((*first, original := schedule(first[1])), 1)
    load(second, states[:2])
    scheduler = schedule(second[1])
    scheduler.load_state_dict(states[2])
    if decay == 0.2:
        assert loop(*second, scheduler, 3) == loop(*first, original, 3)
        assert not messages(caplog)
    else:
        with pytest.raises(ConfigError, match="Construct Scheduler first"):
            loop(*second, scheduler, 1)


@pytest.mark.parametrize("steps_after_the_load", [False, True])
@pytest.mark.parametrize("budget", [None, "40 tokens"])
def test_a_state_from_between_the_update_and_the_call_resumes_exactly(budget, steps_after_the_load):
    def run(parts, count):
        return [(update(*parts[:2])["w"], parts[2].step(tokens=10))[0] for _ in range(count)]

    first, second = (build(Linear(0.4, 0), budget=budget, total_steps=None if budget else 4) for _ in range(2))
    run(first, 1)
    update(*first[:2])
    first[2].scale(0.5)
    load(second, save(*first))
    if steps_after_the_load:
        second[2].step(tokens=10)
    assert second[2].last_epoch == 2
    assert run(second, 2) == close([0.1, 0.05])
    first[2].step(tokens=10)
    assert run(first, 2) == close([0.1, 0.05])


@pytest.mark.parametrize(("steps_after_the_load", "consumed"), [(True, 40), (False, 20)])
def test_its_tokens_are_those_of_that_call_or_else_the_mean_with_a_message(steps_after_the_load, consumed, caplog):
    first, second = (build(Linear(1, 0), budget="100 tokens") for _ in range(2))
    update(*first[:2]), first[2].step(tokens=10), update(*first[:2])
    load(second, save(*first))
    if steps_after_the_load:
        second[2].step(tokens=30)
    assert update(*second[:2])["w"] == close(1 - consumed / 100)
    assert any("counts as the run's mean, 10 tokens" in each for each in messages(caplog)) != steps_after_the_load


def test_a_new_cooldown_starts_from_the_tokens_of_that_call():
    first, second = (build(Linear(1, 0), budget="100 tokens", cooldown_from_checkpoint=x) for x in (None, "20tok"))
    update(*first[:2]), first[2].step(tokens=10), update(*first[:2])
    load(second, save(*first))
    second[2].step(tokens=30)
    assert [(update(*second[:2])["w"], second[2].step(tokens=10))[0] for _ in range(2)] == close([0.6, 0.3])


def test_a_finished_warmup_in_epochs_keeps_its_updates_if_the_epochs_get_longer():
    def parts(per_epoch):
        return build(Warmup(Cosine(1), "1ep"), total_steps=100, steps_per_epoch=per_epoch)

    states = checkpoint(parts(10), 15)
    for done in (15, 35, 55):
        load(resuming := parts(30), states)
        assert loop(*resuming, 20)["w"] == close(cosine(1, 90)[done - 10 : done + 10])
        states = save(*resuming)


@EITHER_ORDER
def test_a_rollback_keeps_what_no_update_has_used_and_says_what_it_undoes(scheduler_first, caplog):
    parts = build(0.8)
    early = checkpoint(parts, 1)
    parts[2].scale(0.1)
    loop(*parts, 2)
    parts[2].scale(0.5)
    parts[1].param_groups[1]["lr_scale"] = 0.25
    for _ in range(2):
        load(parts, early, scheduler_first)
    assert loop(*parts, 2) == {"w": close([0.4] * 2), "v": close([0.1] * 2)}
    assert "The load undoes these changes:\n  from step 1, all rates are multiplied by 0.1" in messages(caplog)


def test_an_unused_edit_that_the_state_holds_is_not_made_twice():
    parts = build(0.8)
    loop(*parts, 1)
    parts[2].scale(0.5)
    load(parts, save(*parts))
    assert loop(*parts, 1)["w"] == close([0.4])


def test_a_notice_from_a_load_comes_with_the_first_update():
    first, second = (build(ls.Step(0.1, "50%"), total_steps=total) for total in (4, 40))
    load(second, checkpoint(first, 3))
    with pytest.warns(ScheduleWarning, match="enters a phase again"):
        loop(*second, 1)
