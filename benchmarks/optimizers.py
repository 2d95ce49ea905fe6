"""One optimizer step, ours beside torch's and timm's. Every ratio is their time over ours, from one run."""

import argparse
import json
import os
import resource
import subprocess
import sys
from functools import partial

import torch
from timing import describe_machine, interleaved
from torch import optim

import lightning_sched as ls

CLIP = 1.0


def transformer(layers: int, width: int = 512, vocabulary: int = 4096) -> list[tuple[int, ...]]:
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [*matrices, *((rows,) for rows, _ in matrices), *[(width,)] * 4]
    return [(vocabulary, width), *block * layers]


SHAPES = {
    "27M": transformer(8),
    "27M in one": [(512 * 104, 512)],
    "400 small": [(32, 32)] * 400,
    "270M": transformer(21, 1024),
}


def timms(name, params, **settings):
    import timm.optim

    return getattr(timm.optim, name)(params, **settings)


def torchs(cls, **settings):
    return {
        path: partial(cls, lr=1e-3, **settings, **flags)
        for path, flags in [("default", {}), ("fused", {"fused": True})]
    }


RMSPROP = partial(optim.RMSprop, lr=1e-3, momentum=0.9)
CASES = {
    "Sgd": (ls.SgdConfig(momentum=0.9), torchs(optim.SGD, momentum=0.9)),
    "AdaGrad": (ls.AdaGradConfig(), torchs(optim.Adagrad)),
    "Adam": (ls.AdamConfig(), torchs(optim.Adam)),
    "AdamW": (ls.AdamWConfig(), torchs(optim.AdamW)),
    "RmsProp": (ls.RmsPropConfig(), {"default": RMSPROP, "foreach": partial(RMSPROP, foreach=True)}),
    "RmsProp centered": (ls.RmsPropConfig(centered=True), {"default": partial(RMSPROP, centered=True)}),
    "Adan": (ls.AdanConfig(), {"timm": partial(timms, "Adan")}),
    "Lion": (ls.LionConfig(), {"timm": partial(timms, "Lion")}),
    "Lamb": (ls.LambConfig(weight_decay=0.01), {"timm": partial(timms, "Lamb", max_grad_norm=None)}),
    "Adafactor": (ls.AdafactorConfig(), {"default": optim.Adafactor, "timm": partial(timms, "Adafactor")}),
    "Muon": (ls.MuonConfig(ns_dtype="bfloat16"), {"default": lambda params: optim.Muon(params, weight_decay=0)}),
}
# How many tensors of the parameters' size a step must read or write. Fused AdamW moves 7.
TRAFFIC = {"Sgd": 5, "AdaGrad": 5, "Adam": 7, "AdamW": 7, "RmsProp": 7, "RmsProp centered": 9, "Adan": 11, "Lion": 5}


def parameters(case: str, size: str, device: str, dtype: torch.dtype = torch.float32) -> list[torch.nn.Parameter]:
    shapes = SHAPES[size]
    if case == "Muon" and size == "27M":
        # The hidden matrices. On a CPU one layer stands for all eight, since torch's step can take minutes there.
        shapes = [shape for shape in transformer(1 if device == "cpu" else 8)[1:] if len(shape) == 2]
    params = [torch.nn.Parameter(torch.randn(shape, device=device, dtype=dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def clipped_step(optimizer: optim.Optimizer) -> None:
    """Per tensor, as ours clips. torch's way is in place, so later steps scale by about 1 at the same cost."""
    for param in optimizer.param_groups[0]["params"]:
        torch.nn.utils.clip_grad_norm_(param, CLIP)
    optimizer.step()


def speed(case: str, size: str, device: str, rounds: int, clip: bool) -> str:
    config, peers = CASES[case]
    if clip:
        field = "gradient_clipping" if case == "Sgd" else "grad_clipping"
        config = getattr(config, f"with_{field}")(ls.GradientClippingConfig.Norm(CLIP))
    steps = {"ours": config.init(parameters(case, size, device), lr=1e-3).step}
    for name, make in peers.items():
        if (case, name, device) == ("AdaGrad", "fused", "cuda"):
            continue  # torch 2.11 has no such kernel
        optimizer = make(parameters(case, size, device))
        steps[name] = partial(clipped_step, optimizer) if clip else optimizer.step
    if size == "27M" and case in TRAFFIC and not clip:
        # The limit: one fused multiply-add over as many bytes. It reads three tensors and writes one.
        count = sum(torch.Size(shape).numel() for shape in SHAPES[size]) * TRAFFIC[case] // 4
        a, b, c = torch.rand(3, count, device=device)
        steps["limit"] = partial(a.addcmul_, b, c)
    slow = case == "Muon" and size != "400 small" and device == "cpu"
    times = interleaved(steps, rounds=2 if slow else rounds, warmup=0 if slow else 2)
    ratios = ", ".join(f"{name} {seconds / times['ours']:.2f}x" for name, seconds in times.items() if name != "ours")
    return f"{case:17} {times['ours'] * 1e3:8.1f} ms   {ratios}"


def peak_memory(case: str, contender: str, device: str) -> float:
    """MiB that two steps add to the peak, in a process of its own."""
    params, (config, peers) = parameters(case, "27M", device), CASES[case]
    make = partial(config.init, lr=1e-3) if contender == "ours" else next(iter(peers.values()))
    tiny = [torch.nn.Parameter(torch.ones(2, 2, device=device))]
    tiny[0].grad = torch.ones_like(tiny[0])
    make(tiny).step()  # imports are not the step's memory

    def peak() -> float:
        if device == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10

    before, optimizer = peak(), make(params)
    optimizer.step()
    optimizer.step()
    return peak() - before


def memory(case: str, device: str) -> str:
    def measure(contender: str) -> float:
        command = [sys.executable, __file__, "--device", device, "--cases", case, "--peak-of", contender]
        # With a fixed threshold glibc returns freed tensors at once, so the peak is of live memory.
        return json.loads(subprocess.check_output(command, env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}))

    return f"{case:17} ours {measure('ours'):4.0f} MiB, {next(iter(CASES[case][1]))} {measure('peer'):4.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--tables", nargs="+", default=["memory", "27M", "400 small", "clipped", "270M"])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--peak-of", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peak_of:
        print(peak_memory(arguments.cases[0], arguments.peak_of, arguments.device))
        return
    print(describe_machine(arguments.device))
    for table in arguments.tables:  # memory goes first: a child process inherits its parent's peak
        print(f"\n{table}")
        for case in arguments.cases:
            if table == "memory":
                print(memory(case, arguments.device), flush=True)
            elif case != "Muon" or table in ("27M", "400 small"):  # it has no clipping, and 270M would take hours
                size, rounds = table.replace("clipped", "27M"), arguments.rounds // (5 if table == "270M" else 1)
                print(speed(case, size, arguments.device, max(rounds, 1), table == "clipped"), flush=True)


if __name__ == "__main__":
    main()
