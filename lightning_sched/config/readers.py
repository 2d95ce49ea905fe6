"""Readers turn what a user wrote for one field into its value, or raise `ConfigError`.

A field's type hint picks its reader. `Annotated[T, reader]` names one outright. Limits on the size of the whole input
refuse a broken file before it costs anything.
"""

import math
import numbers
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from lightning_sched.config.errors import ConfigError, comma_hint, shown, within
from lightning_sched.config.hints import field_hint

MAX_BYTES = 2 * 1024 * 1024
MAX_DEPTH = 100
MAX_NODES = 100_000

TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep, which is the limit"


def check_bytes(data: bytes) -> None:
    if len(data) > MAX_BYTES:
        raise ConfigError(f"larger than {MAX_BYTES // 2**20} MiB, which is the limit")


def check_shape(depth: int, nodes: int) -> None:
    if depth > MAX_DEPTH:
        raise ConfigError(TOO_DEEP)
    if nodes > MAX_NODES:
        raise ConfigError(f"holds more than {MAX_NODES:,} values (aliases expanded), which is the limit")


def leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value in a tree, with its dotted key."""
    if isinstance(node, Mapping | list):
        for name, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from leaves(child, f"{key}.{name}".lstrip("."))
    else:
        yield key, node


def check_tree(tree: object) -> None:
    """Refuse data that is too large or too deep. A shared branch counts each time that it appears."""
    pending, nodes = [(tree, 1)], 1
    while pending:
        node, depth = pending.pop()
        if isinstance(node, Mapping | list | tuple):
            nodes += len(node)
            check_shape(depth, nodes)
            pending += [(child, depth + 1) for child in (node.values() if isinstance(node, Mapping) else node)]


Reader = Callable[[Any], Any]

LARGEST_COUNT = 2**64


def fold(name: str) -> str:
    """The form in which tags and choices are compared: `MultiStep` equals `multi_step`."""
    return name.lower().replace("_", "")


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def read_number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
        raise ConfigError(f"expected a number, got {shown(value)}")
    try:
        number = float(value)
    except ValueError:
        raise ConfigError(f"expected a number, got {shown(value)}{comma_hint(str(value))}") from None
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise ConfigError(f"expected a finite number, got {shown(value)}")
    return number


def read_integer(value: Any) -> int:
    number = read_number(value)
    if not number.is_integer():
        raise ConfigError(f"expected a whole number, got {shown(value)}")
    if abs(number) > LARGEST_COUNT:
        raise ConfigError(f"{shown(value)} is too large; the limit is 2^64")
    # A float would drop the last digits of a long integer.
    is_exact = isinstance(value, numbers.Integral) or re.fullmatch(r"-?\d{1,20}", str(value))
    return int(value) if is_exact else int(number)


def read_flag(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    raise ConfigError(f"expected true or false, got {shown(value)}")


def read_text(value: Any) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"expected text, got {shown(value)}")
    return str(value)


def read_choice(options: Sequence[str], value: Any) -> str:
    for option in options:
        if isinstance(value, str | None) and fold(option) == fold(str(value)):
            return option
    raise ConfigError(f"{shown(value)} is not an option; choose from {', '.join(options)}")


def read_list(read_item: Reader, value: Any) -> tuple[Any, ...]:
    if getattr(value, "ndim", None) == 1:  # an array or a tensor
        value = value.tolist()
    if not is_list(value):
        raise ConfigError(f"expected a list, got {shown(value)}")
    items = []
    for index, item in enumerate(value):
        with within(index):
            items.append(read_item(item))
    return tuple(items)


def read_mapping(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"expected keys and values, got {shown(value)}")
    return dict(value)


def refuse_unknown_keys(keys: Sequence[Any], known: Sequence[str], owner: str) -> None:
    for key in keys:
        if key not in known:
            raise ConfigError(f"{owner} has no such field; {field_hint(key, known)}", str(key)[:100])


@dataclass(frozen=True)
class Bounded:
    """Reads a number that must pass a test, which `rule` puts in words."""

    rule: str
    test: Callable[[float], bool]
    read: Reader = read_number

    def __call__(self, value: Any) -> Any:
        number = self.read(value)
        if not self.test(number):
            raise ConfigError(f"must be {self.rule}, got {shown(value)}")
        return number


read_non_negative = Bounded("0 or more", lambda x: x >= 0)
read_count = Bounded("0 or more", lambda x: x >= 0, read_integer)
read_positive_count = Bounded("at least 1", lambda x: x >= 1, read_integer)

NonNegative = Annotated[float, read_non_negative]
Positive = Annotated[float, Bounded("above 0", lambda x: x > 0)]
Negative = Annotated[float, Bounded("below 0", lambda x: x < 0)]
Share = Annotated[float, Bounded("from 0 to 1", lambda x: 0 <= x <= 1)]
BelowOne = Annotated[float, Bounded("at least 0 and below 1", lambda x: 0 <= x < 1)]
Count = Annotated[int, read_count]
PositiveCount = Annotated[int, read_positive_count]

_PLAIN: dict[object, Reader] = {
    float: read_number,
    int: read_integer,
    bool: read_flag,
    str: read_text,
    Any: lambda value: value,
}


def reader_for(hint: Any) -> Reader:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        reader: Reader = arguments[1]
        return reader
    if origin is Literal:
        return partial(read_choice, arguments)
    if origin in (tuple, list, Sequence):
        return partial(read_list, reader_for(arguments[0]))
    if origin in (Union, types.UnionType) and arguments[1:] == (type(None),):
        read = reader_for(arguments[0])
        return lambda value: None if value is None else read(value)
    if hint in _PLAIN:
        return _PLAIN[hint]
    if hasattr(hint, "_read"):
        return hint._read  # type: ignore[no-any-return]
    raise TypeError(f"a config field cannot be a {hint}; use float, int, bool, str, Duration or a config")
