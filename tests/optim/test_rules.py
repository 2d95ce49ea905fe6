import copy
import json
import pickle

import pytest
import torch
from torch import nn

from lightning_sched import (
    ConfigError,
    GradientClippingConfig,
    LBFGSConfig,
    MuonConfig,
    OptimizerConfig,
    RmsPropConfig,
    RmsPropMomentum,
    SgdConfig,
)
from lightning_sched.optim.rules import muon
from lightning_sched.optim.step import batch, batching, update

from support.harness import BURN, burn_lines
from support.optimizers import ALL, ANY_SHAPE, name

PROBLEM = json.loads((BURN / "optimizer_problem.json").read_text())


def use_path(monkeypatch, path):
    if path != "fused":  # which is the default: a kernel of torch's or of ours, if there is one
        monkeypatch.setattr(update, "_run_our_kernel", lambda *_: False)
    if path == "blocks":
        monkeypatch.setattr(batch, "CPU_BLOCK", 5)
    elif path != "fused":  # an accelerator's code runs on the CPU too
        monkeypatch.setattr(batching, "_route", lambda row: batch.Route[path.upper()])


def solve_burns_problem(config, device="cpu", dtype=torch.float32, before_step=None):
    def tensor(values, shape):
        return torch.tensor(values, dtype=dtype, device=device).reshape(shape)

    params = [nn.Parameter(tensor(each["initial"], each["shape"])) for each in PROBLEM["params"]]
    optimizer = config.init(params)
    for step, lr in enumerate(PROBLEM["lrs"]):
        optimizer = before_step(step, optimizer) if before_step else optimizer
        for param, each in zip(params, PROBLEM["params"]):
            param.grad = each["grads"][step] and tensor(each["grads"][step], each["shape"])
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    return [param.flatten().tolist() for param in params]


def config_of(line):
    return OptimizerConfig.parse({line["optimizer"]: line["config"]})


def assert_like_burn(final, line):
    for ours, theirs in zip(final, line["final"], strict=True):
        assert ours == pytest.approx(theirs, abs=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("path", ["fused", "blocks", "accelerator", "plain"])
@pytest.mark.parametrize("line", burn_lines("optimizers.jsonl"))
def test_burns_figures_on_every_path(line, path, dtype, monkeypatch):
    use_path(monkeypatch, path)
    assert_like_burn(solve_burns_problem(config_of(line), dtype=dtype), line)
    assert json.loads(str(config_of(line))) == line["config"]


@pytest.mark.gpu
@pytest.mark.parametrize("line", burn_lines("optimizers.jsonl"))
def test_burns_figures_on_a_gpu(line):
    assert_like_burn(solve_burns_problem(config_of(line), device="cuda"), line)


@pytest.mark.parametrize("paths", [("fused", "plain"), ("plain", "fused")])
@pytest.mark.parametrize("line", burn_lines("optimizers.jsonl"))
def test_a_state_saved_on_one_path_resumes_on_another(line, paths, monkeypatch):
    def switch(step, optimizer):
        monkeypatch.undo()
        use_path(monkeypatch, paths[step >= 4])
        fresh = config_of(line).init(optimizer.param_groups[0]["params"])
        fresh.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return fresh

    assert_like_burn(solve_burns_problem(config_of(line), before_step=switch), line)


def train(config, shape, as_param=torch.clone, as_grad=torch.clone):
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(4, *shape, generator=generator).bfloat16().double()
    param = nn.Parameter(as_param(start))
    optimizer = config.init([param], lr=0.01)
    for grad in grads:
        param.grad = as_grad(grad)
        optimizer.step()
        assert torch.equal(param.grad.to_dense(), as_grad(grad).to_dense()), "the gradient is the user's"
    return param.detach()


@pytest.mark.parametrize("path", ["blocks", "accelerator", "plain"])
@pytest.mark.parametrize("config", ALL, ids=name)
def test_each_kernel_gives_what_the_formula_does(config, path, monkeypatch):
    expected = train(config, (7, 9))
    use_path(monkeypatch, path)
    torch.testing.assert_close(train(config, (7, 9)), expected)


def channels_last(tensor):
    return tensor.clone(memory_format=torch.channels_last)


def with_gaps(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


@pytest.mark.parametrize(
    ("as_param", "as_grad"),
    [
        (channels_last, channels_last),
        (channels_last, torch.clone),
        (torch.clone, channels_last),
        (with_gaps, with_gaps),
        (torch.clone, torch.Tensor.to_sparse),
    ],
)
@pytest.mark.parametrize("config", ANY_SHAPE, ids=name)
def test_layouts_give_the_same_result(config, as_param, as_grad, monkeypatch):
    expected = train(config, (3, 4, 5, 6))
    use_path(monkeypatch, "blocks")
    torch.testing.assert_close(train(config, (3, 4, 5, 6), as_param, as_grad), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("config", ALL, ids=name)
def test_16_bit_tensors_are_off_by_rounding_alone(config, dtype):
    def narrow(tensor):
        return tensor.to(dtype)

    result, expected = train(config, (40, 50), narrow, narrow), train(config, (40, 50))
    assert result.dtype == dtype
    is_close = torch.isclose(result.double(), expected, rtol=4 * torch.finfo(dtype).eps, atol=0.003)
    assert is_close.float().mean() > 0.99  # float16 cannot hold the square of the smallest gradients


@pytest.mark.parametrize("config", ANY_SHAPE, ids=name)
def test_complex_tensors_are_pairs_of_reals(config):
    def as_complex(tensor):
        return torch.view_as_complex(tensor.clone())

    torch.testing.assert_close(torch.view_as_real(train(config, (5, 2), as_complex, as_complex)), train(config, (5, 2)))


@pytest.mark.parametrize("config", ALL, ids=name)
def test_no_device_is_assumed_and_none_is_waited_for(config):
    param = nn.Parameter(torch.empty(4, 3, device="meta"))  # reading a value from it raises
    optimizer = config.init([param], lr=0.1)
    param.grad = torch.empty_like(param)
    optimizer.step()
    assert all(value.is_meta for key, value in optimizer.state[param].items() if key != "step")


def test_clipping_follows_the_closure():
    param = nn.Parameter(torch.zeros(1))
    optimizer = SgdConfig(gradient_clipping=GradientClippingConfig.Value(0.5)).init([param], lr=1)
    optimizer.step(lambda: (100 * param).sum().backward())
    assert param.item() == -0.5


def test_a_steady_gradient_keeps_centered_rmsprop_finite():
    param = nn.Parameter(torch.zeros(100))
    optimizer = RmsPropConfig(centered=True, alpha=0.5).init([param], lr=1e-6)
    param.grad = torch.linspace(0.1, 3, 100)
    for _ in range(60):
        optimizer.step()
    assert param.isfinite().all()


def test_rmsprops_momentum_stage():
    buffers = [torch.tensor([1.0])]
    (direction,) = RmsPropMomentum(0.5, 1.0).transform([torch.tensor([6.0])], [torch.tensor([4.0])], buffers)
    assert direction.item() == buffers[0].item() == 0.5 + 6 / 3


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
@pytest.mark.parametrize("emulated", [True, False])
def test_muon_in_bfloat16_is_torchs(emulated, monkeypatch):
    class Torchs:
        def init(self, params, lr):
            return torch.optim.Muon(params, lr=lr, weight_decay=0)

    monkeypatch.setattr(muon, "_CPU_LACKS_BFLOAT16", emulated)
    ours, theirs, wide = (
        train(config, (40, 20), torch.Tensor.float, torch.Tensor.float)
        for config in (MuonConfig(ns_dtype="bfloat16"), Torchs(), MuonConfig())
    )
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert not torch.equal(ours, wide)


def test_muon_ignores_autocast_and_refuses_vectors():
    expected = train(MuonConfig(), (8, 4), torch.Tensor.float, torch.Tensor.float)
    with torch.autocast("cpu"):
        assert torch.equal(train(MuonConfig(), (8, 4), torch.Tensor.float, torch.Tensor.float), expected)
    with pytest.raises(ConfigError, match=r"bias has the shape \[2\].*muon"):
        MuonConfig().init(nn.Linear(2, 2))


def test_lbfgs_finds_a_minimum():
    param = nn.Parameter(torch.zeros(2))
    optimizer = LBFGSConfig(line_search_fn="strongwolfe").init([param], lr=1)

    def closure():
        optimizer.zero_grad()
        loss = (param - torch.tensor([1.0, 2.0])).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert param.tolist() == pytest.approx([1, 2])


@pytest.mark.parametrize("config", [*ALL, LBFGSConfig()], ids=name)
def test_a_step_without_a_rate_names_the_callback(config):
    param = nn.Parameter(torch.zeros(2, 2))
    with pytest.raises(ConfigError, match="ScheduleCallback"):
        config.init([param]).step(lambda: param.sum().backward())
    assert not param.any()


def test_lbfgs_refuses_what_it_cannot_flatten():
    with pytest.raises(ConfigError, match="channels-last"):
        LBFGSConfig().init(nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last), lr=1).step(lambda: 0)


def test_a_pickled_optimizer_steps_on():
    optimizer = pickle.loads(pickle.dumps(SgdConfig().init(nn.Linear(1, 1, bias=False), lr=0.5)))
    (param,) = optimizer.param_groups[0]["params"]
    before, param.grad = param.item(), torch.ones_like(param)
    optimizer.step()
    assert param.item() == pytest.approx(before - 0.5)
