"""What a resume starts from, after kills at awkward moments and on awkward file systems."""

import errno
import fcntl
import itertools
import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch

from lightning_sched.cli.commands.rank import rank_command
from lightning_sched.cli.runs.folder import RunFolder
from lightning_sched.plan.requests import RequestFolder

from support.commands import COMMAND, TINY, command, train
from support.harness import close, logged_rates

HELPERS = """
import os, signal
import lightning as L
from lightning_sched.cli.text import TextData

class CoolsDown(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            trainer.callbacks[0].cool_down(2)

class CtrlC(L.Callback):
    def on_after_backward(self, trainer, module):
        for _ in range(int(os.environ.get("PRESSES", 0)) * (trainer.global_step == 2)):
            signal.raise_signal(signal.SIGINT)

class Noted(TextData):
    def __init__(self, note):
        super().__init__(None, 2, 8, 0)
        print("the note is", note)
"""


@pytest.fixture(autouse=True)
def helpers():
    Path("helpers.py").write_text(HELPERS)


def step_of(path):
    return torch.load(path)["global_step"]


def error_of(line):
    result = command(line, check=False)
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("line", "after"),
    [
        ("resume run ckpt_path=early.ckpt lr=0.02", [0.01] * 2 + [0.02] * 2),
        (f"train {TINY} hydra.run.dir=run schedule=constant lr=0.02 trainer.max_steps=4", [0.02] * 4),
        ("resume run callback.cooldown_from_checkpoint=2 trainer.max_steps=6", [0.01] * 5 + [0.005]),
    ],
    ids=["rollback", "new run", "cooldown"],
)
def test_a_kill_at_any_rename_leaves_the_old_run_or_the_new_one(line, after, monkeypatch):
    train("schedule=constant lr=0.01 trainer.max_steps=2")
    shutil.copy("run/last.ckpt", "early.ckpt")
    command("resume run trainer.max_steps=4")
    shutil.copytree("run", "before")
    outcomes, rename = [], Path.replace
    for fatal in itertools.count():
        shutil.rmtree("run")
        shutil.copytree("before", "run")

        def replace(source, target, renames=itertools.count(), fatal=fatal):  # noqa: B008
            if next(renames) >= fatal:
                raise Killed
            return rename(source, target)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(Path, "replace", replace)
                command(line)
            break
        except Killed:
            command("resume run")
        outcomes.append(logged_rates())
        assert outcomes[-1] in ([0.01] * 4, close(after))
        old = torch.load("before/last.ckpt")["state_dict"]["head.bias"]
        assert any(torch.load(each)["state_dict"]["head.bias"].equal(old) for each in Path("run").glob("*.ckpt"))
    assert (outcomes[0], outcomes[-1]) == ([0.01] * 4, close(after))


def test_the_checkpoint_before_a_cooldown_is_from_its_start_and_goes_on_without_it():
    train("schedule=constant lr=0.01 trainer.max_steps=6 trainer.callbacks=[{_target_:helpers.CoolsDown}]")
    assert (step_of("run/before_cooldown.ckpt"), step_of("run/last.ckpt")) == (3, 5)
    command("resume run ckpt_path=run/before_cooldown.ckpt trainer.callbacks=[]")
    assert logged_rates() == [0.01] * 6


def test_a_branch_whose_trunk_has_gone_on_before_its_first_checkpoint_is_refused():
    train("schedule=constant trainer.max_steps=2", "trunk")
    train("schedule=constant trainer.max_steps=9 ckpt_path=trunk/last.ckpt callback.cooldown_from_checkpoint=2")
    for _ in range(2):
        Path("run/last.ckpt").unlink()
        if step_of("trunk/last.ckpt") == 2:
            command("resume run")
            command("resume trunk trainer.max_steps=4")
    assert "last.ckpt has changed since it began" in error_of("resume run")


def test_a_resume_has_one_folder():
    train("trainer.max_steps=2")
    assert "a resume stays in its run's folder" in error_of("resume run trainer.max_steps=4 hydra.run.dir=branch")
    assert step_of("run/last.ckpt") == 2


@pytest.mark.parametrize("is_copied", [False, True])
def test_settings_that_differ_from_the_checkpoints_run_are_announced(is_copied):
    Path("secret.bin").write_bytes(bytes(range(256)))
    train("schedule=constant trainer.max_steps=2 data.batch_size=4 data.path=secret.bin", "trunk")
    checkpoint = torch.load("trunk/last.ckpt")
    assert "secret" not in str(checkpoint["lightning_sched.settings"])
    if not is_copied:  # as in format 2
        del checkpoint["lightning_sched.settings"]
    torch.save(checkpoint, path := "copy.ckpt" if is_copied else "trunk/last.ckpt")
    told = train(f"schedule=constant trainer.max_steps=3 ckpt_path={path}").stdout
    assert "run:\n  data.path: -> None\n  data.batch_size: 4 -> 2\n  trainer.max_steps: 2 -> 3\n" in told


@pytest.mark.parametrize(("presses", "saved"), [("1", 3), ("2", None)])
def test_ctrl_c_saves_and_a_second_one_leaves_at_once(presses, saved):
    line = "trainer.max_steps=6 trainer.callbacks=[{_target_:helpers.CtrlC}]"
    stopped = train(line, check=False, env=os.environ | {"PRESSES": presses})
    assert "Traceback" not in stopped.stderr
    assert (step_of("run/last.ckpt") if Path("run/last.ckpt").exists() else None) == saved
    assert stopped.returncode == 130 if saved else stopped.returncode != 0


def test_a_train_that_is_refused_for_a_live_run_touches_nothing(monkeypatch):
    train("trainer.max_steps=1")
    monkeypatch.setattr("lightning_sched.plan.requests._LOCK_PATIENCE", 0)
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.is_file()}
    assert Path("run/.hydra/overrides.yaml") in before
    with RequestFolder("run").locked():
        assert "is still alive" in train("trainer.max_steps=2", check=False).stderr
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_keeps_no_resume_out(number, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    killed = RequestFolder("run").lock()
    train("schedule=constant trainer.max_steps=1")
    command("resume run trainer.max_steps=2")
    assert (step_of("run/last.ckpt"), killed.is_locked) == (2, False)


def test_steer_finds_a_relative_control_folder_from_any_working_folder():
    train("trainer.max_steps=1 hydra.job.chdir=true callback.control=watched", env=os.environ)
    assert RunFolder("run").requests().folder == Path("run/watched").resolve()
    assert RunFolder("run").requests().exists()


def test_a_checkpoint_that_cannot_be_written_is_an_error(monkeypatch):
    monkeypatch.setattr("lightning.pytorch.Trainer.save_checkpoint", lambda *_, **__: None)
    assert "last.partial: the checkpoint could not be written" in train("trainer.max_steps=1", check=False).stderr


def test_a_checkpoint_that_cannot_replace_an_open_one_is_resumed(monkeypatch):
    def replace(source, target, rename=Path.replace):
        if Path(target).name == "last.ckpt":
            raise PermissionError
        return rename(source, target)

    train("schedule=constant trainer.max_steps=1")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        command("resume run trainer.max_steps=3")
    assert "goes on from" in (told := command("resume run trainer.max_steps=4").stdout)
    assert "last.next.ckpt" in told
    assert {path.name: step_of(path) for path in Path("run").glob("*.ckpt")} == {"step_1.ckpt": 1, "last.ckpt": 4}


def test_an_escaped_interpolation_stays_text(monkeypatch):
    monkeypatch.setenv("SECRET", "leaked")
    line = "data._target_=helpers.Noted data.note='\\${oc.env:SECRET}' trainer.max_steps=1 schedule=constant"
    line = f"train model.width=8 model.heads=1 hydra.run.dir=run trainer.limit_val_batches=1 {line}"
    for each in (line, "resume run trainer.max_steps=2"):
        assert "the note is ${oc.env:SECRET}" in command(each).stdout


def test_a_saved_config_and_an_override_have_the_limits_of_any_config():
    Path("run").mkdir()
    Path("run/config.yaml").write_text("a: [" + "1, " * 7_000_000 + "]")
    assert "limit" in error_of("resume run")
    for override in ("groups=" + "[" * 500 + "]" * 500, "+" + "a." * 500 + "a=1"):
        assert len(error := error_of(f"show {override}")) < 200
        assert "nested" in error


@pytest.mark.parametrize(("line", "rate"), [("", 0.02), ("lr=0.5", 0.5), ("schedule.lr=0.5", 0.5)])
def test_the_rate_beside_a_burn_files_optimizer_is_used(line, rate):
    Path("config.json").write_text(json.dumps({"optimizer": {"type": "adam"}, "learning_rate": 0.02, "seed": 1}))
    train(f"optimizer_file=config.json schedule=constant trainer.max_steps=1 {line}")
    command("resume run trainer.max_steps=2")
    assert logged_rates() == [rate] * 2


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux's list of children")
def test_a_rank_that_is_starting_ends_with_the_first():
    line = f"train {TINY} hydra.run.dir=run trainer.devices=2 trainer.accelerator=cpu"
    with subprocess.Popen([*COMMAND, *line.split()], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as first:
        while not Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text():
            time.sleep(0.02)
        first.send_signal(signal.SIGTERM)
        first.communicate(timeout=120)  # it reaps the first rank only when the other has closed the pipe too
    assert not Path("run/metrics.csv").exists()


@pytest.mark.parametrize(("backend", "fails", "destroyed"), [("nccl", False, 1), ("nccl", True, 0), ("gloo", True, 1)])
def test_a_process_group_is_not_destroyed_where_that_could_hide_an_error(backend, fails, destroyed):
    job = Mock(given=[], resolved=dict)
    with patch("lightning_sched.cli.commands.rank.dist") as dist, suppress(KeyError):
        dist.is_initialized.side_effect, dist.get_backend.return_value = [False, True], backend
        with rank_command(job, RunFolder("run")):
            if fails:
                raise KeyError
    assert dist.destroy_process_group.call_count == destroyed


def test_a_new_file_is_on_the_disk_before_it_replaces_another(monkeypatch):
    synced, placed, replace = set(), {}, Path.replace

    def place(source, target):
        placed[Path(target).name] = Path(source).stat().st_ino in synced
        replace(source, target)

    monkeypatch.setattr(os, "fsync", lambda file: synced.add(os.fstat(file.fileno()).st_ino))
    monkeypatch.setattr(Path, "replace", place)
    train("trainer.max_steps=2 checkpoint_every=1")
    assert (placed["last.ckpt"], placed["config.yaml"]) == (True, True)


def test_a_planned_cooldown_keeps_its_start_from_which_the_run_can_be_extended():
    train("schedule=constant lr=0.01 cooldown=20% trainer.max_steps=10 checkpoint_every=3")
    assert step_of("run/before_cooldown.ckpt") == 8
    command("resume run ckpt_path=run/before_cooldown.ckpt trainer.max_steps=20")
    assert logged_rates() == close([0.01] * 17 + [0.0075, 0.005, 0.0025])
    train("schedule=constant trainer.max_steps=1")
    assert not Path("run/before_cooldown.ckpt").exists()
    assert sorted(map(step_of, Path("run").glob("before_cooldown.*.ckpt"))) == [8, 16]


@pytest.mark.parametrize("checkpoint", ["trunk/last.ckpt", "run/step_4.ckpt"])
def test_a_branch_stays_a_cooldown_from_a_checkpoint_that_is_named(checkpoint):
    train("schedule=constant lr=0.01 trainer.max_steps=2 checkpoint_every=2", "trunk")
    command("branch trunk cooldown=4 hydra.run.dir=run")
    for path in Path("run").glob("*.ckpt") if checkpoint.startswith("trunk") else ():
        path.unlink()
    assert "Done" in command(f"resume run ckpt_path={checkpoint}").stdout
    assert logged_rates() == close([0.01, 0.0075, 0.005, 0.0025])


@pytest.mark.parametrize(
    ("first", "line"),
    [
        ("callback.cooldown_from_checkpoint=2 trainer.max_steps=9", "resume run lr=0.5"),
        ("callback.cooldown_from_checkpoint=2 trainer.max_steps=9", "branch run cooldown.shape=sqrt cooldown=1 lr=1"),
        ("trainer.callbacks=[{_target_:helpers.CoolsDown}] trainer.max_steps=9", "resume run cooldown=3"),
        ("callback.on_resume=checkpoint trainer.max_steps=3", "branch run schedule.lr=0.5"),
        ("trainer.max_steps=3", "branch run cooldown=2 cooldown.final_lr=0.001"),
    ],
)
def test_a_key_of_the_schedule_that_the_checkpoint_overrules_is_refused(first, line):
    train("schedule=constant trainer.max_steps=2")
    command(f"resume run {first}")
    assert "has no effect, since the" in error_of(line)


def test_a_resume_removes_a_warmup_with_its_fields():
    train("schedule=constant lr=0.01 warmup=2 warmup.initial_lr=0 trainer.max_steps=4")
    command("resume run warmup=0 trainer.max_steps=5")
    assert logged_rates() == close([0, 0.005, 0.01, 0.01, 0.01])


def test_a_cooldown_that_a_resume_plans_from_its_first_update_keeps_its_start():
    train("schedule=constant trainer.max_steps=2 checkpoint_every=1")
    command("resume run trainer.max_steps=6 cooldown=4")
    assert step_of("run/before_cooldown.ckpt") == 2


def test_a_requeued_resume_goes_on_with_a_cooldown_that_has_begun_since(monkeypatch):
    train("schedule=constant trainer.max_steps=2")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    line = "resume run lr=0.01 trainer.max_steps=9 checkpoint_every=1 trainer.callbacks=[{_target_:helpers.CoolsDown}]"
    command(line)
    Path("run/step_4.ckpt").replace("run/last.ckpt")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    command(line)
    assert logged_rates() == close([1e-3, 1e-3, 0.01, 0.01, 0.005])


def test_without_its_last_checkpoint_a_run_does_not_start_over():
    train("schedule=constant checkpoint_every=2 trainer.max_steps=6")
    Path("run/last.ckpt").write_text("damaged")
    assert "name another with ckpt_path=" in command("resume run trainer.max_steps=8", check=False).stderr
    Path("run/last.ckpt").unlink()
    for line in ("resume run", "branch run cooldown=2"):
        assert f"as in ckpt_path={Path('run/step_4.ckpt').resolve()}" in command(line, check=False).stderr
    command("resume run trainer.max_steps=8 lr=0.01 ckpt_path=run/step_4.ckpt keep_checkpoints=3")
    assert logged_rates() == [1e-3] * 4 + [0.01] * 4
    Path("run/last.ckpt").unlink()
    assert "step_6.ckpt" in command("resume run", check=False).stderr, "nor from where it was rolled back to"
    Path("run/step_4.ckpt").unlink()
    assert "step_6.ckpt" in command("resume run", check=False).stderr


def test_another_shape_does_not_fall_back_on_the_default_peak():
    train("schedule=constant schedule.lr=0.02 trainer.max_steps=2")
    line = "resume run schedule=cosine trainer.max_steps=4"
    assert "the run's peak of 0.02 by the default of 0.001; set lr=" in command(line, check=False).stderr
    command(f"{line} lr=0.02")
    assert logged_rates()[2] == close(0.01)


def test_a_branch_with_another_seed_gets_other_batches():
    train("schedule=constant trainer.max_steps=2")
    for seed in (0, 1):
        command(f"branch run cooldown=2 seed={seed} hydra.run.dir=seed{seed}")
    command("branch run cooldown=2 hydra.run.dir=same")
    assert logged_rates("same", "train_loss") == logged_rates("seed0", "train_loss")
    assert logged_rates("same", "train_loss") != logged_rates("seed1", "train_loss")


@pytest.mark.parametrize("line", ["\nlr: ", "\n  lr: "], ids=["lr", "schedule.lr"])
def test_either_copy_of_the_peak_may_be_edited_in_the_saved_config(line):
    train("schedule=constant lr=0.01 trainer.max_steps=1")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace(f"{line}0.01", f"{line}0.002"))
    command("resume run trainer.max_steps=2")
    command("resume run trainer.max_steps=3")
    assert logged_rates() == [0.01, 0.002, 0.002]
