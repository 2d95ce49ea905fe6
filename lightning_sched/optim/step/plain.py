"""Runs a formula in plain torch: with `foreach` functions, in place wherever a value is not needed again."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sched.optim.step.formula import EXPRESSIONS, Formula, Signature, Symbol, in_order, signature_of, traced
from lightning_sched.optim.step.rule import norm

_SCALE_ARGUMENTS = {"add_times": "alpha", "addcmul": "value", "addcdiv": "value"}
_WITHOUT_FOREACH = ("where_alike", "ratio_or_1", "norm")
_NAMES = {"sqrt": torch.sqrt, "where": torch.where, "norm": norm, "zero": 0.0, "one": 1.0}


class _Step(NamedTuple):
    symbol: Symbol
    is_in_place: bool  # in its first operand
    unneeded: list[Symbol]  # after it


def run_plain(formula: Formula, columns: Mapping[str, list[Tensor]], constants: Mapping[str, Any]) -> None:
    """`columns` holds the tensors of `weight`, `grad` and each moment."""
    first, signature = columns["weight"][0], signature_of(columns, constants)
    # A subclass may lack those functions, XLA would compile each new scale, and a scale cannot be a tensor.
    has_foreach = type(first.data) is Tensor and first.device.type != "xla"
    has_foreach &= not any(isinstance(each, Tensor) for each in constants.values())
    values: dict[Symbol, Any] = {}
    for symbol, is_in_place, unneeded in _steps(formula, signature):
        operands = [values[each] for each in symbol.operands]
        if not operands:
            values[symbol] = (columns if symbol.operation == "tensor" else constants)[symbol.name]
        elif has_foreach and symbol.operation not in _WITHOUT_FOREACH:
            values[symbol] = _for_each(symbol.operation, operands, is_in_place)
        else:
            lists = (each if isinstance(each, list) else [each] * len(operands[0]) for each in operands)
            values[symbol] = list(map(_expression(symbol.operation), *lists))
        for each in unneeded:
            del values[each]
    for name, symbol in traced(formula, signature).items():
        if values[symbol] is not columns[name]:
            (torch._foreach_copy_ if has_foreach else _copy_each)(columns[name], values[symbol])


def _for_each(operation: str, operands: list[Any], is_in_place: bool) -> list[Tensor]:
    function = getattr(torch, f"_foreach_{operation.removesuffix('_times')}{'_' * is_in_place}")
    if operation in _SCALE_ARGUMENTS:
        function = partial(function, **{_SCALE_ARGUMENTS[operation]: operands.pop()})
    elif operation in ("add", "mul") and is_in_place and operands[0][0].is_cpu and isinstance(operands[1], float):
        # On the CPU, torch would wrap the number anew for each tensor.
        operands[1] = [torch.tensor(operands[1], dtype=operands[0][0].dtype, device="cpu")] * len(operands[0])
    result = function(*operands)
    return operands[0] if is_in_place else list(result)


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)


@cache
def _expression(operation: str) -> Callable[..., Tensor]:
    function: Callable[..., Tensor] = eval(
        "lambda *x: " + EXPRESSIONS[operation].format(*(f"x[{i}]" for i in range(4))), _NAMES
    )
    return function


@cache
def _steps(formula: Formula, signature: Signature) -> list[_Step]:
    results = traced(formula, signature)
    order = in_order(results.values())
    last_use = {operand: symbol for symbol in order for operand in symbol.operands}
    last_use = {operand: symbol for operand, symbol in last_use.items() if operand not in results.values()}
    # A tensor may be overwritten only on the way to its own new value.
    chains = {name: _first_operands(result) for name, result in results.items()}
    steps, homes = [], dict[Symbol, str]()
    for symbol in order:
        first = symbol.operands[0] if symbol.operands else symbol
        home = homes.get(first, first.name)
        is_in_place = last_use.get(first) is symbol and (not home or symbol in chains.get(home, ()))
        homes[symbol] = home if is_in_place else symbol.name
        steps.append(
            _Step(symbol, is_in_place, [each for each in set(symbol.operands) if last_use.get(each) is symbol])
        )
    return steps


def _first_operands(symbol: Symbol) -> list[Symbol]:
    return [symbol, *(_first_operands(symbol.operands[0]) if symbol.operands else ())]
