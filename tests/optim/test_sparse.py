import pytest
import torch
from torch import nn

from lightning_sched import AdaGradConfig, GradientClippingConfig, SgdConfig

from support.optimizers import NORM, name

LEAVE_OTHER_ROWS = [
    SgdConfig(),
    SgdConfig(gradient_clipping=GradientClippingConfig.Value(0.5)),
    AdaGradConfig(lr_decay=0.1),
    AdaGradConfig(grad_clipping=NORM),
]


def train(config, is_sparse, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    table = nn.Embedding(20, 3, sparse=is_sparse).to(device, dtype)
    optimizer = config.init(table, lr=0.1)
    for rows in ([1, 1, 7], [], [7, 2, 1, 7]):
        optimizer.zero_grad()
        table(torch.tensor(rows, dtype=torch.long, device=device)).square().sum().backward()
        optimizer.step()
    return table.weight, optimizer.state[table.weight]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "config", [*LEAVE_OTHER_ROWS, SgdConfig(momentum=0.9), AdaGradConfig(weight_decay=0.1)], ids=name
)
def test_a_sparse_gradient_gives_what_a_dense_one_does(config, dtype, device):
    tolerance = {"atol": 0.01, "rtol": 0.01} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(train(config, True, dtype, device), train(config, False, dtype, device), **tolerance)


@pytest.mark.parametrize("config", LEAVE_OTHER_ROWS, ids=name)
def test_a_step_makes_no_tensor_of_the_tables_size(config):
    table = nn.Embedding(100_000, 4, sparse=True)
    optimizer = config.init(table, lr=0.1)
    table(torch.tensor([3, 5, 3])).sum().backward()
    optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert 0 <= max(event.cpu_memory_usage for event in profile.events()) < 1000
