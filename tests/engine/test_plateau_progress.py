import json

import pytest
import torch

from lightning_sched import Linear, Plateau, Scheduler, Warmup
from lightning_sched.plan.plateau import EpochValue, PlateauProgress


@pytest.mark.parametrize(
    ("fields", "values", "scales"),
    [
        ({"mode": "max"}, [1, 2, 2, 1], [1, 1, 0.5, 0.25]),
        ({"mode": "max", "threshold": 0.1}, [10, 11.5, 12.5], [1, 1, 0.5]),
        ({"threshold": 0.1}, [10, 8.5, 7.7], [1, 1, 0.5]),
        ({"threshold": 0}, [1, 1], [1, 0.5]),
        ({"cooldown": 2}, [1, 1, 1, 1, 1], [1, 0.5, 0.5, 0.5, 0.25]),
    ],
)
def test_cuts(fields, values, scales):
    progress = PlateauProgress(Plateau("metric", factor=0.5, patience=0, **fields))
    assert [(progress := progress.after(value)).scale for value in values] == scales


@pytest.mark.parametrize(
    ("earlier", "later", "whole"),
    [
        ((2.0, 3), (6.0, 5), (4.5, 8)),
        ((2.0, 3), (None, 0), (2.0, 3)),
        ((None, 3), (6.0, 5), (6.0, 5)),
        ((2.0, 0), (6.0, 5), (6.0, 5)),
        ((2.0, 3), (6.0, 0), (6.0, 0)),
    ],
)
def test_the_parts_of_an_epoch_are_joined_by_their_weights(earlier, later, whole):
    assert EpochValue(*earlier).followed_by(EpochValue(*later)) == EpochValue(*whole)


@pytest.mark.parametrize(
    ("schedule", "step", "is_cut"),
    [
        (Warmup(Linear(1.0, 0.0), 3), 2, False),
        (Warmup(Linear(1.0, 0.0), 3), 3, True),
        (lambda t: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.0][t], 6, False),
        (lambda t: [0.1, 0.2, 0.3, 0.4, 0.5, 0.5, 0.6][t], 6, True),
    ],
)
def test_values_are_ignored_only_while_the_rate_has_risen_at_every_update(schedule, step, is_cut):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    scheduler = Scheduler(optimizer, schedule, total_steps=6, plateau=Plateau("metric", factor=0.5, patience=0))
    scheduler.load_state_dict({}, step=step)
    for _ in range(2):
        scheduler.observe(1.0)
    assert json.loads(scheduler.state_dict()["state"])["plateau"]["scale"] == (0.5 if is_cut else 1)
