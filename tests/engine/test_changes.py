"""What a resume says has changed, word for word, and which rates it goes on with."""

import pytest
import torch
from torch.optim import SGD

import lightning_sched as ls
from lightning_sched import ConfigError, Cosine, Linear, Plateau, Scheduler

from support.harness import close, messages
from support.loops import Weights, load, loop, save

HALVES = Plateau("metric", factor=0.5, patience=0)


def build(schedule=0.1, lr=1.0, second=None, **options):
    """`second` holds the keys of the group of `v`."""
    model = Weights("wv")
    optimizer = SGD([{"params": [model.w]}, {"params": [model.v], **(second or {})}], lr=lr, momentum=0.0)
    return model, optimizer, Scheduler(optimizer, schedule, **{"total_steps": 10} | options)


def resume(old, new, steps=2):
    loop(*old, steps)
    load(new, save(*old))
    return new


def points(*rates):
    return ls.Piecewise(list(range(len(rates))), rates)


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ({"relative": True}, {"relative": True, "lr": 2.0}, "the rate that the schedule multiplies: 1.0 -> 2.0"),
        ({}, {"second": {"lr_schedule": 0.1}}, "group group1: schedule: added"),
        ({"second": {"lr_schedule": 0.1}}, {}, "group group1: schedule: removed"),
        ({}, {"hyperparameters": {"momentum": 0.5}}, "hyperparameters.momentum: added"),
        ({"schedule": points(0.1, 0.2)}, {"schedule": points(0.1, 0.3)}, "schedule.lrs.1: 0.2 -> 0.3"),
        (
            {"schedule": points(0.1, 1 / 3)},
            {"schedule": points(*[1] * 6)},
            "schedule.lrs: [0.1, 0.3333] -> [1.0, 1.0, 1.0, 1.0, 1.0, 1.0]",
        ),
        (
            {"schedule": points(1, 1)},
            {"schedule": points(*[1] * 7)},
            "schedule.milestones: [0, 1] -> [0, 1, 2, 3, 4, 5, ...]",
        ),
        (
            {"schedule": 1 / 3},
            {"schedule": Cosine(2 / 3)},
            "schedule: constant(lr=0.3333) -> cosine(initial_lr=0.6667, min_lr=0.0, hold=False)",
        ),
        ({"schedule": 0.1234561}, {"schedule": 0.1234562}, "schedule.lr: 0.1234561 -> 0.1234562"),
        ({"schedule": Cosine(0.1)}, {"schedule": Cosine(0.2), "total_steps": 20}, "total_steps: 10 -> 20"),
        ({"plateau": HALVES}, {"plateau": HALVES.with_patience(3)}, "plateau.patience: 0 -> 3"),
        (
            {},
            {"plateau": HALVES},
            "plateau: None -> (monitor=metric, factor=0.5, patience=0, mode=min, threshold=0.0001, "
            "cooldown=0, min_scale=0.0)",
        ),
    ],
)
def test_each_change_has_its_line(old, new, line, caplog):
    resume(build(**old), build(**new))
    assert f"  {line}" in messages(caplog)[-1].splitlines()


def test_both_lengths_are_reported_and_only_if_the_saved_plan_used_them(caplog):
    schedule, longer = ls.Warmup(Cosine(0.1), "1ep"), {"total_steps": 20, "steps_per_epoch": 4}
    resume(build(schedule, steps_per_epoch=3), build(schedule, **longer))
    assert "total_steps: 10 -> 20\n  steps_per_epoch: 3 -> 4" in messages(caplog)[-1]
    resume(build(0.1), build(Cosine(0.1), **longer))
    assert "total_steps" not in messages(caplog)[-1]


def test_a_setting_that_the_saved_optimizer_lacked_is_no_change():
    assert loop(*resume(build(), build(second={"note": 1}, on_resume="error")), 1)["v"] == close([0.1])


def test_a_dropped_multiplier_is_named(caplog):
    old = build(plateau=HALVES.with_factor(0.1))
    for _ in range(2):
        old[2].observe(1.0)
    resume(old, build(plateau=HALVES.with_min_scale(0.25)))
    assert "plateau multiplier: 0.1 -> 0.25" in messages(caplog)[-1]


@pytest.mark.parametrize("key", ["resume_ramp", "cooldown_from_checkpoint"])
def test_a_transition_that_cannot_be_made_names_its_argument(key):
    with pytest.raises(ConfigError, match=f"{key}: is 1ep"):
        resume(build(), build(0.2, **{key: "1ep"}))
    with pytest.raises(ConfigError, match=f"^{key} needs the saved plan"):
        resume(build(lambda t: 0.1), build(0.2, **{key: 2}))


def test_a_ramp_that_is_cut_by_a_plateau_and_saved_at_its_start_goes_on():
    ramping = resume(build(0.1, plateau=HALVES), build(0.5, plateau=HALVES, resume_ramp=4))
    again = resume(ramping, build(0.5, plateau=HALVES), steps=0)
    assert loop(*again, 1)["w"] == close([0.1])
    for _ in range(2):
        again[2].observe(1.0)
    assert loop(*again, 1)["w"] == close([0.1])
    assert again[2].metrics["lr"] == close(0.1)


def test_a_cooldown_that_goes_on_says_so_also_with_its_groups_in_another_order(caplog):
    def swapped(**options):
        model = Weights("wv")
        groups = ls.param_groups(model, [{"match": "v", "lr_scale": 0.5}])
        optimizer = ls.SgdConfig().init(groups[:: options.pop("order")])
        return model, optimizer, Scheduler(optimizer, 0.4, **options)

    cooling = resume(swapped(order=1), swapped(order=1, cooldown_from_checkpoint=4))
    assert loop(*resume(cooling, swapped(order=-1)), 1) == {"w": close([0.2]), "v": close([0.1])}
    assert "going on with the cooldown; the run stops at step 6" in messages(caplog)[-1]


def test_groups_that_change_during_a_cooldown_each_keep_their_own_line():
    model, optimizer, scheduler = resume(
        build(0.4, second={"lr": 0.5}), build(0.4, second={"lr": 0.5}, cooldown_from_checkpoint=4)
    )
    extra = torch.nn.Parameter(torch.zeros(1))
    optimizer.add_param_group({"params": [extra], "lr_schedule": Linear(1.0, 0.0)})
    assert scheduler.get_last_lr() == close([0.4, 0.2, 0.8])
    optimizer.param_groups[0]["lr_scale"] = 0.25
    assert loop(model, optimizer, scheduler, 1) == {"w": close([0.1]), "v": close([0.2])}
    del optimizer.param_groups[0]["lr_scale"]
    assert scheduler.get_last_lr() == close([0.3, 0.15, 0.6])


@pytest.mark.parametrize(
    ("groups", "before"),
    [
        ([{"lr_scale": 0.5}, {"lr_scale": 0.25}], 1.6),
        ([{"lr_schedule": 0.1}, {"lr_schedule": 0.1}], 0.8),
        ([{"lr_scale": 0}, {"lr_scale": 0}], 0.8),
    ],
)
def test_the_rate_before_another_schedulers_checkpoint_is_read_from_its_groups(groups, before, caplog):
    optimizer = SGD([{"params": [torch.zeros(1)], **keys} for keys in groups])
    Scheduler(optimizer, 0.1).load_state_dict({"last_epoch": 3, "_last_lr": [0.8, 0.4]})
    assert messages(caplog)[-1].endswith(f"rate: {before} -> 0.1")


def test_another_type_of_optimizer_is_named():
    old, new = (make([torch.zeros(1)]) for make in (torch.optim.NAdam, torch.optim.Adamax))
    with pytest.raises(ConfigError, match="was NAdam in the checkpoint, and is Adamax now"):
        Scheduler(new, 0.1).load_state_dict(Scheduler(old, 0.1).state_dict())


def test_a_load_brings_back_no_key_that_says_what_a_group_is():
    old, new = build(second={"lr_scale": 0.5, "name": "old"}), build()
    resume(old, new)
    assert new[1].param_groups[1].keys().isdisjoint({"lr_scale", "name"})


def test_a_scheduled_setting_is_no_change_against_another_schedulers_checkpoint(caplog):
    old, (_, optimizer, scheduler) = build(), build(hyperparameters={"momentum": 0.5})
    old[1].param_groups[0]["momentum"] = 0.9
    scheduler.load_state_dict({"last_epoch": 2})
    optimizer.load_state_dict(old[1].state_dict())
    assert "momentum" not in "".join(messages(caplog))


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_group_that_is_added_just_before_a_resume_gets_its_ratio_to_the_live_rate(is_ours):
    state = build(0.4)[2].state_dict() if is_ours else {"last_epoch": 2}
    _, optimizer, scheduler = build(0.4)
    optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 0.1})
    scheduler.load_state_dict(state)
    assert scheduler.get_last_lr() == close([0.4, 0.4, 0.1])


def test_the_settings_of_up_to_three_groups_are_listed_by_name(caplog):
    def three(momentum, decay, count=3):
        groups = [{"params": [torch.zeros(1)]} for _ in range(count)]
        optimizer = SGD(
            [*groups, {"params": [torch.zeros(1)], "momentum": 0.1, "weight_decay": 0}],
            1.0,
            momentum,
            weight_decay=decay,
        )
        return optimizer, Scheduler(optimizer, 0.1)

    for count in (1, 3):
        load(three(0.5, 0.2, count), save(*three(0.25, 0.1, count)))
        changes = ("momentum: 0.25 -> 0.5", "weight_decay: 0.1 -> 0.2")
        expected = [f"  group group{index}: {change}" for change in changes for index in range(count)]
        assert messages(caplog)[-1].splitlines()[1:-1] == expected


def test_each_policy_says_what_it_does_with_a_change(caplog):
    resume(build(0.1), build(0.2, on_resume="checkpoint"))
    assert 'ignored, since on_resume is "checkpoint": schedule.lr: 0.1 -> 0.2' in messages(caplog)[-1]
    with pytest.raises(ConfigError, match=r'^the run differs from its checkpoint, and on_resume is "error":\n'):
        resume(build(0.1), build(0.2, on_resume="error"))
    with pytest.raises(ConfigError, match=r'^on_resume="error" needs the saved plan'):
        resume(build(lambda t: 0.1), build(0.2, on_resume="error"))


def test_a_change_after_a_cut_is_told_and_ramped_at_the_cut_rates(caplog):
    old = build(0.4, plateau=HALVES)
    for _ in range(2):
        old[2].observe(1.0)
    resume(old, build(0.8, plateau=HALVES))
    assert messages(caplog)[-1].endswith("rate: 0.2 -> 0.4")
    assert loop(*resume(old, build(0.8, plateau=HALVES, resume_ramp=2)), 3)["w"] == close([0.2, 0.3, 0.4])
