"""Steering, stopping and resuming, with real processes."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import yaml

from lightning_sched.cli.overrides import IS_HYDRA_1_3
from lightning_sched.plan.state import CALLBACK_KEY

from support import steered
from support.commands import COMMAND, TINY, command, fork, start, train
from support.harness import DATA, close, column, logged_rates

QUIET = f"{TINY} trainer.accelerator=cpu trainer.enable_progress_bar=false"

HELPERS = '''
import os, signal, time
from pathlib import Path
import lightning as L
import torch

class Waits(L.Callback):
    """Slows the run down for as long as the file `slow` exists."""
    def on_train_batch_start(self, *_):
        time.sleep(0.05 * Path("slow").exists())

class Scales(L.Callback):
    def __init__(self, step):
        self.step = step
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.callbacks[0].scale(0.5, over=10)

class Signals(L.Callback):
    """Sends rank 0 the signal that the variable SIGNAL names, from within a batch of an accumulation."""
    def on_after_backward(self, trainer, module):
        if trainer.fit_loop.total_batch_idx == 14 and "SIGNAL" in os.environ and trainer.is_global_zero:
            signal.raise_signal(getattr(signal, os.environ["SIGNAL"]))
'''


@pytest.fixture(autouse=True)
def helpers():
    Path("helpers.py").write_text(HELPERS)


def with_callback(name, arguments=""):
    return f"trainer.callbacks=[{{_target_:helpers.{name}{arguments}}}]"


@contextmanager
def running(*arguments, until):
    with Path("log").open("w") as log:
        process = start(*arguments, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while not Path(until).exists():
                assert process.poll() is None, Path("log").read_text()
                assert time.monotonic() < deadline
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


def steer(line):
    """Return the step at which the request took effect."""
    return int(re.fullmatch(r"Accepted: from step (\d+), .*\n", command(f"steer run {line}").stdout)[1])


def rows(folder):
    return list(csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines()))


def assert_same_run(folder, other):
    assert rows(folder) == rows(other)
    weights, expected = (torch.load(Path(each, "last.ckpt"))["state_dict"] for each in (folder, other))
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize("loop", ["trainer", "scheduler"])
def test_a_second_command_steers_a_users_run_on_two_ranks(loop):
    with running(sys.executable, steered.__file__, loop, until="run/requests/lock") as process:
        assert "only a run of the command" in command("steer run save=true", check=False).stderr
        scaled, cooled = steer("scale=0.5"), steer("cooldown=4")
        assert process.wait(60) == 0
    rates = [0.1] * scaled + [0.05] * (cooled - scaled) + [0.05, 0.0375, 0.025, 0.0125]
    for rank in (0, 1):
        moves = json.loads(Path(f"moves.{rank}.json").read_text())
        assert moves == {"w": close(rates), "v": close([rate / 2 for rate in rates])}


def test_steer_returns_when_the_checkpoint_that_it_has_asked_for_is_there():
    Path("slow").touch()
    line = f"train {QUIET} schedule=constant trainer.max_steps=9000 hydra.run.dir=run"
    with running(*COMMAND, *line.split(), with_callback("Waits"), until="run/metrics.csv"):
        path, step = re.search(r"saved as (.*saved_(\d+).ckpt)", command("steer run save=true").stdout).groups()
        assert torch.load(path)["global_step"] == int(step)
        assert "may still be training" in command("branch run -m cooldown=2,3", check=False).stderr
        command(f"branch run cooldown=2 ckpt_path={path} hydra.run.dir=branch")
    assert column("branch/metrics.csv", "lr") == close({int(step): 1e-3, int(step) + 1: 5e-4})


def test_the_command_on_two_ranks_is_steered_and_keeps_the_checkpoint_before_its_cooldown():
    Path("slow").touch()
    line = f"train {QUIET} schedule=constant trainer.devices=2 checkpoint_every=2 trainer.max_steps=9000"
    with running(
        *COMMAND, *line.split(), with_callback("Waits"), "hydra.run.dir=run", until="run/last.ckpt"
    ) as process:
        assert "is still alive" in command("resume run", check=False).stderr
        refusal = command("steer run cooldown=10000", check=False)
        assert (refusal.returncode, "needs 10000 more updates" in refusal.stderr) == (1, True)
        step = steer("cooldown=4")
        assert process.wait(60) == 0
    assert logged_rates() == close([1e-3] * (step + 1) + [7.5e-4, 5e-4, 2.5e-4])
    assert torch.load("run/before_cooldown.ckpt")["global_step"] == step
    assert not torch.load("run/before_cooldown.ckpt")["callbacks"][CALLBACK_KEY]["optimizers"][0]["plan"]["edits"]
    assert "no run answers. The request is withdrawn" in command("steer run scale=2", check=False).stderr
    assert list(Path("run/requests/new").iterdir()) == []


def test_a_kill_right_after_an_accepted_request():
    Path("slow").touch()
    line = "warmup=5 trainer.max_steps=400 checkpoint_every=300"
    arguments = [*f"train {QUIET} {line} hydra.run.dir=run".split(), with_callback("Waits")]
    with running(*COMMAND, *arguments, until="run/metrics.csv"):
        step = steer("scale=0.5 over=10")
    Path("slow").unlink()
    logged = rows("run")
    assert f"will be made again:\n  scale=0.5 over=10 at step {step}" in command("resume run").stdout
    train(f"{line} {with_callback('Scales', f',step:{step}')}", "whole")
    assert_same_run("run", "whole")
    assert len(column("run/metrics.replaced.1.csv", "lr")) == len(logged)


SIGNALLED = "warmup=3 trainer.max_steps=12 trainer.accumulate_grad_batches=2 trainer.val_check_interval=8 "
SIGNALLED += with_callback("Signals")


def test_sigterm_within_an_accumulation_on_two_ranks():
    stopped = train(f"{SIGNALLED} trainer.devices=2", check=False, env=os.environ | {"SIGNAL": "SIGTERM"})
    assert (stopped.returncode, torch.load("run/last.ckpt")["global_step"]) == (128 + signal.SIGTERM, 8)
    advice = re.search("To go on, run: lightning-sched (.*)", stopped.stderr)[1]
    fork(*COMMAND, *advice.split())
    train(f"{SIGNALLED} trainer.devices=2", "whole")
    assert_same_run("run", "whole")


def test_a_requeued_job_goes_on_in_its_folder_and_from_its_own_checkpoint():
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    Path("scontrol").chmod(0o755)
    slurm = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job", "SLURM_NODELIST": "127.0.0.1"}
    slurm |= dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], "0")
    slurm |= os.environ | {"PATH": f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"}
    train(f"{SIGNALLED} callback.total_steps=12 trainer.max_steps=2", "trunk", warns="set to make 2")
    line = f"train {QUIET} {SIGNALLED} ckpt_path=trunk/last.ckpt"

    assert command(line, check=False, env=slurm | {"SIGNAL": "SIGUSR1"}).returncode == 128 + signal.SIGUSR1
    assert Path("requeued").read_text() == "requeue 77\n"
    (folder,) = (path.parent for path in Path("outputs").glob("*/*/last.ckpt"))
    assert (
        f"goes on from {folder.absolute()}/last.ckpt" in command(line, env=slurm | {"SLURM_RESTART_COUNT": "1"}).stdout
    )
    command(f"{line} hydra.run.dir=whole")
    assert_same_run(folder, "whole")


def test_overrides_become_part_of_the_config_unless_they_are_refused():
    train("schedule=constant lr=0.01 cooldown=2 trainer.max_steps=4 checkpoint_every=1")
    before = {path: path.read_bytes() for path in Path("run").glob("[!.]*.*") if path.name != "train.log"}
    refusal = command("resume run model.width=16 trainer.max_steps=6", check=False).stderr.splitlines()
    assert refusal[-1].startswith("error: model: the checkpoint is of another model")
    assert "Traceback" not in str(refusal)
    assert command("resume run data.context=64 trainer.max_steps=6", check=False).returncode == 1
    assert "A larger trainer.max_steps= gives more" in command("resume run").stdout
    assert {path: path.read_bytes() for path in before} == before

    overrides = "trainer.max_steps=8 schedule.lr=0.02 cooldown.shape=sqrt optimizer.grad_clipping.norm=1"
    preview = command(f"show run {overrides} output=preview.csv", warns="enters a phase again").stdout
    assert "schedule.lr: 0.01 -> 0.02" in preview
    command(f"resume run {overrides}", warns="enters a phase again")
    assert logged_rates() == close([0.01, 0.01, 0.01, 0.005, 0.02, 0.02, 0.02, 0.02 * (1 - 0.5**0.5)])
    assert column("preview.csv", "lr") == close(column("run/metrics.csv", "lr"))
    assert [row["step"] for row in rows("run") if row["lr"] and row["train_loss"]] == list("01234567")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["trainer"]["max_steps"], config["cooldown"]) == (8, {"num_iters": 2, "shape": "sqrt"})
    assert Path("run/config.1.yaml").read_bytes() == before[Path("run/config.yaml")]


@pytest.mark.parametrize("every", [1, 100])
def test_a_ramp_that_is_refused_once_its_pace_is_known_stays_so_until_it_is_corrected(every):
    train(f"schedule=constant lr=0.01 trainer.max_steps=4 data.batch_size=2 checkpoint_every={every}")
    for overrides in ("lr=0.02 trainer.max_steps=24 callback.resume_ramp=200samples", ""):
        assert "past the end of the run" in command(f"resume run {overrides}", check=False).stderr
    command("resume run callback.resume_ramp=20samples")
    made = 8 if every == 1 else 0  # and saved, on the ramp of 100 updates
    first = 0.01 + 0.0001 * made
    ramps = [0.01 + 0.0001 * t for t in range(made)] + [first + (0.02 - first) * t / 10 for t in range(10)]
    assert logged_rates() == close([0.01] * 4 + ramps + [0.02] * (10 - made))


def test_a_rollback_and_a_new_run_lose_nothing():
    train("schedule=constant lr=0.01 trainer.max_steps=2")
    shutil.copy("run/last.ckpt", "early.ckpt")
    command("resume run trainer.max_steps=4")
    command("resume run ckpt_path=early.ckpt lr=0.02 trainer.max_steps=5")
    assert logged_rates() == [0.01, 0.01, 0.02, 0.02, 0.02]
    command("resume run ckpt_path=run/../run/last.1.ckpt lr=0.03 trainer.max_steps=6")
    assert logged_rates() == [0.01] * 4 + [0.03] * 2, "the branch that was left comes back with its rows"
    train("trainer.max_steps=1")
    steps = {path.name: torch.load(path)["global_step"] for path in Path("run").glob("*.ckpt")}
    assert sorted(steps.values()) == [1, 2, 4, 5, 6]
    assert [len(column(path, "lr")) for path in sorted(Path("run").glob("metrics.?.csv"))] == [4, 5, 6]


def test_sigterm_under_ddp_spawn():
    line = f"{SIGNALLED} trainer.devices=2 trainer.strategy=ddp_spawn"
    stopped = train(line, check=False, env=os.environ | {"SIGNAL": "SIGTERM"})
    assert "Traceback" not in stopped.stderr, stopped.stderr
    assert (stopped.returncode, "To go on" in stopped.stderr) == (143, True)


def test_sigterm_in_the_last_update_stops_a_sweep():
    line = f"--multirun lr=0.01,0.02 trainer.max_steps=15 {with_callback('Signals')}"
    assert train(line, check=False, env=os.environ | {"SIGNAL": "SIGTERM"}).returncode == 143
    assert (len(logged_rates("run/0")), Path("run/1/metrics.csv").exists()) == (15, False)


def test_an_extension_is_previewed_and_goes_on_in_the_rows_of_the_users_own_logger():
    logger = "{_target_:lightning.pytorch.loggers.CSVLogger,save_dir:run,name:'',version:''}"
    stopper = "{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val_loss,min_delta:100,patience:1}"
    line = f"schedule=constant trainer.val_check_interval=2 +trainer.logger={logger} trainer.callbacks=[{stopper}]"
    train(f"{line} trainer.max_steps=10")
    assert "the end of the run: step 10 -> step 20" in command("show run trainer.max_steps=20").stdout
    command("resume run trainer.max_steps=6 trainer.callbacks=[]")
    assert [row["step"] for row in rows("run") if row["lr"]] == list("012345")


def test_a_time_limit_that_is_used_up_names_its_key():
    stopped = train("trainer.max_time=00:00:00:01 trainer.max_steps=1000000", warns="max_time is used up")
    assert "max_time is used up; resume it with a larger one" in stopped.stderr
    assert "A larger trainer.max_time= gives more" in command("resume run").stdout


def test_a_released_folder_shows_and_resumes_also_after_a_kill_amid_a_sharded_save():
    shutil.copytree(DATA / "format_1" / "command", "run")
    Path("text.bin").write_bytes(bytes(range(256)) * 2)
    Path("run/last.ckpt").rename("run/last.previous.ckpt")
    assert "is the rest of a plan" in command("show run").stdout
    earlier = logged_rates()
    command("resume run trainer.max_steps=10")
    recorded = json.loads((DATA / "format_1" / "outcomes.json").read_text())["command"]["rates"]
    assert [float(row["lr"]) for row in rows("run")] == close(earlier + recorded)
    assert {path.name for path in Path("run").glob("*.ckpt")} == {"last.ckpt", "before_cooldown.ckpt"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("resume nowhere", "has no config.yaml"),
        ("resume", "takes one run folder"),
        ("steer . scale=0.5", "no run watches"),
        ("steer . scale=-1", "scale: must be above 0"),
        ("steer . scale=2 cooldown=5", "either scale= or cooldown="),
        ("steer . scal=2", "did you mean scale"),
        ("show nowhere", "there is no folder"),
        ("train hydra.run.dir=helpers.py/run", "helpers.py/run: Not a directory"),
    ],
)
def test_a_mistake_is_one_line(line, message):
    result = command(line, check=False)
    assert (result.returncode, result.stderr.count("\n"), message in result.stderr) == (1, 1, True), result.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no device that is always full")
def test_a_full_disk_is_one_line():
    Path("run").mkdir()
    Path("run/hparams.yaml").symlink_to("/dev/full")
    result = train("trainer.max_steps=1", check=False)
    assert result.stderr.endswith("No space left on device\n")
    assert "Traceback" not in result.stderr


@pytest.mark.skipif(not IS_HYDRA_1_3, reason="Hydra 1.4 cannot save such arguments")
def test_an_ascii_locale():
    ascii_only = (("LC_ALL", "C"), ("PYTHONUTF8", "0"), ("PYTHONCOERCECLOCALE", "0"))
    Path("téxt.bin").write_bytes(bytes(range(256)))
    first = f"train {QUIET} hydra.run.dir='rün' trainer.max_steps=2 data.path='téxt.bin'"
    for line in (first, "resume rün trainer.max_steps=3", "show rün"):
        assert "Traceback" not in command(line, locale=ascii_only).stderr
    assert len(logged_rates("rün")) == 3


def test_a_closed_pipe_is_no_error():
    with subprocess.Popen([*COMMAND, "show"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
