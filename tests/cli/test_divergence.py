"""Weights that are not finite are never saved or resumed."""

import math
from pathlib import Path

import pytest
import torch

from support.commands import command, train
from support.harness import logged_rates

HELPERS = """
import lightning as L
import torch

class Spoils(L.Callback):
    def __init__(self, value="nan", lr=None):
        self.value, self.lr = float(value), lr
    def on_train_batch_end(self, trainer, module, *_):
        is_last_rank = trainer.global_rank == trainer.world_size - 1
        if trainer.global_step == 5 and is_last_rank and self.lr in (None, trainer.optimizers[0].param_groups[0]["lr"]):
            list(module.parameters())[-1].data.fill_(self.value)

class BadBatch(L.Callback):
    def on_fit_start(self, trainer, module):
        def spoil(layer, inputs, output):
            is_bad = (trainer.global_step, trainer.global_rank) == (2, trainer.world_size - 1)
            return output * torch.nan if is_bad else None

        module.head.register_forward_hook(spoil)

class Masks(L.Callback):
    def setup(self, trainer, module, stage):
        module.mask = torch.nn.Parameter(torch.tensor([0.0, -torch.inf]))
        module.register_buffer("cache", torch.zeros(2))
    def on_train_batch_end(self, trainer, module, *_):
        module.cache.fill_(-torch.inf)
"""


@pytest.fixture(autouse=True)
def helpers():
    Path("helpers.py").write_text(HELPERS)


def spoiled(arguments=""):
    return f"schedule=constant checkpoint_every=2 trainer.callbacks=[{{_target_:helpers.Spoils{arguments}}}]"


def saved_step(folder="run"):
    checkpoint = torch.load(f"{folder}/last.ckpt")
    assert all(weights.isfinite().all() for weights in checkpoint["state_dict"].values())
    return checkpoint["global_step"]


@pytest.mark.parametrize(
    "line",
    [
        f"{spoiled()} trainer.max_steps=20",
        f"{spoiled(',value:inf')} trainer.max_steps=5",
        f"{spoiled()} trainer.max_steps=20 trainer.devices=2",
    ],
)
def test_a_run_that_diverges_stops_with_an_error_and_keeps_its_last_good_checkpoint(line):
    result = train(line, check=False)
    assert (result.returncode, saved_step()) == (3, 4)
    assert result.stderr.count("error: the run has diverged") == 1
    assert "Done" not in result.stdout
    assert "Traceback" not in result.stderr


def test_it_is_an_error_without_checkpoints_too():
    assert train(f"{spoiled()} trainer.max_steps=6 trainer.enable_checkpointing=false", check=False).returncode == 3


def test_a_checkpoint_that_holds_nan_is_not_resumed():
    train("schedule=constant trainer.max_steps=2")
    checkpoint, before = torch.load("run/last.ckpt"), Path("run/config.yaml").read_text()
    next(iter(checkpoint["state_dict"].values())).fill_(math.nan)
    torch.save(checkpoint, "run/last.ckpt")
    result = command("resume run trainer.max_steps=4", check=False)
    assert (result.returncode, len(logged_rates()), Path("run/config.yaml").read_text()) == (3, 2, before)
    assert "Name an earlier checkpoint" in result.stderr


def test_a_sweep_goes_on_after_a_run_that_diverges():
    train(f"--multirun {spoiled(',lr:0.02')} lr=0.02,0.01 trainer.max_steps=8")
    assert [saved_step("run/0"), saved_step("run/1")] == [4, 8]


def test_infinities_that_the_model_holds_on_purpose_are_no_divergence():
    train("trainer.max_steps=3 trainer.callbacks=[{_target_:helpers.Masks}]")
    assert torch.load("run/last.ckpt")["global_step"] == 3


@pytest.mark.parametrize("devices", [1, 2])
def test_a_bad_batch_is_skipped_by_default(devices):
    result = train(f"trainer.max_steps=6 trainer.devices={devices} trainer.callbacks=[{{_target_:helpers.BadBatch}}]")
    assert (saved_step(), logged_rates(name="skipped")) == (6, [0, 0, 1, 1, 1, 1])
    assert [math.isfinite(norm) for norm in logged_rates(name="grad_norm")] == [True, True, False, True, True, True]
    assert result.stderr.count("is skipped") + result.stdout.count("is skipped") == 1


@pytest.mark.parametrize("steps", [12, 60])
def test_a_rate_that_is_far_too_high_is_an_error_and_replaces_no_good_checkpoint(steps):
    line = f"lr=1e12 schedule=constant checkpoint_every=1 trainer.max_steps={steps}"
    result = train(line, check=False, warns="minus sign")
    assert (result.returncode, "the gradient was not finite" in result.stderr) == (3, True)
    assert "not finite" in Path("run/diverged.txt").read_text()
    assert min(torch.load(path)["global_step"] for path in Path("run").glob("*.ckpt")) <= 2


def test_the_default_guard_gives_way_and_one_that_was_asked_for_is_refused():
    train("optimizer=lbfgs optimizer.max_iter=2 trainer.max_steps=2")
    assert "callback.guard: cannot work" in train("optimizer=lbfgs callback.guard.max_norm=1", check=False).stderr
    assert "callback.guard.max_norm: must be above 0" in train("callback.guard.max_norm=0", check=False).stderr
    train("callback.guard=null trainer.max_steps=2", "without")
    assert logged_rates("without", "grad_norm") == []


@pytest.mark.parametrize(("keep", "earlier"), [("", [8]), ("keep_checkpoints=1", []), ("keep_checkpoints=3", [6, 8])])
def test_the_newest_checkpoints_are_kept(keep, earlier):
    train(f"schedule=constant checkpoint_every=2 trainer.max_steps=8 {keep}")
    command("resume run trainer.max_steps=10")
    saved = {path.name: torch.load(path)["global_step"] for path in Path("run").glob("*.ckpt")}
    assert saved == {"last.ckpt": 10, **{f"step_{step}.ckpt": step for step in earlier}}


def test_a_rollback_to_an_earlier_checkpoint_keeps_the_branch_that_it_leaves():
    train("schedule=constant checkpoint_every=2 trainer.max_steps=6")
    command("resume run ckpt_path=run/step_4.ckpt lr=1e-4 trainer.max_steps=10")
    assert {path.stem for path in Path("run").glob("*.ckpt")} == {"last", "step_8", "last.1"}
    assert logged_rates()[4:] == [1e-4] * 6


def test_a_run_that_ends_while_its_gradients_fail_deletes_no_checkpoint():
    jump = "optimizer=sgd schedule=step lr=0.01 schedule.step_size=4 schedule.gamma=1e14"
    result = train(f"{jump} checkpoint_every=4 keep_checkpoints=1 trainer.max_steps=12", check=False, warns="minus")
    assert result.returncode == 3
    assert torch.load("run/step_4.ckpt")["global_step"] == 4


def test_a_loss_that_blows_up_and_stays_finite_spares_a_checkpoint_from_before():
    jump = "schedule=multi_step lr=1e-3 schedule.milestones=[6] schedule.gamma=1e4 checkpoint_every=2"
    train(f"{jump} trainer.max_steps=16")
    assert min(logged_rates(name="train_loss")[8:]) > 2 * logged_rates(name="train_loss")[0]
    assert {path.stem for path in Path("run").glob("*.ckpt")} == {"last", "step_14", "step_4"}
    command("resume run ckpt_path=run/step_4.ckpt schedule.gamma=1")
    assert {path.stem for path in Path("run").glob("*.ckpt")} == {"last", "step_14", "last.1", "step_14.1"}
