"""A hint must lead to the run that was meant, so each test follows one."""

import copy
import importlib
import json
import pickle
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from torch.optim import lr_scheduler
from transformers import optimization

import lightning_sched as ls
from lightning_sched import ConfigError, LrSchedulerConfig, OptimizerConfig, ScheduleCallback
from lightning_sched.schedules.foreign import EQUIVALENTS

from support.commands import run
from support.harness import BURN, ROOT, close, first_rates, fit, messages


def refusal(function, *arguments, **keywords):
    with pytest.raises(ConfigError) as caught:
        function(*arguments, **keywords)
    return str(caught.value)


@pytest.mark.parametrize(
    ("data", "wrong", "meant"),
    [
        ({"type": "cosine", "lr": 0.1}, "lr", ls.Cosine(0.1)),
        ({"type": "cosine", "initial_lr": 0.1, "eta_min": 0.01}, "eta_min", ls.Cosine(0.1, min_lr=0.01)),
        ({"type": "cosine", "initial_lr": 0.1, "final_lr": 0.01}, "final_lr", ls.Cosine(0.1, min_lr=0.01)),
        ({"type": "cosine", "max_lr": 0.1}, "max_lr", ls.Cosine(0.1)),
        ({"type": "cosine", "initial_lr": 0.1, "T_max": 9}, "T_max", ls.Cosine(0.1, 9)),
        ({"type": "linear", "initial_lr": 0.1, "min_lr": 0.01}, "min_lr", ls.Linear(0.1, 0.01)),
        ({"type": "one_cycle", "peak_lr": 0.1}, "peak_lr", ls.OneCycle(0.1)),
        ({"type": "constant", "learning_rate": 0.1}, "learning_rate", ls.Constant(0.1)),
        ({"type": "repeat", "scheduler": 0.1, "T_0": 5}, "T_0", ls.Repeat(0.1, 5)),
        ({"type": "adam", "eps": 1e-8}, "eps", ls.AdamConfig(epsilon=1e-8)),
        ({"type": "adam", "beta2": 0.95}, "beta2", ls.AdamConfig(beta_2=0.95)),
    ],
)
def test_another_librarys_name_for_a_field_is_translated(data, wrong, meant):
    parse = (OptimizerConfig if isinstance(meant, OptimizerConfig) else LrSchedulerConfig).parse
    right = re.search(r"; (?:write|did you mean) (\w+)", refusal(parse, data))[1]
    assert parse({right if key == wrong else key: value for key, value in data.items()}) == meant


def test_min_lr_in_a_plateau_leads_to_that_floor():
    plateau = {"monitor": "metric", "patience": 0}
    message = refusal(ScheduleCallback, 0.1, plateau=plateau | {"min_lr": 0.004})
    assert message.endswith("set min_scale to the floor divided by the rate")
    callback = ScheduleCallback(0.1, plateau=plateau | {"min_scale": 0.004 / 0.1})
    assert fit(callback, data=1, validate=True, max_epochs=5).rates == close([0.1, 0.1, 0.01, 0.004, 0.004])


def test_betas_are_given_one_by_one():
    assert refusal(OptimizerConfig.parse, {"type": "adamw", "betas": [0.8, 0.9]}).endswith("as beta_1 and beta_2")
    assert refusal(OptimizerConfig.parse, {"type": "adan", "betas": [0.8] * 3}).endswith("beta_1, beta_2 and beta_3")
    optimizer = OptimizerConfig.parse({"type": "adamw", "beta_1": 0.8, "beta_2": 0.9}).init(
        [torch.ones(1).requires_grad_()]
    )
    assert optimizer.param_groups[0]["betas"] == (0.8, 0.9)


@pytest.mark.parametrize(
    ("data", "wrong_guess"),
    [
        ({"type": "adam", "beta_3": 0.9}, "beta_"),
        ({"type": "one_cycle", "max_lr": 0.1, "min_lr": 0.01}, "max_lr"),
        ({"type": "one_cycle", "max_lr": 0.1, "initial_lr": 0.01}, "max_lr"),
        ({"type": "warmup", "scheduler": 0.1, "num_iters": 5, "lr": 0.1}, "initial_lr"),
    ],
)
def test_a_field_with_another_meaning_is_not_suggested(data, wrong_guess):
    message = refusal((OptimizerConfig if data["type"] == "adam" else LrSchedulerConfig).parse, data)
    assert not re.search(f"(mean|write) {wrong_guess}", message)


def sgd():
    return torch.optim.SGD([torch.zeros(1)], lr=0.1)


ARGUMENTS = {
    "StepLR": {"step_size": 7, "gamma": 0.5},
    "MultiStepLR": {"milestones": [5, 9], "gamma": 0.5},
    "ConstantLR": {"factor": 0.25, "total_iters": 6},
    "LinearLR": {"start_factor": 0.25, "end_factor": 0.75, "total_iters": 6},
    "ExponentialLR": {"gamma": 0.9},
    "PolynomialLR": {"total_iters": 20, "power": 2.0},
    "CosineAnnealingLR": {"T_max": 20, "eta_min": 0.01},
    "CosineAnnealingWarmRestarts": {"T_0": 4, "T_mult": 2, "eta_min": 0.01},
    "OneCycleLR": {"max_lr": 0.5, "total_steps": 20, "pct_start": 0.25, "div_factor": 5, "final_div_factor": 9},
    "get_constant_schedule_with_warmup": {"num_warmup_steps": 4},
    "get_linear_schedule_with_warmup": {"num_warmup_steps": 4, "num_training_steps": 20},
    "get_cosine_schedule_with_warmup": {"num_warmup_steps": 4, "num_training_steps": 20},
}


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_the_equivalent_of_a_foreign_scheduler_has_its_rates(name):
    make, optimizer = (
        partial(getattr(lr_scheduler, name, None) or getattr(optimization, name), **ARGUMENTS[name]),
        sgd(),
    )
    scheduler, expected = make(optimizer), []
    for _ in range(20):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    hint = re.search(r"write (.*), where lr", refusal(ScheduleCallback, make))[1]
    ours = eval(hint, vars(ls) | ARGUMENTS[name] | {"lr": 0.1})
    assert first_rates(ours, 20, total_steps=20) == close(expected)


STEP_LR = "torch.optim.lr_scheduler.StepLR"


@pytest.mark.parametrize(
    "foreign",
    [
        lr_scheduler.StepLR(sgd(), 3),
        lr_scheduler.StepLR,
        {"_target_": STEP_LR, "step_size": 3},
        OmegaConf.create({"_target_": STEP_LR, "_partial_": True, "step_size": 3}),
        {"class_path": STEP_LR, "init_args": {"step_size": 3}},
        {"type": "StepLR", "step_size": 3},
        {"scheduler": lr_scheduler.StepLR(sgd(), 3), "interval": "step"},
    ],
)
def test_a_torch_scheduler_in_any_form_and_place_is_refused_at_once(foreign):
    for attempt in (ScheduleCallback, partial(ls.Scheduler, sgd()), lambda child: ls.Warmup(child, 5)):
        assert "write Step(lr, step_size, gamma)" in refusal(attempt, foreign)


def test_a_scheduler_without_a_short_equivalent_gets_the_page_that_has_it():
    blocks = {
        "WarmupLR": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1}},
        "WarmupDecayLR": {"type": "WarmupDecayLR", "params": {"total_num_steps": 9}},
        "CyclicLR": partial(lr_scheduler.CyclicLR, base_lr=0.1, max_lr=0.2),
    }
    for name, block in blocks.items():
        page = re.search(r"docs/\S+", refusal(ScheduleCallback, block))[0]
        assert f"`{name}" in (ROOT / page).read_text()


def test_the_equivalent_of_reduce_lr_on_plateau_keeps_its_arguments():
    given = {"mode": "max", "factor": 0.5, "patience": 3, "threshold": 0.01, "cooldown": 2, "min_lr": 0.02}
    hint = refusal(ScheduleCallback, lr_scheduler.ReduceLROnPlateau(sgd(), **given)).partition("plateau=")[2]
    plateau = eval(hint, vars(ls) | given | {"monitor": "accuracy", "lr": 0.1})
    assert plateau == ls.Plateau("accuracy", 0.5, 3, mode="max", threshold=0.01, cooldown=2, min_scale=0.02 / 0.1)


def burn_project(**sections):
    project = {"model": {"num_classes": 10, "hidden_size": 512}, **sections, "num_epochs": 10, "learning_rate": 1e-4}
    Path("config.json").write_text(json.dumps(project))
    return "config.json"


def saved(name):
    return json.loads((BURN / "saved" / f"{name}.json").read_text())


def test_a_section_of_a_burn_projects_file_loads():
    path = burn_project(optimizer=saved("rmsprop"), lr_scheduler=saved("warmup_cosine"))
    assert ls.RmsPropConfig.load(path) == ls.RmsPropConfig.parse(saved("rmsprop"))
    assert LrSchedulerConfig.load(path) == LrSchedulerConfig.parse(saved("warmup_cosine"))
    assert ls.RmsPropConfig.load_binary(Path(path).read_bytes()) == ls.RmsPropConfig.load(path)


def test_several_sections_are_named():
    path = burn_project(optimizer_g=saved("rmsprop"), training={"optim_d": saved("rmsprop")})
    assert "several sections that could be meant (optimizer_g, training.optim_d)" in refusal(
        ls.RmsPropConfig.load, path
    )


COSINE, RISING = {"type": "cosine", "initial_lr": 1e-3}, {"type": "linear", "initial_lr": 0.85, "final_lr": 0.95}


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"lr": COSINE, "noise_schedule": RISING}, "several sections that could be meant (lr, noise_schedule)"),
        ({"momentum_schedule": RISING}, "under momentum_schedule, whose name does not say"),
        ({"schedule": 1e-3, "noise": {"scheduler": RISING}}, "under noise.scheduler, whose name does not say"),
        ({"typ": "warmup", "steps": 100, "scheduler": COSINE}, "the type is not given"),
        ({"lr_scheduler": {"name": "warmup", "steps": 9, "scheduler": COSINE}}, "(in the section lr_scheduler)"),
        ({"model": {"scheduler": {"_target_": STEP_LR}}}, "write Step("),
        ({}, "holds no schedule, and has no section for one"),
    ],
)
def test_a_section_that_may_not_be_the_rates_whole_schedule_is_never_taken(sections, message):
    assert message in refusal(LrSchedulerConfig.load, burn_project(**sections))


@pytest.mark.parametrize("beside", [{"num_iters": 100, "seed": 1}, {"mode": "linear", "seed": 1}])
def test_a_projects_own_keys_do_not_make_its_section_a_wrapper(beside):
    assert LrSchedulerConfig.load(burn_project(train={"scheduler": COSINE, **beside})) == ls.Cosine(1e-3)


def test_a_wrapper_with_a_typo_and_no_type_is_not_taken_for_its_child():
    Path("warmup.json").write_text(json.dumps({"scheduler": COSINE, "num_iter": 5, "initial_lr": 1e-5}))
    assert "the type is not given" in refusal(LrSchedulerConfig.load, "warmup.json")


def test_keys_beside_the_section_that_seem_to_belong_to_it_are_announced(caplog):
    assert LrSchedulerConfig.load(burn_project(schedule=COSINE, warmup="10%")) == ls.Cosine(1e-3)
    assert ls.AdamConfig.load(burn_project(optimizer={"epsilon": 1e-5}, weight_decay=0.1)) == ls.AdamConfig()
    assert messages(caplog) == [
        "Only the section schedule of the file is read, and not warmup, learning_rate.",
        "Only the section optimizer of the file is read, and not weight_decay.",
    ]


def test_deepspeeds_optimizer_block_is_found_and_translated():
    block = {"type": "AdamW", "params": {"lr": 1e-3}}
    path = burn_project(optimizer=block, zero_optimization={"offload_optimizer": {"device": "cpu"}})
    assert "write its settings beside type" in refusal(OptimizerConfig.load, path)


def test_a_misspelt_field_is_not_taken_for_a_projects_file():
    Path("a.json").write_text(json.dumps(saved("rmsprop") | {"alfa": 0.5}))
    assert "alfa: rmsprop has no such field" in refusal(ls.RmsPropConfig.load, "a.json")


SHAPE = """
from dataclasses import dataclass
from lightning_sched import LrSchedulerConfig

@dataclass(frozen=True)
class Flat(LrSchedulerConfig):
    def curve(self, phase):
        return lambda t: {}
"""


def test_two_shapes_of_one_name_each_keep_their_class(monkeypatch, own_configs):
    monkeypatch.syspath_prepend(Path.cwd())
    for name, rate in (("shapes_a", 0.1), ("shapes_b", 0.2)):
        Path(f"{name}.py").write_text(SHAPE.format(rate))
    shapes = [ls.Warmup(importlib.import_module(name).Flat(), 1) for name in ("shapes_a", "shapes_b")]
    for duplicate in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        assert [first_rates(shape, 1) for shape in duplicate(shapes)] == [[0.1], [0.2]]
    assert "the modules shapes_a and shapes_b each define" in refusal(LrSchedulerConfig.parse, {"type": "flat"})
    fit(shapes[0], max_steps=2, save=True)
    assert fit(shapes[0], max_steps=3, ckpt=2).rates == close([0.1])


def test_pyyaml_without_libyaml():
    ls.Cosine(0.1).save("a.yaml")
    script = "import sys; sys.modules['yaml._yaml'] = None; import yaml, lightning_sched as ls; "
    script += "print(yaml.__with_libyaml__, ls.Cosine.load('a.yaml') == ls.Cosine(0.1))"
    assert run(sys.executable, "-c", script).stdout == "False True\n"


@pytest.mark.parametrize("key", ["_target_", "class_path"])
@pytest.mark.parametrize("name", ["Adagrad", "RMSprop", "Adam", "AdamW"])
def test_the_hint_for_torchs_optimizer_gives_its_defaults(key, name):
    with pytest.raises(ConfigError, match="is not one of our optimizer configs") as caught:
        ls.OptimizerConfig.parse({key: f"torch.optim.{name}", "init_args": {"lr": 0.1}})
    config = eval(re.search(r"name (\S+\(.*?\))", str(caught.value))[1], {"lightning_sched": ls})
    (ours,), (theirs,) = (
        make([torch.zeros(1, requires_grad=True)]).param_groups for make in (config.init, getattr(torch.optim, name))
    )
    shared = (ours.keys() & theirs.keys()) - {"params", "lr"}
    assert {"eps", "weight_decay"} <= shared
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}


def test_the_hint_for_a_scheduler_that_was_stepped_once_an_epoch_offers_epochs():
    with pytest.raises(ConfigError, match='write a length of 50 as "50ep"'):
        ls.LrSchedulerConfig.parse({"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "T_max": 50})
