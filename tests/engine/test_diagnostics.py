"""`diagnostics_every`, against norms that the tests take of whole copies of the weights."""

import pytest
import torch
from torch import nn

import lightning_sched as ls

from support.harness import Memory, Probe, close, fit

RULES = [{"name": "head", "match": "2.*", "lr_scale": 10}]


def norm(tensors):
    return torch.cat([each.detach().double().flatten() for each in tensors]).norm().item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [ls.LionConfig().init, torch.optim.AdamW, torch.optim.SGD])
def test_the_numbers_are_those_of_the_real_weights(make, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(64, 256, 3), nn.Flatten(), nn.Linear(256, 4))
    model = model.to(dtype, memory_format=torch.channels_last)
    optimizer = make(ls.param_groups(model, RULES))
    scheduler = ls.Scheduler(optimizer, 0.01, diagnostics_every=2, guard={"max_norm": 0.5})
    for step in range(4):
        model(torch.randn(8, 64, 3, 3, dtype=dtype)).square().mean().backward()
        before = {layer: [p.detach().clone() for p in layer.parameters()] for layer in (model[0], model[2])}
        gradients = {layer: norm(p.grad for p in layer.parameters()) for layer in before}
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        expected = {}
        for name, (layer, old) in zip(["default", "head"], before.items()) if step % 2 else ():
            change = norm(new.double() - each.double() for new, each in zip(layer.parameters(), old))
            expected[f"grad_norm/{name}"] = gradients[layer]
            expected[f"weight_rms/{name}"] = norm(old) / sum(each.numel() for each in old) ** 0.5
            expected[f"update_ratio/{name}"] = change / norm(old)
        measured = {key: value for key, value in scheduler.metrics.items() if "/" in key and not key.startswith("lr")}
        assert measured == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("make", [ls.SgdConfig().init, ls.LBFGSConfig(max_iter=1).init])
def test_the_callback_logs_them_whatever_the_trainers_interval(make):
    logger, callback = Memory(), ls.ScheduleCallback(0.5, diagnostics_every=3)
    fit(callback, Probe(make), 14, max_epochs=1, logger=logger, accumulate_grad_batches=2)
    assert logger.series["grad_norm/default"] == {2: 1, 5: 1}
    assert logger.series["weight_rms/default"] == {2: 1, 5: 2.5}
    assert logger.series["update_ratio/default"] == close({2: 0.5, 5: 0.2})
    assert "grad_norm" not in logger.series


def test_weights_at_0_have_no_ratio():
    logger = Memory()
    fit(ls.ScheduleCallback(0.5, diagnostics_every=1), max_steps=2, logger=logger)
    assert logger.series["update_ratio/group0"] == {1: 1}


@pytest.mark.parametrize("options", [{"diagnostics_every": 0}, {"diagnostics_every": 5, "log_name": None}])
def test_bad_values(options):
    with pytest.raises(ls.ConfigError, match="diagnostics_every: "):
        ls.ScheduleCallback(0.1, **options)
