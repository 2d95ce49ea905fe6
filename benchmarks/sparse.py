"""A step on 256 rows of a sparse table. Each ratio is our time over torch's, from one run."""

from functools import partial

import torch
from timing import describe_machine, interleaved

import lightning_sched as ls

CASES = {"Sgd": (ls.SgdConfig(), torch.optim.SGD), "AdaGrad": (ls.AdaGradConfig(), torch.optim.Adagrad)}


def step_of(make, rows: int):
    torch.manual_seed(0)
    table = torch.nn.Embedding(rows, 64, sparse=True)
    table(torch.randint(rows, (256,))).sum().backward()
    return make(table.parameters()).step


if __name__ == "__main__":
    print(describe_machine())
    for name, (config, peer) in CASES.items():
        for rows in (5_000, 500_000):
            makers = {"ours": partial(config.init, lr=1e-3), "torch": partial(peer, lr=1e-3)}
            times = interleaved({key: step_of(make, rows) for key, make in makers.items()}, rounds=500)
            print(f"{name:8} {rows:7,} rows {times['ours'] * 1e6:5.0f} us, {times['ours'] / times['torch']:.2f}")
