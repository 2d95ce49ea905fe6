"""JSON and YAML files as plain data. Nothing here runs code or resolves `${...}`."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from lightning_sched.config.errors import ConfigError, comma_hint, in_file, printable, shown
from lightning_sched.config.readers import MAX_BYTES, MAX_NODES, TOO_DEEP, check_bytes, check_shape, check_tree

FilePath = str | os.PathLike[str]

LAYOUTS = {".json": "json", ".yaml": "yaml", ".yml": "yaml"}


def layout_of(path: FilePath) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in LAYOUTS:
        raise ConfigError(f"the name must end in one of {', '.join(LAYOUTS)}")
    return LAYOUTS[suffix]


def read_file(path: FilePath) -> Any:
    with in_file(path):
        try:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"cannot be read: {error.strerror}") from None
        return decode(data, layout_of(path))


def decode(data: bytes, layout: str) -> Any:
    check_bytes(data)
    try:
        text = str(data, "utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError("is not UTF-8 text; save it with the UTF-8 encoding") from None
    if "\0" in text:
        raise ConfigError("holds NUL bytes, as UTF-16 does; save it with the UTF-8 encoding")
    tree = None if not text.strip() else _from_json(text) if layout == "json" else _from_yaml(text)
    if tree is None:
        raise ConfigError("is empty")
    check_tree(tree)
    return tree


def encode(tree: Any, layout: str) -> str:
    return json.dumps(tree, indent=2) if layout == "json" else yaml.safe_dump(tree, sort_keys=False)


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is written whole."""
    target = Path(path).expanduser().resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        sync(scratch)
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Bring a file, or those in a folder, to the disk. A rename could get there before them."""
    for each in filter(Path.is_file, [path, *path.rglob("*")]):
        with each.open("r+b") as file:
            os.fsync(file)


def _without_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ConfigError(f"duplicate key {shown(key)}; keep one of the two")
        mapping[key] = value
    return mapping


def _from_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        hint = comma_hint(text[max(error.pos - 2, 0) : error.pos + 2])
        raise ConfigError(f"line {error.lineno} is not valid JSON: {error.msg}{hint}") from None
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except ConfigError:
        raise
    except ValueError:
        raise ConfigError("holds a number with too many digits") from None


# PyYAML may have been built without libyaml.
FAST_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(FAST_LOADER):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_duplicates((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return dict(super().construct_mapping(node, deep))


# The fields read these from their text: YAML 1.1 would make 010 eight and 1:30 ninety.
for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_yaml_str)


def _from_yaml(text: str) -> Any:
    try:
        check_events(yaml.parse(text, _Loader))
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"line {line} is not valid YAML: {printable(str(error.problem))}") from None
    except (yaml.YAMLError, KeyError, TypeError, OverflowError) as error:  # from a misused `!!tag` or escape
        raise ConfigError(f"is not valid YAML: {printable(str(error))}") from None


def check_events(events: Iterable[yaml.Event]) -> None:
    """Apply the limits before anything is built, since building expands merged aliases."""
    nodes = 0
    sizes: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.AliasEvent):
            nodes += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            nodes += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, nodes))
            sizes[event.anchor] = MAX_NODES  # an alias to a node that is still open never ends
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, first = open_nodes.pop()
            sizes[anchor] = nodes - first
        check_shape(len(open_nodes), nodes)
