import os
import re
from pathlib import Path

import pytest
import torch

from lightning_sched import Cooldown, Cosine, LrSchedulerConfig, Warmup

from support.commands import COMMAND, command, command_without_torch, run, train
from support.harness import close, column, cosine, logged_rates


def phases(output):
    return [re.split(r"\s{2,}", line) for line in output.splitlines() if re.match(r"[\d,]+ - ", line)]


def test_a_long_run_is_drawn_without_torch_and_leaves_no_folder():
    line = "show schedule=constant warmup=100 cooldown=20% trainer.max_steps=1e9"
    result = command_without_torch(line)
    assert phases(result.stdout) == [
        ["0 - 99", "warmup", "1e-05", "0.001"],
        ["100 - 799,999,999", "constant", "0.001", "0.001"],
        ["800,000,000 - 999,999,999", "cooldown (linear)", "0.001", "5e-12"],
    ]
    assert "The first 200 updates" in result.stdout
    assert re.search("[\u2801-\u28ff]", result.stdout)
    assert (result.stderr, list(Path().iterdir())) == ("", [])


def test_other_fields_are_checked_against_the_rate_that_is_given():
    command("show lr=0.05 schedule.min_lr=0.005 trainer.max_steps=4 output=plan.csv")
    assert list(column("plan.csv", "lr").values()) == close([0.005 + each for each in cosine(0.045, 4)])


def test_a_terminal_without_unicode_gets_the_table():
    assert phases(run(*COMMAND, "show", env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout)[0][0] == "0 - 599"


def test_warnings_name_the_commands_keys():
    warnings = command(
        "show lr=1e3 warmup=10 cooldown=10 schedule.num_iters=100", warns="rise again|minus sign"
    ).stderr.splitlines()
    assert [warning.split(": ")[1] for warning in warnings] == ["schedule.num_iters", "schedule.initial_lr"]
    assert command("show warmup=700", warns="whole run is warmup").stderr.startswith("warning: warmup: ")


@pytest.mark.parametrize("suffix", ["png", "svg", "csv", "json", "yaml"])
def test_output(suffix):
    command(f"show lr=0.1 warmup=2 cooldown=1 trainer.max_epochs=2 callback.steps_per_epoch=5 output=a.{suffix}")
    path = Path(f"a.{suffix}")
    if suffix == "csv":
        assert column(path, "lr") == close(dict(enumerate([0.05, 0.1, *cosine(0.1, 8)])))
    elif suffix in ("json", "yaml"):
        assert LrSchedulerConfig.load(path) == Cooldown(Warmup(Cosine(0.1), 2), 1)
    else:
        assert path.read_bytes().startswith({"png": b"\x89PNG", "svg": b"<?xml"}[suffix])


TRIANGLE = """
from dataclasses import dataclass
from lightning_sched import Duration, LrSchedulerConfig

@dataclass(frozen=True)
class Triangle(LrSchedulerConfig):
    peak: float
    num_iters: Duration | None = None

    def curve(self, phase):
        n = phase.steps(self.num_iters, "num_iters")
        return lambda t: self.peak * max(1 - abs(2 * t / n - 1), 0)
"""


def test_a_users_shape_is_previewed_trained_shown_from_its_checkpoint_and_resumed():
    Path("shapes.py").write_text(TRIANGLE)
    Path("mine/schedule").mkdir(parents=True)
    Path("mine/schedule/triangle.yaml").write_text("type: triangle\npeak: 0.1\nnum_iters: 8")
    line = "--config-dir mine imports=[shapes] schedule=triangle"
    assert phases(command(f"show {line} trainer.max_steps=4 output=a.json").stdout) == [
        ["0 - 3", "triangle", "0", "0.075"]
    ]
    train("imports=[shapes] schedule_file=a.json trainer.max_steps=4")

    output = command(
        f"show {line} ckpt_path=run/last.ckpt schedule.peak=0.2 optimizer.beta_1=0.5 trainer.max_steps=6"
    ).stdout
    assert "at step 4, where the rate is 0.1" in output
    assert "schedule.peak: 0.1 -> 0.2\n  optimizer.betas.0: 0.9 -> 0.5\n  rate: 0.1 -> 0.2" in output
    output = command(f"show {line} ckpt_path=run/last.ckpt callback.cooldown_from_checkpoint=2 output=a.csv").stdout
    assert list(column("a.csv", "lr").values()) == close([0, 0.025, 0.05, 0.075, 0.1, 0.05])
    assert "'triangle' is not a type" in command("show ckpt_path=run/last.ckpt", check=False).stderr

    train(f"{line} ckpt_path=run/last.ckpt trainer.max_steps=6 callback.on_resume=error", folder="resumed")
    assert logged_rates("resumed") == close([0.1, 0.075])


def test_a_checkpoint_runs_no_code():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"callbacks": Trap()}, "a.ckpt")
    assert command("show ckpt_path=a.ckpt", check=False).stderr.startswith("error: a.ckpt: holds ")
    assert not Path("ran").exists()


def test_show_refuses_what_train_would():
    result = command("show callback.hyperparameters.momentum=1.5", check=False)
    assert result.stderr == "error: callback.hyperparameters.momentum: is 1.5 at step 0, and must stay below 1\n"
    train("trainer.max_steps=2 schedule=constant")
    line = "schedule=constant trainer.max_steps=4 ckpt_path=run/last.ckpt callback.on_resume=error"
    line += " callback.plateau.monitor=val_loss"
    shown, trained = command(f"show {line}", check=False), train(line, "resumed", check=False)
    assert shown.returncode == trained.returncode == 1
    assert "plateau: None -> (monitor=val_loss" in shown.stderr
    assert trained.stderr.endswith(shown.stderr)
