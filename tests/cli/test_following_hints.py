"""The command's hints, in the command's own keys. Each test follows one."""

import json
import re
from pathlib import Path

import pytest

from lightning_sched import Cooldown, Cosine, LrSchedulerConfig, Warmup

from support.commands import command, train
from support.harness import BURN, logged_rates, needs


def refusal(line):
    result = command(line, check=False)
    assert result.returncode == 1
    return result.stderr


def shown_schedule(line):
    command(f"show {line} output=a.yaml")
    return LrSchedulerConfig.load("a.yaml")


@pytest.mark.parametrize("name", ["cosine_with_warmup", "warmup_cosine"])
def test_a_schedule_with_a_warmup_in_its_name(name):
    hint = " ".join(re.findall(r"\w+=[\w%]+", refusal(f"show schedule={name}")))
    assert shown_schedule(f"{hint} lr=0.1") == Warmup(Cosine(0.1), "5%")


def test_the_fields_of_warmup_and_cooldown_can_be_set():
    hint = re.search(r"like (cooldown=\S+)", refusal("show cooldown.shape=sqrt"))[1]
    line = f"lr=0.1 cooldown.shape=sqrt {hint} warmup=5 warmup.initial_lr=0"
    assert shown_schedule(line) == Cooldown(Warmup(Cosine(0.1), 5, initial_lr=0), "10%", shape="sqrt")


def test_a_length_that_the_message_asks_for_is_a_key_of_the_command():
    key = re.search(r"(callback\.\w+)", refusal("train trainer.max_epochs=-1 warmup=5%"))[1]
    assert "0 - 4 " in command(f"show trainer.max_epochs=-1 warmup=5% {key}=100").stdout


def test_a_drop_that_a_longer_run_takes_back():
    train("schedule=step schedule.gamma=0.9 schedule.step_size=50% trainer.max_steps=4")
    line = "show schedule=step schedule.gamma=0.9 trainer.max_steps=100 ckpt_path=run/last.ckpt"
    told = command(f"{line} schedule.step_size=50%", warns="enters a phase again").stderr
    hint = re.search(r"write it in updates: (\S+)", told)[1]
    assert hint == "schedule.step_size=2"
    assert command(f"{line} {hint}").stderr == ""


def test_a_users_text_that_looks_like_a_key_is_not_reworded():
    assert "'schedule.scheduler.x'" in refusal("show warmup=5 schedule.num_iters=schedule.scheduler.x")


def test_a_burn_projects_file_gives_the_schedule_and_the_optimizer():
    optimizer, schedule = (
        json.loads((BURN / "saved" / f"{name}.json").read_text()) for name in ("rmsprop", "warmup_cosine")
    )
    Path("config.json").write_text(json.dumps({"model": {}, "optimizer": optimizer, "scheduler": schedule, "seed": 1}))
    line = "schedule_file=config.json optimizer_file=config.json"
    assert "name its type with optimizer=" in refusal(f"show {line}")
    assert shown_schedule(f"{line} optimizer=rmsprop") == LrSchedulerConfig.parse(schedule)


@needs(lightning="2.5.1")
def test_any_argument_of_the_installed_trainer():
    assert "Done" in train("+trainer.barebones=true trainer.max_steps=2").stdout
    train("+trainer.enable_autolog_hparams=false trainer.max_steps=2 schedule=constant lr=0.01", "second")
    assert logged_rates("second") == [0.01, 0.01]
