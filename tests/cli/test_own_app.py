"""The opt-in for an app like lightning-hydra-template, through Hydra's own entry point and a real Trainer."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hydra.core.hydra_config import HydraConfig

from lightning_sched import Constant
from lightning_sched.cli.overrides import IS_HYDRA_1_3, options_of

from support.harness import DATA, ROOT, close, cosine, logged_rates, messages

WITHOUT_ONE_PEAK = ["composed", "noam", "piecewise", "sequential"]
SWITCHED_OFF = "model.scheduler is unused, since lightning_sched sets the rate."
WITH_PLAIN_PARTIALS = (
    "self.hparams.update({k: partial(v.func, **v.keywords) for k, v in self.hparams.items() if isinstance(v, partial)})"
)


@pytest.fixture(autouse=True)
def app(monkeypatch):
    """A copy of the example. Hydra leaves the root logger alone, and forgets the job afterwards."""
    shutil.copytree(ROOT / "examples" / "hydra_app", "app")
    if not IS_HYDRA_1_3:  # its partials cannot be pickled, so Lightning would drop them from `hparams`
        edit_module("        self.net =", f"        {WITH_PLAIN_PARTIALS}\n        self.net =")
        edit_module("import torch", "import torch\nfrom functools import partial")
    monkeypatch.syspath_prepend(Path("app").absolute())
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    monkeypatch.setattr(sys, "argv", [])
    yield
    sys.modules.pop("module", None)


def train(line, folder="run"):
    quiet = "hydra/job_logging=none hydra/hydra_logging=none +trainer.enable_progress_bar=false"
    sys.argv = ["train.py", *f"{line} hydra.run.dir={folder} {quiet} +trainer.accelerator=cpu".split()]
    runpy.run_path("app/train.py", run_name="__main__")
    logs = Path(folder, "lightning_logs", "version_0")
    return logged_rates(logs) if (logs / "metrics.csv").exists() else []


def saved(path="run/2.ckpt"):
    return torch.load(path, weights_only=False)


def groups_by_name():
    return {group["name"]: group for group in saved()["optimizer_states"][0]["param_groups"]}


def experiment(text):
    Path("app/configs/experiment/mine.yaml").write_text(f"# @package _global_\n{text}")
    return "experiment=mine"


def edit_module(old, new):
    path = Path("app/module.py")
    path.write_text(path.read_text().replace(old, new))


def edit_defaults(old, new):
    path = Path("app/configs/train.yaml")
    path.write_text(path.read_text().replace(old, new))


def test_the_app_keeps_its_optimizer_and_its_rate_is_the_peak():
    edit_module("def on_save_checkpoint", "def unused")  # as in the template, checkpoints hold the partials
    assert train("model.optimizer.lr=0.05") == close(cosine(0.05, 30))
    assert saved()["hyper_parameters"]["optimizer"].func is torch.optim.Adam
    assert "rule" not in saved()["optimizer_states"][0]["param_groups"][0]


@pytest.mark.parametrize("preset", sorted(set(options_of("schedule")) - set(WITHOUT_ONE_PEAK)))
@pytest.mark.filterwarnings("ignore::lightning_sched.ScheduleWarning")
def test_every_preset_peaks_at_the_apps_rate(preset):
    assert max(train(f"schedule={preset} model.optimizer.lr=0.05 trainer.max_epochs=1")) == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("text", "line", "peak"),
    [
        ("model: {optimizer: {lr: 0.02}}", "", 0.02),
        ("model: {optimizer: {lr: 0.02}}", "model.optimizer.lr=0.03", 0.03),
        ("model: {optimizer: {lr: 0.02}}", "lr=0.03", 0.03),
        ("model: {optimizer: {lr: 0.02}}", "schedule.initial_lr=0.03", 0.03),
        ("model: {optimizer: {lr: 0.02}}", "optimizer=lion", 0.02),
        ("model: {optimizer: {lr: 0.02}}\nschedule: {initial_lr: 0.001}", "", 0.001),  # which is the preset's too
        ("lr: 0.04", "", 0.04),
    ],
)
def test_the_more_specific_rate_wins(text, line, peak):
    assert train(f"{experiment(text)} {line}") == close(cosine(peak, 30))


def test_warmup_and_cooldown():
    expected = [0.01, 0.02, 0.03] + [0.03] * 21 + [0.03 * (1 - (t / 6) ** 0.5) for t in range(6)]
    assert train("schedule=constant lr=0.03 warmup=10% cooldown={num_iters:20%,shape:sqrt}") == close(expected)
    assert train("schedule=wsd lr=0.03 warmup=3 cooldown={shape:sqrt}", "wsd") == close(expected)


@pytest.mark.parametrize("line", ["warmup=0 cooldown=0%", "warmup={num_iters:0} cooldown=0"])
def test_a_length_of_zero_removes_a_part_of_wsd(line):
    assert train(f"schedule=wsd trainer.max_epochs=10 {line}") == close([0.001] * 100)


def test_a_debug_config_keeps_the_schedule():
    assert train("debug=default lr=0.1 warmup=50%") == close([0.02, 0.04, 0.06, 0.08, 0.1, *cosine(0.1, 5)])


def test_a_budget_ends_the_run_in_spite_of_the_apps_min_epochs(caplog):
    assert train("budget=80samples") == close(cosine(0.001, 5))
    assert any("trainer.min_epochs=1 is ignored" in each for each in messages(caplog))


def test_groups_reach_the_apps_optimizer_by_name():
    edit_module("def on_save_checkpoint", "def unused")  # as in the template, checkpoints hold the partials
    train("+model.optimizer.weight_decay=0.1 groups=[no_decay,{name:head,match:net.1.weight,lr_scale:10}]")
    decays = {name: group["weight_decay"] for name, group in groups_by_name().items()}
    assert decays == {"default": 0.1, "no_decay": 0, "head": 0.1}
    assert logged_rates("run/lightning_logs/version_0", "lr/head") == close(cosine(0.01, 30))
    assert saved()["hyper_parameters"]["optimizer"].func is torch.optim.Adam


@pytest.mark.parametrize("wrapper", ["", "Lookahead"])
def test_groups_do_not_keep_an_unfrozen_layer_from_training(wrapper):
    edit_module("return optimizer", f"return {wrapper}(optimizer)")
    edit_module("import torch", "import torch\nfrom pytorch_optimizer import Lookahead")
    unfreezes = "    def on_train_epoch_start(self):\n        self.net[0].requires_grad_(self.current_epoch > 0)\n\n"
    edit_module("    def configure_optimizers(self):", unfreezes + "    def configure_optimizers(self):")
    edit_module("torch.nn.Linear(1, 8)", "torch.nn.Linear(1, 8).requires_grad_(False)")
    train("groups=no_decay")
    (state,) = (each.get("base_optimizer", each) for each in saved()["optimizer_states"])
    assert len(state["state"]) == len(saved()["state_dict"])
    assert min(each["step"] for each in state["state"].values()) < saved()["global_step"]


def test_a_presets_floor_does_not_lie_above_the_apps_rate():
    with pytest.raises(Exception, match="is 1e-05, which is not below"):
        train("schedule=cyclic model.optimizer.lr=1e-5")


def test_muon_takes_the_hidden_matrices():
    train("optimizer=muon")
    rules = {group["rule"]: group["parameter_names"] for group in groups_by_name().values()}
    assert rules == {"muon": ["net.0.weight"], "adamw": ["net.0.bias", "net.1.weight", "net.1.bias"]}


@pytest.mark.parametrize("line", ["", "optimizer=adam"])
def test_a_checkpoint_from_before_the_opt_in_resumes(line):
    shutil.copy("app/configs/train.yaml", "opted_in.yaml")
    edit_defaults("  - lightning_sched_", "  # ")
    train("", "old")
    shutil.copy("opted_in.yaml", "app/configs/train.yaml")
    assert train(f"ckpt_path=old/0.ckpt {line}") == close(cosine(0.001, 30, start=10))
    assert {float(each["step"]) for each in saved()["optimizer_states"][0]["state"].values()} == {30}
    with pytest.raises(Exception, match="resume with the groups that it was saved with"):  # it names no parameters
        train(f"ckpt_path=old/0.ckpt {line} groups=[{{match:net.1.weight,lr_scale:2}}]", "regrouped")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lr=0.1 model.optimizer.lr=0.2", "model.optimizer.lr: has no effect, since lr sets the rate"),
        ("schedule.initial_lr=0.1 model.optimizer.lr=0.2", "model.optimizer.lr: has no effect"),
        *(
            (f"schedule={each} model.optimizer.lr=0.2", "model.optimizer.lr: has no effect")
            for each in WITHOUT_ONE_PEAK
        ),
        ("schedule=noam lr=0.1", "lr: noam has no single rate"),
        ("optimizer=sgd +model.optimizer.eps=0.1", "model.optimizer.eps: has no effect"),
        ("+model.scheduler.step_size=5", "model.scheduler"),
        ("+optimizer.lr=0.1", "none of ours is selected"),
        ("groups=[{match:net.0.weight,optimizer:{type:muon}}]", "add optimizer=adamw"),
        ("schedule=wsd schedule.num_iters=50% cooldown=20%", "given too"),
        ("schedule=wsd schedule.scheduler.scheduler.lr=0.1 lr=0.2", "given too"),
        ("~callbacks.schedule lr=0.5", "list_lightning_sched_callback_last"),
        ("+callbacks.schedule.on_resume=error", "write callback.on_resume"),
        ("callback.relative=true", "callback.relative: is not needed"),
        ("budget=80samples trainer.min_epochs=2", "min_steps or min_epochs"),
        ("groups=[{match:nothing}]", "matches no parameter"),
    ],
)
def test_an_override_without_effect_is_an_error(line, message):
    with pytest.raises(Exception, match=message):
        train(line)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("lr: 0.1", "model.optimizer.lr=0.2", "model.optimizer.lr: has no effect, since lr sets the rate"),
        ("optimizer: muon", "", "override /optimizer: muon"),
        ("lr: 0.1", "schedule.initial_lr=0.2", "given too"),
        ("cooldown: 20%", "schedule=wsd schedule.num_iters=50%", "given too"),
        ("{}", "schedule=wsd cooldown=null", "write cooldown=0"),
        ("{}", "cooldown=20% +cooldown.shape=sqrt", "cooldown.num_iters: is lost.*as cooldown.num_iters"),
        ("cooldown: {num_iters: 50%, shape: sqrt}", "cooldown=20%", "cooldown.shape: is lost.*as cooldown.num_iters"),
        ("cooldown: {num_iters: 5, final_lr: '${model.optimizer.lr}'}", "cooldown=9", "as cooldown.num_iters"),
    ],
)
def test_an_experiments_setting_without_effect_is_an_error(text, line, message):
    with pytest.raises(Exception, match=message):
        train(f"{experiment(text)} {line}")


@pytest.mark.parametrize(
    ("text", "line", "note"),
    [
        ("model: {optimizer: {eps: 0.1}}", "optimizer=sgd", "model.optimizer is unused apart from its lr"),
        ("model: {optimizer: {lr: 0.02}}", "lr=0.01", "model.optimizer.lr is unused, since lr sets"),
        ("model: {scheduler: {step_size: 5}}", "", SWITCHED_OFF),
        ("schedule_file: mine.json\nschedule: {min_lr: 0.0001}", "", "schedule=cosine is unused"),
        ("{lr: 0.1, schedule: {initial_lr: 0.2}}", "", "schedule.initial_lr is unused, since lr sets"),
        ("{cooldown: 20%, schedule: {num_iters: 50%}}", "schedule=wsd", "schedule.num_iters is unused, since cooldown"),
    ],
)
def test_what_another_key_replaces_is_announced(text, line, note, caplog):
    Constant(0.1).save("mine.json")
    train(f"{experiment(text)} {line}")
    assert any(each.startswith(note) for each in messages(caplog))


def test_keys_in_the_main_config_are_used_or_refused():
    edit_defaults("ckpt_path: null", "ckpt_path: null\nlr: 0.03")
    with pytest.raises(Exception, match=r"lr: is set in train\.yaml"):
        train("")
    edit_defaults("  - _self_\n", "")
    edit_defaults("  - experiment: null\n", "  - _self_\n  - experiment: null\n")
    assert train("") == close(cosine(0.03, 30))


@pytest.mark.parametrize(
    "line", ["+cooldown.num_iters=20% +cooldown.shape=sqrt", "experiment=mine cooldown.num_iters=20%"]
)
def test_a_length_and_other_fields_add_up(line):
    experiment("cooldown: {num_iters: 50%, shape: sqrt}")
    expected = [0.03] * 24 + [0.03 * (1 - (t / 6) ** 0.5) for t in range(6)]
    assert train(f"schedule=constant lr=0.03 {line}") == close(expected)


def test_a_child_is_given_whole():
    rates = train(
        "schedule=cooldown schedule.num_iters=10 +schedule.scheduler={type:cosine,initial_lr:0.1,num_iters:30}"
    )
    assert rates[:21] == close(cosine(0.1, 30)[:21])


@pytest.mark.parametrize("line", ["", "optimizer=adamw"])
def test_the_modules_own_groups_peak_at_their_own_rates(line):
    groups = '[{"params": self.net[0].parameters()}, {"params": self.net[1].parameters(), "lr": 0.01}]'
    edit_module("self.trainer.model.parameters()", groups)
    train(line)
    logs = "run/lightning_logs/version_0"
    assert logged_rates(logs, "lr/group0") == close(cosine(0.001, 30))
    assert logged_rates(logs, "lr/group1") == close(cosine(0.01, 30))


def test_a_warmups_first_rate_is_not_its_peak():
    rates = train("~model.optimizer.lr schedule=warmup schedule.num_iters=2 schedule.initial_lr=0.0002")
    assert rates == close([0.0002, 0.0006, *cosine(0.001, 28)])


def test_a_run_without_any_rate_is_refused():
    edit_module("self.hparams.optimizer(", "torch.optim.SGD(lr=0, ")
    with pytest.raises(ValueError, match="lr: is needed"):
        train("~model.optimizer.lr")


def test_replacing_a_part_of_a_preset_names_the_way_to_do_it():
    with pytest.raises(Exception, match="write a file in configs/schedule/"):
        train("schedule=wsd ++schedule.scheduler={type:cosine,initial_lr:0.1}")


def test_the_apps_own_presets(caplog):
    Path("app/configs/schedule").mkdir()
    for name in ("linear", "mine"):
        Path(f"app/configs/schedule/{name}.yaml").write_text("{type: linear, initial_lr: 0.3, final_lr: 0}")
    assert train("schedule=mine") == close([0.3 - 0.01 * t for t in range(30)])
    assert messages(caplog) == [SWITCHED_OFF, "model.optimizer.lr is unused, since schedule.initial_lr sets the rate."]
    with pytest.raises(Exception, match=r"schedule/linear\.yaml.*rename the file"):
        train("schedule=linear")


@pytest.mark.parametrize("line", ["~cooldown.final_lr", "cooldown=null cooldown=50%", "~cooldown +cooldown=50%"])
def test_a_removed_field_stays_removed(line):
    text = experiment("cooldown: {num_iters: 50%, final_lr: 0.02}")
    assert train(f"{text} schedule=constant lr=0.03 {line}")[15:] == close([0.03 - 0.002 * t for t in range(15)])


def test_an_experiments_keys_can_be_removed():
    text = experiment("{lr: 0.1, warmup: 5, groups: no_decay}")
    assert train(f"{text} ~lr ~warmup ~groups") == close(cosine(0.001, 30))


def test_an_experiment_may_override_the_one_that_it_extends(caplog):
    Path("app/configs/experiment/base.yaml").write_text("# @package _global_\nschedule: {initial_lr: 0.05}")
    assert train(experiment("defaults: [base, _self_]\nlr: 0.02")) == close(cosine(0.02, 30))
    assert "schedule.initial_lr is unused, since lr sets the rate." in messages(caplog)


def test_a_file_replaces_all_of_a_preset(caplog):
    Constant(0.1).save("mine.json")
    assert train(experiment("defaults: [override /schedule: wsd]") + " schedule_file=mine.json") == close([0.1] * 30)
    assert "schedule=wsd is unused" in messages(caplog)[0]


def test_other_fields_are_checked_against_the_rate_that_is_given():
    assert train("lr=0.05 schedule.min_lr=0.005") == close([0.005 + each for each in cosine(0.045, 30)])


@pytest.mark.parametrize(
    "line",
    [
        "model.optimizer.lr=0.05 warmup=3 schedule=linear",
        "experiment=mine cooldown.num_iters=30% optimizer=lion groups=no_decay",
        "schedule=wsd warmup=0 cooldown={shape:sqrt} schedule.scheduler.scheduler.lr=0.02",
        "schedule=cooldown +schedule.scheduler={type:cosine,initial_lr:0.1} budget=80samples",
    ],
)
def test_a_run_is_repeated_from_its_saved_config(line):
    experiment("{lr: 0.02, cooldown: {num_iters: 50%, shape: sqrt}}")
    rates = train(line)
    sys.argv = ["train.py", "--config-path", str(Path("run/.hydra").absolute()), "--config-name", "config"]
    sys.argv += ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.run.dir=again"]
    runpy.run_path("app/train.py", run_name="__main__")
    assert logged_rates("again/lightning_logs/version_0") == rates
    first, again = (saved(f"{run}/0.ckpt")["optimizer_states"][0]["param_groups"] for run in ("run", "again"))
    assert first == again


def test_an_entry_may_have_its_files_extension():
    edit_defaults("- lightning_sched_keys ", "- lightning_sched_keys.yaml ")
    assert train(experiment("lr: 0.02")) == close(cosine(0.02, 30))


def test_a_rate_for_a_module_with_a_faster_group_is_explained(caplog):
    groups = '[{"params": self.net[0].parameters()}, {"params": self.net[1].parameters(), "lr": 0.01}]'
    edit_module("self.trainer.model.parameters()", groups)
    assert train("lr=0.05") == close(cosine(0.05, 30))
    assert "sets the rate of the highest group" in messages(caplog)[-1]


def test_a_module_that_always_builds_its_scheduler_is_told_what_to_change():
    edit_module("self.hparams.scheduler is None", "False")
    with pytest.raises(ValueError, match="return only the optimizer"):
        train("")


def test_a_module_may_keep_its_functions_as_attributes():
    edit_module("self.save_hyperparameters(logger=False)", "self.optimizer, self.scheduler = optimizer, scheduler")
    for name in ("optimizer", "scheduler"):
        edit_module(f"self.hparams.{name}", f"self.{name}")
    assert train("optimizer=lion") == close(cosine(0.001, 30))
    assert groups_by_name()["default"]["rule"] == "lion"


def test_a_model_needs_neither_a_rate_nor_a_scheduler():
    edit_module("optimizer, scheduler):", "optimizer):")
    edit_module("self.hparams.scheduler is None", "True")
    assert train("~model.scheduler ~model.optimizer.lr model.optimizer._target_=torch.optim.RMSprop") == close(
        cosine(0.01, 30)
    )
    with pytest.raises(Exception, match="lr: is needed"):
        train("~model.scheduler ~model.optimizer.lr optimizer=sgd")


def test_a_module_that_builds_its_own_optimizer_keeps_its_rate_and_refuses_ours(caplog):
    edit_module("self.hparams.optimizer(", "torch.optim.SGD(lr=0.05, ")
    assert train("") == close(cosine(0.05, 30))
    assert "other rates than model.optimizer.lr" in messages(caplog)[-1]
    with pytest.raises(ValueError, match="optimizer: has no effect"):
        train("optimizer=lion")


def test_the_keys_without_the_callback_are_an_error():
    edit_defaults("  - lightning_sched_callback", "  # ")
    with pytest.raises(Exception, match="list_lightning_sched_callback_last"):
        train("warmup=5")


def test_an_app_with_the_single_entry_is_told_the_upgrade_step_which_keeps_its_rates():
    shutil.copy(DATA / "released_app.yaml", "app/configs/train.yaml")
    with pytest.raises(Exception, match="replace this entry with lightning_sched_keys and lightning_sched_callback"):
        train("")
    edit_defaults("- lightning_sched ", "- lightning_sched_keys\n  - lightning_sched_callback ")
    assert train("optimizer=adamw lr=1e-3", "plain") == close(cosine(0.001, 30))
    line = "schedule=linear schedule.initial_lr=0.3 optimizer=rmsprop optimizer.centered=true"
    assert train(line) == close([0.3 - 0.01 * t for t in range(30)])
    assert saved()["optimizer_states"][0]["param_groups"][0]["centered"]


@pytest.mark.parametrize(
    ("keys", "sees_spikes"),
    [
        ("", False),
        ("callback.guard=true", True),
        ("callback.guard.max_norm=1", True),
        ("callback.guard.sigmas=null", False),
    ],
)
def test_an_app_has_a_guard_only_if_it_asks_for_one(keys, sees_spikes):
    train(keys)
    (state,) = saved()["callbacks"]["lightning_sched.ScheduleCallback"]["optimizers"]
    assert len(state["guard"]["log_norms"]) == (state["step"] if sees_spikes else 0)
    assert ("grad_norm" in Path("run/lightning_logs/version_0/metrics.csv").read_text()) == bool(keys)


@pytest.mark.parametrize("key", ["lr", "schedule.lr", "model.optimizer.lr"])
def test_the_rate_beside_a_files_optimizer_gives_way_only_to_one_that_is_chosen(key):
    Path("burn.yaml").write_text("{optimizer: {type: adam}, learning_rate: 0.02}")
    with pytest.raises(Exception, match=r"optimizer_file: has the rate 0\.02"):
        train("optimizer_file=burn.yaml schedule=constant")
    assert set(train(f"optimizer_file=burn.yaml schedule=constant {key}=0.05")) == {0.05}
