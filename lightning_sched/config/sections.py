"""Finds a config within the file of a whole project, such as the `config.json` that Burn's examples save."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import printable


def find_section(data: Any, word: str, fields: Collection[str]) -> Any:
    """The one section whose name holds `word` or whose keys are `fields`, or else `data` itself."""
    if not isinstance(data, Mapping) or _is_mostly(data, fields):
        return data
    sections = dict(_sections(data, word, fields, prefix=""))
    if len(sections) > 1:
        names = printable(", ".join(list(sections)[:10]))
        raise ConfigError(f"has several sections that could be meant ({names}); save one of them as a file of its own")
    return next(iter(sections.values()), data)


def _sections(data: Mapping[Any, Any], word: str, fields: Collection[str], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if not isinstance(value, Mapping):
            continue
        has_our_fields = len(value) > 2 and all(name in fields for name in value)
        inner = [] if _is_mostly(value, fields) else list(_sections(value, word, fields, f"{prefix}{key}."))
        if inner:
            yield from inner
        elif word in str(key).lower() or has_our_fields:
            yield f"{prefix}{key}", value


def _is_mostly(data: Mapping[Any, Any], fields: Collection[str]) -> bool:
    """A config with a misspelt field must stay an error. Taking its child for a section would hide that."""
    return 2 * sum(key in fields for key in data) >= len(data)
