"""A torch or a Lightning whose private names are gone, or have changed."""

import ast
import inspect
import re
import sys

import hydra
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode

import lightning_sched as ls
from lightning_sched.callback import internals
from lightning_sched.optim.step import batching, update
from lightning_sched.optim.step.batch import Route

from support.commands import command, run
from support.harness import Probe, fit
from support.optimizers import ALL, name

KERNELS = ["_fused_sgd_", "_fused_adagrad_", "_fused_adam_", "_fused_adamw_"]


def trained(config):
    weight = nn.Parameter(torch.linspace(-1, 1, 12).view(3, 4))
    optimizer = config.init([weight], lr=0.1)
    for step in range(3):
        weight.grad = (weight.detach() + step).sin()
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("change", ["gone", "other arguments", "another result"])
@pytest.mark.parametrize("config", ALL, ids=name)
def test_a_kernel_that_has_changed_is_not_used(config, change, monkeypatch):
    monkeypatch.setattr(update, "_verdicts", {})
    expected = trained(config)
    assert all(update._verdicts.values()), "the installed torch's kernels pass"
    monkeypatch.setattr(update, "_verdicts", {})
    stand_ins = {"other arguments": lambda: None, "another result": lambda weights, *_, **__: weights[0].add_(1)}
    for kernel in KERNELS:
        if change == "gone":
            monkeypatch.delattr(torch, kernel)
        else:
            monkeypatch.setattr(torch, kernel, stand_ins[change])
    torch.testing.assert_close(trained(config), expected, rtol=1e-4, atol=1e-4)


def test_a_group_without_decay_does_not_vouch_for_a_kernel_that_drops_it(monkeypatch):
    config, kernel = ls.AdamWConfig(weight_decay=0.004), torch._fused_adamw_
    expected = trained(config)
    monkeypatch.setattr(update, "_verdicts", {})
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *lists, **rest: kernel(*lists, **rest | {"weight_decay": 0.0}))
    trained(config.with_weight_decay(0))
    torch.testing.assert_close(trained(config), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("lightning.pytorch.loops.fit_loop._FitLoop", "_should_accumulate"),
        ("lightning.pytorch.loops.training_epoch_loop._TrainingEpochLoop", "restarted_on_train_batch_end"),
        ("lightning.pytorch.trainer.connectors.logger_connector.result._Metadata", "forked_name"),
    ],
)
def test_a_lightning_without_one_of_its_private_names_is_refused_at_the_start(owner, name, monkeypatch):
    monkeypatch.delattr(f"{owner}.{name}")
    model = Probe()
    with pytest.raises(ls.ConfigError, match=f'lacks something .*{name}.*"lightning=='):
        fit(ls.Cosine(0.1), model, max_steps=2)
    assert model.rates == []


def test_the_probe_lists_each_private_name_that_is_read():
    nodes = list(ast.walk(ast.parse(inspect.getsource(internals))))
    read = {node.attr for node in nodes if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)}
    listed = " ".join(str(node.value) for node in nodes if isinstance(node, ast.Constant)).split()
    # The first is called by the probe. The second is only set.
    assert read.difference(listed) == {"_parse_loop_limits", "_experiment"}


@pytest.mark.parametrize(
    ("device", "path"),
    [("cuda", Route.ACCELERATOR), ("mps", Route.ACCELERATOR), ("xpu", Route.ACCELERATOR), ("meta", Route.PLAIN)],
)
def test_devices_with_fused_kernels_get_them(device, path, monkeypatch):
    monkeypatch.setattr(batching, "_ORDINARY", {FakeTensor})
    mode = FakeTensorMode()
    row = [FakeTensor(mode, torch.empty(2, 3, device="meta"), torch.device(device, 0)) for _ in range(3)]
    assert batching._route(row) is path


def test_on_python_3_14_the_command_works_or_says_what_to_install():
    script = "import sys; from lightning_sched.cli.main import main; sys.version_info = (3, 14, 0); main()"
    if hydra.__version__.startswith("1.3."):
        result = run(sys.executable, "-c", script, "show", check=False)
        (line,) = result.stderr.splitlines()
        assert result.returncode == 1
        assert line.endswith('pip install "hydra-core>=1.4.0rc3"')
    else:
        assert "cosine" in command("show").stdout
