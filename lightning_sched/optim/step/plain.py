"""Runs a formula in plain torch: with `foreach` functions, in place wherever a value is not needed again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sched.optim.step.formula import EXPRESSIONS, Formula, Signature, Symbol, in_order, signature_of, traced
from lightning_sched.optim.step.rule import norm, norms

_SCALE_ARGUMENTS = {"add_times": "alpha", "addcmul": "value", "addcdiv": "value"}
_NAMES = {"sqrt": torch.sqrt, "where": torch.where, "norm": norm, "zero": 0.0, "one": 1.0}


class _Step(NamedTuple):
    symbol: Symbol
    operands: list[Symbol | str]  # an argument of the formula goes by its name
    is_in_place: bool  # in its first operand
    unneeded: list[Symbol]  # after it


Columns = Mapping[str, list[Tensor]]  # the tensors of `weight`, `grad` and each moment


def run_plain(formula: Formula, blocks: Iterable[Columns], constants: Mapping[str, Any]) -> None:
    """The blocks are of one device and dtype, so their functions are chosen once."""
    calls = None
    for columns in blocks:
        if calls is None:
            first, signature = columns["weight"][0], signature_of(columns, constants)
            # A subclass may lack those functions, and XLA would compile each new scale.
            has_foreach = type(first.data) is Tensor and first.device.type != "xla"
            results, steps = traced(formula, signature), _steps(formula, signature)
            calls = [(step, _for_each(step, constants, first) if has_foreach else _one_by_one(step)) for step in steps]
        values: dict[Any, Any] = {**constants, **columns}
        for step, call in calls:
            values[step.symbol] = call(*map(values.__getitem__, step.operands))
            for each in step.unneeded:
                del values[each]
        for name, symbol in results.items():
            if (new := values[symbol.name or symbol]) is not columns[name]:
                (torch._foreach_copy_ if has_foreach else _copy_each)(columns[name], new)


def _for_each(step: _Step, constants: Mapping[str, Any], like: Tensor) -> Callable[..., Sequence[Tensor]]:
    operation, number = step.symbol.operation, constants.get(step.symbol.operands[-1].name)
    if operation == "norm":
        return norms
    if operation == "ratio_or_1":
        return lambda *lists: _expression(operation)(*map(torch.stack, lists)).unbind()
    function = getattr(torch, f"_foreach_{operation.removesuffix('_times')}{'_' * step.is_in_place}")
    # On the CPU, torch would wrap a number anew for each tensor.
    is_wrapped = operation in ("add", "mul") and like.is_cpu and isinstance(number, float)
    wrapped = [torch.tensor(number, dtype=like.dtype, device="cpu")] if is_wrapped else None

    def call(*operands: Any) -> Any:
        if operation in _SCALE_ARGUMENTS and isinstance(number, Tensor):  # which those arguments do not take
            result = function(operands[0], torch._foreach_mul(operands[1], number), *operands[2:-1])
        elif operation in _SCALE_ARGUMENTS:
            result = function(*operands[:-1], **{_SCALE_ARGUMENTS[operation]: number})
        else:
            result = function(operands[0], wrapped * len(operands[0])) if wrapped else function(*operands)
        return operands[0] if step.is_in_place else result

    return call


def _one_by_one(step: _Step) -> Callable[..., Sequence[Tensor]]:
    def call(*operands: Any) -> list[Tensor]:
        lists = (each if isinstance(each, list) else repeat(each) for each in operands)
        return list(map(_expression(step.symbol.operation), *lists))

    return call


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
    # A tensor may be overwritten only on the way to its own new value, or if that is copied into it at the end.
    chains = {name: _first_operands(result) for name, result in results.items()}
    steps, homes = [], dict[Symbol, str]()
    for symbol in (each for each in order if each.operands):
        first = symbol.operands[0]
        home = homes.get(first, first.name)
        is_free = not home or (home in chains and (symbol in chains[home] or chains[home][-1].name != home))
        is_in_place = last_use.get(first) is symbol and is_free
        homes[symbol] = home if is_in_place else ""
        unneeded = [each for each in set(symbol.operands) if each.operands and last_use.get(each) is symbol]
        steps.append(_Step(symbol, [each.name or each for each in symbol.operands], is_in_place, unneeded))
    return steps


def _first_operands(symbol: Symbol) -> list[Symbol]:
    return [symbol, *(_first_operands(symbol.operands[0]) if symbol.operands else ())]
