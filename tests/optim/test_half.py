"""16-bit parameters must move as float32 ones do, however small the updates are."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import lightning_sched as ls
from lightning_sched import AdamWConfig, Scheduler, ScheduleWarning

from support.harness import Probe, fit, messages, needs
from support.loops import save
from support.optimizers import ALL, name

ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def problem(dtype, device="cpu"):
    """Weights near 0.1, whose resolution in bfloat16 is 5e-4, and a steady gradient."""
    generator = torch.Generator().manual_seed(0)
    weights, grad = (0.05 + 0.1 * torch.rand(2, 24, 32, generator=generator)).bfloat16().to(device, dtype)
    param = nn.Parameter(weights.clone())
    param.grad = grad.clone()
    return param


def distances(config, dtype, lr, steps=1500, device="cpu"):
    param = problem(dtype, device)
    optimizer = config.init([param], lr=lr)
    for _ in range(steps):
        optimizer.step()
    compensation = optimizer.state[param].get("compensation", 0)
    return problem(torch.float32, device) - param.float(), compensation


@ON_EACH_DEVICE
@pytest.mark.parametrize("config", ALL, ids=name)
def test_small_updates_add_up_as_in_float32(config, device):
    lr = min(1e-5 * 0.03 / distances(config, torch.float32, 1e-5)[0].abs().mean().item(), 0.02)  # to move by 0.03
    (ours, _), (expected, _) = (distances(config, each, lr, device=device) for each in (torch.bfloat16, torch.float32))
    assert ours.abs().mean().item() == pytest.approx(expected.abs().mean().item(), rel=0.03)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lr", [2e-5, 1e-7])
def test_each_weight_keeps_its_updates_even_below_the_resolution_of_the_compensation(dtype, lr):
    (moved, compensation), (expected, _) = (distances(AdamWConfig(), each, lr) for each in (dtype, torch.float32))
    torch.testing.assert_close(moved - compensation, expected, rtol=0.03, atol=0)


@pytest.mark.parametrize("config", [ls.AdamConfig(), ls.AdaGradConfig()], ids=name)
def test_second_moments_keep_growing_without_compensation_too(config):
    states = []
    for param in (problem(torch.bfloat16), problem(torch.float32)):
        optimizer = config.with_compensated(False).init([param], lr=0)
        for _ in range(1500):
            optimizer.step()
        states.append(optimizer.state[param])
    assert states[0].keys() == states[1].keys()
    for key in states[0]:
        torch.testing.assert_close(
            states[0][key].float(), states[1][key], rtol=0.02 if key == "exp_avg" else 1e-4, atol=0
        )


@ON_EACH_DEVICE
def test_cautious_decay_does_not_round_away(device):
    config = AdamWConfig(weight_decay=1.0, cautious_weight_decay=True)
    ours, expected, without = (
        distances(each, dtype, 1e-4, 300, device)[0].mean().item()
        for each, dtype in [(config, torch.bfloat16), (config, torch.float32), (AdamWConfig(), torch.float32)]
    )
    assert ours - without == pytest.approx(expected - without, rel=0.03)


def test_nothing_moves_at_rate_0_or_without_compensation():
    assert not distances(AdamWConfig(), torch.bfloat16, 0, 50)[0].any()
    assert not distances(AdamWConfig(compensated=False), torch.bfloat16, 2e-5, 50)[0].any()


def test_adamw_takes_12_bytes_a_parameter():
    param = problem(torch.bfloat16)
    optimizer = AdamWConfig().init([param], lr=0.1)
    optimizer.step()
    tensors = [param, param.grad, *(value for key, value in optimizer.state[param].items() if key != "step")]
    assert sum(tensor.nbytes for tensor in tensors) == 12 * param.numel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("config", ALL, ids=name)
def test_a_resume_is_exact(config, dtype):
    param = problem(dtype)
    optimizer = config.init([param], lr=1e-4)
    for _ in range(7):
        optimizer.step()
    resumed = copy.deepcopy(param)
    other = config.init([resumed])
    other.load_state_dict(*save(optimizer))
    resumed.grad = param.grad
    for each in [optimizer, other] * 7:
        each.step()
    torch.testing.assert_close((resumed, other.state[resumed]), (param, optimizer.state[param]), rtol=0, atol=0)


def test_a_state_with_16_bit_moments_and_no_compensation_goes_on():
    param = problem(torch.bfloat16)
    theirs = torch.optim.AdamW([param], lr=1e-5, eps=1e-5)
    theirs.step()
    optimizer = AdamWConfig().init([param])
    optimizer.load_state_dict(theirs.state_dict())
    optimizer.step()
    state = optimizer.state[param]
    assert (state["step"], state["exp_avg_sq"].dtype) == (2, torch.float32)
    assert state["compensation"].float().mean().item() == pytest.approx(-1e-5, rel=0.02)


@pytest.mark.parametrize("policy", ["config", "checkpoint", "error"])
def test_compensation_may_be_switched_at_a_resume(policy, caplog):
    def run(is_compensated, **arguments):
        model = Probe(AdamWConfig(compensated=is_compensated).init)
        fit(ls.ScheduleCallback(0.1, on_resume=policy), model, precision="bf16-true", save=True, **arguments)
        return "compensation" in model.trainer.optimizers[0].state[model.w]

    assert [run(True, max_steps=1), run(False, max_steps=2, ckpt=1), run(True, max_steps=3, ckpt=2)] == [
        True,
        False,
        True,
    ]
    assert messages(caplog) == []


def test_only_without_compensation_is_a_small_rate_warned_of():
    Scheduler(AdamWConfig().init([problem(torch.bfloat16)]), 2e-5)
    with pytest.warns(ScheduleWarning, match="round away"):
        Scheduler(AdamWConfig(compensated=False).init([problem(torch.bfloat16)]), 2e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_that_are_pruned_stay_0(dtype):
    param = problem(dtype)
    optimizer = ls.SgdConfig().init([param], lr=1e-3)
    optimizer.step()
    param.data[:5], param.grad[:5] = 0, 0
    for _ in range(3):
        optimizer.step()
    assert not param[:5].any()


def test_float16_is_compensated_near_0_too():
    param = nn.Parameter(torch.zeros(4, dtype=torch.float16))
    optimizer, param.grad = ls.SgdConfig().init([param], lr=2e-5), torch.full_like(param, -(2**-10))
    for _ in range(1500):
        optimizer.step()
    assert param.tolist() == pytest.approx([1500 * 2e-5 / 2**10] * 4, rel=0.01)


@ON_EACH_DEVICE
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("config", [ls.SgdConfig(), AdamWConfig(weight_decay=0)], ids=name)
def test_what_is_not_finite_stays_so(config, dtype, device):
    param = nn.Parameter(torch.tensor([-torch.inf, 1.0], dtype=dtype, device=device))
    optimizer, param.grad = config.init([param], lr=0.1), torch.zeros_like(param)
    param.grad.view(torch.int16)[1] = 0x7FFF  # the NaN with every bit set, as GPUs make it
    for _ in range(2):
        optimizer.step()
        assert param[0] == -torch.inf and param[1].isnan()


def test_the_entries_of_a_sparse_gradient_are_summed_in_float32():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 2, dtype=torch.bfloat16), freeze=False, sparse=True)
    table(torch.ones(2000, dtype=torch.long)).sum().backward()
    ls.SgdConfig().init(table, lr=1e-3).step()
    assert table.weight[1].tolist() == [-2, -2]


@needs(torch="2.7")
def test_a_distributed_checkpoint_without_a_compensation_loads_as_a_partial_one():
    def saved_state(is_compensated):
        model = nn.Linear(2, 2, dtype=torch.bfloat16)
        return get_optimizer_state_dict(model, AdamWConfig(compensated=is_compensated).init(model, lr=0.1))

    old, new = saved_state(False), saved_state(True)
    assert old["param_groups"][0].keys().isdisjoint({"compensated", "compiled"})
    old["state"]["weight"]["exp_avg_sq"].fill_(3)
    dcp.save(old, checkpoint_id="old", no_dist=True)
    dcp.load(new, checkpoint_id="old", no_dist=True, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert (new["state"]["weight"]["exp_avg_sq"] == 3).all()


@ON_EACH_DEVICE
@pytest.mark.parametrize("config", [AdamWConfig(), ls.RmsPropConfig(), ls.LionConfig()], ids=name)
def test_small_tensors_beside_large_ones_end_as_each_does_alone(config, device):
    def made():
        torch.manual_seed(0)
        tensors = [torch.randn(shape) for shape in [(64,), (0, 5), (1500, 1408), (2, 4, 4, 4), (0,), (8, 8)]]
        tensors[3] = tensors[3].to(memory_format=torch.channels_last)
        params = [nn.Parameter(tensor.to(device, torch.bfloat16)) for tensor in tensors]
        for param in params:
            param.grad = torch.randn_like(param)
        return params

    together, alone = made(), made()
    optimizers = [config.init(params, lr=1e-3) for params in [together, *([param] for param in alone)]]
    for optimizer in optimizers * 3:
        optimizer.step()
    torch.testing.assert_close(together, alone, rtol=0, atol=0)
    states = [each.state[param] for each, param in zip(optimizers[1:], alone)]
    torch.testing.assert_close([optimizers[0].state[param] for param in together], states, rtol=0, atol=0)
