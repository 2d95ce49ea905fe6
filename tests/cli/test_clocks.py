"""`budget=`, units, `callback.values` and `schedule=wsd`, through the command."""

import csv
from pathlib import Path

import pytest

from lightning_sched import Cooldown, LrSchedulerConfig, Warmup

from support.commands import command, train
from support.harness import close, column, logged_rates


def phases(line):
    rows = command(f"show {line}").stdout.split("first rate  last rate\n")[-1].splitlines()
    return [" ".join(row.split()) for row in rows]


def test_a_budget_in_tokens_and_a_resume_with_twice_the_batch():
    line = "schedule=linear lr=0.1 warmup=2 budget=160tok"
    train(f"{line} trainer.max_steps=4", warns="the run ended after 64 tokens")
    assert logged_rates() == close([0.05, 0.1, 0.1, 0.1 * 112 / 128])

    shown = command(f"show ckpt_path=run/last.ckpt {line} callback.cooldown_from_checkpoint=32tok output=a.svg").stdout
    assert "at step 4 (64 tokens), where the rate is 0.075" in shown
    assert "cooling down to 0 over 32 tokens; the run stops at 96 tokens" in shown

    assert "warning" not in train(f"{line} ckpt_path=run/last.ckpt data.batch_size=4", "resumed").stderr
    assert logged_rates("resumed", "consumed/tokens") == [64, 96, 128]
    assert logged_rates("resumed") == close([0.075, 0.05, 0.025])


@pytest.mark.parametrize("limit", ["budget=2s", "trainer.max_time=00:00:00:02"])
def test_a_run_in_time_follows_the_time_that_it_logs(limit):
    train(f"schedule=linear lr=0.01 {limit}")
    assert logged_rates() == close([0.01 * (1 - seconds / 2) for seconds in logged_rates(name="consumed/seconds")])


def test_two_devices_count_together():
    train("schedule=linear lr=0.1 budget=16samples trainer.devices=2")
    assert logged_rates() == close([0.1, 0.075, 0.05, 0.025])


def test_values_by_dotted_path():
    train("trainer.max_steps=2 callback.values.backbone.0.mlp_norm.eps={type:linear,initial_lr:0.2,final_lr:0}")
    assert column("run/metrics.csv", "backbone.0.mlp_norm.eps") == close({0: 0.2, 1: 0.1})


def test_show_on_each_clock():
    assert phases("schedule=cosine warmup=2Btok budget=1Ttok") == ["0 - 2B warmup ~0 0.001", "2B - 1T cosine 0.001 ~0"]
    assert phases("schedule=constant warmup=50 budget=1Msamples per_update=1ksamples")[1].startswith("50 - 999 ")
    assert phases("schedule=constant warmup=50 cooldown=20% budget=30s per_update=0.1s") == [
        "0s - 5s warmup 2e-05 0.001",
        "5s - 24s constant 0.001 0.001",
        "24s - 30s cooldown (linear) 0.001 1.667e-07",
    ]


def test_show_writes_the_points_and_the_schedule_as_it_was_given():
    line = "show schedule=constant warmup=50 cooldown=50% budget=10s per_update=0.01s"
    command(f"{line} output=plan.csv")
    rates = {float(row["seconds"]): float(row["lr"]) for row in csv.DictReader(Path("plan.csv").read_text().split())}
    assert [rates[0], rates[5], rates[7.5]] == close([2e-5, 1e-3, 5e-4])
    command(f"{line} output=plan.yaml")
    assert LrSchedulerConfig.load("plan.yaml") == Cooldown(Warmup(1e-3, 50), "50%")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", Cooldown(Warmup(1e-3, "2%"), "20%")),
        ("lr=0.1 warmup=7 cooldown=10%", Cooldown(Warmup(0.1, 7), "10%")),
        ("cooldown.shape=sqrt cooldown.final_lr=1e-5", Cooldown(Warmup(1e-3, "2%"), "20%", 1e-5, "sqrt")),
        ("schedule.shape=cosine warmup=0 cooldown=9", Cooldown(1e-3, 9, shape="cosine")),
        ("cooldown=0", Warmup(1e-3, "2%")),
    ],
)
def test_wsd(line, expected):
    command(f"show schedule=wsd {line} output=plan.yaml")
    assert LrSchedulerConfig.load("plan.yaml") == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show warmup=50 budget=30s", "per_update: this run has time beside another unit"),
        ("show schedule=constant warmup=2000 budget=800tok per_update=16tok", "warning: warmup: the warmup lasts"),
        ("show schedule=wsd warmup=2000 budget=1Btok per_update=4Mtok", "warning: warmup: the cooldown falls due"),
        ("train callback.budget=1h", "write budget="),
        ("train budget=5m", "budget: expected one number with its unit"),
        ("train budget=1h callback.total_steps=5", "budget: is the run's length, and so is total_steps"),
        ("train schedule=constant cooldown=100 budget=1h", "cooldown: is in updates (100), but it counts back"),
        ("train schedule=constant cooldown=1Mtok", "Give the run a budget in that unit"),
    ],
)
def test_mistakes(line, message):
    assert message in command(line, check=False, warns=message.partition("warning: ")[2]).stderr
