"""litgpt's pretraining schedule, at a small size: a Fabric loop with a budget in tokens.

The rate rises from 0 for a number of updates, and then falls along a cosine until the tokens are used up. litgpt counts
in micro-batches, and an update there has the rate of its last one. Here it has that of its first.
"""

import argparse

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from torch import nn

from lightning_sched import AdamWConfig, Cosine, Scheduler, Warmup

VOCABULARY, CONTEXT, MICRO_BATCH, ACCUMULATION = 32, 16, 4, 2

# At full size the warmup is 2,000 updates, and the budget "3T tokens".
SCHEDULE = Warmup(Cosine(4e-4, min_lr=4e-5), 10, initial_lr=0)
BUDGET = "12.8k tokens"


def next_batch(device: torch.device) -> torch.Tensor:
    """Texts in which each token is one more than the last."""
    starts = torch.randint(VOCABULARY, (MICRO_BATCH, 1), device=device)
    return (starts + torch.arange(CONTEXT + 1, device=device)) % VOCABULARY


def train(fabric: Fabric) -> None:
    fabric.seed_everything(fabric.global_rank)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 64), nn.Linear(64, VOCABULARY))
    optimizer = AdamWConfig(beta_2=0.95, epsilon=1e-8, weight_decay=0.1).init(model)
    model, optimizer = fabric.setup(model, optimizer)
    scheduler = Scheduler(optimizer, SCHEDULE, budget=BUDGET)

    while not scheduler.finished:
        for index in range(ACCUMULATION):
            batch = next_batch(fabric.device)
            with fabric.no_backward_sync(model, enabled=index < ACCUMULATION - 1):
                loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
                fabric.backward(loss / ACCUMULATION)
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step(tokens=CONTEXT * MICRO_BATCH * ACCUMULATION * fabric.world_size)
        fabric.log_dict({"loss": loss, **scheduler.metrics}, step=scheduler.last_epoch - 1)
    fabric.logger.finalize("success")
    fabric.print(f"The budget took {scheduler.last_epoch} updates, and the last loss is {loss.item():.3f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    logger = CSVLogger("outputs", "litgpt")
    Fabric(devices=parser.parse_args().devices, loggers=logger).launch(train)
