"""A torch or a Lightning whose private names are gone, or have changed."""

import sys

import hydra
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode

import lightning_sched as ls
from lightning_sched.callback import fallback, internals, repairs
from lightning_sched.optim import batching, trial
from lightning_sched.optim.batch import Path

from harness import Memory, close, command, cosine, fit, run
from optimizers import ALL, name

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
    monkeypatch.setattr(trial, "_verdicts", {})
    expected = trained(config)
    assert all(trial._verdicts.values()), "the installed torch's kernels pass"
    monkeypatch.setattr(trial, "_verdicts", {})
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
    monkeypatch.setattr(trial, "_verdicts", {})
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *lists, **rest: kernel(*lists, **rest | {"weight_decay": 0.0}))
    trained(config.with_weight_decay(0))
    torch.testing.assert_close(trained(config), expected, rtol=0, atol=1e-5)


def test_a_run_goes_on_without_lightnings_private_names(monkeypatch):
    def gone(*_):
        raise AttributeError("no _such_name")

    monkeypatch.setattr(fallback, "_missing", [])
    for function in [*vars(internals).values(), *vars(repairs).values()]:
        if getattr(function, "__code__", None) is internals.logging_step.__code__:
            monkeypatch.setattr(function, "__wrapped__", gone)
    logger, setup = Memory(), {"max_epochs": 2, "data": 5, "accumulate_grad_batches": 2, "validate": True}
    with pytest.warns(ls.ScheduleWarning, match="lacks something .*no _such_name") as caught:
        model = fit(ls.Cosine(0.1), logger=logger, log_every_n_steps=1, **setup)
    assert [each.category for each in caught].count(ls.ScheduleWarning) == 1
    assert model.rates == close(cosine(0.1, 6))
    assert logger.series["lr"] == close(dict(enumerate(cosine(0.1, 6))))


@pytest.mark.parametrize(
    ("device", "path"),
    [("cuda", Path.ACCELERATOR), ("mps", Path.ACCELERATOR), ("xpu", Path.ACCELERATOR), ("meta", Path.PLAIN)],
)
def test_devices_with_fused_kernels_get_them(device, path, monkeypatch):
    monkeypatch.setattr(batching, "_ORDINARY", {FakeTensor})
    mode = FakeTensorMode()
    row = [FakeTensor(mode, torch.empty(2, 3, device="meta"), torch.device(device, 0)) for _ in range(3)]
    assert batching._path(row) is path


def test_on_python_3_14_the_command_works_or_says_what_to_install():
    script = "import sys; from lightning_sched.cli.main import main; sys.version_info = (3, 14, 0); main()"
    if hydra.__version__.startswith("1.3."):
        result = run(sys.executable, "-c", script, "show", check=False)
        (line,) = result.stderr.splitlines()
        assert result.returncode == 1
        assert line.endswith('pip install "hydra-core>=1.4.0rc3"')
    else:
        assert "cosine" in command("show").stdout
