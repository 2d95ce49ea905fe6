import signal
import time
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_sched import Linear, OptimizerConfig, RmsPropConfig
from lightning_sched.cli.job import Job

from support.commands import COMMAND, TINY, command, fork, start, train
from support.harness import BURN, ROOT, close, column, cosine, first_rates, logged_rates


def options(group):
    return sorted(path.stem for path in (ROOT / "conf" / group).glob("*.yaml"))


def resolved(folder="run"):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def groups_in(folder="run"):
    return torch.load(Path(folder, "last.ckpt"))["optimizer_states"][0]["param_groups"]


def test_the_main_job_learns_and_says_where_its_files_are():
    line = "train schedule=cosine lr=2e-3 warmup=5% optimizer=rmsprop optimizer.centered=true logger=tensorboard"
    output = command(line, "trainer.max_steps=60").stdout
    (folder,) = Path("outputs").resolve().glob("*/*")
    assert logged_rates(folder) == close([2e-3 / 3, 4e-3 / 3, 2e-3, *cosine(2e-3, 57)])
    assert column(folder / "metrics.csv", "val_loss")[59] < 0.6 * column(folder / "metrics.csv", "train_loss")[0]
    assert OptimizerConfig.parse(resolved(folder)["optimizer"]) == RmsPropConfig(centered=True)
    assert groups_in(folder)[0]["centered"]
    assert "Epoch 0" in output
    assert all(str(folder / name) in output for name in ("metrics.csv", "last.ckpt", "config.yaml"))
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("lr")
    assert [event.value for event in events] == pytest.approx(logged_rates(folder))


def test_every_schedule_runs_as_it_is():
    result = train(f"--multirun schedule={','.join(options('schedule'))} trainer.max_steps=20")
    assert "warning:" not in result.stderr
    for job in range(len(options("schedule"))):
        schedule = Job(resolved(f"run/{job}")).schedule
        assert logged_rates(f"run/{job}") == close(first_rates(schedule, 20, total_steps=20))


def test_every_optimizer_runs_as_it_is():
    train(f"--multirun optimizer={','.join(options('optimizer'))} trainer.max_steps=3")
    for job, option in enumerate(options("optimizer")):
        assert groups_in(f"run/{job}")[-1]["rule"] == option
    others, hidden = groups_in(f"run/{options('optimizer').index('muon')}")
    assert hidden["parameter_names"] == [f"backbone.0.{name}.weight" for name in ("qkv", "mix", "up", "down")]
    assert others["rule"] == "adamw"


def test_epochs_of_a_file_of_ones_own_with_a_plateau():
    Path("text.bin").write_bytes(bytes(range(256)) * 2)
    plateau = "callback.plateau.monitor=val_loss callback.plateau.mode=max callback.plateau.patience=0"
    train(f"data.path=text.bin trainer.max_epochs=25 schedule=constant lr=0.01 warmup=1ep groups=no_decay {plateau}")
    assert len(logged_rates()) == 25 * 27, "the default limit of 600 does not apply"
    assert logged_rates()[26] == 0.01 > logged_rates()[-1]
    assert [group["weight_decay"] for group in groups_in()] == [1e-4, 0]


def test_burns_files():
    files = f"schedule_file={BURN}/saved/warmup_cosine.json,{BURN}/saved/groups.json"
    train(
        f"--multirun {files} optimizer=rmsprop optimizer_file={BURN}/saved/rmsprop.json trainer.max_steps=2",
        warns="never reached|whole run is warmup",
    )
    assert logged_rates("run/0") == close([1e-5, 1e-5 + (0.01 - 1e-5) / 100])
    assert logged_rates("run/1", "lr/group0") == [1e-5, 1e-5]
    assert (groups_in("run/0")[0]["clip_norm"], groups_in("run/0")[0]["weight_decay"]) == (2.5, 0.1)


@pytest.mark.parametrize(
    "line",
    [
        "schedule=wsd lr=0.01 warmup=0 cooldown.shape=sqrt",
        f"schedule_file=mine.json optimizer=rmsprop optimizer_file={BURN}/saved/rmsprop.json",
        "schedule=warmup schedule.scheduler={type:linear,initial_lr:0.1,final_lr:0} optimizer=muon groups=no_decay",
    ],
)
def test_a_runs_config_alone_reproduces_it(line):
    Linear(0.01, 0).save("mine.json")
    train(f"{line} trainer.max_steps=8")
    Path("mine.json").unlink()
    Path("again").mkdir()
    Path("again/config.yaml").write_bytes(Path("run/config.yaml").read_bytes())
    command("resume again")
    assert Path("again/metrics.csv").read_text() == Path("run/metrics.csv").read_text()


def test_a_callback_that_lacks_an_option_is_told_what_to_change():
    Path("old.py").write_text(
        "import lightning_sched as ls\nclass Mine(ls.ScheduleCallback):\n  def __init__(self, schedule): ..."
    )
    assert "take **options" in train("callback._target_=old.Mine", check=False).stderr


def test_any_other_optimizer_with_groups():
    Path("rules.yaml").write_text("- {name: top, match: head.*, lr_scale: 1e1}")
    foreign = "optimizer._target_=torch.optim.NAdam optimizer.eps=1e-3 callback.hyperparameters.momentum_decay=0.5"
    train(f"{foreign} groups=rules.yaml schedule=constant trainer.max_steps=2")
    assert [(each["lr"], each["eps"], each["momentum_decay"]) for each in groups_in()] == [
        (1e-3, 1e-3, 0.5),
        (1e-2, 1e-3, 0.5),
    ]


MINE = """
import lightning as L
import torch

class Net(L.LightningModule):
    def __init__(self, size=1):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(size))
    def training_step(self, batch):
        return self.w.sum()

class Complete(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), momentum=0.25)
    def train_dataloader(self):
        return [0, 1]

class Data(L.LightningDataModule):
    def __init__(self, count):
        super().__init__()
        self.count = count
    def train_dataloader(self):
        return list(range(self.count))
"""


def test_a_module_and_data_from_the_current_folder():
    Path("mine.py").write_text(MINE)
    line = "train hydra.run.dir=run trainer.max_epochs=1 lr=0.1"
    command(f"{line} model._target_=mine.Net model.size=2 data._target_=mine.Data data.count=4 optimizer=sgd")
    assert torch.load("run/last.ckpt")["state_dict"]["w"].tolist() == pytest.approx([-sum(cosine(0.1, 4))] * 2)

    command(f"{line} model._target_=mine.Complete")
    assert (groups_in()[0]["momentum"], logged_rates()) == (0.25, close([0.1, 0.05]))
    assert len(column("run/metrics.1.csv", "lr")) == 4, "the first run's metrics are kept"

    result = command(f"{line} model._target_=mine.Complete optimizer=adamw", check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("error: optimizer: has no effect, since Complete has its own configure_optimizers")


def test_two_devices_in_a_sweep():
    result = train("--multirun trainer.devices=2 lr=0.01,0.02 trainer.max_steps=4")
    assert [logged_rates(f"run/{job}") for job in (0, 1)] == [close(cosine(0.01, 4)), close(cosine(0.02, 4))]
    assert result.stdout.count("Done") == 2
    assert torch.load("run/1/last.ckpt")["TextData"] == {"served": 4 * 2 * 2}


def test_a_killed_run_resumes_to_the_same_rates_and_weights():
    line = "warmup=10% optimizer=rmsprop trainer.max_steps=500 trainer.limit_train_batches=70 checkpoint_every=90"
    arguments = [*COMMAND, *f"train {TINY} {line} trainer.accelerator=cpu hydra.run.dir=killed".split()]
    process = start(*arguments)
    while process.poll() is None and not Path("killed/last.ckpt").exists():
        time.sleep(0.01)
    process.kill()
    assert process.returncode == -signal.SIGKILL
    step = torch.load("killed/last.ckpt")["global_step"]
    assert step < 500

    train(f"--multirun {line} ckpt_path=null,killed/last.ckpt")
    assert column("run/1/metrics.csv", "lr") == dict(list(column("run/0/metrics.csv", "lr").items())[step:])
    whole, resumed = (torch.load(f"run/{job}/last.ckpt")["state_dict"] for job in (0, 1))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def with_a_file(text):
    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/mine.yaml").write_text(f"# @package _global_\n{text}")
    return "lr=0.1 trainer.max_steps=6 +experiment=mine {} --config-dir own"


@pytest.mark.parametrize(
    ("text", "typed", "shares"),
    [
        ("warmup: 2\ncooldown: 2", "schedule=wsd", [0.5, 1, 1, 1, 1, 0.5]),
        ("warmup: 0\ncooldown: 0", "schedule=wsd", [1] * 6),
        ("cooldown: {num_iters: 1, final_lr: 0.05}", "schedule=constant cooldown=2", [1, 1, 1, 1, 1, 0.75]),
        ("cooldown: 2", "schedule=wsd warmup=0 cooldown.final_lr=0.05", [1, 1, 1, 1, 1, 0.75]),
        ("cooldown: {num_iters: 2, final_lr: 0.05}", "schedule=constant cooldown.final_lr=0", [1, 1, 1, 1, 1, 0.5]),
        ("cooldown: {num_iters: 2, final_lr: 0.05}", "schedule=constant cooldown=0", [1] * 6),
        ("cooldown: {num_iters: 1, final_lr: '${lr}'}", "schedule=constant cooldown=2", [1] * 6),
    ],
)
def test_a_files_warmup_and_cooldown_hold_unless_that_very_field_is_typed(text, typed, shares):
    train(with_a_file(text).format(typed))
    assert logged_rates() == close([0.1 * share for share in shares])


WITH_A_RATE = f"""{MINE}
class Rated(Complete):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)
"""


def test_the_default_rate_does_not_replace_the_models():
    Path("mine.py").write_text(WITH_A_RATE)
    line = "train hydra.run.dir=run trainer.max_steps=1 schedule=constant model._target_=mine.Rated model.lr=0.05"
    assert "model.lr: the schedule overwrites it; set lr=" in command(line, check=False).stderr
    for fix, rate in [("lr=1 callback.relative=true", 0.05), ("lr=1e-3", 1e-3), ("schedule.lr=0.02", 0.02)]:
        command(f"{line} {fix}")
        command("resume run trainer.max_steps=2")
        assert logged_rates() == [rate] * 2
    assert "model.lr: the schedule overwrites it" in command("resume run model.lr=0.5", check=False).stderr


@pytest.mark.parametrize("devices", [1, 2])
def test_nor_one_that_is_written_into_its_code(devices):
    Path("mine.py").write_text(WITH_A_RATE.replace("(self, lr)", "(self, lr=0.05)"))
    line = "train hydra.run.dir=run trainer.max_steps=1 schedule=constant model._target_=mine.Rated"
    refused = command(f"{line} trainer.devices={devices}", check=False)
    assert (refused.returncode, "Traceback" in refused.stderr) == (1, False)
    assert "would replace the optimizer's rate of 0.05; set lr=" in refused.stderr
    for fix, rate in [("lr=1 callback.relative=true", 0.05), ("lr=1e-3", 1e-3), ("model.lr=1e-3", 1e-3)]:
        command(f"{line} {fix}")
        command("resume run trainer.max_steps=2")
        assert logged_rates() == [rate] * 2
    command(f"{line} lr=0.02")
    for keeps_the_saved_rate in ("callback.on_resume=checkpoint", "callback.cooldown_from_checkpoint=1"):
        command(f"{line} ckpt_path=run/last.ckpt hydra.run.dir=on trainer.max_steps=2 {keeps_the_saved_rate}")
        assert logged_rates("on") == [0.02]


def test_nor_that_in_an_optimizers_file():
    Path("own/optimizer").mkdir(parents=True)
    Path("own/optimizer/mine.yaml").write_text("_target_: torch.optim.SGD\nlr: 0.05")
    assert "the optimizer's rate of 0.05" in train("optimizer=mine --config-dir own", check=False).stderr
    Path("deep.yaml").write_text("model: {lr: 0.05, optimizer: {type: adam}}")
    assert "model.lr: only a rate at the top" in train("optimizer_file=deep.yaml", check=False).stderr
    train("optimizer_file=deep.yaml schedule=constant lr=0.01 trainer.max_steps=1")
    assert logged_rates() == [0.01]


@pytest.mark.parametrize("preset", ["sequential", "composed", "piecewise"])
def test_nor_do_the_rates_of_a_preset_without_a_single_peak(preset):
    line = f"schedule={preset} trainer.max_steps=10 optimizer._target_=mine.sgd"
    Path("mine.py").write_text("import torch\ndef sgd(params):\n    return torch.optim.SGD(params, lr=0.05)")
    assert f"the optimizer's rate of 0.05; set the rates of {preset}" in train(line, check=False).stderr
    train(f"{line} schedule.{'lrs.0' if preset == 'piecewise' else 'schedulers.0.initial_lr'}=0.001")
    assert max(logged_rates()) == pytest.approx(1e-3, rel=0.05)
    Path("burn.yaml").write_text("{learning_rate: 0.05, optimizer: {type: adam}}")
    assert "overwrites its rate" in train(f"schedule={preset} optimizer_file=burn.yaml", check=False).stderr


def test_but_rates_from_a_file_are_the_users_own():
    Path("mine.py").write_text(WITH_A_RATE)
    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/up.yaml").write_text("# @package _global_\nschedule: {lrs: [0.001, 0.05], milestones: [0, 1]}")
    line = "schedule=piecewise --config-dir own +experiment=up model._target_=mine.Rated model.lr=0.05"
    command(f"train hydra.run.dir=run trainer.max_steps=2 {line}")
    assert logged_rates() == [0.001, 0.05]


def test_the_warmup_of_sequential_ends_at_its_peak():
    train("schedule=sequential schedule.schedulers.1.initial_lr=1e-4 schedule.milestones=[2] trainer.max_steps=4")
    assert logged_rates() == close([1e-5, 5.5e-5, 1e-4, 5e-5])


def test_a_resume_does_not_multiply_two_rates():
    Path("mine.py").write_text(WITH_A_RATE)
    line = "schedule=constant model._target_=mine.Rated model.lr=0.005 lr=1 callback.relative=true"
    command(f"train hydra.run.dir=run trainer.max_steps=1 {line}")
    assert "to 2.5e-06" in command("resume run trainer.max_steps=2 lr=5e-4", check=False).stderr
    command("resume run trainer.max_steps=2 lr=0.1")
    assert logged_rates() == close([5e-3, 5e-4])


@pytest.mark.parametrize(("preset", "key"), [("cyclic", "scheduler.initial_lr"), ("anneal", "end")])
def test_a_presets_floor_does_not_lie_above_the_peak(preset, key):
    line = f"schedule={preset} lr=5e-6 trainer.max_steps=10"
    assert f"schedule.{key}: is 1e-05, which is not below" in train(line, check=False).stderr
    train(f"{line} schedule.{key}=1e-7")
    assert max(logged_rates()) == close(5e-6)


def test_the_default_peak_does_not_multiply_the_optimizers_rate():
    Path("mine.py").write_text(MINE)
    refused = command("train model._target_=mine.Complete callback.relative=true", check=False)
    assert "by the default peak of 0.001; add lr=1" in refused.stderr


UNFREEZES = f"""{MINE}
def lookahead(params):
    from pytorch_optimizer import Lookahead
    return Lookahead(torch.optim.SGD(params), k=100)

class Decoupled(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        for group in self.param_groups:
            group["initial_lr"] = group["lr"]
    def step(self, closure):
        loss = super().step(closure)
        assert all(group["initial_lr"] == 0.001 for group in self.param_groups)
        return loss

def zero(params):
    from torch.distributed.optim import ZeroRedundancyOptimizer
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    return ZeroRedundancyOptimizer(params, torch.optim.SGD, lr=0.1)

def trac(params):
    from pytorch_optimizer import TRAC
    return TRAC(torch.optim.SGD(params))

class Unfreezes(Net):
    def __init__(self):
        super().__init__()
        self.v = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
    def on_train_batch_start(self, *_):
        if self.global_step == 2:
            self.v.requires_grad_()
    def training_step(self, batch):
        return (self.w + self.v).sum()
    def train_dataloader(self):
        return [0, 1]

class LeavesItOut(L.pytorch.callbacks.BaseFinetuning):
    freeze_before_training = finetune_function = lambda *_: None

class Finetuned(Unfreezes):
    def configure_callbacks(self):
        return LeavesItOut()
"""


def test_a_finetuning_callback_says_what_trains_under_zero_too():
    Path("mine.py").write_text(UNFREEZES)
    line = "schedule=constant lr=0.1 model._target_=mine.Finetuned optimizer._target_=mine.zero trainer.max_steps=4"
    fork(*COMMAND, "train", "hydra.run.dir=run", *line.split())
    weights = torch.load("run/last.ckpt")["state_dict"]
    assert [weights[name].item() for name in "wv"] == pytest.approx([-0.4, 0])


@pytest.mark.parametrize("optimizer", ["torch.optim.LBFGS", "pytorch_optimizer.AdaBound", "mine.trac"])
def test_an_optimizer_that_cannot_take_another_group_refuses_a_parameter_that_is_unfrozen(optimizer):
    Path("mine.py").write_text(UNFREEZES)
    refused = command(f"train lr=0.1 model._target_=mine.Unfreezes optimizer._target_={optimizer}", check=False)
    assert f"{optimizer.split('.')[-1]} cannot take in v".lower() in refused.stderr.lower()


@pytest.mark.parametrize("optimizer", ["torch.optim.SGD", "mine.lookahead", "mine.Decoupled"])
def test_a_parameter_that_is_unfrozen_trains_under_its_rule_with_another_librarys_optimizer(optimizer):
    Path("mine.py").write_text(UNFREEZES)
    line = "schedule=constant lr=0.1 model._target_=mine.Unfreezes groups=[{match:v,lr_scale:0.5}]"
    command(f"train hydra.run.dir=run {line} optimizer._target_={optimizer} trainer.max_steps=4")
    command("resume run trainer.max_steps=6")
    weights = torch.load("run/last.ckpt")["state_dict"]
    assert [weights[name].item() for name in "wv"] == pytest.approx([-0.6, -0.2])
