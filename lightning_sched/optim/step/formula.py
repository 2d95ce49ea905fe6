"""The language of the elementwise formulas. A formula is called once with symbols, which record its operations.

Plain torch, Numba and Triton each run that record. So a formula is written once, as a pure function from old values
to new ones. It may branch on its flags, and on a number that is `None`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

# Each operation as an expression that is valid in all three. Where torch has a `foreach` function, it has that name.
EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "sqrt": "sqrt({0})",
    "abs": "abs({0})",
    "lerp": "({0} - {2} * {0}) + {2} * {1}",  # which is exact at both ends
    "add_times": "{0} + {2} * {1}",
    "addcmul": "{0} + {3} * {1} * {2}",
    "addcdiv": "{0} + {3} * {1} / {2}",
    "maximum": "where({0} < {1}, {1}, {0})",  # these two keep a NaN in their first operand
    "minimum": "where({0} > {1}, {1}, {0})",
    "sign": "where({0} > zero, one, where({0} < zero, -one, zero))",
    "ratio_or_1": "where(({0} > zero) & ({1} > zero), {0} / {1}, one)",
    "finite_or_0": "where(abs({0}) < infinity, {0}, zero)",
    "rounded": "rounded({0})",  # to the weight's dtype
    "norm": "norm({0})",  # of the whole tensor
}


@dataclass(frozen=True, eq=False)
class Symbol:
    """An operation on other symbols. One without operands is a `tensor` or a `number`, and has a name."""

    operation: str
    operands: tuple[Symbol, ...] = ()
    name: str = ""

    def __add__(self, other: Symbol) -> Symbol:
        return Symbol("add", (self, other))

    def __sub__(self, other: Symbol) -> Symbol:
        return Symbol("sub", (self, other))

    def __mul__(self, other: Symbol) -> Symbol:
        return Symbol("mul", (self, other))

    def __truediv__(self, other: Symbol) -> Symbol:
        return Symbol("div", (self, other))

    def __getattr__(self, operation: str) -> Callable[..., Symbol]:
        """The other operations are methods, as in `mean.lerp(grad, share)`. The first operand is never a number."""
        if operation not in EXPRESSIONS:
            raise AttributeError(operation)
        return lambda *others: Symbol(operation, (self, *others))


Results = dict[str, Symbol]  # the new weight and moments
Formula = Callable[..., Results]  # takes `weight`, `grad`, the moments and the constants, all by keyword
Signature = tuple[tuple[str, Any], ...]  # each of those by name: `"tensor"`, `"number"`, or the value of a flag


def signature_of(tensors: Iterable[str], constants: Mapping[str, Any]) -> Signature:
    kinds = ((name, value if isinstance(value, bool | None) else "number") for name, value in constants.items())
    return (*((name, "tensor") for name in tensors), *kinds)


def symbols_for(signature: Signature) -> dict[str, Any]:
    return {name: Symbol(kind, name=name) if isinstance(kind, str) else kind for name, kind in signature}


@cache
def traced(formula: Formula, signature: Signature) -> Results:
    return formula(**symbols_for(signature))


def in_order(results: Iterable[Symbol], known: Collection[Symbol] = ()) -> list[Symbol]:
    """All that the results depend on, each after its operands. The operands of what is `known` are left out."""
    ordered: dict[Symbol, None] = {}

    def visit(symbol: Symbol) -> None:
        if symbol not in ordered:
            for operand in () if symbol in known else symbol.operands:
                visit(operand)
            ordered[symbol] = None

    for result in results:
        visit(result)
    return list(ordered)
