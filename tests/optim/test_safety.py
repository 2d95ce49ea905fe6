"""What torch's fused kernels would not check."""

import copy
import weakref
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import lightning_sched as ls
from lightning_sched import AdamWConfig, ConfigError
from lightning_sched.optim.step.half import noise_for
from lightning_sched.optim.step.kernel import back_end

from support.harness import needs
from support.optimizers import ALL, name


def step(model, optimizer):
    optimizer.zero_grad()
    sum(param.square().sum() for param in model.parameters()).backward()
    optimizer.step()


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.Embedding(6, 4))


@pytest.mark.parametrize("shape", [(600, 4), (2, 4), (4, 6)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("config", [each for each in ALL if each != ls.SgdConfig()], ids=name)
def test_a_resized_parameter_is_named_before_anything_is_written(config, dtype, shape):
    model = two_layers().to(dtype)
    optimizer = config.init(model, lr=0.1, groups=[{"match": "1.*", "lr_scale": 0.5}])
    step(model, optimizer)
    model[1].weight.data = torch.ones(shape, dtype=dtype)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    with pytest.raises(ConfigError, match=rf"1\.weight has the shape \[{shape[0]}, {shape[1]}\], and its "):
        step(model, optimizer)
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    del optimizer.state[model[1].weight]
    step(model, optimizer)
    assert not torch.equal(model[1].weight, before[0]["1.weight"])


def test_a_gradient_from_before_a_resize_is_refused():
    model = two_layers()
    optimizer = ls.SgdConfig().init(model, lr=0.1)
    step(model, optimizer)
    model[1].weight.data = torch.ones(600, 4)
    with pytest.raises(ConfigError, match=r"and its gradient \[6, 4\]"):
        optimizer.step()


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
@pytest.mark.parametrize("config", ALL, ids=name)
def test_the_moments_follow_a_model_that_is_cast(config, dtypes):
    models = two_layers().to(dtypes[0]), two_layers()
    for model, later in zip(models, (dtypes[1], torch.float32)):
        optimizer = config.init(model, lr=0.01)
        step(model, optimizer)
        step(model.to(later), optimizer)
    torch.testing.assert_close(models[0].float().state_dict(), models[1].state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("config", ALL, ids=name)
def test_the_moments_follow_a_model_that_is_moved(config):
    models = two_layers(), two_layers()
    for model, devices in zip(models, (("cpu", "cuda", "cpu"), ("cpu",) * 3)):
        optimizer = config.init(model, lr=0.01)
        for device in devices:
            step(model.to(device), optimizer)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("config", ALL, ids=name)
def test_autograd_notices_a_step_between_two_backward_passes(config):
    model = two_layers()
    optimizer = config.init(model, lr=0.1)
    for _ in range(2):
        loss = model[0].weight.square().sum()
        loss.backward(retain_graph=True)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("config", ALL, ids=name)
def test_a_gradient_that_is_not_finite_is_left_as_it_is_and_spoils_no_other_tensor(config):
    model = two_layers()
    optimizer = config.init(model, lr=0.1)
    for _ in range(2):
        model[0].weight.grad, model[1].weight.grad = torch.full((4, 4), torch.inf), torch.ones(6, 4)
        optimizer.step()
        assert (model[0].weight.grad == torch.inf).all()
    assert model[1].weight.isfinite().all()


@pytest.mark.parametrize(
    ("config", "peer"),
    [
        (ls.SgdConfig(momentum=0.9, weight_decay=0.1), {"momentum": 0.9, "weight_decay": 0.1}),
        (AdamWConfig(epsilon=1e-8, weight_decay=0.01), {}),
    ],
)
def test_maximize_is_honoured_in_a_group_and_in_torchs_state(config, peer):
    make = torch.optim.SGD if peer else torch.optim.AdamW
    theirs, grouped, loaded = two_layers(), two_layers(), two_layers()
    optimizers = [make(theirs.parameters(), lr=0.1, maximize=True, **peer)]
    optimizers += [config.init([{"params": grouped.parameters(), "maximize": True}], lr=0.1), config.init(loaded)]
    optimizers[2].load_state_dict(optimizers[0].state_dict())
    for model, optimizer in [*zip((theirs, grouped, loaded), optimizers)] * 3:
        step(model, optimizer)
    torch.testing.assert_close([grouped.state_dict(), loaded.state_dict()], [theirs.state_dict()] * 2)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (ls.AdamConfig(), "decoupled_weight_decay"),
        (ls.AdaGradConfig(), "initial_accumulator_value"),
        (ls.SgdConfig(), "differentiable"),
    ],
)
def test_a_setting_of_torchs_that_we_lack_is_refused(config, key):
    with pytest.raises(ConfigError, match=f"^{key}: "):
        config.init([{"params": two_layers().parameters(), key: True}], lr=0.1)


def test_a_subclass_of_a_config_has_its_rule(own_configs):
    @dataclass(frozen=True, kw_only=True)
    class MyAdamW(AdamWConfig):
        beta_2: float = 0.95

    models = two_layers(), two_layers()
    for model, config in zip(models, (MyAdamW(), AdamWConfig(beta_2=0.95))):
        optimizer = config.init(model, lr=0.1, groups=[{"match": "1.*", "lr_scale": 0.5}])
        for _ in range(3):
            step(model, optimizer)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("config", ALL, ids=name)
def test_a_tensor_rate_on_a_device_is_not_read(config):
    model = two_layers().to("meta")  # reading a value from it raises
    optimizer = config.init(model, lr=torch.tensor(0.1, device="meta"))
    step(model, optimizer)
    assert optimizer.state[model[0].weight]["step"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("config", ALL, ids=name)
def test_a_tensor_rate_on_a_gpu_is_used_without_waiting_for_it(config, dtype):
    models = two_layers().to("cuda", dtype), two_layers().to("cuda", dtype)
    for model, lr in zip(models, (torch.tensor(0.01, device="cuda"), 0.01)):
        optimizer = config.init(model, lr=lr)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(3):
                step(model, optimizer)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


@pytest.mark.gpu
def test_a_step_within_a_cuda_graph_is_refused():
    model = two_layers().cuda()
    optimizer = AdamWConfig().init(model, lr=0.1)
    step(model, optimizer)
    with pytest.raises(ConfigError, match="a CUDA graph would freeze"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


@pytest.mark.parametrize("size", [4, 20_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parameters_on_the_same_memory_each_make_their_update(dtype, size):
    first = nn.Parameter(torch.zeros(size, dtype=dtype))
    second = nn.Parameter(first.data)
    first.grad, second.grad = torch.ones_like(first), 2 * torch.ones_like(first)
    ls.SgdConfig().init([first, second], lr=0.125).step()
    assert set(first.tolist()) == {-0.375}


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: torch.ones(2, 2, dtype=torch.cfloat).mH, "conjugated"),
        (lambda: torch.ones(2, dtype=torch.chalf), "complex32"),
    ],
)
def test_complex_tensors_that_cannot_be_updated_are_refused(make, problem):
    param = nn.Parameter(make())
    param.grad = torch.ones_like(param)
    with pytest.raises(ConfigError, match=problem):
        AdamWConfig().init([param], lr=0.1).step()


def test_a_gradient_that_autograd_has_negated_lazily():
    param = nn.Parameter(torch.tensor(0.0))
    optimizer = ls.SgdConfig().init([param], lr=0.25)
    for _ in range(2):
        optimizer.zero_grad()
        (torch.complex(torch.ones(()), param).conj() * 1j).real.backward()
        optimizer.step()
    assert param.item() == -0.5


def test_float16_gradients_are_clipped_in_float32():
    def moved(clipping, lr):
        param = nn.Parameter(torch.zeros(10_000, dtype=torch.float16))
        param.grad = torch.ones_like(param)
        ls.SgdConfig(gradient_clipping=clipping).init([param], lr=lr).step()
        return param.float().norm().item()

    assert moved(ls.GradientClippingConfig.Value(1e5), lr=1.0) == 100
    assert moved(ls.GradientClippingConfig.Norm(1e-6), lr=1e6) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("config", [ls.SgdConfig(), ls.LionConfig(), ls.LambConfig(use_trust_ratio=False)], ids=name)
def test_a_masked_logit_stays_masked(config):
    logits = nn.Parameter(torch.tensor([0.0, -torch.inf, 0.0]))
    logits.softmax(0)[0].backward()
    config.init([logits], lr=0.1).step()
    assert logits[1] == -torch.inf
    assert logits[0] < 0 < logits[2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_strided", [False, True])
def test_a_nan_gradient_shows_in_the_weight_under_lion(dtype, is_strided):
    weight = torch.ones(4, dtype=dtype)[:: 1 + is_strided].requires_grad_()
    weight.grad = torch.ones_like(weight).index_fill_(0, torch.tensor(0), torch.nan)
    ls.LionConfig().init([weight], lr=0.5).step()
    assert weight[0].isnan()
    assert weight[1] == 0.5


@pytest.mark.parametrize(
    "config", [ls.SgdConfig(gradient_clipping={"norm": 1}), ls.LambConfig(), ls.AdafactorConfig(relative_step=False)]
)
def test_the_norm_of_a_huge_tensor_is_right(config):
    size = 2**24 + 5
    weight = torch.full((size,), 0.3, requires_grad=True)
    weight.grad = torch.full((size,), 0.7)
    rate = 0.15 * size**0.5 if isinstance(config, ls.SgdConfig) else 0.5
    config.init([weight], lr=rate).step()
    assert weight[-1].item() == pytest.approx(0.15, rel=1e-5)


def test_a_group_with_another_optimizer_takes_nothing_from_the_outer_one():
    rule = ls.ParamGroup(match="bias", optimizer=ls.LionConfig())
    mixed = (
        ls.SgdConfig(momentum=0.9, compensated=False).init(torch.nn.Linear(1, 1), 0.1, [rule]).groups_with_flags()[1]
    )
    (alone,) = ls.LionConfig().init(torch.nn.Linear(1, 1), 0.1).groups_with_flags()
    assert mixed.keys() == alone.keys()
    assert mixed["compensated"]


@pytest.mark.parametrize("interval", [21, 55, 89, 233, 1024, 65536])
def test_the_noise_of_rounding_is_even_for_a_weight_with_rare_gradients(interval):
    quarters = Counter(noise_for(1 + interval * i) // 2**14 for i in range(400))
    assert min(quarters[each] for each in range(4)) >= 60


@needs(torch="2.5")
@pytest.mark.parametrize("compensated", [False, True])
def test_a_flattened_distributed_state_resumes(compensated):
    from torch.distributed.checkpoint import state_dict as dcp

    def build():
        model = torch.nn.Linear(2, 1)
        return model, ls.AdamWConfig(compensated=compensated).init(model, 0.1, "no_decay")

    first, second, options = build(), build(), dcp.StateDictOptions(flatten_optimizer_state_dict=True)
    first[0](torch.ones(2)).backward()
    first[1].step()
    dcp.set_optimizer_state_dict(*second, dcp.get_optimizer_state_dict(*first, options=options), options=options)
    torch.testing.assert_close(second[1].state[second[0].bias], first[1].state[first[0].bias])


def test_parameters_that_are_swapped_out_of_the_groups_are_freed():
    model = torch.nn.Linear(2, 1)
    model.bias.requires_grad_(False)
    optimizer, old = ls.AdamWConfig().init(model, 0.1), list(map(weakref.ref, model.parameters()))
    model = torch.nn.Linear(2, 1)
    optimizer.param_groups[0]["params"] = [model.weight]
    assert old[0]() is None
    optimizer.step()
    assert old[1]() is None


def test_a_kernel_is_refused_on_mps_and_never_chosen_there():
    assert back_end("mps", is_required=False) is None
    with pytest.raises(ConfigError, match="no kernel for mps"):
        back_end("mps", is_required=True)
