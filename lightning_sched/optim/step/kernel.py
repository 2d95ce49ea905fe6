"""A formula as one pass over raw memory: the frame around it, its source for Numba or Triton, and its table of tensors.

The frame loads, widens, clips, compensates, rounds and stores. Each norm in it needs a pass of its own before that.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_sched.config.errors import ConfigError
from lightning_sched.optim.keys import COMPENSATION
from lightning_sched.optim.step import half
from lightning_sched.optim.step.batch import Batch, Group
from lightning_sched.optim.step.formula import (
    EXPRESSIONS,
    Formula,
    Results,
    Signature,
    Symbol,
    in_order,
    signature_of,
    symbols_for,
)

CHUNK = 4096  # elements. Each is one task with its own sums, so that no result depends on the number of threads

_BACK_ENDS = {"cpu": ("numba", 'pip install ".[fast]", or numba'), "cuda": ("triton", "pip install triton")}
_FRAMES_NUMBERS = "sign clip_norm clip_value minus_clip_value half_step smallest plus_one minus_one noise"


@dataclass(frozen=True)
class Pass:
    """What a back end turns into a loop over the elements of each chunk. The names of its variables are given."""

    dtypes: Sequence[torch.dtype]  # of the columns, of which the first is the weight's
    numbers: Sequence[str]  # in the order in which they are passed
    norms: Sequence[str]  # likewise, for each tensor
    loads: Mapping[str, int]  # by column
    lines: Sequence[str]
    stores: Mapping[int, str]  # a 16-bit column other than the weight's is rounded with the number `noise`
    sums: Mapping[int, str]  # whose squares are added up, by the index of their norm


# Takes the table, the numbers, the norms, the sums and the number of chunks. The table has a row for each tensor: its
# first chunk, its size and the address of each column. One more row holds the number of chunks.
Launch = Callable[[Tensor, Tensor, Tensor, Tensor, int], None]


@cache
def back_end(device: str, is_required: bool) -> Any:
    """The module that compiles for this kind of device, or `None`. Triton's has not run on a GPU, so it is opt-in."""
    if device not in _BACK_ENDS and is_required:
        raise ConfigError(
            f"there is no kernel for {device}; leave it out, and plain torch is used", "optimizer", "compiled"
        )
    if device != "cpu" and not is_required:
        return None
    package, fix = _BACK_ENDS[device]
    try:
        return importlib.import_module(f"lightning_sched.optim.step.{package}_kernel")
    except ImportError as error:  # also for a NumPy that Numba does not take
        if is_required:
            raise ConfigError(f"needs {package} ({error}); run {fix}", "optimizer", "compiled") from None
    return None


def run_kernel(module: Any, formula: Formula, batch: Batch, group: Group, constants: Mapping[str, Any]) -> bool:
    """Update a dense batch whose tensors have been checked. Return `False`, having done nothing, if they overlap."""
    columns, first = batch.by_name(), batch.params[0]
    table = table_of(batch)
    if table is None:
        return False
    constants = {**constants, **_frames_constants(group, batch)}
    signature, dtypes = signature_of(columns, constants), tuple(column[0].dtype for column in columns.values())
    rows = table.numpy()  # whose small operations take a fraction of torch's time
    passes = _compiled(module, formula, signature, dtypes, is_aligned=not (rows[:, 2:] & 15).any())
    wide = torch.promote_types(first.dtype, torch.float32)
    values = [constants[name] for name, kind in signature if kind == "number"]
    numbers = torch.tensor([0.0 if isinstance(each, Tensor) else each for each in values], dtype=wide, device="cpu")
    chunks, norm_count = int(rows[-1, 0]), len(passes[0][0].norms)
    table, numbers = (each.to(first.device, non_blocking=True) for each in (table, numbers))
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            numbers[index] = value
    sums = norms = numbers.new_zeros((chunks if norm_count else 1, norm_count or 1))
    for described, launch in passes if chunks else ():
        launch(table, numbers, norms, sums, chunks)
        if described.sums:
            totals = torch.segment_reduce(sums.double(), "sum", lengths=table[:, 0].diff(), unsafe=True)
            norms = totals.sqrt().to(wide)
    return True


def table_of(batch: Batch) -> Tensor | None:
    """`None` if a tensor has lost its memory, or shares it with another that is written."""
    import numpy  # which Numba and Triton bring

    columns, count = batch.columns, len(batch.params)
    entries = chain(map(Tensor.numel, batch.params), map(Tensor.data_ptr, chain(*columns)))
    rows = numpy.zeros((count + 1, 2 + len(columns)), numpy.int64)
    rows[:-1, 1:] = numpy.fromiter(entries, numpy.int64, count * (1 + len(columns))).reshape(-1, count).T
    rows[1:, 0] = numpy.cumsum(-(-rows[:-1, 1] // CHUNK))
    used = rows[rows[:, 1] > 0]
    starts = used[:, 2:].ravel()
    ends, order = (used[:, 2:] + used[:, 1:2] * [each[0].element_size() for each in columns]).ravel(), starts.argsort()
    return torch.from_numpy(rows) if starts.all() and (starts[order[1:]] >= ends[order[:-1]]).all() else None


def _frames_constants(group: Group, batch: Batch) -> dict[str, Any]:
    dtype, limit = batch.params[0].dtype, group["clip_value"]
    return {
        "sign": -1.0 if group.get("maximize") else None,
        "clip_norm": group["clip_norm"],
        "clip_value": limit,
        "minus_clip_value": limit and -limit,
        "half_step": torch.finfo(dtype).eps / 2,
        "smallest": torch.finfo(dtype).smallest_normal if dtype == torch.float16 else None,
        "plus_one": 1.0,
        "minus_one": -1.0,
        "noise": float(half.noise_for(batch.count)),
    }


def _framed(formula: Formula, arguments: dict[str, Any]) -> Results:
    """The same steps as `update.py` and `half.py` take around plain torch."""
    own = {name: arguments.pop(name) for name in _FRAMES_NUMBERS.split()}
    weight, grad, lost = arguments.pop("weight"), arguments.pop("grad"), arguments.pop(COMPENSATION, None)
    if own["clip_norm"]:
        grad = grad * (own["plus_one"] / (grad.norm() / own["clip_norm"]).maximum(own["plus_one"]))
    if own["clip_value"]:
        grad = grad.minimum(own["clip_value"]).maximum(own["minus_clip_value"])
    if lost:
        bound = (weight.abs().maximum(own["smallest"]) if own["smallest"] else weight.abs()) * own["half_step"]
        weight = weight + lost.minimum(bound).maximum(bound * own["minus_one"])
    results = formula(weight=weight, grad=grad * own["sign"] if own["sign"] else grad, **arguments)
    return results | ({COMPENSATION: (results["weight"] - results["weight"].rounded()).finite_or_0()} if lost else {})


def passes_of(formula: Formula, signature: Signature, dtypes: Sequence[torch.dtype]) -> list[Pass]:
    results = _framed(formula, symbols_for(signature))
    columns, numbers = ([name for name, kind in signature if kind == wanted] for wanted in ("tensor", "number"))
    names = {symbol: symbol.name or f"x{index}" for index, symbol in enumerate(in_order(results.values()))}
    norms = [symbol for symbol in names if symbol.operation == "norm"]

    def described(stores: Results, summed: Sequence[Symbol], stored: Results) -> Pass:
        loads = {symbol: name for name, symbol in stored.items()}
        needed = in_order([*stores.values(), *(each.operands[0] for each in summed)], known={*norms, *loads})
        loads |= {each: each.name for each in needed if each.operation == "tensor"}
        computed = [each for each in needed if each.operands and each not in norms and each not in loads]
        return Pass(
            dtypes,
            numbers,
            [names[each] for each in norms],
            {names[symbol]: columns.index(name) for symbol, name in loads.items()},
            [f"{names[x]} = {EXPRESSIONS[x.operation].format(*map(names.get, x.operands))}" for x in computed],
            {columns.index(name): names[symbol] for name, symbol in stores.items()},
            {norms.index(each): names[each.operands[0]] for each in summed},
        )

    # A norm waits for those within it.
    depths = {each: sum(inner in norms for inner in in_order(each.operands)) for each in norms}
    rounds = [[each for each in norms if depths[each] == depth] for depth in sorted(set(depths.values()))]
    # A moment that the last norms need is stored then, and read back for the weight, unless that would round it.
    within = {each for each in in_order(rounds[-1] if rounds else []) if each.operands}
    early = {
        name: new for name, new in results.items() if new in within and dtypes[columns.index(name)] not in half.HALF
    }
    late = {name: new for name, new in results.items() if name not in early}
    first = [described(early if summed is rounds[-1] else {}, summed, {}) for summed in rounds]
    return [*first, described(late, [], early)]


@cache
def _compiled(
    module: Any, formula: Formula, signature: Signature, dtypes: tuple[torch.dtype, ...], is_aligned: bool
) -> list[tuple[Pass, Launch]]:
    return [(each, module.compile_pass(each, is_aligned)) for each in passes_of(formula, signature, dtypes)]
