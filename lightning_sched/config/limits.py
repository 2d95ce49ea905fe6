"""Bounds on input, so that a broken or hostile file is refused before it costs anything."""

from collections.abc import Mapping

from lightning_sched.config.errors import ConfigError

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


def check_tree(tree: object) -> None:
    """Refuse data that is too large or too deep. A shared branch counts each time that it appears."""
    pending, nodes = [(tree, 1)], 1
    while pending:
        node, depth = pending.pop()
        if isinstance(node, Mapping | list | tuple):
            nodes += len(node)
            check_shape(depth, nodes)
            pending += [(child, depth + 1) for child in (node.values() if isinstance(node, Mapping) else node)]
