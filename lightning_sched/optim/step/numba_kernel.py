"""Compiles a pass for the CPU. Only this module imports Numba, and only a step that needs a kernel imports it."""

import hashlib
import os
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
import numpy
import torch
from llvmlite import ir
from numba import float32, int64, types, uint16, uint32
from numba.extending import intrinsic
from torch import Tensor

from lightning_sched.config import files
from lightning_sched.optim.step.kernel import CHUNK, Launch, Pass

# Elsewhere the compiler may convert float16 by a function that Numba lacks.
DTYPES = [torch.float32, torch.float64, torch.bfloat16]
DTYPES += [torch.float16] if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") else []
DTYPES = [] if numba.config.DISABLE_JIT else DTYPES

_FEWEST_SHARED_CHUNKS = 16  # for less, waking the threads takes longer than the work
_STORED_AS = {torch.float32: "float32", torch.float64: "float64", torch.bfloat16: "uint16", torch.float16: "uint16"}
_ARGUMENTS = [int64] * 6  # the addresses of the table, the numbers, the norms and the sums, and a range of chunks

_KERNEL = """
def kernel(table_at, numbers_at, norms_at, sums_at, first, last):
    table, numbers = pointer(table_at, int64), pointer(numbers_at, {wide})
    norms, sums = pointer(norms_at, {wide}), pointer(sums_at, {wide})
    zero, one, infinity, tensor = {wide}(0), {wide}(1), {wide}(numpy.inf), 0
    {numbers}
    for chunk in range(first, last):
        while table[(tensor + 1) * {width}] <= chunk:
            tensor += 1
        row = tensor * {width}
        start = (chunk - table[row]) * {chunk}
        {before}
        for i in range(min(table[row + 1] - start, {chunk})):
            {body}
            interleave()
        {after}
"""
_ON_ALL_THREADS = """
def kernel(address, table, numbers, norms, sums, chunks, threads):
    for part in numba.prange(threads):
        call(address, table, numbers, norms, sums, chunks * int64(part) // threads, chunks * int64(part + 1) // threads)
"""


def compile_pass(described: Pass, is_aligned: bool) -> Launch:
    dtypes, count = described.dtypes, len(described.norms)
    wide = "float64" if dtypes[0] == torch.float64 else "float32"
    kinds = [str(each).removeprefix("torch.") for each in dtypes]
    known = described.norms[: min(described.sums, default=count)]
    before = [f"{name} = norms[tensor * {count} + {i}]" for i, name in enumerate(known)]
    before += [f"sum{i} = zero" for i in described.sums]
    for i, dtype in enumerate(dtypes):
        before.append(f"column{i} = pointer(table[row + {2 + i}] + start * {dtype.itemsize}, {_STORED_AS[dtype]})")
    body = [f"{name} = from_{kinds[i]}(column{i}[i])" for name, i in described.loads.items()]
    body += [line.replace("rounded(", f"rounded_to_{kinds[0]}(") for line in described.lines]
    for i, name in described.stores.items():
        is_dithered = i > 0 and dtypes[i] == torch.bfloat16
        body.append(f"column{i}[i] = " + (f"dithered({name}, noise)" if is_dithered else f"to_{kinds[i]}({name})"))
    source = _KERNEL.format(
        wide=wide,
        width=2 + len(dtypes),
        chunk=CHUNK,
        numbers="; ".join(f"{name} = numbers[{i}]" for i, name in enumerate(described.numbers)),
        before="; ".join(before),
        body="; ".join([*body, *(f"sum{i} += {name} * {name}" for i, name in described.sums.items())]),
        after="; ".join(f"sums[chunk * {count} + {i}] = sum{i}" for i in described.sums),
    )
    return partial(launch, compile_kernel(source, regroups_sums=bool(described.sums)))


def compile_kernel(source: str, regroups_sums: bool) -> Any:
    """A sum can use the vector units only if its terms may be regrouped."""
    options = {"error_model": "numpy", "fastmath": {"contract", "reassoc"} if regroups_sums else {"contract"}}
    return _compile(source, partial(numba.cfunc, types.void(*_ARGUMENTS), **options))


_lock = threading.Lock()  # not every pool of Numba's can be entered twice
_process = os.getpid()  # a pool does not survive a fork


def launch(kernel: Any, table: Tensor, numbers: Tensor, norms: Tensor, sums: Tensor, chunks: int) -> None:
    addresses, threads = [each.data_ptr() for each in (table, numbers, norms, sums)], torch.get_num_threads()
    pool = min(threads, numba.config.NUMBA_NUM_THREADS)
    if pool == 1 or chunks < _FEWEST_SHARED_CHUNKS or os.getpid() != _process:
        kernel.ctypes(*addresses, 0, chunks)
        return
    with _lock:
        earlier = numba.get_num_threads()
        numba.set_num_threads(pool)
        _on_all_threads()(kernel.address, *addresses, chunks, pool)
        numba.set_num_threads(earlier)
        if torch.get_num_threads() != threads:  # Numba has started the OpenMP pool that it shares with torch
            torch.set_num_threads(threads)


@cache
def _on_all_threads() -> Any:
    return _compile(_ON_ALL_THREADS, partial(numba.njit, types.void(*[int64] * 7), parallel=True, nogil=True))


@cache
def _own_source() -> bytes:
    return Path(__file__).read_bytes()


def _compile(source: str, decorator: Callable[..., Any]) -> Any:
    """Numba caches only what has a file, so the source gets one. It is never read back."""
    name = "lightning_sched_" + hashlib.sha256(_own_source() + source.encode()).hexdigest()[:24]
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(_HELPERS)
    with suppress(OSError, RuntimeError):  # no home can be written, or Numba finds no place for its cache
        path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lightning_sched", f"{name}.py")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path) as scratch:
                scratch.write_text(source)
        exec(compile(source, path, "exec"), vars(module))
        with suppress(EOFError, pickle.UnpicklingError):
            return decorator(cache=True)(module.kernel)
        for damaged in path.parent.glob(f"__pycache__/{name}.*"):  # the next process writes them anew
            damaged.unlink()
    exec(source, vars(module))
    return decorator()(module.kernel)


def _instruction(signature: Any, build: Callable[..., Any]) -> Any:
    """A function of one argument that is a few of LLVM's instructions."""
    return intrinsic(lambda _, value: (signature, lambda context, builder, _, values: build(builder, *values)))


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(_: Any, address: Any, kind: Any) -> Any:
    result = types.CPointer(kind.instance_type)
    return result(int64, kind), lambda context, builder, _, values: builder.inttoptr(
        values[0], context.get_value_type(result)
    )


@intrinsic  # type: ignore[untyped-decorator]
def _call(_: Any, address: Any, table: Any, numbers: Any, norms: Any, sums: Any, first: Any, last: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(_ARGUMENTS)).as_pointer()
        builder.call(builder.inttoptr(values[0], kind), values[1:])
        return context.get_dummy_value()

    return types.void(int64, *_ARGUMENTS), build


@intrinsic  # type: ignore[untyped-decorator]
def _interleave(_: Any) -> Any:
    """The last line of a loop, which then takes four vectors at a time. With one, the CPU waits for each square root.

    Numba has no such option, so this puts LLVM's hint on the next branch that Numba writes.
    """

    def build(context: Any, builder: Any, *_: Any) -> Any:
        def branch_with_the_hint(target: Any) -> Any:
            del builder.branch
            module, branch = builder.module, builder.branch(target)
            hint = module.add_metadata(["llvm.loop.interleave.count", _I32(4)])
            loop = module.add_metadata([f"loop {len(module.metadata)}", hint])
            loop.operands = (loop, hint)  # a loop is told from others by referring to itself
            branch.set_metadata("llvm.loop", loop)
            return branch

        builder.branch = branch_with_the_hint
        return context.get_dummy_value()

    return types.void(), build


_I16, _I32, _HALF, _FLOAT = ir.IntType(16), ir.IntType(32), ir.HalfType(), ir.FloatType()
_inline = partial(numba.njit, inline="always", error_model="numpy")
_bits = _instruction(uint32(float32), lambda b, x: b.bitcast(x, _I32))
_upper_half = _instruction(uint16(uint32), lambda b, x: b.trunc(b.lshr(x, _I32(16)), _I16))
_from_bfloat16 = _instruction(float32(uint16), lambda b, x: b.bitcast(b.shl(b.zext(x, _I32), _I32(16)), _FLOAT))
_from_float16 = _instruction(float32(uint16), lambda b, x: b.fpext(b.bitcast(x, _HALF), _FLOAT))
_to_float16 = _instruction(uint16(float32), lambda b, x: b.bitcast(b.fptrunc(x, _HALF), _I16))


@intrinsic  # type: ignore[untyped-decorator]
def _where(_: Any, condition: Any, one: Any, other: Any) -> Any:
    return one(condition, one, one), lambda context, builder, _, values: builder.select(*values)


def _to_nearest_bfloat16(builder: Any, value: Any) -> Any:
    """A tie goes to the even one. A NaN could carry over into its sign. Numba's own arithmetic would have 64 bits."""
    bits = builder.bitcast(value, _I32)
    bias = builder.add(builder.and_(builder.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
    rounded = builder.select(builder.fcmp_ordered("==", value, value), builder.add(bits, bias), _I32(0x7FC00000))
    return builder.bitcast(builder.and_(rounded, _I32(-0x10000)), _FLOAT)


_rounded_to_bfloat16 = _instruction(float32(float32), _to_nearest_bfloat16)
_HELPERS = {
    **{name: getattr(numba, name) for name in ("float32", "float64", "int64", "uint16")},
    **dict.fromkeys(["from_float32", "from_float64", "to_float32", "to_float64"], _inline(lambda x: x)),
    "numba": numba,
    "numpy": numpy,
    "sqrt": numpy.sqrt,
    "where": _where,
    "pointer": _pointer,
    "call": _call,
    "interleave": _interleave,
    "from_bfloat16": _from_bfloat16,
    "from_float16": _from_float16,
    "to_bfloat16": _inline(lambda x: _upper_half(_bits(_rounded_to_bfloat16(x)))),
    "to_float16": _to_float16,
    "rounded_to_bfloat16": _rounded_to_bfloat16,
    "rounded_to_float16": _inline(lambda x: _from_float16(_to_float16(x))),
    "dithered": _inline(lambda x, noise: _upper_half(uint32(_bits(x) + uint32(noise)))),
}
