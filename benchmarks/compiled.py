"""Compiled and 16-bit steps. Every ratio is our time over that of torch's fused float32 AdamW, from one run."""

import argparse
import os
import tempfile
import time

import torch
from optimizers import CASES, parameters
from timing import describe_machine, interleaved


def row(case: str, size: str, dtype: torch.dtype, device: str, rounds: int) -> str:
    config = CASES[case][0]
    steps = {
        "fused": torch.optim.AdamW(parameters(case, size, device), fused=True).step,
        "default": config.init(parameters(case, size, device, dtype), lr=1e-4).step,
        "compiled": config.with_compiled(True).init(parameters(case, size, device, dtype), lr=1e-4).step,
    }
    start = time.perf_counter()
    steps["compiled"]()
    first_step = time.perf_counter() - start
    times = interleaved(steps, rounds)
    ratios = ", ".join(f"{name} {times[name] / times['fused']:.2f}" for name in ("default", "compiled"))
    return f"{case:17} {dtype!s:15} {ratios}; fused {times['fused'] * 1e3:.1f} ms; first step {first_step:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cases", nargs="+", default=[case for case in CASES if case not in ("Adam", "Muon")])
    parser.add_argument("--sizes", nargs="+", default=["27M", "27M in one", "400 small"])
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    print(describe_machine(arguments.device))
    for size in arguments.sizes:
        print(f"\n{size}")
        for case in arguments.cases:
            for dtype in (torch.float32, torch.bfloat16) if case == "AdamW" else (torch.float32,):
                print(row(case, size, dtype, arguments.device, arguments.rounds), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # so that the first steps include compiling
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)
        main()
