"""Each rule's step, with and without our kernels, as a time over that of torch's fused float32 AdamW."""

import argparse
from functools import partial

import optimi
import torch
from optimizers import CASES, TRAFFIC, parameters, timms
from timing import describe_machine, interleaved

HALF = "AdamW, bfloat16"
MORE_PEERS = {
    HALF: {"optimi": partial(optimi.AdamW, lr=1e-3, kahan_sum=True)},
    "RmsProp": {"timm": partial(timms, "RMSpropTF", momentum=0.9)},
    "Adan": {"optimi": partial(optimi.Adan, lr=1e-3)},
    "Lion": {"optimi": partial(optimi.Lion, lr=1e-3)},
}
# In float32 tensors that are read or written. Lamb and Adafactor read some again, for their norms.
BYTES = TRAFFIC | {HALF: 5.5, "Lamb": 10, "Adafactor": 6}


def row(case: str, size: str, device: str, rounds: int) -> str:
    rule, dtype = ("AdamW", torch.bfloat16) if case == HALF else (case, torch.float32)
    config, peers = CASES[rule]
    peers = ({} if case == HALF else peers) | MORE_PEERS.get(case, {})  # torch's own loses small bfloat16 updates
    makers = {"kernel": partial(config.with_compiled(True).init, lr=1e-4)}
    makers |= {"plain": partial(config.with_compiled(False).init, lr=1e-4), **peers}
    steps = {name: make(parameters(rule, size, device, dtype)).step for name, make in makers.items()}
    times = interleaved(
        {"yardstick": torch.optim.AdamW(parameters(rule, size, device), fused=True).step, **steps}, rounds
    )
    ratios = {name: seconds / times["yardstick"] for name, seconds in times.items()}
    peer = min(peers, key=ratios.__getitem__)
    figures = f"kernel {ratios['kernel']:.2f}, plain {ratios['plain']:.2f}, {peer} {ratios[peer]:.2f}"
    return f"{case:17} {figures}, limit {BYTES[case] / BYTES['AdamW']:.2f}; 1 is {times['yardstick'] * 1e3:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cases", nargs="+", default=[HALF, *(case for case in CASES if case not in ("Adam", "Muon"))])
    parser.add_argument("--sizes", nargs="+", default=["27M", "400 small"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        for size in arguments.sizes:
            print(f"\n{size}: {describe_machine(arguments.device)}, {torch.backends.cpu.get_cpu_capability()}")
            for case in arguments.cases:
                print(row(case, size, arguments.device, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
