"""A plain training loop. Its loss is the sum of the weights, so under SGD a weight moves by exactly the rate."""

import io

import torch


class Weights(torch.nn.Module):
    def __init__(self, names="w"):
        super().__init__()
        for name in names:
            self.register_parameter(name, torch.nn.Parameter(torch.zeros(1, dtype=torch.float64)))

    def forward(self, batch=None):
        return sum(weight.sum() for weight in self.parameters())

    def read(self):
        return {name: weight.item() for name, weight in self.named_parameters()}


def update(model, optimizer):
    """Make one update, and return how far each weight moved."""
    before = model.read()
    model().backward()
    optimizer.step()
    model.zero_grad()
    return {name: before[name] - after for name, after in model.read().items()}


def loop(model, optimizer, scheduler, count):
    """Make `count` scheduled updates, and return each weight's moves."""
    moves = {name: [] for name in model.read()}
    for _ in range(count):
        for name, move in update(model, optimizer).items():
            moves[name].append(move)
        scheduler.step()
    return moves


def save(*parts):
    """The parts' states, as they come back from a file."""
    file = io.BytesIO()
    torch.save([part.state_dict() for part in parts], file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def load(parts, states, scheduler_first=False):
    pairs = list(zip(parts, states, strict=True))
    for part, state in reversed(pairs) if scheduler_first else pairs:
        part.load_state_dict(state)
