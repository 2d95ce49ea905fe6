"""`show` of what runs really did."""

import re
from pathlib import Path

import lightning as L
import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger

import lightning_sched as ls
from lightning_sched.cli.runs.metrics import MetricsFile, read_rows
from lightning_sched.cli.show.logs import LoggedRun
from lightning_sched.cli.show.runs import _figure

from support.commands import TINY, command, train
from support.harness import DATA, close, column, fit


def laid_out(figure):
    figure.draw_without_rendering()
    return figure


def steers(actions):
    callback = L.Callback()
    callback.on_train_batch_start = lambda trainer, *_: actions.get(trainer.global_step, id)(trainer.callbacks[0])
    return callback


@pytest.mark.parametrize("budget", [None, "20 samples"])
def test_a_checkpoint_draws_its_past_as_it_was_run(budget):
    def run(peak, actions, **arguments):
        plateau = ls.Plateau("metric", factor=0.5, patience=0)
        callback = ls.ScheduleCallback(ls.Linear(peak, 0), budget=budget, plateau=plateau, resume_ramp=2)
        return fit(callback, data=5, validate=True, save=True, max_steps=20, callbacks=[steers(actions)], **arguments)

    first = run(0.3, {2: lambda callback: callback.scale(0.5, over=2)}).rates[:7]
    for path in Path().glob("*.ckpt"):
        path.rename(f"first_{path}")
    second = run(0.1, {12: lambda callback: callback.cool_down(4)}, ckpt="first_7.ckpt").rates
    output = command("show ckpt_path=13.ckpt output=rates.csv").stdout
    rates = [float(line.split(",")[1]) for line in Path("rates.csv").read_text().split()[1:]]
    assert rates == close(first + second)
    shapes = [re.split(r"\s{2,}", line)[1] for line in output.splitlines() if re.match(r"\d+ - ", line)]
    assert shapes[:4] == ["linear", "linear, being scaled", "linear x 0.5", "ramp x 0.5"]
    assert "callback.on_resume=checkpoint trainer.max_epochs=-1" in output


def test_folders_of_lightnings_logger_are_overlaid_with_the_rest_of_their_plans():
    for name in ("$a$", "_b"):
        logger = CSVLogger(name, name="", version="")
        stop = steers({4: lambda callback: None})
        stop.on_train_batch_end = lambda trainer, *_: setattr(trainer, "should_stop", trainer.global_step == 4)
        with pytest.warns(ls.ScheduleWarning, match="did not finish"):
            model = fit(ls.Linear(0.1, 0), max_steps=10, logger=logger, log_every_n_steps=1, callbacks=[stop])
        model.trainer.save_checkpoint(f"{name}/checkpoints/a.ckpt")
    run = LoggedRun.read("b", "_b")
    assert (run.rate.steps, run.planned.steps) == ([0, 1, 2, 3], [4, 5, 6, 7, 8, 9])
    assert run.rate.values + run.planned.values == close([0.1 - t / 100 for t in range(10)])

    output = command("show $a$ _b ./_b output=runs.svg").stdout
    assert re.findall(r"^[*o] +(\S+) +3 +0.07 +1$", output, re.MULTILINE) == ["$a$", "_b"]
    assert all(axes.get_position().height > 0.3 for axes in laid_out(_figure([run])).axes)
    labels = re.findall("<!-- (.*) -->", Path("runs.svg").read_text())
    assert [labels.count(label) for label in ("$a$", "_b", "rest of the plan")] == [1, 1, 1]


def test_a_long_log_keeps_its_spike_and_says_where_it_broke():
    Path("run").mkdir()
    losses = {12_345: 99, 20_000: "nan"}
    lines = "".join(f"0.1,{step},{losses.get(step, 1)}\r\n" for step in range(30_000))
    Path("run/metrics.csv").write_text(f"\ufefflr-Adam,step,train/loss\r\n{lines}0.1,300", encoding="utf-8")
    run = LoggedRun.read("run", "run")
    assert len(run.loss.steps) < 3000
    assert (run.loss.steps[run.loss.values.index(99)], run.last_step) == (12_345, 29_999)
    assert run.notes[0] == "train/loss is not finite at step 20,000"


def test_metrics_are_on_disk_at_once_with_one_row_for_each_step():
    metrics = MetricsFile(Path("metrics.csv"))
    metrics.open()
    for values, step in [({"lr": 0.5}, 0), ({"loss": 2}, 0), ({"lr": 0.25}, 1), ({"=cmd": "@x", "lr": 1}, 1)]:
        metrics.log_metrics(values, step)
    assert Path("metrics.csv").read_text().splitlines() == ["'=cmd,loss,lr,step", ",2,0.5,0", "'@x,,1,1"]
    assert [step for step, _ in read_rows(Path("metrics.csv"))] == [0, 1]


@pytest.mark.parametrize("tail", ["0.2", "0.2,1\0\0", "\0" * 50])
def test_what_a_crash_leaves_of_the_last_row_is_dropped(tail):
    Path("metrics.csv").write_text(f"lr,step,train_loss\n0.5,0,3\n{tail}")
    assert list(read_rows(Path("metrics.csv"))) == [(0, {"lr": "0.5", "train_loss": "3"})]


def test_zeros_that_a_crash_leaves_and_a_row_that_it_cuts_are_skipped():
    Path("metrics.csv").write_text("lr,step\n0.5,0\n\0\0\0000.2,1\n0.1,2\0\0")
    assert list(read_rows(Path("metrics.csv"))) == [(0, {"lr": "0.5"}), (1, {"lr": "0.2"})]
    Path("metrics.csv").write_text("lr,step\n0.5,369\n0.4,37")
    assert list(read_rows(Path("metrics.csv"))) == [(369, {"lr": "0.5"})]


def test_a_checkpoint_beside_the_log_gives_the_rest_of_the_plan():
    command(f"train {TINY} trainer.max_steps=5 callback.total_steps=20 hydra.run.dir=run", warns="set to make 5")
    Path("mine").mkdir()
    Path("run/metrics.csv").rename("mine/metrics.csv")
    Path("run/last.ckpt").rename("mine/step=5.ckpt")
    assert "is the rest of a plan" in command("show mine").stdout


def test_the_other_schedules_are_listed():
    line = "show trainer.max_steps=10 callback.hyperparameters.momentum={type:anneal,start:0.5,end:0.9,num_iters:5}"
    output = command(f"{line} callback.values.tau=3 groups=[{{match:head,schedule:0.25}}]").stdout
    tables = {name: " ".join(rows.split()[7:]) for name, rows in re.findall(r"\n(\S+):\n((?:.+\n)+)", output)}
    assert tables.keys() == {"groups.0.schedule", "callback.hyperparameters.momentum", "callback.values.tau"}
    assert tables["callback.hyperparameters.momentum"].endswith("anneal 0.5 0.8618 5 - 9 hold 0.9 0.9")


def test_in_a_sweep_no_output_overwrites_another():
    command("show --multirun schedule=constant lr=0.1,0.2 output=plan.csv")
    assert [column(f"plan.{job}.csv", "lr")[0] for job in (0, 1)] == [0.1, 0.2]


def test_show_runs_no_code_of_a_folder(monkeypatch):
    train("trainer.max_steps=2")
    Path("run/theirs.py").write_text("open('was_run', 'w').close()")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("run/config.yaml").write_text(yaml.safe_dump(config | {"imports": ["theirs"]}))
    monkeypatch.chdir("run")
    assert "total_steps: 2 -> 4" in command("show . trainer.max_steps=4").stdout
    assert not Path("was_run").exists()
    command("show . trainer.max_steps=4 imports=[theirs]")
    assert Path("was_run").exists()


@pytest.mark.parametrize("backslashes", range(4))
def test_a_saved_value_stays_text(backslashes, monkeypatch):
    Path("run").mkdir()
    text = "\\" * backslashes + "${oc.env:PRIVATE}"
    config = yaml.safe_load((DATA / "format_2/command/config.yaml").read_text())
    Path("run/config.yaml").write_text(yaml.safe_dump(config | {"seed": text, "data": None}))
    monkeypatch.setenv("PRIVATE", "hunter2")
    error = command("show run trainer.max_steps=4", check=False).stderr
    assert "seed" in error
    assert repr(text) in error
