"""Compiles a pass for CUDA and ROCm. One launch serves all tensors, with a program for each chunk."""

import hashlib
import linecache
import re
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_sched.optim.step.kernel import CHUNK, Launch, Pass

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]

WARPS = 16  # so that a thread has eight elements, which is one load of a 16-bit column

# A whole chunk needs no mask, which lets the compiler load vectors.
_KERNEL = """
@triton.jit
def from_bfloat16(x):
    return (x.to(tl.uint32) << 16).to(tl.float32, bitcast=True)

@triton.jit
def dithered(x, noise):
    return ((x.to(tl.uint32, bitcast=True) + noise.to(tl.uint32)) >> 16).to(tl.uint16)

@triton.jit
def to_bfloat16(x):
    return tl.where(x == x, dithered(x, (x.to(tl.uint32, bitcast=True) >> 16 & 1) + 0x7FFF), 0x7FC0).to(tl.uint16)

@triton.jit
def rounded(x):
    return {rounded}

@triton.jit(do_not_specialize=["tensors"])
def kernel(table, numbers, norms, sums, tensors):
    chunk, tensor, beyond = tl.program_id(0), tl.program_id(0) * 0, tensors
    while beyond - tensor > 1:
        middle = (tensor + beyond) // 2
        is_past = tl.load(table + middle * {width}) <= chunk
        tensor, beyond = tl.where(is_past, middle, tensor), tl.where(is_past, beyond, middle)
    row, i = table + tensor * {width}, tl.arange(0, {chunk})
    start = (chunk - tl.load(row)) * {chunk}
    size, zero, one = tl.load(row + 1) - start, tl.full((), 0, tl.{wide}), tl.full((), 1, tl.{wide})
    infinity = tl.full((), float("inf"), tl.{wide})
    {before}
    if size >= {chunk}:
        {whole}
    else:
        {masked}
"""


def kernel_for(described: Pass, is_aligned: bool) -> Any:
    dtypes, count = described.dtypes, len(described.norms)
    kinds = ["uint16" if each == torch.bfloat16 else str(each).removeprefix("torch.") for each in dtypes]
    wide = "float64" if dtypes[0] == torch.float64 else "float32"
    before = [f"{name} = tl.load(numbers + {i})" for i, name in enumerate(described.numbers)]
    known = described.norms[: min(described.sums, default=count)]
    before += [f"{name} = tl.load(norms + tensor * {count} + {i})" for i, name in enumerate(known)]
    for i, kind in enumerate(kinds):
        address = f"tl.load(row + {2 + i}).to(tl.pointer_type(tl.{kind}))"
        before.append(f"column{i} = {f'tl.multiple_of({address}, 16)' if is_aligned else address} + start + i")

    def body(is_masked: bool) -> str:
        mask, lines = ", mask=i < size" * is_masked, []
        for name, i in described.loads.items():
            load = f"tl.load(column{i}{mask})"
            lines.append(
                f"{name} = from_bfloat16({load})" if kinds[i] == "uint16" else f"{name} = {load}.to(tl.{wide})"
            )
        lines += [re.sub(r"\b(sqrt|abs|where)\(", r"tl.\1(", line) for line in described.lines]
        for i, name in described.stores.items():
            narrowed = f"dithered({name}, noise)" if i else f"to_bfloat16({name})"
            lines.append(
                f"tl.store(column{i}, {narrowed if kinds[i] == 'uint16' else f'{name}.to(tl.{kinds[i]})'}{mask})"
            )
        for i, name in described.sums.items():
            lines.append(f"tl.store(sums + chunk * {count} + {i}, tl.sum(tl.where(i < size, {name} * {name}, zero)))")
        return "\n        ".join(lines)

    source = _KERNEL.format(
        rounded="from_bfloat16(to_bfloat16(x))" if kinds[0] == "uint16" else f"x.to(tl.{kinds[0]}).to(tl.{wide})",
        wide=wide,
        width=2 + len(dtypes),
        chunk=CHUNK,
        before="\n    ".join(before),
        whole=body(is_masked=False),
        masked=body(is_masked=True),
    )
    name = f"<lightning_sched {hashlib.sha256(source.encode()).hexdigest()[:24]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # where Triton reads it
    names = {"__name__": __name__, "triton": triton, "tl": tl}
    exec(compile(source, name, "exec"), names)
    return names["kernel"]


def compile_pass(described: Pass, is_aligned: bool) -> Launch:
    return partial(_launch, kernel_for(described, is_aligned))


def _launch(kernel: Any, table: Tensor, numbers: Tensor, norms: Tensor, sums: Tensor, chunks: int) -> None:
    with torch.cuda.device(table.device) if table.is_cuda else nullcontext():  # Triton's interpreter takes the CPU's
        kernel[(chunks,)](table, numbers, norms, sums, len(table) - 1, num_warps=WARPS)
