"""Against the figures of Burn's own tests, and against other libraries."""

from functools import partial

import pytest
import pytorch_optimizer
import torch
import transformers.optimization
from torch import nn

from lightning_sched import (
    AdafactorConfig,
    ConfigError,
    Cosine,
    LambConfig,
    Linear,
    LionConfig,
    Scheduler,
    ScheduleWarning,
)

UNSCALED = {"relative_step": False, "scale_parameter": False}


@pytest.mark.parametrize(
    ("config", "lr", "grads", "weights"),
    [
        (
            LionConfig(weight_decay=0.1),
            0.1,
            [[0.5, -0.25, 0], [-0.1, 0.5, -2]],
            [[0.89, -1.88, 2.97], [0.9811, -1.9612, 3.0403]],
        ),
        (
            LambConfig(weight_decay=0.1),
            0.01,
            [[0.1, -0.2, 0.3], [-0.4, 0.5, -0.6]],
            [[0.9802435, -1.9784473, 2.9766512], [1.0127187, -1.9956441, 2.9814672]],
        ),
        (
            AdafactorConfig(epsilon_1=0.01, clip_threshold=0.75, **UNSCALED),
            0.2,
            [[0.2, -0.4, 0.7], [-0.1, 0.8, -0.5]],
            [[0.85913, -1.847205, 2.8440855], [0.9511715, -2.0468662, 2.982519]],
        ),
    ],
)
def test_burns_figures(config, lr, grads, weights):
    param = nn.Parameter(torch.tensor([1.0, -2.0, 3.0]))
    optimizer = config.init([param], lr=lr)
    for grad, expected in zip(grads, weights):
        param.grad = torch.tensor(grad)
        optimizer.step()
        assert param.tolist() == pytest.approx(expected, abs=1e-6)


def train(make, lr=0.01):
    generator = torch.Generator().manual_seed(0)
    params = [nn.Parameter(torch.randn(shape, generator=generator)) for shape in [(5,), (6, 4), (2, 3, 4)]]
    optimizer = getattr(make, "init", make)(params, lr=lr)
    for _ in range(20):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator)
        optimizer.step()
    return params


def torchs_adafactor(params, **settings):
    pytest.importorskip("torch", minversion="2.5")
    return torch.optim.Adafactor(params, **settings)


def timms(name, **settings):
    return lambda params, lr: getattr(pytest.importorskip("timm.optim"), name)(params, lr=lr, **settings)


@pytest.mark.parametrize(
    ("config", "peer"),
    [
        (LionConfig(weight_decay=0.1), partial(pytorch_optimizer.Lion, weight_decay=0.1)),
        pytest.param(LionConfig(weight_decay=0.1), timms("Lion", weight_decay=0.1), id="timm"),
        pytest.param(LambConfig(weight_decay=0.1), timms("Lamb", weight_decay=0.1, max_grad_norm=None), id="timm"),
        (LambConfig(weight_decay=0.1, use_trust_ratio=False), partial(torch.optim.AdamW, weight_decay=0.1, eps=1e-6)),
        (AdafactorConfig(weight_decay=0.1), partial(torchs_adafactor, weight_decay=0.1)),
        (AdafactorConfig(relative_step=False), partial(transformers.optimization.Adafactor, relative_step=False)),
        (
            AdafactorConfig(weight_decay=0.1, **UNSCALED),
            partial(transformers.optimization.Adafactor, weight_decay=0.1, **UNSCALED),
        ),
    ],
)
def test_another_librarys_weights(config, peer):
    torch.testing.assert_close(train(config), train(peer))


def test_lambs_update_has_the_norm_of_its_weight_unless_that_is_0():
    params = [nn.Parameter(torch.tensor(values)) for values in ([300.0, 400.0], [0.0, 0.0])]
    params[0].grad, params[1].grad = torch.tensor([1.0, 0.0]), torch.tensor([1.0, 0.0])
    LambConfig().init(params, lr=0.1).step()
    assert [param.tolist() for param in params] == [pytest.approx([250, 400]), pytest.approx([-0.1, 0], abs=1e-6)]


def test_adafactors_relative_step_caps_the_rate_with_a_notice_before_the_run():
    optimizer = AdafactorConfig().init([torch.zeros(1, requires_grad=True)])
    with pytest.warns(ScheduleWarning, match="update 5 gets 0.447 in the place of 0.5.*relative_step=False"):
        Scheduler(optimizer, 0.5, total_steps=10)
    Scheduler(optimizer, 0.5, total_steps=4)
    ours = train(AdafactorConfig(), lr=0.5)
    torch.testing.assert_close(ours, train(torchs_adafactor, lr=0.5))
    assert not torch.allclose(train(AdafactorConfig(relative_step=False), lr=0.5)[0], ours[0])


def test_adafactor_keeps_a_row_and_a_column_in_float32():
    param = nn.Parameter(torch.ones(2, 30, 40, dtype=torch.bfloat16))
    optimizer, param.grad = AdafactorConfig(compensated=False).init([param], lr=0.01), torch.zeros_like(param)
    optimizer.step()
    sizes = {key: (value.numel(), value.dtype) for key, value in optimizer.state[param].items() if key != "step"}
    assert sizes == {"row_var": (60, torch.float32), "col_var": (80, torch.float32)}
    assert (param == 1).all()


@pytest.mark.parametrize("field", ["epsilon_1", "epsilon_2", "clip_threshold", "decay_rate"])
def test_adafactors_bounds(field):
    with pytest.raises(ConfigError, match=f"{field}: must be (above|below) 0"):
        AdafactorConfig(**{field: 0})


def test_lions_momentum_and_decay_can_be_scheduled():
    optimizer = LionConfig(weight_decay=0.1).init(nn.Linear(1, 1))
    Scheduler(
        optimizer, Cosine(0.1), total_steps=4, hyperparameters={"momentum": Linear(0.5, 0.9), "weight_decay": 0.3}
    )
    assert (optimizer.param_groups[0]["betas"], optimizer.param_groups[0]["weight_decay"]) == ((0.5, 0.99), 0.3)
