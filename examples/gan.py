"""A GAN with two optimizers and two schedules, each on its own clock: python examples/gan.py"""

import lightning as L
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from lightning_sched import AdamConfig, Cooldown, Cosine, ScheduleCallback

BATCHES = 300
CRITIC_UPDATES = 2  # in each batch


class Gan(L.LightningModule):
    """Learns to draw numbers around 3."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = (nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 1)) for _ in range(2))

    def configure_optimizers(self):
        config = AdamConfig(beta_1=0.5)
        return [config.init(self.generator), config.init(self.critic)]

    def training_step(self, real):
        generator_optimizer, critic_optimizer = self.optimizers()
        for _ in range(CRITIC_UPDATES):
            fake = self.generator(torch.randn_like(real)).detach()
            self.descend(critic_optimizer, softplus(self.critic(fake)) + softplus(-self.critic(real)))
        fake = self.generator(torch.randn_like(real))
        self.descend(generator_optimizer, softplus(-self.critic(fake)))
        self.log("fake_mean", fake.mean(), prog_bar=True)

    def descend(self, optimizer, losses):
        optimizer.zero_grad()
        self.manual_backward(losses.mean())
        optimizer.step()


if __name__ == "__main__":
    L.seed_everything(0)
    # The critic makes more than one update in a batch, so the callback must be told the lengths.
    schedules = ScheduleCallback([Cosine(3e-3), Cooldown(5e-3, "50%")], total_steps=[BATCHES, CRITIC_UPDATES * BATCHES])
    data = DataLoader(3 + 0.5 * torch.randn(BATCHES * 64, 1), batch_size=64)
    L.Trainer(max_epochs=1, devices=1, log_every_n_steps=10, callbacks=[schedules]).fit(Gan(), data)
