import os
import pickle
import sys
from pathlib import Path

import hydra
import pytest
import yaml

import lightning_sched as ls
from lightning_sched.cli.overrides import HYDRA_ARGUMENTS, rewrite
from lightning_sched.config.base import variants_of

from support.commands import COMMAND, command, run
from support.harness import ROOT

NESTEROV = ls.SgdConfig(momentum=ls.MomentumConfig(0.8, dampening=0, nesterov=True))


def compose(*overrides):
    with hydra.initialize_config_module("lightning_sched.conf", **HYDRA_ARGUMENTS):
        return hydra.compose("train", rewrite(overrides))


@pytest.mark.parametrize("variant", variants_of(ls.OptimizerConfig))
def test_each_optimizer_has_an_option_with_its_defaults(variant):
    assert ls.OptimizerConfig.parse(compose(f"optimizer={variant._tag}").optimizer) == variant()


def test_each_schedule_has_an_option():
    for variant in variants_of(ls.LrSchedulerConfig):
        assert type(ls.LrSchedulerConfig.parse(compose(f"schedule={variant._tag}").schedule)) is variant


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("optimizer=adam optimizer.weight_decay.penalty=0.01", ls.AdamConfig(weight_decay=0.01)),
        ("optimizer=adam optimizer.weight_decay=0.01", ls.AdamConfig(weight_decay=0.01)),
        ("optimizer=adam optimizer.weight_decay=null", ls.AdamConfig()),
        ("optimizer.grad_clipping.norm=1", ls.AdamWConfig(grad_clipping=ls.GradientClippingConfig.Norm(1))),
        ("optimizer=sgd optimizer.momentum=0.8", ls.SgdConfig(momentum=0.8)),
        ("optimizer=sgd optimizer.momentum.nesterov=true", ls.SgdConfig(momentum=ls.MomentumConfig(nesterov=True))),
        ("optimizer=SGD optimizer.momentum.nesterov=true optimizer.momentum=0.8", NESTEROV),
        ("optimizer=sgd optimizer.momentum=0.8 optimizer.momentum.nesterov=true", NESTEROV),
        ("optimizer=muon optimizer.momentum.momentum=0.8", ls.MuonConfig(momentum=0.8)),
    ],
)
def test_parts_take_dotted_overrides(overrides, expected):
    assert ls.OptimizerConfig.parse(compose(*overrides.split()).optimizer) == expected


def test_children_take_dotted_overrides_and_the_config_pickles():
    config = compose("schedule=sequential", "schedule.schedulers.1.min_lr=1e-5", "schedule.milestones=[1e4]")
    assert ls.LrSchedulerConfig.parse(config.schedule) == ls.Sequential(
        [ls.Linear(1e-5, 1e-3), ls.Cosine(1e-3, min_lr=1e-5)], [10_000]
    )
    Path("config.pickle").write_bytes(pickle.dumps(config))
    script = "import pickle; print(pickle.load(open('config.pickle', 'rb')).schedule.type)"
    assert run(sys.executable, "-c", script).stdout == "sequential\n"


def test_a_child_is_replaced_whole():
    config = compose("schedule=composed", "schedule.schedulers[1]={type:step,initial_lr:1,step_size:5}")
    assert ls.LrSchedulerConfig.parse(config.schedule).schedulers[1] == ls.Step(1, 5)
    config = compose("schedule=warmup", "schedule.scheduler={type:constant,lr:1}")
    assert ls.LrSchedulerConfig.parse(config.schedule) == ls.Warmup(1, "5%")


def test_help_version_and_cfg():
    help_text = command("train --help").stdout
    assert all(word in help_text for word in ("cosine_restarts", "rmsprop", "warmup=", "ckpt_path="))
    assert command("--version").stdout == f"lightning-sched {ls.__version__}\n"
    assert yaml.safe_load(command("train schedule=step --cfg job").stdout)["schedule"]["gamma"] == 0.1


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "train show resume branch steer"),
        ("sh", "show"),
        ("train schedule=cos", "schedule=cosine schedule=cosine_restarts"),
        ("train optimizer=rmsprop optimizer.cen", "optimizer.centered="),
        ("show outp", "output="),
    ],
)
def test_completion_in_bash(line, expected):
    script = """
        eval "$(lightning-sched -sc install=bash)"
        COMP_CWORD=$(( $(tr -cd ' ' <<<"$COMP_LINE" | wc -c) ))
        $(complete -p lightning-sched | sed 's/.*-F //; s/ .*//') 2>/dev/null
        echo "${COMPREPLY[@]}"
    """
    path = os.pathsep.join([str(Path(COMMAND[0]).parent), os.environ["PATH"]])
    environment = os.environ | {"COMP_LINE": f"lightning-sched {line}", "PATH": path}
    assert run("bash", "-c", script, env=environment).stdout.strip() == expected


def test_an_app_that_does_not_opt_in_sees_nothing_of_us():
    Path("app.yaml").write_text("optimizer: {name: mine}\nschedule: daily")
    script = f"""
import sys, hydra
with hydra.initialize_config_dir({str(Path.cwd())!r}, **{HYDRA_ARGUMENTS}):
    print(hydra.compose("app", ["optimizer=sgd", "schedule=weekly"]), "lightning_sched" in sys.modules)
"""
    assert run(sys.executable, "-c", script).stdout == "{'optimizer': 'sgd', 'schedule': 'weekly'} False\n"
    assert "entry-points" not in (ROOT / "pyproject.toml").read_text()
