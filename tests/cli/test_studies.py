"""A study of rates: ranking a sweep, saving a live run, and branching from it."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from lightning_sched.cli.show.logs import LoggedRun
from lightning_sched.cli.show.runs import _figure

from support.commands import TINY, command, train
from support.harness import DATA, close, column, logged_rates

TRUNK = "schedule=constant lr=0.01 warmup=2 checkpoint_every=4"


def make_run(folder, losses, first=5.0, **settings):
    """`losses` holds the last one of training, and that of validation."""
    Path(folder).mkdir(parents=True)
    config = yaml.safe_load((DATA / "format_2/command/config.yaml").read_text())
    config["schedule"] = {"type": "constant", "lr": settings.get("lr", 1)}
    Path(folder, "config.yaml").write_text(yaml.safe_dump(config | settings))
    rows = "".join(
        f"0.1,{step},{first if step == 0 else losses[0]},{losses[1] if step == 9 else ''}\n" for step in range(2000)
    )
    Path(folder, "metrics.csv").write_text(f"lr,step,train_loss,val_loss\n{rows}")


def ranking(folder="sweep", more=""):
    output = command(f"show {folder} csv=table.csv {more}").stdout
    with Path("table.csv").open() as file:
        return list(csv.reader(file)), output


def test_runs_are_ranked_and_those_that_diverged_come_last():
    for job, (lr, losses) in enumerate({1e-3: (3, 3), 1e-2: (2, 2.5), 0.1: (900, 800), 1.0: ("nan", "nan")}.items()):
        make_run(f"sweep/{job}", losses, lr=lr)
    rows, output = ranking(more="output=sweep.svg")
    assert rows == [
        ["run", "lr", "last step", "validation loss", "status"],
        ["sweep/1", "0.01", "1999", "2.5", ""],
        ["sweep/0", "0.001", "1999", "3.0", ""],
        ["sweep/2", "0.1", "1999", "800.0", "diverged"],
        ["sweep/3", "1.0", "1999", "nan", "diverged"],
    ]
    assert "The best is sweep/1 (lr=0.01), with the validation loss 2.5." in output
    assert [line.partition("┤")[0].strip() for line in output.splitlines() if "┤" in line] == ["3", "2.75", "2.5"]
    assert "sweep/2 (lr=0.1) diverged" in Path("sweep.svg").read_text()
    losses = _figure([LoggedRun.read(str(job), f"sweep/{job}") for job in range(4)]).axes[1]
    assert 5 < losses.get_ylim()[1] < 6


def test_each_setting_that_differs_has_a_column_and_text_stays_text():
    make_run("sweep/a/deep", (1, 1), lr=0.1, groups="=cmd()\x1b[2J", seed=1)
    make_run("sweep/b", (1, 2), lr=0.1, groups="no_decay", seed=2)
    rows, output = ranking()
    assert [row[:3] for row in rows] == [
        ["run", "groups", "seed"],
        ["sweep/a/deep", "'=cmd()\x1b[2J", "1"],
        ["sweep/b", "no_decay", "2"],
    ]
    assert "\x1b" not in output
    assert "against" not in output


@pytest.mark.parametrize(
    ("name", "content"),
    [("config.yaml", "a: ["), ("metrics.csv", "lr,step\n1,x\n"), ("metrics.csv", ""), ("metrics.csv", None)],
)
def test_a_damaged_run_is_named_and_left_out(name, content):
    for job in range(3):
        make_run(f"sweep/{job}", (1, 1 + job), lr=job + 1)
    Path("sweep/0", name).unlink() if content is None else Path("sweep/0", name).write_text(content)
    rows, output = ranking()
    assert [row[0] for row in rows[1:]] == ["sweep/1", "sweep/2"]
    assert "sweep/0 is left out: " in output


def test_a_sweep_ends_with_its_table():
    output = train(
        "--multirun schedule=constant lr=1e12,1e-2,1e-4 trainer.max_steps=25", "sweep", warns="minus sign"
    ).stdout
    losses = {f"sweep/{job}": column(f"sweep/{job}/metrics.csv", "val_loss")[24] for job in (1, 2)}
    ranked = ["run", *sorted(losses, key=losses.get), "sweep/0"]
    assert [line.split()[0] for line in output.splitlines()[-5:-1]] == ranked
    assert output.splitlines()[-2].endswith("diverged")


def test_that_table_has_the_runs_of_all_folders_even_if_a_job_has_failed():
    line = f"train {TINY} trainer.max_steps=2 -m lr=0.01,-1,0.02 hydra.sweep.dir=by/${{lr}}"
    result = command(line, check=False)
    assert result.returncode
    assert {row.split()[0] for row in result.stdout.splitlines()[-4:-1]} == {"run", "by/0.01/0", "by/0.02/2"}
    assert "leave --multirun out" in command("train -m lr=1,2 --cfg job", check=False).stderr


def weights(folder):
    return torch.load(f"{folder}/last.ckpt")["state_dict"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("shape", ["linear", "sqrt", "cosine"])
@pytest.mark.parametrize(("start", "ckpt"), [(8, ""), (4, "ckpt_path=step_4.ckpt")])
def test_a_branch_equals_the_cooldown_that_was_planned_from_the_start(shape, start, ckpt):
    train(f"{TRUNK} trainer.max_steps=8 trainer.default_root_dir=run callback.control=run")
    trunk = contents("run")
    command(f"branch run cooldown=5 shape={shape} {ckpt} hydra.run.dir=branch")
    train(f"{TRUNK} trainer.max_steps={start + 5} cooldown=5 cooldown.shape={shape}", "planned")
    assert logged_rates("branch") == close(logged_rates("planned")[start:])
    torch.testing.assert_close(weights("branch"), weights("planned"), rtol=1e-6, atol=1e-7)
    assert column("branch/metrics.csv", "val_loss") == pytest.approx(column("planned/metrics.csv", "val_loss"))
    assert contents("run") == trunk
    assert "run" not in Path(yaml.safe_load(Path("branch/config.yaml").read_text())["trainer"]["default_root_dir"]).name
    assert LoggedRun.read("branch", "branch").rate.values == close(logged_rates("planned"))
    assert "No update was made" in command("resume branch").stdout


def test_a_branch_from_an_epochs_end_is_drawn_with_all_of_its_trunk():
    train(f"{TRUNK} trainer.max_steps=8 trainer.limit_train_batches=4 trainer.val_check_interval=1.0")
    command("branch run ckpt_path=step_4.ckpt cooldown=2 hydra.run.dir=branch")
    assert min(column("branch/metrics.csv", "val_loss")) == 3, "Lightning validates once more"
    assert LoggedRun.read("", "branch").rate.steps == list(range(6))


def test_a_run_that_has_ended_without_a_checkpoint_is_not_said_to_take_requests():
    train(f"{TRUNK} trainer.max_steps=4 trainer.enable_checkpointing=false")
    assert "has no checkpoint, and its run has ended" in command("branch run cooldown=2", check=False).stderr


def test_without_a_cooldown_a_branch_goes_on_with_the_overrides_and_may_have_branches():
    train(f"{TRUNK} trainer.max_steps=4")
    command("branch run lr=0.02 trainer.max_steps=6 hydra.run.dir=first")
    assert "The best is" in command("branch first --multirun cooldown=1,2 hydra.sweep.dir=second").stdout
    assert LoggedRun.read("", "second/1").rate.values == close([0.005, 0.01, 0.01, 0.01, 0.02, 0.02, 0.02, 0.01])
    assert command("show second/1").stdout.count("branched from") == 2
    shutil.rmtree("run")
    assert LoggedRun.read("", "second/1").rate.steps == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("shape=sqrt", "shape: has no effect without a length"),
        ("cooldown=2 hydra.run.dir=run/inside", "needs a folder outside"),
        ("cooldown=2 lr=0.5", "lr: has no effect"),
        ("cooldown=2 shape=round", "choose from"),
        ("cooldown=2", "nothing is left to cool down"),
    ],
)
def test_a_branch_that_cannot_work_is_refused(line, error):
    train("schedule=linear trainer.max_steps=2")
    assert error in command(f"branch run {line}", check=False).stderr


def test_going_back_from_a_cooled_branch_ends_where_the_trunk_did():
    train(f"{TRUNK} trainer.max_steps=8", "sweep/0")
    assert (
        "needs a folder outside" in command("branch sweep/0 -m cooldown=1,2 hydra.sweep.dir=sweep", check=False).stderr
    )
    command("branch sweep/0 -m cooldown=2 ckpt_path=step_4.ckpt,last.ckpt hydra.sweep.dir=sweep/cooled")
    assert column("sweep/cooled/0/metrics.csv", "lr") == {4: 0.01, 5: 0.005}
    assert column("sweep/cooled/1/metrics.csv", "lr") == {8: 0.01, 9: 0.005}
    command("branch sweep/cooled/1 ckpt_path=sweep/0/step_4.ckpt hydra.run.dir=back")
    assert column("back/metrics.csv", "lr") == dict.fromkeys(range(4, 8), 0.01)
    assert ranking()[0][0][1:-3] == ["ckpt_path", "callback.cooldown_from_checkpoint"]
    assert "would be lost" in command("show sweep csv=sweep/0/metrics.csv", check=False).stderr


def test_a_limit_that_is_typed_beside_a_cooldown_holds_on_every_rank():
    train(f"{TRUNK} trainer.max_steps=4", "trunk")
    line = "branch trunk cooldown=1Msamples trainer.max_steps=6 trainer.devices=2 hydra.run.dir=cut"
    assert "but the Trainer's max_steps or max_epochs allow 0" in command(line, check=False).stderr
    assert list(column("cut/metrics.csv", "lr")) == [4]


@pytest.mark.parametrize("released", ["format_1", "format_2"])
def test_a_branch_of_a_released_folder(released):
    shutil.copytree(DATA / released / "command", "trunk")
    Path("text.bin").write_bytes(bytes(range(256)) * 2)
    before, step = contents("trunk"), torch.load("trunk/last.ckpt")["global_step"]
    shutil.copytree("trunk", "resumed")
    command("resume resumed trainer.max_steps=10 trainer.log_every_n_steps=1")
    rate = column("resumed/metrics.csv", "lr")[step]
    command("branch trunk cooldown=2 trainer.log_every_n_steps=1 hydra.run.dir=cooled")
    assert column("cooled/metrics.csv", "lr") == close({step: rate, step + 1: rate / 2})
    assert contents("trunk") == before


ASKS = """
import lightning as L
from lightning_sched.plan.edits import Request
from lightning_sched.plan.requests import RequestFolder

class Asks(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 4 and trainer.is_global_zero:
            RequestFolder("run").submit(Request(save=True))
"""


@pytest.mark.parametrize("devices", [1, 2])
def test_a_checkpoint_that_was_asked_for_is_kept(devices, eager_watch):
    Path("helpers.py").write_text(ASKS)
    train(f"{TRUNK} trainer.max_steps=20 trainer.devices={devices} trainer.callbacks=[{{_target_:helpers.Asks}}]")
    assert {path.stem: torch.load(path)["global_step"] for path in Path("run").glob("*.ckpt")} == {
        "saved_5": 5,
        "step_16": 16,
        "last": 20,
    }


def test_the_diagnostics_are_drawn_and_skips_are_marked():
    Path("run").mkdir()
    rows = "".join(f"{step},0.1,1,{'nan' if step == 3 else 2},{int(step >= 3)},0.5,0.02,0.001\n" for step in range(6))
    Path("run/metrics.csv").write_text(
        f"step,lr,loss,grad_norm,skipped,grad_norm/a,weight_rms/a,update_ratio/a\n{rows}"
    )
    output = command("show run output=run.png").stdout
    for part in ("x is a skipped update", "Update over weights", "skipped 1 updates, the first at step 3"):
        assert part in output
    assert "a 0.5 0.02 0.001" in " ".join(output.split())
    panels = _figure([LoggedRun.read("run", "run")]).axes
    assert [axes.get_ylabel() for axes in panels[2:]] == ["grad_norm", "weight_rms", "update_ratio"]
    assert [list(line.get_xdata()) for line in panels[2].lines if line.get_marker() == "x"] == [[3]]
