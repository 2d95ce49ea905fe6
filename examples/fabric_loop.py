"""A Fabric loop that resumes. Run python examples/fabric_loop.py --stop-at 80, and then again without the flag."""

import argparse
from pathlib import Path

import torch
from lightning.fabric import Fabric
from torch import nn

from lightning_sched import AdamWConfig, Cosine, Scheduler, Warmup

CHECKPOINT = Path("outputs/fabric_loop.ckpt")


def train(fabric: Fabric, stop_at: int | None) -> None:
    """Learns a sine."""
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = AdamWConfig(weight_decay=0.01).init(model, groups="no_decay")
    model, optimizer = fabric.setup(model, optimizer)
    scheduler = Scheduler(optimizer, Warmup(Cosine(3e-2), "5%"), total_steps=200)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if CHECKPOINT.exists():
        fabric.load(CHECKPOINT, state)

    while not scheduler.finished and scheduler.last_epoch != stop_at:
        x = 6 * torch.rand(32, 1, device=fabric.device) - 3
        loss = nn.functional.mse_loss(model(x), x.sin())
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if scheduler.last_epoch % 20 == 0:
            fabric.print(f"step {scheduler.last_epoch:3}  loss {loss.item():.4f}  lr {scheduler.metrics['lr']:.3g}")
            fabric.save(CHECKPOINT, state)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--stop-at", type=int, help="stop after this many updates, as a pre-empted job would")
    arguments = parser.parse_args()
    Fabric(devices=arguments.devices).launch(train, arguments.stop_at)
