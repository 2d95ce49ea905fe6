"""A step on some rows of a sparse table. Each ratio is our time over torch's, from one run."""

from functools import partial

import torch
from timing import describe_machine, interleaved

import lightning_sched as ls

CASES = {"Sgd": (ls.SgdConfig(), torch.optim.SGD), "AdaGrad": (ls.AdaGradConfig(), torch.optim.Adagrad)}


def step_of(make, rows: int, touched: int):
    torch.manual_seed(0)
    table = torch.nn.Embedding(rows, 64, sparse=True)
    table(torch.randint(rows, (touched,))).sum().backward()
    return make(table.parameters()).step


if __name__ == "__main__":
    print(describe_machine())
    for name, (config, peer) in CASES.items():
        for rows, touched in [(5_000, 256), (500_000, 256), (500_000, 8192)]:
            makers = {"ours": partial(config.init, lr=1e-3), "torch": partial(peer, lr=1e-3)}
            times = interleaved({key: step_of(make, rows, touched) for key, make in makers.items()}, rounds=500)
            ours, ratio = times["ours"] * 1e6, times["ours"] / times["torch"]
            print(f"{name:8} {touched:5,} of {rows:7,} rows {ours:5.0f} us, {ratio:.2f}")
