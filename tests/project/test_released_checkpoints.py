"""Checkpoints of every released format resume to the rates and weights that their own release reached."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from lightning_sched import ConfigError, Scheduler, Step
from lightning_sched.cli.hydra_job import instantiate

from support import released_runs
from support.commands import command, run
from support.harness import DATA, close, logged_rates, messages
from support.loops import Weights, loop

FORMATS = [DATA / "format_1", DATA / "format_2", DATA / "format_3"]


def recorded(folder, name):
    outcome = json.loads((folder / "outcomes.json").read_text())[name]
    # float32 weights differ in their last digits between processors.
    return {key: pytest.approx(each, abs=1e-5) if key == "weights" else close(each) for key, each in outcome.items()}


RECORDED = [(name, folder) for folder in FORMATS for name in json.loads((folder / "outcomes.json").read_text())]


@pytest.mark.parametrize(
    ("name", "folder"),
    [pytest.param(name, folder, id=f"{name}-{folder.name}") for name, folder in RECORDED if name in released_runs.RUNS],
)
def test_a_run_resumes_as_it_did_and_reports_no_change(name, folder, caplog):
    assert released_runs.resume(name, folder) == recorded(folder, name)
    news = {"steered": ["going on with the cooldown"], "released": ["as release() does"]}.get(name, [])
    assert all(words in message for words, message in zip(news, messages(caplog), strict=True))


def test_a_released_bfloat16_checkpoint_starts_its_compensation_at_zero_which_is_no_change(caplog):
    model = released_runs.bfloat16(ckpt=DATA / "format_1_bfloat16.ckpt")
    state = model.trainer.optimizers[0].state[model.w]
    assert (state["step"], model.w.item(), messages(caplog)) == (8, 1, [])
    assert state["compensation"].item() == pytest.approx(-4e-4, rel=0.03)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_the_command_resumes_as_it_did(folder):
    assert released_runs.resume_command(folder) == recorded(folder, "command")


@pytest.mark.parametrize("folder", FORMATS[1:], ids=lambda folder: folder.name)
def test_a_scheduler_resumes_as_it_did(folder, caplog):
    assert released_runs.in_a_loop(torch.load(folder / "scheduler.pt"))[1] == recorded(folder, "scheduler")
    assert not messages(caplog)


def test_a_period_that_the_release_had_rounded_is_a_change_like_any_other(caplog):
    def resumed(on_resume, period="0.5ep"):
        model = Weights()
        optimizer = torch.optim.SGD(model.parameters())
        scheduler = Scheduler(optimizer, Step(1.0, period, 0.5), steps_per_epoch=5, on_resume=on_resume)
        scheduler.load_state_dict(json.loads((DATA / "format_2" / "rounded_period.json").read_text()))
        return loop(model, optimizer, scheduler, 4)["w"]

    assert resumed("config") == [0.5**8] * 3 + [0.5**9]
    assert "step_size: 3 -> 0.5ep" in messages(caplog)[0]
    assert resumed("checkpoint") == resumed("error", period=3) == [0.5 ** (t // 3) for t in range(20, 24)]
    with pytest.raises(ConfigError, match=r"step_size: 3 -> 0\.5ep"):
        resumed("error")


@pytest.mark.parametrize("folder", FORMATS[1:], ids=lambda folder: folder.name)
def test_a_killed_runs_folder_resumes_with_its_request(folder):
    shutil.copytree(folder / "killed_run", "run")
    Path("text.bin").write_bytes(bytes(range(256)) * 2)
    (request,) = Path("run/requests/accepted").iterdir()
    step = json.loads(request.read_text())["step"]
    assert "multiplied by 0.5" in command("show run").stdout
    command(f"resume run trainer.max_steps={step + 2}")
    assert logged_rates() == [0.01] * step + [0.005] * 2


def test_the_config_of_a_released_run_folder_still_names_its_task():
    config = yaml.safe_load((DATA / "format_1" / "command" / "config.yaml").read_text())
    assert type(instantiate(config["model"], "model")).__name__ == "ByteTransformer"
    assert type(instantiate(config["data"] | {"path": None}, "data")).__name__ == "TextData"


def test_a_hydra_config_that_the_release_pickled_loads_in_a_new_process():
    script = f"import pickle; print(pickle.load(open({str(DATA / 'format_1_hydra.pickle')!r}, 'rb')).schedule.type)"
    assert run(sys.executable, "-c", script).stdout == "cosine\n"
