import pytest
import torch

from lightning_sched import ConfigError, Linear, ScheduleCallback, Scheduler

from support.harness import ManualProbe, Memory, close, fit


def test_a_setting_that_is_a_tensor_stays_one():
    betas = torch.tensor(0.9, dtype=torch.float64), torch.tensor(0.99, dtype=torch.float32)
    optimizer = torch.optim.Adam([{"params": [torch.zeros(1)], "betas": betas, "eps": torch.tensor([0.5])}])
    Scheduler(optimizer, 0.1, hyperparameters={"momentum": 0.25, "eps": 0.125})
    (group,) = optimizer.param_groups
    torch.testing.assert_close(group["betas"], (torch.tensor(0.25, dtype=torch.float64), betas[1]))
    torch.testing.assert_close(group["eps"], torch.tensor([0.125]))


def test_a_momentum_of_1_is_refused_by_its_key():
    with pytest.raises(ConfigError, match=r"^hyperparameters\.momentum: is 1 at step 2,"):
        Scheduler(torch.optim.SGD([torch.zeros(1)]), 0.1, total_steps=4, hyperparameters={"momentum": Linear(0, 1, 2)})


def test_a_second_optimizers_are_logged_under_its_number():
    logger, callback = Memory(), ScheduleCallback(0.1, hyperparameters={"dampening": 0.5})
    fit(callback, ManualProbe(), 1, max_epochs=1, logger=logger, log_every_n_steps=1)
    assert logger.values("dampening") == logger.values("dampening-1") == close([0.5])


def test_a_group_with_a_higher_decay_does_not_lower_the_others():
    def first_decays(parameters, first, last=1):
        groups = [{"params": [torch.zeros(1)]}, {"params": parameters, "weight_decay": 0.5}]
        optimizer = torch.optim.AdamW(groups, weight_decay=0.05)
        Scheduler(optimizer, 0.1, hyperparameters={"weight_decay": Linear(first, last, 10)})
        return [group["weight_decay"] for group in optimizer.param_groups]

    with pytest.raises(ConfigError, match=r"starts at one group's decay, 0\.05, .*highest, 0\.5,"):
        first_decays([torch.zeros(1)], 0.05)
    assert first_decays([torch.zeros(1)], 0.5) == close([0.05, 0.5])
    assert first_decays([], 0.05)[0] == 0.05
    assert first_decays([torch.zeros(1)], 0.05, last=0.5) == close([0.005, 0.05])
